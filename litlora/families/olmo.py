"""OLMo 2: Llama with its norms after each branch, and one norm over all heads of q and of k. OLMo 3 adds windows."""

from dataclasses import replace
from typing import Any

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.settings import FULL, SLIDING, Settings, attention_biases, rope_of_kind, sliding_layers

OLMO2 = Family(
    model_type="olmo2",
    defaults={**LLAMA.defaults, "vocab_size": 50304, "pad_token_id": 1, "rms_norm_eps": 1e-5},
    config=lambda settings: {
        "norms_before": False,
        "norms_after": True,
        "qk_norm": "all_heads",
        **attention_biases(settings),
    },
    weights={
        **LLAMA.weights,
        "query_norm": "model.layers.{}.self_attn.q_norm",
        "key_norm": "model.layers.{}.self_attn.k_norm",
        "projection_norm": "model.layers.{}.post_attention_layernorm",
        "down_norm": "model.layers.{}.post_feedforward_layernorm",
    },
)


def _olmo3(settings: Settings) -> dict[str, Any]:
    by_kind = settings.get("rope_parameters") or {}
    if not by_kind.keys() & {FULL, SLIDING}:  # As the first releases of Transformers 5 saved them
        by_kind = {FULL: by_kind}
    full = (by_kind.get(FULL) or {}) | (settings.get("rope_scaling") or {})
    # Transformers gives a top-level `rope_theta` and `rope_scaling` to the global blocks alone.
    local = {"rope_theta": _OLMO3_THETA} | (by_kind.get(SLIDING) or {})
    sliding = sliding_layers(settings, lambda index: (index + 1) % 4 != 0)
    return OLMO2.config(settings) | {
        "window": tuple(settings["sliding_window"] if slides else None for slides in sliding),
        "rope": tuple(rope_of_kind(settings, local if slides else full) for slides in sliding),
    }


_OLMO3_THETA = 5e5

OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    defaults={**OLMO2.defaults, "rope_theta": _OLMO3_THETA, "sliding_window": 4096},
    config=_olmo3,
)
