"""GPT-2: learned positions, LayerNorm, and linear weights that are stored transposed."""

from litlora.families.family import Family

GPT2 = Family(
    model_type="gpt2",
    defaults={
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.1),
    },
    keys={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    config=lambda settings: {
        "ropes": (None,) * settings["num_hidden_layers"],
        "learned_positions": True,
        "norm": "layer",
        "qkv_layout": "stacked",
        "gated_mlp": False,
        "score_scale": None if settings["scale_attn_weights"] else 1.0,
        "scores_shrink_with_depth": settings["scale_attn_by_inverse_layer_idx"],
        **dict.fromkeys(("qkv_bias", "projection_bias", "mlp_bias"), True),
    },
    weights={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "attention_norm": "transformer.h.{}.ln_1",
        "qkv": "transformer.h.{}.attn.c_attn",
        "projection": "transformer.h.{}.attn.c_proj",
        "mlp_norm": "transformer.h.{}.ln_2",
        "up": "transformer.h.{}.mlp.c_fc",
        "down": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    optional_prefix="transformer.",
    transposed=True,
)
