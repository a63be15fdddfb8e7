"""Mistral, which is Llama with an optional sliding window, Ministral 3, and the multimodal wrapper of both."""

from dataclasses import replace
from typing import Any

from litlora.families.family import Family
from litlora.families.gemma import GEMMA3
from litlora.families.llama import LLAMA
from litlora.families.settings import Settings, Unsupported, rope_config


def _config(settings: Settings) -> dict[str, Any]:
    if "layer_types" in settings:  # Transformers loads such a folder as another architecture, Ministral.
        raise Unsupported("layer_types in a Mistral model")
    return {"window": settings["sliding_window"]}


def _ministral3(settings: Settings) -> dict[str, Any]:
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or _MINISTRAL3_ROPE
    rope = rope_config({**settings, "rope_parameters": given})
    return _config(settings) | {"rope": replace(rope, llama_4_scaling_beta=given.get("llama_4_scaling_beta") or 0.0)}


_MINISTRAL3_ROPE: Settings = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}

MISTRAL = Family(
    model_type="mistral",
    defaults={
        **LLAMA.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    config=_config,
    weights=LLAMA.weights,
)

MINISTRAL3 = replace(
    MISTRAL,
    model_type="ministral3",
    defaults={
        **MISTRAL.defaults,
        "vocab_size": 131072,
        "pad_token_id": 11,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    config=_ministral3,
)

MISTRAL3 = replace(
    MISTRAL,
    model_type="mistral3",
    defaults={
        **MISTRAL.defaults,
        "vocab_size": 131072,
        "hidden_size": 5120,
        "intermediate_size": 32768,
        "num_hidden_layers": 40,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e9,
        "sliding_window": None,
        "tie_word_embeddings": True,
    },
    section="text_config",
    text_families=(MISTRAL, MINISTRAL3),
    weights={ours: f"language_model.{stored}" for ours, stored in MISTRAL.weights.items()},
    loaded_as=GEMMA3.loaded_as,
    unloaded=GEMMA3.unloaded,
)
