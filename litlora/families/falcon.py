"""Falcon. Its three layouts of q, k and v are one interleaving, by one group, several, or one per head."""

from typing import Any

from litlora.families.family import Family
from litlora.families.settings import Settings, Unsupported


def _config(settings: Settings) -> dict[str, Any]:
    heads, grouped = settings["num_attention_heads"], settings["new_decoder_architecture"]
    parallel, norms = settings["parallel_attn"], settings.get("num_ln_in_parallel_attn") or (2 if grouped else 1)
    if settings.get("alibi"):
        raise Unsupported("alibi")
    if grouped and not parallel:
        raise Unsupported("new_decoder_architecture without parallel_attn")
    if parallel and norms not in ((1, 2) if grouped else (1,)):
        raise Unsupported(f"num_ln_in_parallel_attn {norms}")
    return {
        "kv_heads": (settings.get("num_kv_heads") or heads) if grouped else 1 if settings["multi_query"] else heads,
        "norm": "layer",
        "parallel": parallel,
        "shared_norm": parallel and norms == 1,
        "qkv_layout": "interleaved",
        "gated_mlp": False,
        **dict.fromkeys(("qkv_bias", "projection_bias", "mlp_bias"), settings["bias"]),
    }


_PARALLEL_NORMS = {"attention_norm": "transformer.h.{}.ln_attn", "mlp_norm": "transformer.h.{}.ln_mlp"}

FALCON = Family(
    model_type="falcon",
    defaults={
        "vocab_size": 65024,
        "hidden_size": 4544,
        "intermediate_size": None,
        "num_hidden_layers": 32,
        "num_attention_heads": 71,
        "activation": "gelu",
        "max_position_embeddings": 2048,
        "layer_norm_epsilon": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
        "new_decoder_architecture": False,
        "multi_query": True,
        "parallel_attn": True,
        "bias": False,
    },
    keys={
        "hidden_size": "n_embed",
        "intermediate_size": "ffn_hidden_size",
        "hidden_act": "activation",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    unread_keys=("intermediate_size", "head_dim"),
    config=_config,
    weights={
        "embedding": "transformer.word_embeddings",
        "attention_norm": "transformer.h.{}.input_layernorm",
        "qkv": "transformer.h.{}.self_attention.query_key_value",
        "projection": "transformer.h.{}.self_attention.dense",
        "mlp_norm": "transformer.h.{}.post_attention_layernorm",
        "up": "transformer.h.{}.mlp.dense_h_to_4h",
        "down": "transformer.h.{}.mlp.dense_4h_to_h",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    other_weights=lambda config: _PARALLEL_NORMS if config.parallel and not config.shared_norm else {},
    has_padding_row=False,
)
