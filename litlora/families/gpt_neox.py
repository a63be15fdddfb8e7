"""GPT-NeoX and Pythia: attention and MLP side by side, and q, k and v interleaved by head."""

from litlora.families.family import Family
from litlora.families.settings import attention_biases

GPT_NEOX = Family(
    model_type="gpt_neox",
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_act": "gelu",
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
        "partial_rotary_factor": 0.25,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "use_parallel_residual": True,
    },
    keys={"rms_norm_eps": "layer_norm_eps", "rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    unread_keys=("num_key_value_heads", "head_dim"),
    config=lambda settings: {
        "norm": "layer",
        "parallel": settings["use_parallel_residual"],
        "qkv_layout": "interleaved",
        "gated_mlp": False,
        "mlp_bias": True,
        **attention_biases(settings),
    },
    weights={
        "embedding": "gpt_neox.embed_in",
        "attention_norm": "gpt_neox.layers.{}.input_layernorm",
        "qkv": "gpt_neox.layers.{}.attention.query_key_value",
        "projection": "gpt_neox.layers.{}.attention.dense",
        "mlp_norm": "gpt_neox.layers.{}.post_attention_layernorm",
        "up": "gpt_neox.layers.{}.mlp.dense_h_to_4h",
        "down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
    },
    loaded_as={"embed_out": "lm_head"},
    has_padding_row=False,
)
