"""GPT-2: learned positions, LayerNorm, and linear weights that are stored transposed."""

from litlora.families.family import Family
from litlora.families.settings import Settings


def _score_scales(settings: Settings) -> tuple[float, ...]:
    scale = (settings["num_attention_heads"] / settings["hidden_size"]) ** 0.5 if settings["scale_attn_weights"] else 1
    by_depth = settings["scale_attn_by_inverse_layer_idx"]
    return tuple(scale / (index + 1 if by_depth else 1) for index in range(settings["num_hidden_layers"]))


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
    unread_keys=("intermediate_size", "num_key_value_heads", "head_dim"),
    config=lambda settings: {
        "rope": None,
        "learned_positions": True,
        "context_limit": f"has learned only {settings['max_position_embeddings']} positions",
        "norm": "layer",
        "qkv_layout": "stacked",
        "gated_mlp": False,
        "score_scale": _score_scales(settings),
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
    has_padding_row=False,
    scales_residual_init=True,
)
