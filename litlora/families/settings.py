"""Reading the values of `config.json` that several families spell alike."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

from litlora.model.rope import SCALINGS, RopeConfig

Settings = Mapping[str, Any]  # config.json over the family's defaults
SLIDING, FULL = "sliding_attention", "full_attention"

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Unsupported(Exception):
    """A config value that we don't implement. Its text names the value."""


def activation(name: str, key: str = "hidden_act") -> str:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"{key} '{name}'")
    return _ACTIVATIONS[name]


def attention_biases(settings: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "projection_bias"), settings["attention_bias"])


def layer_kinds(settings: Settings, known: Collection[str], usual: Callable[[int], str]) -> list[str]:
    """From `layer_types`, or in an older config from the family's rule for a block's index."""
    kinds, blocks = settings.get("layer_types"), range(settings["num_hidden_layers"])
    if not kinds:
        return [usual(index) for index in blocks]
    if unknown := set(kinds) - set(known):
        raise Unsupported(f"the layer type '{min(unknown)}'")
    return [kinds[index] for index in blocks]


def sliding_layers(settings: Settings, slides: Callable[[int], bool]) -> list[bool]:
    kinds = layer_kinds(settings, (SLIDING, FULL), lambda index: SLIDING if slides(index) else FULL)
    return [kind == SLIDING for kind in kinds]


def windows(settings: Settings, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    return tuple(settings["sliding_window"] if sliding else None for sliding in sliding_layers(settings, slides))


def rope_config(settings: Settings, partial: bool = False) -> RopeConfig:
    """Transformers 4 spreads these over `rope_scaling` and top-level keys. Version 5 has them in `rope_parameters`.

    `partial` says that the family can apply RoPE to only a part of each head.
    """
    nested = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in nested.values()):
        raise Unsupported("rope_parameters that differ by layer")
    context = settings["max_position_embeddings"]
    given = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")} | nested
    kind = given.get("rope_type", given.get("type", "default"))
    kind = settings.get("rope_type_aliases", {}).get(kind, kind)
    if kind not in SCALINGS:
        raise Unsupported(f"the RoPE type '{kind}'")
    original = settings.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
    given["original_max_position_embeddings"] = context if kind == "dynamic" else original or context
    given["factor"] = given.get("factor") or context / given["original_max_position_embeddings"]
    given.pop("llama_4_scaling_beta", None)  # Only Ministral 3 reads it.
    known = {field.name: given[field.name] for field in fields(RopeConfig) if given.get(field.name) is not None}
    rope = RopeConfig(kind, **{key: tuple(v) if isinstance(v, list) else v for key, v in known.items()})  # type: ignore[arg-type]
    # A proportional RoPE gives the other pairs a frequency of 0, which pairs channels unlike a partial RoPE.
    if rope.partial_rotary_factor != 1 and partial == (kind == "proportional"):
        raise Unsupported(f"partial_rotary_factor {rope.partial_rotary_factor} with the RoPE type '{kind}'")
    return rope


def rope_of_kind(settings: Settings, given: Mapping[str, Any]) -> RopeConfig:
    """For a family whose `rope_parameters` have an entry for each layer type."""
    return rope_config({**settings, "rope_scaling": None, "rope_parameters": given})
