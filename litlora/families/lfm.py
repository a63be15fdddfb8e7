"""LFM2 and 3: a gated short convolution in most blocks, and attention in the others."""

from typing import Any

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.qwen import QWEN3
from litlora.families.settings import FULL, SLIDING, Settings, attention_biases, layer_kinds, rope_of_kind
from litlora.model.config import ConvolutionConfig

_CONVOLUTION = "conv"
_LFM3_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def _shared(settings: Settings, kinds: list[str]) -> dict[str, Any]:
    convolution = ConvolutionConfig(settings["conv_L_cache"], settings["conv_bias"])
    mixers = tuple(convolution if kind == _CONVOLUTION else None for kind in kinds)
    return {"mixer": mixers, "qk_norm": "each_head", "activation": "silu"}


def _mlp_width(settings: Settings) -> int:
    width, multiplier = settings["intermediate_size"], settings["block_ffn_dim_multiplier"]
    if not settings["block_auto_adjust_ff_dim"]:
        return width
    width, step = int(2 * width / 3), settings["block_multiple_of"]
    return width if multiplier is None else -(-int(multiplier * width) // step) * step


def _lfm2(settings: Settings) -> dict[str, Any]:
    attends = settings.get("full_attn_idxs")
    kinds = layer_kinds(
        settings, (_CONVOLUTION, FULL), lambda index: FULL if attends is None or index in attends else _CONVOLUTION
    )
    return _shared(settings, kinds) | {"mlp_width": _mlp_width(settings)}


def _lfm3(settings: Settings) -> dict[str, Any]:
    def usual(index: int) -> str:
        return FULL if index % 4 == 2 else SLIDING if index % 4 == 0 and index else _CONVOLUTION

    kinds = layer_kinds(settings, (_CONVOLUTION, FULL, SLIDING), usual)
    ropes = settings.get("rope_parameters") or _LFM3_ROPES
    return _shared(settings, kinds) | {
        "window": tuple(settings["sliding_window"] if kind == SLIDING else None for kind in kinds),
        "rope": tuple(None if kind == _CONVOLUTION else rope_of_kind(settings, ropes[kind]) for kind in kinds),
        "gate": "each_head" if settings["use_attention_gate"] else None,
        "norms_after": settings["use_sandwich_norm"],
        **attention_biases(settings),
    }


_WEIGHTS = {
    **QWEN3.weights,
    "attention_norm": "model.layers.{}.operator_norm",
    "convolution_in": "model.layers.{}.conv.in_proj",
    "convolution": "model.layers.{}.conv.conv",
    "convolution_out": "model.layers.{}.conv.out_proj",
    "mlp_norm": "model.layers.{}.ffn_norm",
    "gate": "model.layers.{}.feed_forward.w1",
    "up": "model.layers.{}.feed_forward.w3",
    "down": "model.layers.{}.feed_forward.w2",
    "norm": "model.embedding_norm",
}

LFM2 = Family(
    model_type="lfm2",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 65536,
        "pad_token_id": 0,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    keys={"rms_norm_eps": "norm_eps", "intermediate_size": "block_ff_dim", "tie_word_embeddings": "tie_embedding"},
    unread_keys=("rms_norm_eps",),
    config=_lfm2,
    weights={
        **_WEIGHTS,
        "query_norm": "model.layers.{}.self_attn.q_layernorm",
        "key_norm": "model.layers.{}.self_attn.k_layernorm",
        "projection": "model.layers.{}.self_attn.out_proj",
    },
)

LFM3 = Family(
    model_type="lfm3",
    defaults={
        **LFM2.defaults,
        "vocab_size": 128000,
        "pad_token_id": 124893,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "sliding_window": 256,
        "conv_L_cache": 7,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    },
    keys={"rms_norm_eps": "norm_eps"},
    config=_lfm3,
    weights={
        **_WEIGHTS,
        "attention_gate": "model.layers.{}.self_attn.gate_proj",
        "projection_norm": "model.layers.{}.post_operator_norm",
        "down_norm": "model.layers.{}.post_ffn_norm",
    },
    loaded_as={".self_attn.gate_proj": ".self_attn.g_proj"},
)
