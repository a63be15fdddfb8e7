"""Gemma 4: larger heads in its global blocks, and by size shared keys, per-layer embeddings or experts."""

from dataclasses import replace
from typing import Any

from litlora.families.family import Family
from litlora.families.gemma import GEMMA2
from litlora.families.settings import (
    FULL,
    SLIDING,
    Settings,
    Unsupported,
    attention_biases,
    rope_of_kind,
    sliding_layers,
)
from litlora.model.config import ExpertsConfig

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _heads(settings: Settings, sliding: list[bool]) -> dict[str, Any]:
    """Older files give the global blocks' sizes, and newer ones each block's."""
    if "per_layer_config" in settings:
        given = {int(index): own for index, own in (settings["per_layer_config"] or {}).items()}
    else:
        own = {"head_dim": settings["global_head_dim"]}
        if settings["attention_k_eq_v"] and settings.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = settings["num_global_key_value_heads"]
        given = {index: own for index, slides in enumerate(sliding) if not slides}
    names = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}
    if unknown := {key for own in given.values() for key in own} - names.keys():
        raise Unsupported(f"{min(unknown)} in per_layer_config")
    blocks = range(len(sliding))
    return {ours: tuple(given.get(i, {}).get(key, settings[key]) for i in blocks) for key, ours in names.items()}


def _key_sources(settings: Settings, sliding: list[bool]) -> tuple[int | None, ...]:
    """The last blocks read the keys and values of the last earlier block of their kind."""
    first = len(sliding) - (settings["num_kv_shared_layers"] or 0)
    sources = {slides: index for index, slides in enumerate(sliding) if index < first}
    if sources.keys() != set(sliding):
        raise ValueError(f"num_kv_shared_layers {settings['num_kv_shared_layers']} leaves a layer type without keys")
    return tuple(None if index < first else sources[slides] for index, slides in enumerate(sliding))


def _unified(settings: Settings) -> dict[str, Any]:
    sliding = [*sliding_layers(settings, lambda index: (index + 1) % 6 != 0)[:-1], False]  # As Transformers forces it
    ropes, sources = settings.get("rope_parameters") or _ROPES, _key_sources(settings, sliding)
    doubled = [source is not None and settings["use_double_wide_mlp"] for source in sources]
    return {
        **_heads(settings, sliding),
        **attention_biases(settings),
        "window": tuple(settings["sliding_window"] if slides else None for slides in sliding),
        "rope": tuple(rope_of_kind(settings, ropes[SLIDING if slides else FULL]) for slides in sliding),
        "values_are_keys": tuple(settings["attention_k_eq_v"] and not slides for slides in sliding),
        "keys_from": sources,
        "qk_norm": "each_head",
        "value_norm": True,
        "score_scale": 1.0,
        "mlp_width": tuple(settings["intermediate_size"] * (2 if double else 1) for double in doubled),
        "embedding_scale": settings["hidden_size"] ** 0.5,
        "norms_after": True,
        "layer_scales": True,
        "logit_cap": settings["final_logit_softcapping"],
        "overflows_float16": True,
    }


def _config(settings: Settings) -> dict[str, Any]:
    own = _unified(settings)
    if width := settings["hidden_size_per_layer_input"]:
        if (rows := settings["vocab_size_per_layer_input"]) < settings["vocab_size"]:
            raise Unsupported(f"vocab_size_per_layer_input {rows}, which is less than vocab_size")
        own |= {"layer_input_width": width, "layer_input_rows": rows}
    if settings["enable_moe_block"]:
        sizes = settings["num_experts"], settings["top_k_experts"], settings["moe_intermediate_size"]
        experts = (ExpertsConfig(*sizes, stacked=True, shared_width=w, own_norms=True) for w in own["mlp_width"])
        own["experts"] = tuple(experts)
    return own


GEMMA4_TEXT = Family(
    model_type="gemma4_text",
    defaults={
        **GEMMA2.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "global_head_dim": 512,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "enable_moe_block": False,
    },
    keys=GEMMA2.keys,
    config=_config,
    weights={
        **GEMMA2.weights,
        "layer_scale": "model.layers.{}.layer_scalar",
        "layer_embedding": "model.embed_tokens_per_layer",
        "layer_inputs_projection": "model.per_layer_model_projection",
        "layer_inputs_norm": "model.per_layer_projection_norm",
        "layer_input_gate": "model.layers.{}.per_layer_input_gate",
        "layer_input_down": "model.layers.{}.per_layer_projection",
        "layer_input_norm": "model.layers.{}.post_per_layer_input_norm",
        "router": "model.layers.{}.router.proj",
        "router_scale": "model.layers.{}.router.scale",
        "expert_scales": "model.layers.{}.router.per_expert_scale",
        "experts_norm": "model.layers.{}.pre_feedforward_layernorm_2",
        "expert_gate_up": "model.layers.{}.experts.{}.gate_up_proj",
        "expert_down": "model.layers.{}.experts.{}.down_proj",
        "experts_down_norm": "model.layers.{}.post_feedforward_layernorm_2",
        **{f"shared_{part}": GEMMA2.weights[part] for part in ("gate", "up", "down")},
        "shared_down_norm": "model.layers.{}.post_feedforward_layernorm_1",
    },
)
GEMMA4 = GEMMA4_TEXT.in_wrapper("gemma4", ("vision_tower", "audio_tower", "embed_vision", "embed_audio"))

GEMMA4_UNIFIED_TEXT = replace(
    GEMMA4_TEXT,
    model_type="gemma4_unified_text",
    defaults={**GEMMA4_TEXT.defaults, "max_position_embeddings": 262144, "sliding_window": 1024},
    config=_unified,
)
GEMMA4_UNIFIED = GEMMA4_UNIFIED_TEXT.in_wrapper("gemma4_unified", ("vision_embedder", "embed_vision", "embed_audio"))
