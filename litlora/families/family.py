"""What a family's table holds, and the reading of the config keys that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from litlora.model.config import GPTConfig
from litlora.model.rope import SCALINGS, RopeConfig

Settings = Mapping[str, Any]  # config.json over the family's defaults


class Unsupported(Exception):
    """A config value that we don't implement. Its text names the value."""


@dataclass(frozen=True)
class Family:
    model_type: str
    defaults: Settings  # What Transformers assumes for a key that config.json leaves out
    config: Callable[[Settings], dict[str, Any]]  # The GPTConfig fields that are this family's own
    weights: Mapping[str, str]  # Our name of a module or linear part -> the checkpoint's, with {} for the block's index

    def gpt_config(self, stored: Settings) -> GPTConfig:
        settings = {**self.defaults, **stored}
        if settings["hidden_act"] not in ("silu", "swish"):
            raise Unsupported(f"hidden_act '{settings['hidden_act']}'")
        if settings.get("attention_dropout"):
            raise Unsupported(f"attention_dropout {settings['attention_dropout']} (set it to 0 to train without)")
        heads = settings["num_attention_heads"]
        shared = {
            "vocab_size": settings["vocab_size"],
            "width": settings["hidden_size"],
            "mlp_width": settings["intermediate_size"],
            "heads": heads,
            "kv_heads": settings.get("num_key_value_heads") or heads,
            "head_size": settings.get("head_dim") or settings["hidden_size"] // heads,
            "context": settings["max_position_embeddings"],
            "windows": (None,) * settings["num_hidden_layers"],
            "rope": _rope_config(settings),
            "norm_eps": settings["rms_norm_eps"],
            "tied_head": settings["tie_word_embeddings"],
        }
        return GPTConfig(**shared | self.config(settings))


def _rope_config(settings: Settings) -> RopeConfig:
    """Transformers 4 spreads these over `rope_scaling` and top-level keys. Version 5 has them in `rope_parameters`."""
    nested = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in nested.values()):
        raise Unsupported("rope_parameters that differ by layer")
    context = settings["max_position_embeddings"]
    given = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")} | nested
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in SCALINGS:
        raise Unsupported(f"the RoPE type '{kind}'")
    original = settings.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
    given["original_max_position_embeddings"] = context if kind == "dynamic" else original or context
    given["factor"] = given.get("factor") or context / given["original_max_position_embeddings"]
    known = {field.name: given[field.name] for field in fields(RopeConfig) if given.get(field.name) is not None}
    rope = RopeConfig(kind, **{key: tuple(v) if isinstance(v, list) else v for key, v in known.items()})  # type: ignore[arg-type]
    if rope.partial_rotary_factor != 1 and kind != "proportional":
        raise Unsupported(f"partial_rotary_factor {rope.partial_rotary_factor}")
    return rope
