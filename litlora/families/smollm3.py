"""SmolLM3: Llama with no RoPE in some blocks."""

from typing import Any

from litlora.families.family import Family
from litlora.families.llama import LLAMA
from litlora.families.settings import Settings, rope_config, windows


def _config(settings: Settings) -> dict[str, Any]:
    blocks, interval = range(settings["num_hidden_layers"]), settings["no_rope_layer_interval"]
    # Despite the key's name, a 1 marks a block that has RoPE.
    has_rope = settings.get("no_rope_layers") or [(index + 1) % interval for index in blocks]
    return LLAMA.config(settings) | {
        "rope": tuple(rope_config(settings) if has_rope[index] else None for index in blocks),
        "window": windows(settings, lambda index: settings["use_sliding_window"] and not has_rope[index]),
    }


SMOLLM3 = Family(
    model_type="smollm3",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 128256,
        "pad_token_id": 128004,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
    },
    config=_config,
    weights=LLAMA.weights,
)
