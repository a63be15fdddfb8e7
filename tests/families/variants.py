"""One row per family and variant: the `model_type`, and the settings of a tiny random model."""

import json

from safetensors.torch import load_file, save_file

from litlora.families import FAMILIES
from tests import tiny


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 25}  # Some of the examples are longer, and some shorter.
PAIR_FACTORS = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.0, 3.0, 5.0, 8.0]}
WINDOW, TIED, UNTIED = {"sliding_window": 7}, {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
GEMMA2 = WINDOW | {"query_pre_attn_scalar": 3, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
GEMMA3 = WINDOW | {
    "query_pre_attn_scalar": 3,
    "sliding_window_pattern": 3,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
GROUPED_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 10}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    **rope("default", partial_rotary_factor=0.5),
}
QWEN4 = HYBRID | {"hc_count": 3, "hc_lowrank": 5, "indexer_budget": 136, "indexer_compress_ratio": 4}
QWEN4 |= {"indexer_head_dim": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1}  # The longest example just fits.
NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 12, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"split_ngram_parts": 3, "eos_token_id": 69}  # The examples' shared prefix has that token.
GEMMA4 = WINDOW | {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "pad_token_id": 0,
    "final_logit_softcapping": 2.0,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
GEMMA4_SMALL = GEMMA4 | {  # As E2B and E4B
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 263,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12}
MINISTRAL3 = rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5, **SHORT)
LFM3 = WINDOW | {"num_hidden_layers": 4, "layer_types": ["conv", "sliding_attention", "full_attention", "conv"]}

VARIANTS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", TIED),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama in several files": ("llama", {"max_shard_size": "20KB"}),
    "llama linear": ("llama", rope("linear", factor=3.0)),
    "llama dynamic": ("llama", rope("dynamic", factor=3.0) | {"max_position_embeddings": 25}),
    "llama llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **SHORT)),
    "llama yarn": ("llama", rope("yarn", factor=4.0, **SHORT)),
    "llama yarn untruncated": (
        "llama",
        rope("yarn", factor=4.0, truncate=False, beta_fast=3.0, beta_slow=0.1, **SHORT),
    ),
    "llama yarn mscale": ("llama", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=0.5, **SHORT)),
    "llama yarn attention factor": ("llama", rope("yarn", factor=4.0, attention_factor=0.8, **SHORT)),
    "llama longrope": ("llama", rope("longrope", **PAIR_FACTORS, **SHORT)),
    "llama proportional": ("llama", rope("proportional", factor=2.0, partial_rotary_factor=0.5)),
    "mistral": ("mistral", WINDOW),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2 with an unused window": ("qwen2", WINDOW | {"max_window_layers": 0}),
    "qwen3": ("qwen3", TIED),
    "qwen3 window": ("qwen3", WINDOW | {"use_sliding_window": True, "max_window_layers": 2}),
    "gpt2": ("gpt2", {}),
    "gpt2 scaled by depth": ("gpt2", UNTIED | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 43}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    "gpt_neox": ("gpt_neox", rope("default", partial_rotary_factor=0.5)),
    "gpt_neox sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "gpt_neox yarn": (
        "gpt_neox",
        rope("yarn", factor=4.0, partial_rotary_factor=0.75, **SHORT) | {"hidden_act": "gelu_fast"},
    ),
    "falcon": ("falcon", {}),
    "falcon grouped": ("falcon", GROUPED_FALCON | UNTIED),
    "falcon grouped with one norm": ("falcon", GROUPED_FALCON | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 43}),
    "falcon by head": ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    "phi": ("phi", {}),
    "phi normed and tied": (
        "phi",
        TIED
        | rope("dynamic", factor=3.0, partial_rotary_factor=0.75)
        | {"qk_layernorm": True, "max_position_embeddings": 25},
    ),
    "phi3": ("phi3", WINDOW),
    "phi3 longrope": (
        "phi3",
        TIED | SHORT | rope("longrope", partial_rotary_factor=0.75, **{k: v[1:] for k, v in PAIR_FACTORS.items()}),
    ),
    "gemma": ("gemma", {"num_key_value_heads": 1}),
    "gemma2": ("gemma2", GEMMA2),
    "gemma2 uncapped": (
        "gemma2",
        UNTIED | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    ),
    "gemma3_text": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3", GEMMA3),
    "gemma3 untied": ("gemma3", GEMMA3 | UNTIED),
    "olmo2": ("olmo2", {}),
    "olmo2 biases": ("olmo2", TIED | {"attention_bias": True}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3 window": ("smollm3", WINDOW | {"no_rope_layers": [0, 1, 1], "use_sliding_window": True, "mlp_bias": True}),
    "mixtral": ("mixtral", EXPERTS | WINDOW | {"intermediate_size": 44}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe sparse step": ("qwen3_moe", EXPERTS | WINDOW | {"decoder_sparse_step": 2, "use_sliding_window": True}),
    "qwen3_5": ("qwen3_5", HYBRID),
    "qwen3_5_text": ("qwen3_5_text", HYBRID | TIED | {"attention_bias": True, "linear_conv_kernel_dim": 2}),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID | SHARED_EXPERT),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT | TIED),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED_EXPERT | {"mlp_only_layers": [1]}),
    "qwen4": ("qwen4", QWEN4),
    "qwen4_text": ("qwen4_text", QWEN4 | TIED | {"output_gate_type": "sigmoid"}),
    "qwen4_moe": ("qwen4_moe", QWEN4 | SHARED_EXPERT | NGRAMS),
    "qwen4_moe_text": ("qwen4_moe_text", QWEN4 | SHARED_EXPERT | {"norm_topk_prob": False}),
    "qwen4_exp": ("qwen4_exp", QWEN4 | SHARED_EXPERT),
    "qwen4_exp_text": ("qwen4_exp_text", QWEN4 | SHARED_EXPERT | NGRAMS | {"ple_layer_ids": [3], "ngram_size": 4}),
    "qwen3_vl": ("qwen3_vl", TIED | rope("default", mrope_section=[2, 1, 1], mrope_interleaved=True)),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "gemma4": ("gemma4", GEMMA4_SMALL),
    "gemma4_text": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified", GEMMA4 | KEYS_AS_VALUES),
    "gemma4_unified_text": ("gemma4_unified_text", GEMMA4 | UNTIED | {"attention_bias": True}),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS | WINDOW | rope("yarn", factor=4.0, truncate=False, **SHORT) | {"intermediate_size": 12},
    ),
    "ministral3": ("ministral3", MINISTRAL3 | WINDOW),
    "mistral3": ("mistral3", MINISTRAL3 | {"text_type": "ministral3"}),
    "mistral3 small": ("mistral3", UNTIED | {"text_type": "mistral", "sliding_window": None}),
    "olmo3": (
        "olmo3",
        WINDOW
        | {
            "num_hidden_layers": 4,
            "rope_parameters": {
                "full_attention": rope("yarn", factor=4.0, **SHORT)["rope_parameters"],
                "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
            },
        },
    ),
    "granite": (
        "granite",
        TIED
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.6, "residual_multiplier": 0.4, "logits_scaling": 2.5},
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 12, "block_ffn_dim_multiplier": 1.5}),
    "lfm2 biases": ("lfm2", UNTIED | {"full_attn_idxs": [2], "conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm3": ("lfm3", LFM3),
    "lfm3 plain": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    "muse_glimmer": (
        "muse_glimmer",
        WINDOW | {"post_norm_eps": 0.1, "final_logit_softcapping": 2.0, "output_multiplier": 0.7},
    ),
}
# These run no code that another family does not, and differ only in their tables.
_TWINS = {"qwen3_5_text", "qwen3_5_moe_text", "gemma4_unified_text", "ministral3", "qwen4_text", "qwen4"}
_TWINS |= {"qwen4_moe_text", "qwen4_exp", "qwen4_exp_text", "qwen3_vl", "olmo3"}
DECODERS = [name for name in FAMILIES if name not in _TWINS]  # For the tests that are too slow for every family


def write_variant(name, folder):
    model_type, settings = VARIANTS[name]
    return tiny.write_checkpoint(folder, model_type, **json.loads(json.dumps(settings)))  # Transformers edits them.


def spell_as_transformers_4(folder):
    """Also as the first files of a family were written, where that differs."""
    stored = json.loads((folder / "config.json").read_text())
    config, model_type = stored.get("text_config", stored), stored["model_type"]
    if model_type.startswith("gemma4"):
        sizes = next(iter(config.pop("per_layer_config").values()))
        config |= {"global_head_dim": sizes["head_dim"], "num_global_key_value_heads": sizes.get("num_key_value_heads")}
    if model_type.startswith(("gemma4", "lfm3", "qwen4")):  # They came after Transformers 4.
        (folder / "config.json").write_text(json.dumps(stored))
        return folder
    scaling = config.pop("rope_parameters", None)
    if "linear_attention" in config.pop("layer_types", ()):
        config["full_attention_interval"] = 2
    if model_type == "olmo3":
        scaling = scaling["full_attention"]
    if model_type == "lfm2":
        config["block_ff_dim"], config["tie_embedding"] = map(config.pop, ("intermediate_size", "tie_word_embeddings"))
    if model_type.startswith("gemma3"):
        config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"], scaling = config.pop("_sliding_window_pattern"), scaling["full_attention"]
    if scaling:
        neox = (
            {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"} if model_type == "gpt_neox" else {}
        )
        kind = scaling.pop("rope_type")
        for key in ("rope_theta",) if kind == "proportional" else ("rope_theta", "partial_rotary_factor"):
            if key in scaling:
                config[neox.get(key, key)] = scaling.pop(key)
        config["rope_scaling"] = (
            None if kind == "default" else scaling | {"type": "su" if model_type == "phi3" else kind}
        )
    if model_type == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    if model_type == "gemma":
        config["hidden_act"] = "gelu"
    if model_type == "gpt2":
        tensors = {
            name.removeprefix("transformer."): t.clone() for name, t in load_file(folder / "model.safetensors").items()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(stored))
    return folder
