"""Qwen4: Qwen3.5 with several residual streams, and beside experts with hashed n-gram embeddings.

Its indexer, which picks each query's keys, keeps all of them in a text of up to about `indexer_budget` tokens. It is
left out, and texts end there.
"""

from dataclasses import replace
from typing import Any

from litlora.families.family import Family
from litlora.families.qwen_hybrid import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT, TOWERS, hybrid_config, shared_expert
from litlora.families.qwen_moe import qwen_experts
from litlora.families.settings import FULL, Settings, Unsupported, rope_config
from litlora.model.config import NGramsConfig


def _config(settings: Settings) -> dict[str, Any]:
    rope = rope_config(settings, partial=True)
    if rope.kind == "dynamic":
        raise Unsupported("the RoPE type 'dynamic' beside an indexer")
    if settings["hc_count"] < 2:
        raise ValueError(f"hc_count {settings['hc_count']}")
    own = hybrid_config(settings, (FULL, "indexed_attention", "qwen_sparse_attention"), ("silu", "sigmoid"))
    own |= {"rope": rope, "streams": settings["hc_count"], "stream_rank": settings["hc_lowrank"]}
    budget, group = settings.get("indexer_budget") or 2048, settings.get("indexer_compress_ratio") or 4
    longest = budget + group - 1  # With a group of keys that is not yet full
    if longest < settings["max_position_embeddings"]:
        own |= {
            "context": longest,
            "context_limit": f"needs sparse attention past {longest} tokens, which litlora lacks",
        }
    return own


def _with_experts(settings: Settings) -> dict[str, Any]:
    experts = qwen_experts(settings, stacked=True, **shared_expert(settings))
    return _config(settings) | {"experts": experts, "ngrams": _ngrams(settings)}


def _ngrams(settings: Settings) -> tuple[NGramsConfig | None, ...] | None:
    chosen, numbers = settings.get("ple_layer_ids"), range(1, settings["num_hidden_layers"] + 1)
    if not chosen:
        return None
    end = settings["eos_token_id"]
    if not set(chosen) <= set(numbers) or end is None:
        raise ValueError(f"ple_layer_ids {chosen} with eos_token_id {end}")
    ngrams = NGramsConfig(
        width=settings.get("ple_embed_dim") or settings["hidden_size"],
        longest=settings["ngram_size"],
        heads=(settings["ngram_size"] - 1) * settings["heads_per_ngram"],
        least_rows=settings["ngram_vocab_size_base"],
        rows_multiple=settings["make_ngram_vocab_size_divisible_by"],
        seed=settings["seed"],
        end_token=end[0] if isinstance(end, list) else end,
        taps=settings["ple_conv_kernel_size"],
    )
    return tuple(ngrams if number in chosen else None for number in numbers)


def _streams(norm: str, branch: str, module: str) -> dict[str, str]:
    return {
        f"{norm}.norm": f"{module}.hc_norm",
        f"{branch}_streams_down": f"{module}.input_mix_weight_down",
        f"{branch}_streams_up": f"{module}.input_mix_weight_up",
        f"{branch}_streams_shares": f"{module}.block_inject_weight",
    }


_UNLOADED = ("indexer", "mtp")
_STREAMS = {
    **_streams("attention_norm", "mixer", "model.layers.{}.attn_hyper_connection"),
    **_streams("mlp_norm", "mlp", "model.layers.{}.mlp_hyper_connection"),
    **_streams("norm", "head", "model.hyper_connection_mixer"),
}

QWEN4_TEXT = Family(
    model_type="qwen4_text",
    defaults={
        **QWEN3_5_MOE_TEXT.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
    },
    config=_config,
    unloaded=_UNLOADED,
    weights={**QWEN3_5_TEXT.weights, **_STREAMS},
)
QWEN4 = QWEN4_TEXT.in_wrapper("qwen4", TOWERS)

QWEN4_MOE_TEXT = Family(
    model_type="qwen4_moe_text",
    defaults={
        **QWEN4_TEXT.defaults,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "eos_token_id": None,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20000000,
        "make_ngram_vocab_size_divisible_by": 128,
        "seed": 1234,
        "ple_conv_kernel_size": 4,
    },
    config=_with_experts,
    unloaded=_UNLOADED,
    weights={
        **QWEN3_5_MOE_TEXT.weights,
        **_STREAMS,
        "ngram_table": "model.layers.{1}.ple.ple_embedding.ngram_embedding",  # It lies outside our blocks.
        "ngram_factors": "model.layers.{}.ple.ple_embedding.layer_multipliers",
        "ngram_key": "model.layers.{}.ple.key_proj",
        "ngram_value": "model.layers.{}.ple.value_proj",
        "ngram_query_norm": "model.layers.{}.ple.norm_query",
        "ngram_key_norm": "model.layers.{}.ple.norm_key",
        "ngram_norm": "model.layers.{}.ple.norm_conv",
        "ngram_convolution": "model.layers.{}.ple.conv1d",
    },
)
QWEN4_MOE = QWEN4_MOE_TEXT.in_wrapper("qwen4_moe", TOWERS)

QWEN4_EXP_TEXT = replace(QWEN4_MOE_TEXT, model_type="qwen4_exp_text")
QWEN4_EXP = replace(QWEN4_MOE, model_type="qwen4_exp")
