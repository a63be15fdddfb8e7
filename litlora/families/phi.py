"""Phi-1 and 2, with attention and MLP side by side, and Phi-3 and 4, which are Llama with fused projections."""

from litlora.families.family import Family
from litlora.families.llama import LLAMA

PHI = Family(
    model_type="phi",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 51200,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "qk_layernorm": False,
    },
    keys={"rms_norm_eps": "layer_norm_eps"},
    config=lambda settings: {
        "norm": "layer",
        "parallel": True,
        "shared_norm": True,
        "qk_norm": "each_head" if settings["qk_layernorm"] else None,
        "gated_mlp": False,
        **dict.fromkeys(("qkv_bias", "projection_bias", "mlp_bias", "head_bias"), True),
    },
    weights={
        **LLAMA.weights,
        "query_norm": "model.layers.{}.self_attn.q_layernorm",
        "key_norm": "model.layers.{}.self_attn.k_layernorm",
        "projection": "model.layers.{}.self_attn.dense",
        "up": "model.layers.{}.mlp.fc1",
        "down": "model.layers.{}.mlp.fc2",
        "norm": "model.final_layernorm",
    },
)

PHI3 = Family(
    model_type="phi3",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 32064,
        "pad_token_id": 32000,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "rope_type_aliases": {"su": "longrope", "yarn": "longrope"},
        "sliding_window": None,
    },
    config=lambda settings: {
        "window": settings["sliding_window"],
        "qkv_layout": "stacked",
        "fused_gate_up": True,
    },
    weights={
        **LLAMA.weights,
        "qkv": "model.layers.{}.self_attn.qkv_proj",
        "gate_up": "model.layers.{}.mlp.gate_up_proj",
    },
)
