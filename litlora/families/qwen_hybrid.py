"""Qwen3-Next and Qwen3.5 to 3.8: Gated DeltaNet in three blocks of four, and gated attention in the others."""

from dataclasses import replace
from typing import Any

from litlora.families.family import Family
from litlora.families.qwen import QWEN3
from litlora.families.qwen_moe import QWEN3_MOE, STACKED_EXPERTS, experts_by_block, qwen_experts
from litlora.families.settings import FULL, Settings, Unsupported, activation, attention_biases, layer_kinds
from litlora.model.config import DeltaNetConfig

_LINEAR = "linear_attention"
TOWERS = ("visual", "mtp")  # The second predicts several tokens at once.


def hybrid_config(
    settings: Settings, attention_kinds: tuple[str, ...] = (FULL,), gates: tuple[str, ...] = ("silu",), **own: Any
) -> dict[str, Any]:
    gate: Any = (settings.get("output_gate_type") or "silu").replace("swish", "silu")
    if gate not in gates:
        raise Unsupported(f"output_gate_type '{gate}'")
    if settings.get("attn_output_gate") is False:
        raise Unsupported("attn_output_gate false")
    if activation(settings["hidden_act"]) != "silu":  # The convolution has it too.
        raise Unsupported(f"hidden_act '{settings['hidden_act']}' with Gated DeltaNet")
    delta_net = DeltaNetConfig(
        key_heads=settings["linear_num_key_heads"],
        value_heads=settings["linear_num_value_heads"],
        key_size=settings["linear_key_head_dim"],
        value_size=settings["linear_value_head_dim"],
        taps=settings["linear_conv_kernel_dim"],
        gate=gate,
        **own,
    )
    period = settings["full_attention_interval"]
    kinds = layer_kinds(settings, (_LINEAR, *attention_kinds), lambda index: _LINEAR if (index + 1) % period else FULL)
    return {
        "mixer": tuple(delta_net if kind == _LINEAR else None for kind in kinds),
        "norm": "offset_rms",
        "qk_norm": "each_head",
        "gate": "after_query",
        "overflows_float16": True,
        **attention_biases(settings),
    }


def shared_expert(settings: Settings) -> dict[str, Any]:
    return {"shared_width": settings["shared_expert_intermediate_size"], "shared_gate": True}


_DELTA_NET = {
    "convolution": "model.layers.{}.linear_attn.conv1d",
    "log_decay_rate": "model.layers.{}.linear_attn.A_log",
    "decay_bias": "model.layers.{}.linear_attn.dt_bias",
    "delta_norm": "model.layers.{}.linear_attn.norm",
    "delta_out": "model.layers.{}.linear_attn.out_proj",
}
_SHARED_EXPERT = {
    "shared_gate": "model.layers.{}.mlp.shared_expert.gate_proj",
    "shared_up": "model.layers.{}.mlp.shared_expert.up_proj",
    "shared_down": "model.layers.{}.mlp.shared_expert.down_proj",
    "shared_scale": "model.layers.{}.mlp.shared_expert_gate",
}

QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    defaults={
        **QWEN3.defaults,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    config=hybrid_config,
    weights={
        **QWEN3.weights,
        **_DELTA_NET,
        "delta_qkv": "model.layers.{}.linear_attn.in_proj_qkv",
        "delta_gate": "model.layers.{}.linear_attn.in_proj_z",
        "delta_beta": "model.layers.{}.linear_attn.in_proj_b",
        "delta_decay": "model.layers.{}.linear_attn.in_proj_a",
    },
)
QWEN3_5 = QWEN3_5_TEXT.in_wrapper("qwen3_5", TOWERS)

QWEN3_5_MOE_TEXT = Family(
    model_type="qwen3_5_moe_text",
    defaults={
        **QWEN3_5_TEXT.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    config=lambda settings: {
        **hybrid_config(settings),
        "experts": qwen_experts(settings, renormalise=True, stacked=True, **shared_expert(settings)),
    },
    weights={**QWEN3_5_TEXT.weights, **STACKED_EXPERTS, **_SHARED_EXPERT},
)
QWEN3_5_MOE = QWEN3_5_MOE_TEXT.in_wrapper("qwen3_5_moe", TOWERS)

QWEN3_NEXT = replace(
    QWEN3_5_MOE_TEXT,
    model_type="qwen3_next",
    defaults={
        **QWEN3_5_MOE_TEXT.defaults,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    },
    config=lambda settings: {
        **hybrid_config(settings, interleaved=True),
        "experts": experts_by_block(settings, **shared_expert(settings)),
    },
    weights={
        **QWEN3_MOE.weights,
        **_DELTA_NET,
        **_SHARED_EXPERT,
        "delta_qkv": "model.layers.{}.linear_attn.in_proj_qkvz",
        "delta_rates": "model.layers.{}.linear_attn.in_proj_ba",
    },
)
