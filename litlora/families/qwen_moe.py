"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all blocks."""

from typing import Any

from litlora.families.family import Family
from litlora.families.qwen import QWEN2, QWEN3
from litlora.families.settings import Settings, attention_biases
from litlora.model.config import ExpertsConfig


def qwen_experts(settings: Settings, **own: Any) -> ExpertsConfig:
    fields: dict[str, Any] = {"renormalise": settings.get("norm_topk_prob")} | own
    sizes = settings["num_experts"], settings["num_experts_per_tok"], settings["moe_intermediate_size"]
    return ExpertsConfig(*sizes, **fields)


def experts_by_block(settings: Settings, **own: Any) -> tuple[ExpertsConfig | None, ...]:
    dense, step = settings.get("mlp_only_layers") or (), settings["decoder_sparse_step"]
    return tuple(
        qwen_experts(settings, **own) if settings["num_experts"] and i not in dense and (i + 1) % step == 0 else None
        for i in range(settings["num_hidden_layers"])
    )


def _config(settings: Settings) -> dict[str, Any]:
    return {
        "window": settings["sliding_window"] if settings["use_sliding_window"] else None,
        "qk_norm": "each_head",
        "experts": experts_by_block(settings),
        **attention_biases(settings),
    }


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    defaults={
        **QWEN2.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
    keys={"num_experts": "num_local_experts"},
    config=_config,
    weights={
        **QWEN3.weights,
        "router": "model.layers.{}.mlp.gate",
        "expert_gate": "model.layers.{}.mlp.experts.{}.gate_proj",
        "expert_up": "model.layers.{}.mlp.experts.{}.up_proj",
        "expert_down": "model.layers.{}.mlp.experts.{}.down_proj",
    },
)

STACKED_EXPERTS = {
    "router": "model.layers.{}.mlp.gate",
    "expert_gate_up": "model.layers.{}.mlp.experts.{}.gate_up_proj",
    "expert_down": "model.layers.{}.mlp.experts.{}.down_proj",
}
