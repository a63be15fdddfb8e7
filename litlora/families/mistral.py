"""Mistral: Llama with an optional sliding window on every block."""

from typing import Any

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.settings import Settings, Unsupported


def _config(settings: Settings) -> dict[str, Any]:
    if "layer_types" in settings:  # Transformers loads such a folder as another architecture, Ministral.
        raise Unsupported("layer_types in a Mistral model")
    return {"window": settings["sliding_window"]}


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
