"""Gemma 1 to 3, and the text model of a multimodal Gemma 3."""

from dataclasses import replace
from typing import Any

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.qwen import QWEN3
from litlora.families.settings import (
    Settings,
    Unsupported,
    activation,
    attention_biases,
    rope_of_kind,
    sliding_layers,
    windows,
)


def _shared(settings: Settings) -> dict[str, Any]:
    return {"norm": "offset_rms", "embedding_scale": settings["hidden_size"] ** 0.5, **attention_biases(settings)}


def _gemma(settings: Settings) -> dict[str, Any]:
    name = settings["hidden_act"]  # The first releases say gelu, but were trained with its tanh form.
    return _shared(settings) | {"activation": "gelu_tanh" if name == "gelu" else activation(name)}


def _gemma2(settings: Settings, period: int = 2) -> dict[str, Any]:
    return _shared(settings) | {
        "window": windows(settings, lambda index: (index + 1) % period != 0),
        "norms_after": True,
        "score_scale": settings["query_pre_attn_scalar"] ** -0.5,
        "score_cap": settings["attn_logit_softcapping"],
        "logit_cap": settings["final_logit_softcapping"],
    }


def _gemma3(settings: Settings) -> dict[str, Any]:
    if settings["attn_logit_softcapping"] is not None:  # Transformers would train and serve it without.
        raise Unsupported("attn_logit_softcapping in Gemma 3")
    by_kind, period = settings.get("rope_parameters") or {}, settings["sliding_window_pattern"]
    full = (by_kind.get("full_attention") or {}) | (settings.get("rope_scaling") or {})
    local = {"rope_theta": settings["rope_local_base_freq"]} | (by_kind.get("sliding_attention") or {})
    ropes = [rope_of_kind(settings, given) for given in (full, local)]
    sliding = sliding_layers(settings, lambda index: (index + 1) % period != 0)
    return _gemma2(settings, period) | {"qk_norm": "each_head", "rope": tuple(ropes[slides] for slides in sliding)}


def _multimodal_gemma3(settings: Settings) -> dict[str, Any]:
    if settings["final_logit_softcapping"] is not None:  # Transformers would train and serve it without.
        raise Unsupported("final_logit_softcapping in a multimodal Gemma 3")
    return _gemma3(settings)


GEMMA = Family(
    model_type="gemma",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 256000,
        "pad_token_id": 0,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    config=_gemma,
    weights=LLAMA.weights,
)

GEMMA2 = Family(
    model_type="gemma2",
    defaults={
        **GEMMA.defaults,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    keys={"hidden_act": "hidden_activation"},
    config=_gemma2,
    weights={
        **QWEN3.weights,
        "projection_norm": "model.layers.{}.post_attention_layernorm",
        "mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
        "down_norm": "model.layers.{}.post_feedforward_layernorm",
    },
)

GEMMA3_TEXT = replace(
    GEMMA2,
    model_type="gemma3_text",
    defaults={
        **GEMMA2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
    config=_gemma3,
)

GEMMA3 = replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    section="text_config",
    config=_multimodal_gemma3,
    weights={ours: f"language_model.{stored}" for ours, stored in GEMMA3_TEXT.weights.items()},
    loaded_as={"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"},
    unloaded=("vision_tower", "multi_modal_projector"),
)
