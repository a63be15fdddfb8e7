"""PEFT's names for our trained parameters: those of its tensors, and the targets in `adapter_config.json`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from litlora.checkpoint.folder import Checkpoint
from litlora.model.experts import ExpertLinear
from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear

PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # The rows themselves, despite the name
EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")
_EXPERT_FACTOR = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.lora_([AB])\.weight")


def layer_tensors(model: GPT, checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, int]]]:
    """Each parameter's name, with the names and row counts of the PEFT tensors that it stacks."""
    for name, layer in model.adapted_layers().items():
        modules = {PREFIX + checkpoint.peft_module(name, part): rows for part, rows in layer.adapted.items()}
        yield f"{name}.lora_a", {f"{module}.lora_A.weight": layer.rank for module in modules}
        yield f"{name}.lora_b", {f"{module}.lora_B.weight": rows for module, rows in modules.items()}
        if layer.magnitude is not None:
            yield f"{name}.magnitude", {f"{module}.lora_magnitude_vector": rows for module, rows in modules.items()}


def token_modules(checkpoint: Checkpoint) -> dict[str, str]:
    """Our name of the module that each parameter of trained tokens has rows for. A tied head follows the embedding."""
    return {"tokens.inputs": "embedding"} | ({} if checkpoint.config.tied_head else {"tokens.outputs": "head"})


def peft_tensors(model: GPT, checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, int]]]:
    yield from layer_tensors(model, checkpoint)
    for name, module in token_modules(checkpoint).items() if model.lora.tokens else ():
        yield name, {f"{PREFIX}{checkpoint.peft_module(module)}.{TOKEN_ROWS}": len(model.lora.tokens)}


def target_settings(model: GPT, checkpoint: Checkpoint) -> dict[str, Any]:
    """Modules are named by their last word, unless that would also pick some that have no adapter."""
    lora, layers, has_experts = model.lora, model.config.layers, adapts_experts(model)
    modules, parameters, others = set(), set(), set()
    for name, layer in adaptable_layers(model).items():
        for part in layer.parts:
            path = checkpoint.peft_module(name, part)
            if part not in layer.adapted:
                others |= {_last_word(path)} if block_of(name) >= lora.first_layer else set()
            elif checkpoint.stacks_experts and isinstance(layer, ExpertLinear):
                parameters.add(EXPERT_NUMBER.sub("", path))
            elif checkpoint.stacks_experts and part == "router" and not path.endswith("proj"):  # It is no nn.Linear.
                parameters.add(f"{path}.weight")
            else:
                modules.add(path)
    words = set(map(_last_word, modules))
    # A vision tower uses the same words, and PEFT adapts the experts of all blocks whatever `layers_to_transform` says.
    full_paths = words & others or checkpoint.family.section or lora.block_parts or (has_experts and lora.first_layer)
    by_layer = not full_paths and 0 < lora.first_layer < layers
    return {
        "target_modules": sorted(set(map(_all_experts, modules)) if full_paths else words),
        **({"target_parameters": sorted(parameters)} if parameters else {}),
        "layers_to_transform": list(range(lora.first_layer, layers)) if by_layer else None,
        "fan_in_fan_out": checkpoint.family.transposed and checkpoint.scheme is None,
        # PEFT refuses to load the adapters of parameters, such as experts, with any.
        "lora_dropout": 0.0 if has_experts or parameters else lora.dropout,
    }


def adaptable_layers(model: GPT) -> dict[str, LoRALinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoRALinear)}


def block_of(layer: str) -> int:
    """A layer before the blocks counts with the first. One after them, such as the head, gives -1."""
    return int(layer.split(".")[1]) if layer.startswith("blocks.") else 0 if layer.startswith("layer_inputs.") else -1


def with_stacked_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As PEFT's `target_parameters` has them, which is also what vLLM expects of these families.

    A is (experts * r, in), expert by expert. B is (out, r * experts), with the experts' columns interleaved. PEFT wraps
    the module once for each parameter, so `gate_up_proj`, which comes first, ends up in the `base_layer`.
    """
    found: dict[str, Tensor] = {}
    stacks: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for key, tensor in tensors.items():
        if match := _EXPERT_FACTOR.fullmatch(key):
            stacks[match.groups()].append(tensor)
        else:
            found[key] = tensor
    for (experts, projection, factor), each in stacks.items():
        is_inner = projection == "gate_up_proj" and (experts, "down_proj", factor) in stacks
        key = f"{experts}{'.base_layer' * is_inner}.lora_{factor}.weight"
        found[key] = torch.cat(each) if factor == "A" else torch.stack(each, 2).flatten(1)
    return found


def adapts_experts(model: GPT) -> bool:
    return any(isinstance(layer, ExpertLinear) for layer in model.adapted_layers().values())


def _last_word(path: str) -> str:
    return path.rpartition(".")[2]


def _all_experts(path: str) -> str:
    """Transformers holds a block's experts as one module."""
    block, found, expert = path.partition(".experts.")
    return f"{block.rpartition('.')[0]}.mlp.experts.{_last_word(expert)}" if found else path
