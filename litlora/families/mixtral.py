"""Mixtral: Mistral with a mixture of experts in every block."""

from typing import Any

from litlora.families.family import Family
from litlora.families.mistral import MISTRAL
from litlora.families.settings import Settings
from litlora.model.config import ExpertsConfig


def _config(settings: Settings) -> dict[str, Any]:
    experts = ExpertsConfig(
        settings["num_local_experts"], settings["num_experts_per_tok"], settings["intermediate_size"]
    )
    return {"window": settings["sliding_window"], "experts": experts}


MIXTRAL = Family(
    model_type="mixtral",
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    keys={"num_local_experts": "num_experts"},
    config=_config,
    weights={
        **MISTRAL.weights,
        "router": "model.layers.{}.block_sparse_moe.gate",
        "expert_gate": "model.layers.{}.block_sparse_moe.experts.{}.w1",
        "expert_up": "model.layers.{}.block_sparse_moe.experts.{}.w3",
        "expert_down": "model.layers.{}.block_sparse_moe.experts.{}.w2",
    },
)
