"""The text model of Muse Glimmer: Gemma's four norms, gated attention, and no RoPE in its global blocks."""

from typing import Any

from litlora.families.family import Family
from litlora.families.gemma import GEMMA2
from litlora.families.llama import LLAMA
from litlora.families.settings import Settings, attention_biases, rope_config, windows


def _config(settings: Settings) -> dict[str, Any]:
    layers = settings["num_hidden_layers"]
    local = [(layers - 1 - index) % 4 != 0 for index in range(layers)]
    has_rope = settings.get("layer_rope_theta") or local  # Transformers reads only whether each is 0.
    return {
        "window": windows(settings, local.__getitem__),
        "rope": tuple(rope_config(settings) if has_rope[index] else None for index in range(layers)),
        "qk_norm": "weightless",
        "score_scale": settings["qk_scale_factor"] * settings["head_dim"] ** -0.5,
        "gate": "each_channel",
        "embedding_norm": True,
        "norm": "offset_rms",
        "final_norm": "rms",
        "norms_after": True,
        "norm_eps_after": settings["post_norm_eps"],
        "logit_scale": settings["output_multiplier"],
        "logit_cap": settings["final_logit_softcapping"],
        **attention_biases(settings),
    }


MUSE_GLIMMER = Family(
    model_type="muse_glimmer_text",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_activation": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "sliding_window": 2048,
        "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
        "final_logit_softcapping": 20.0,
    },
    keys=GEMMA2.keys,
    config=_config,
    weights={**GEMMA2.weights, "attention_gate": "model.layers.{}.self_attn.gate_proj"},
).in_wrapper("muse_glimmer", ("vision_tower", "vision_adapter", "vision_projection"))
