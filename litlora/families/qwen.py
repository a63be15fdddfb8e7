"""Qwen2 and 2.5, with biases on q, k and v, and Qwen3, with a norm on each head of q and k."""

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.settings import Settings, attention_biases, windows


def _windows(settings: Settings) -> tuple[int | None, ...]:
    window = settings["sliding_window"] if settings["use_sliding_window"] else None
    return windows({**settings, "sliding_window": window}, lambda index: index >= settings["max_window_layers"])


QWEN2 = Family(
    model_type="qwen2",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    config=lambda settings: {"window": _windows(settings), "qkv_bias": True},
    weights=LLAMA.weights,
)

QWEN3 = Family(
    model_type="qwen3",
    defaults={**QWEN2.defaults, "head_dim": 128},
    config=lambda settings: {"window": _windows(settings), "qk_norm": "each_head", **attention_biases(settings)},
    weights={
        **LLAMA.weights,
        "query_norm": "model.layers.{}.self_attn.q_norm",
        "key_norm": "model.layers.{}.self_attn.k_norm",
    },
)
