"""Choosing the adapted layers by the names that Transformers gives them, as PEFT's `target_modules` does."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from litlora.adapters.peft_names import EXPERT_NUMBER, adaptable_layers, block_of
from litlora.checkpoint.folder import Checkpoint
from litlora.errors import OptionError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.experts import ExpertLinear

Target = tuple[str, str]  # The names of a layer and of one of its parts
_ALL_LINEAR = ("all-linear", "all")  # PEFT's word, and LLaMA-Factory's
_LIST_OF_NAMES = re.compile(r"[\w.,\s-]*")


def all_targets(checkpoint: Checkpoint) -> list[Target]:
    layers = adaptable_layers(checkpoint.empty_model(LoRAConfig(), Dtypes()))
    return [(name, part) for name, layer in layers.items() for part in layer.parts]


def adaptable_paths(checkpoint: Checkpoint) -> set[str]:
    return {checkpoint.peft_module(*target) for target in all_targets(checkpoint)}


def adapting(targets: Collection[Target], lora: LoRAConfig, checkpoint: Checkpoint) -> LoRAConfig:
    """`lora`, with adapters on these parts and no others."""
    by_block: list[set[str]] = [set() for _ in range(checkpoint.config.layers)]
    for name, part in targets:
        if block_of(name) >= 0:
            by_block[block_of(name)].add(part)
    first_layer = next((index for index, parts in enumerate(by_block) if parts), len(by_block))
    parts = frozenset(part for _, part in targets)
    lora = replace(lora, parts=parts, first_layer=first_layer, block_parts=(), by_name=True)
    alike = checkpoint.empty_model(lora, Dtypes()).adapted_layers()
    if sum(len(layer.adapted) for layer in alike.values()) == len(targets):
        return lora
    return replace(lora, block_parts=tuple(map(frozenset, by_block)))


def with_named_targets(lora: LoRAConfig, given: str | Sequence[str], checkpoint: Checkpoint) -> LoRAConfig:
    """For the option `lora_target_modules`. Blocks before `lora.first_layer` are left out."""
    layers = adaptable_layers(checkpoint.empty_model(LoRAConfig(), Dtypes()))
    paths = {(name, part): _paths(checkpoint, name, part) for name, layer in layers.items() for part in layer.parts}
    chosen: set[Target] = set()
    for entry in _entries(given):
        if entry in _ALL_LINEAR:
            found = {target for target in paths if target[1] not in ("head", "router")}
        else:
            matches = _matcher(entry)
            found = {target for target, names in paths.items() if any(map(matches, names))}
        if not found:
            raise _no_such_module(entry, checkpoint, {names[0].rpartition(".")[2] for names in paths.values()})
        chosen |= found
    chosen = {target for target in chosen if not 0 <= block_of(target[0]) < lora.first_layer}
    if not chosen:
        raise OptionError("lora_target_modules names no module of the layers that lora_layers leaves. Change either.")
    if lora.dora and any(part == "router" for _, part in chosen):
        raise OptionError("PEFT has no DoRA for a router. Take it out of lora_target_modules, or drop lora_dora.")
    for name in {name for name, _ in chosen if isinstance(layers[name], ExpertLinear)}:
        if missing := [paths[name, part][0] for part in layers[name].parts if (name, part) not in chosen]:
            word = missing[0].rpartition(".")[2]
            raise OptionError(f"PEFT adapts the experts' gate and up together. Add {word} to lora_target_modules.")
    return adapting(chosen, lora, checkpoint)


def _entries(given: str | Sequence[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    lists = (re.findall(r"[^,\s]+", text) if _LIST_OF_NAMES.fullmatch(text) else [text] for text in texts)
    return [entry for entries in lists for entry in entries]


def _paths(checkpoint: Checkpoint, layer: str, part: str) -> list[str]:
    """Its path first. Users also write it as in a text-only model, and name a stack of experts by its halves."""
    path = EXPERT_NUMBER.sub("", checkpoint.peft_module(layer, part))
    paths = [path, path.replace("language_model.", "")]
    if part.startswith("expert_gate_up"):
        paths += [own.replace("gate_up_proj", half) for own in paths for half in ("gate_proj", "up_proj")]
    elif part.startswith(("expert_gate", "expert_up")):
        paths.append(f"{path.rpartition('.')[0]}.gate_up_proj")
    return paths


def _matcher(entry: str) -> Callable[[str], object]:
    """A name is the end of a path, and a regular expression must match all of it."""
    try:
        pattern = re.compile(entry)
    except re.error as error:
        raise OptionError(f"{entry!r:.200} in lora_target_modules is no name or regular expression: {error}.") from None
    return lambda path: path.endswith(f".{entry}") or pattern.fullmatch(path)


def _no_such_module(entry: str, checkpoint: Checkpoint, words: set[str]) -> OptionError:
    if entry == checkpoint.peft_module("embedding").rpartition(".")[2]:
        return OptionError(
            f"lora_target_modules names {entry}, but litlora puts no adapter on the embedding. Remove it. "
            "To train the rows of some tokens, name them in new_tokens."
        )
    close = difflib.get_close_matches(entry, words, 1)
    return OptionError(
        f"lora_target_modules names {entry!r:.200}, which is no linear layer of the text model of "
        f"{checkpoint.source.name}.{f' Did you mean {close[0]}?' if close else ''} "
        f"Use all-linear, or some of {', '.join(sorted(words))}."
    )
