"""The text model of Qwen3-VL: Qwen3 or Qwen3-MoE. For text, its RoPE on three axes is the plain one."""

from dataclasses import replace
from typing import Any

from litlora.families.qwen import QWEN3
from litlora.families.qwen_moe import QWEN3_MOE, STACKED_EXPERTS, experts_by_block
from litlora.families.settings import Settings, attention_biases

_OWN_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


def _config(settings: Settings) -> dict[str, Any]:
    return {"qk_norm": "each_head", **attention_biases(settings)}


QWEN3_VL = QWEN3.in_wrapper("qwen3_vl", ("visual",), defaults={**QWEN3.defaults, **_OWN_DEFAULTS}, config=_config)

QWEN3_VL_MOE = replace(QWEN3_MOE, weights={**QWEN3.weights, **STACKED_EXPERTS}).in_wrapper(
    "qwen3_vl_moe",
    ("visual",),
    defaults={
        **QWEN3_MOE.defaults,
        **_OWN_DEFAULTS,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    },
    config=lambda settings: _config(settings) | {"experts": experts_by_block(settings, renormalise=True, stacked=True)},
)
