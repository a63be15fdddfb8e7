"""What a run trains, from its options and from the adapter that it starts with."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from litlora.adapters.folding import fold
from litlora.adapters.new_tokens import starting_rows, with_new_tokens
from litlora.adapters.peft import CONFIG_FILE, StoredAdapter
from litlora.adapters.peft_names import PREFIX
from litlora.adapters.targets import with_named_targets
from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.folder import Checkpoint, Folded, WeightedCheckpoint
from litlora.errors import CheckpointError, OptionError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.gpt import GPT
from litlora.options.run import FinetuneOptions
from litlora.runs.folder import choose_model

_DEFAULTS = FinetuneOptions("any")
_OR_MERGE = "or merge that adapter with `litlora merge_lora` and train a new one on the result."
_C = TypeVar("_C", bound=Checkpoint)


def initial_adapter(options: FinetuneOptions) -> StoredAdapter | None:
    if options.initial_adapter is None:
        return None
    named = Path(options.initial_adapter).expanduser().resolve()
    folder = choose_model(named, to_train_on=True).folder
    if (folder / CONFIG_FILE).exists():
        return StoredAdapter.open(folder)
    raise OptionError(
        f"initial_adapter is {options.initial_adapter}, which has no {CONFIG_FILE}. Name a run's folder or a PEFT "
        "adapter's. One on the hub is fetched with `hf download`."
    )


def with_initial_changes(options: FinetuneOptions, checkpoint: _C) -> _C:
    """With what the initial adapter holds besides LoRA on the decoder, such as `modules_to_save`. That stays frozen."""
    adapter = initial_adapter(options)
    if adapter is None or (adapter.settings.tokens and not adapter.saved_modules):  # The model grows its own rows.
        return checkpoint
    rest, changed = fold(adapter := adapter.on(checkpoint), checkpoint)
    tensors = {key: tensor for key, tensor in adapter.tensors.items() if key not in rest.tensors}
    if not tensors:
        return checkpoint
    ends = [f"{PREFIX}{checkpoint.peft_module(module)}." for module in ("embedding", "head")]
    if options.new_tokens and any(key.startswith(tuple(ends)) for key in tensors):
        raise OptionError(
            f"The initial_adapter changes the embedding or the head, beside which PEFT can't hold new_tokens. "
            f"Leave that option out, {_OR_MERGE}"
        )
    settings = {"modules_to_save": list(adapter.saved_modules), "ensure_weight_tying": adapter.keeps_tie}
    settings = {key: value for key, value in settings.items() if value}
    return replace(changed, folded=Folded(checkpoint, tensors, settings | {"bias": adapter.bias}))


def _unfolded_part(adapter: StoredAdapter, checkpoint: Checkpoint) -> StoredAdapter:
    adapter = adapter.on(checkpoint)
    if checkpoint.folded is None:
        return adapter
    rest = {key: tensor for key, tensor in adapter.tensors.items() if key not in checkpoint.folded.tensors}
    return replace(adapter, tensors=rest, is_folded=True)


def with_initial_settings(options: FinetuneOptions) -> FinetuneOptions:
    """Take the LoRA rank, alpha and variant from the initial adapter. Options that were set must agree with it."""
    if (adapter := initial_adapter(options)) is None:
        return options
    stored = adapter.settings
    stabilised = replace(stored, alpha=options.lora_alpha or stored.rank, rank_stabilised=True)
    if options.lora_rslora and math.isclose(stabilised.scale, stored.scale):  # With experts it is saved as plain LoRA.
        stored = stabilised
    own: dict[str, Any] = {"lora_r": stored.rank, "lora_alpha": float(stored.alpha)}
    own |= {"lora_rslora": stored.rank_stabilised, "lora_dora": stored.dora}
    for name, value in own.items():
        if (given := getattr(options, name)) not in (value, getattr(_DEFAULTS, name)):
            raise OptionError(f"{name} is {given}, but the initial_adapter has {value}. Leave it out, {_OR_MERGE}")
    return replace(options, **own, initial_adapter=str(adapter.folder))


def lora_config(options: FinetuneOptions, checkpoint: Checkpoint, tokens: tuple[int, ...] | None = None) -> LoRAConfig:
    """Without the ids of the trained `tokens`, placeholders are used: planning needs only their number."""
    adapter, layers = initial_adapter(options), checkpoint.config.layers
    if tokens is None:
        tokens = tuple(range(len(options.new_tokens or ()) + (len(adapter.settings.tokens) if adapter else 0)))
    options = with_initial_settings(options)
    adapted_layers = 0 if options.adapted_parts == {"head"} else options.lora_layers or layers
    lora = LoRAConfig(
        parts=options.adapted_parts,
        rank=options.lora_r,
        alpha=options.lora_alpha or options.lora_r,
        dropout=options.lora_dropout,
        first_layer=layers - adapted_layers,
        rank_stabilised=options.lora_rslora,
        dora=options.lora_dora,
        tokens=tokens,
    )
    if options.lora_target_modules:
        lora = with_named_targets(lora, options.lora_target_modules, checkpoint)
    if adapter is not None:
        lora = _with_targets_of(lora, options, adapter, checkpoint)
    if lora.tokens and "head" in lora.parts:
        raise OptionError("PEFT can't hold trained tokens beside an adapter on the head. Drop new_tokens or lora_head.")
    return lora


def _with_targets_of(
    wanted: LoRAConfig, options: FinetuneOptions, adapter: StoredAdapter, checkpoint: Checkpoint
) -> LoRAConfig:
    def adapted(lora: LoRAConfig) -> dict[str, object]:
        return {name: layer.adapted for name, layer in checkpoint.empty_model(lora, Dtypes()).adapted_layers().items()}

    stored = adapter.on(checkpoint).lora_config(checkpoint)
    if not stored.parts:
        raise OptionError(
            "The initial_adapter has no LoRA on the decoder's linear layers, so nothing would train. "
            "Merge it with `litlora merge_lora`, and train a new adapter on the result."
        )
    if options.adapted_parts == _DEFAULTS.adapted_parts and not options.lora_target_modules:
        wanted = replace(wanted, parts=stored.parts, by_name=True)
    if options.lora_layers is None:
        wanted = replace(wanted, first_layer=stored.first_layer)
        if stored.block_parts and adapted(wanted) == adapted(replace(stored, block_parts=())):
            wanted = replace(wanted, block_parts=stored.block_parts)
    if adapted(wanted) != adapted(stored):
        raise OptionError(
            "The lora_* targets or lora_layers choose other layers than the initial_adapter has. "
            f"Leave them out, {_OR_MERGE}"
        )
    return wanted


def require_initial_fit(options: FinetuneOptions, checkpoint: Checkpoint) -> None:
    if (adapter := initial_adapter(options)) is not None:
        adapter = _unfolded_part(adapter, checkpoint)
        adapter.require_fit(checkpoint.empty_model(adapter.lora_config(checkpoint), Dtypes()), checkpoint)
        if isinstance(checkpoint, WeightedCheckpoint):
            adapter.for_named_base(checkpoint).require_base(checkpoint)


def training_tokenizer(options: FinetuneOptions, checkpoint: Checkpoint) -> Tokenizer:
    """The model's, with the tokens that the initial adapter and the run add to it."""
    tokenizer, adapter = Tokenizer.from_folder(checkpoint.source.folder), initial_adapter(options)
    tokens = adapter.settings.tokens if adapter else ()
    if adapter is not None and (tokens or checkpoint.folded) and (adapter.folder / "tokenizer.json").exists():
        own = Tokenizer.from_folder(adapter.folder)
        tokenizer = replace(tokenizer, backend=own.backend, definition=own.definition)
    if adapter is not None and tokens:
        if tokenizer.backend.id_to_token(tokens[-1]) is None:
            raise CheckpointError(
                f"{adapter.folder} has trained the token {tokens[-1]}, but has no tokenizer.json that knows it. "
                "Save the tokenizer that it was trained with into that folder."
            )
        tokenizer = replace(tokenizer, trained={token: (token,) for token in tokens})
    if options.new_tokens:
        tokenizer = with_new_tokens(tokenizer, options.new_tokens, checkpoint.config.vocab_size)
    if checkpoint.config.head_bias and max(tokenizer.trained, default=0) >= checkpoint.config.vocab_size:
        raise OptionError(
            f"new_tokens outgrow the {checkpoint.config.vocab_size:,} rows of {checkpoint.source.name}, whose head has "
            "a bias that a PEFT adapter can't lengthen. Add fewer tokens."
        )
    return tokenizer


def starting_values(
    options: FinetuneOptions, checkpoint: WeightedCheckpoint, tokenizer: Tokenizer, model: GPT
) -> dict[str, Tensor]:
    """The initial values of the parameters that are not initialised from the seed."""
    if (adapter := initial_adapter(options)) is not None:
        if checkpoint.folded:
            _ = checkpoint.folded.values  # Now, since the initial adapter may be gone when the run saves.
        return _unfolded_part(adapter, checkpoint).values(model, checkpoint, tokenizer.trained)
    return starting_rows(checkpoint, tokenizer.trained) if tokenizer.trained else {}
