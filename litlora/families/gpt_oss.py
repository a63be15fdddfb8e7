"""gpt-oss: attention sinks, a window in every other block, and experts with biases and a clamped SwiGLU."""

from typing import Any

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.qwen_moe import STACKED_EXPERTS
from litlora.families.settings import Settings, Unsupported, attention_biases, rope_config, windows
from litlora.model.config import ExpertsConfig

_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _config(settings: Settings) -> dict[str, Any]:
    if other := [key for key, value in _SWIGLU.items() if settings[key] != value]:
        raise Unsupported(f"{other[0]} {settings[other[0]]}")
    sizes = settings["num_local_experts"], settings["num_experts_per_tok"], settings["intermediate_size"]
    return {
        "window": windows(settings, lambda index: index % 2 == 0),
        "rope": rope_config({**settings, "rope_parameters": settings.get("rope_parameters") or _ROPE}),
        "sinks": True,
        "activation": "clamped_swiglu",
        # Its softmax over the chosen experts' logits equals a renormalised softmax over all.
        "experts": ExpertsConfig(*sizes, stacked=True, interleaved=True, bias=True),
        "overflows_float16": True,
        **attention_biases(settings),
    }


GPT_OSS = Family(
    model_type="gpt_oss",
    defaults={
        **LLAMA.defaults,
        **_SWIGLU,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    keys={"num_local_experts": "num_experts"},
    config=_config,
    weights={
        **LLAMA.weights,
        **STACKED_EXPERTS,
        "router": "model.layers.{}.mlp.router",
        "sinks": "model.layers.{}.self_attn.sinks",
    },
    experts_transposed=True,
)
