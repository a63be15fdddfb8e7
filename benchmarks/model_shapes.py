"""The config values that set the size of each recipe's model, so that recipes can be planned without the hub.

They are model-written, and the tests hold each row to the model's published parameter count. Values that change no
size, such as RoPE's, are left at Transformers' defaults, so these are not configs to load real weights with.
"""

import json
from pathlib import Path
from typing import Any

_TIED = {"tie_word_embeddings": True}
_WIDE_HEADS, _QWEN3 = {"head_dim": 256}, {"head_dim": 128}
_GEMMA2, _GEMMA3 = _WIDE_HEADS | {"sliding_window": 4096}, _WIDE_HEADS | {"sliding_window": 1024}
_PYTHIA, _FULL_ATTENTION = {"rotary_pct": 0.25}, {"sliding_window": None}
_VALUE_HEADS = {"linear_num_value_heads": 48}
_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
_MXFP4, _FP8 = ({"quantization_config": {"quant_method": method}} for method in ("mxfp4", "fp8"))

# fmt: off
# model_type, vocabulary, width, MLP width, blocks, heads, key-value heads, context, other keys, parameters
MODELS: dict[str, tuple[Any, ...]] = {
    "openai-community/gpt2": ("gpt2", 50257, 768, None, 12, 12, None, 1024, {}, 124_439_808),
    "EleutherAI/pythia-160m": ("gpt_neox", 50304, 768, 3072, 12, 12, None, 2048, _PYTHIA, 162_322_944),
    "EleutherAI/pythia-1.4b": ("gpt_neox", 50304, 2048, 8192, 24, 16, None, 2048, _PYTHIA, 1_414_647_808),
    "EleutherAI/pythia-6.9b": ("gpt_neox", 50432, 4096, 16384, 32, 32, None, 2048, _PYTHIA, 6_857_302_016),
    "tiiuae/falcon-7b": ("falcon", 65024, 4544, None, 32, 71, None, 2048, {}, 6_921_720_704),
    "tiiuae/falcon-40b":
        ("falcon", 65024, 8192, None, 60, 128, None, 2048, {"new_decoder_architecture": True, "num_kv_heads": 8},
         41_303_293_952),
    "microsoft/phi-2": ("phi", 51200, 2560, 10240, 32, 32, 32, 2048, {"partial_rotary_factor": 0.4}, 2_779_683_840),
    "microsoft/Phi-3-mini-4k-instruct":
        ("phi3", 32064, 3072, 8192, 32, 32, 32, 4096, {"sliding_window": 2047}, 3_821_079_552),
    "microsoft/Phi-4-mini-instruct":
        ("phi3", 200064, 3072, 8192, 32, 24, 8, 131072, _TIED | {"partial_rotary_factor": 0.75}, 3_836_021_760),
    "microsoft/phi-4": ("phi3", 100352, 5120, 17920, 40, 40, 10, 16384, {}, 14_659_507_200),
    "google/gemma-2b": ("gemma", 256000, 2048, 16384, 18, 8, 1, 8192, _WIDE_HEADS, 2_506_172_416),
    "google/gemma-7b": ("gemma", 256000, 3072, 24576, 28, 16, 16, 8192, _WIDE_HEADS, 8_537_680_896),
    "google/gemma-2-2b-it": ("gemma2", 256000, 2304, 9216, 26, 8, 4, 8192, _GEMMA2, 2_614_341_888),
    "google/gemma-2-9b-it": ("gemma2", 256000, 3584, 14336, 42, 16, 8, 8192, _GEMMA2, 9_241_705_984),
    "google/gemma-3-1b-it":
        ("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, _GEMMA3 | {"sliding_window": 512}, 999_885_952),
    # The text models of these two multimodal checkpoints
    "google/gemma-3-4b-it": ("gemma3_text", 262208, 2560, 10240, 34, 8, 4, 131072, _GEMMA3, 3_880_263_168),
    "google/gemma-3-12b-it": ("gemma3_text", 262208, 3840, 15360, 48, 16, 8, 131072, _GEMMA3, 11_766_034_176),
    "TinyLlama/TinyLlama-1.1B-Chat-v1.0": ("llama", 32000, 2048, 5632, 22, 32, 4, 2048, {}, 1_100_048_384),
    "meta-llama/Llama-2-7b-hf": ("llama", 32000, 4096, 11008, 32, 32, 32, 4096, {}, 6_738_415_616),
    "meta-llama/Llama-2-70b-hf": ("llama", 32000, 8192, 28672, 80, 64, 8, 4096, {}, 68_976_648_192),
    "meta-llama/Meta-Llama-3-8B-Instruct": ("llama", 128256, 4096, 14336, 32, 32, 8, 8192, {}, 8_030_261_248),
    "meta-llama/Meta-Llama-3-70B-Instruct": ("llama", 128256, 8192, 28672, 80, 64, 8, 8192, {}, 70_553_706_496),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", 128256, 4096, 14336, 32, 32, 8, 131072, {}, 8_030_261_248),
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", 128256, 2048, 8192, 16, 32, 8, 131072, _TIED, 1_235_814_400),
    "meta-llama/Llama-3.2-3B-Instruct": ("llama", 128256, 3072, 8192, 28, 24, 8, 131072, _TIED, 3_212_749_824),
    "mistralai/Mistral-7B-Instruct-v0.3":
        ("mistral", 32768, 4096, 14336, 32, 32, 8, 32768, _FULL_ATTENTION, 7_248_023_552),
    "mistralai/Mixtral-8x7B-Instruct-v0.1":
        ("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, {"num_local_experts": 8, "num_experts_per_tok": 2},
         46_702_792_704),
    "allenai/OLMo-2-1124-7B-Instruct": ("olmo2", 100352, 4096, 11008, 32, 32, 32, 4096, {}, 7_298_617_344),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 151936, 1536, 8960, 28, 12, 2, 32768, _TIED, 1_543_714_304),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 152064, 3584, 18944, 28, 28, 4, 32768, {}, 7_615_616_512),
    "Qwen/Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 40960, _QWEN3 | _TIED, 596_049_920),
    "Qwen/Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 40960, _QWEN3 | _TIED, 4_022_468_096),
    "Qwen/Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 40960, _QWEN3, 8_190_735_360),
    "Qwen/Qwen3-32B": ("qwen3", 151936, 5120, 25600, 64, 64, 8, 40960, _QWEN3, 32_762_123_264),
    "Qwen/Qwen3-30B-A3B":
        ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960,
         _QWEN3 | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}, 30_532_122_624),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49152, 576, 1536, 30, 9, 3, 8192, _TIED, 134_515_008),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("llama", 49152, 2048, 8192, 24, 32, 32, 8192, _TIED, 1_711_376_384),
    "HuggingFaceTB/SmolLM3-3B": ("smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, _TIED, 3_075_098_624),
    # From here on, the count is that of the text model which Transformers builds from the row.
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 262144, {}, 8_953_803_264),
    "Qwen/Qwen3.5-27B": ("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, 262144, _VALUE_HEADS, 26_895_998_464),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, 262144, {}, 34_660_610_688),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": ("qwen3_next", 151936, 2048, 5120, 48, 16, 2, 262144, {}, 79_674_391_296),
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 262144, _QWEN3, 8_190_735_360),
    "google/gemma-4-E4B-it":
        ("gemma4_text", 262144, 2560, 10240, 42, 8, 2, 131072, {"num_kv_shared_layers": 18}, 7_463_013_418),
    "google/gemma-4-26B-A4B-it":
        ("gemma4_text", 262144, 2816, 2112, 30, 16, 8, 262144,
         _GEMMA4 | {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
                    "moe_intermediate_size": 704}, 25_233_141_790),
    "google/gemma-4-31B-it":
        ("gemma4_text", 262144, 5376, 21504, 60, 32, 16, 262144, _GEMMA4 | {"num_global_key_value_heads": 4},
         30_697_345_340),
    "openai/gpt-oss-20b":
        ("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, _MXFP4 | {"num_local_experts": 32}, 20_914_757_184),
    "openai/gpt-oss-120b": ("gpt_oss", 201088, 2880, 2880, 36, 64, 8, 131072, _MXFP4, 116_829_156_672),
    "mistralai/Ministral-3-8B-Instruct-2512":
        ("ministral3", 131072, 4096, 14336, 34, 32, 8, 262144, _FP8, 8_489_553_920),
    "allenai/Olmo-3-7B-Instruct": ("olmo3", 100278, 4096, 11008, 32, 32, 32, 65536, {}, 7_298_011_136),
    "ibm-granite/granite-3.3-8b-instruct": ("granite", 49159, 4096, 12800, 40, 32, 8, 131072, _TIED, 8_170_864_640),
    "LiquidAI/LFM2-1.2B":
        ("lfm2", 65536, 2048, 12288, 16, 32, 8, 128000, {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}, 1_170_340_608),
    "LiquidAI/LFM3-1.7B": ("lfm3", 128000, 2048, 7680, 24, 16, 4, 128000, {}, 1_728_801_536),
    "meta-models/Muse-Glimmer-30B": ("muse_glimmer", *[None] * 7, {}, 27_854_780_928),  # Transformers' defaults
}
# fmt: on
_KEYS = (
    "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "max_position_embeddings"
)
_GPT2_KEYS = "model_type vocab_size n_embd n_inner n_layer n_head - n_positions"


def config_of(model: str) -> dict[str, Any]:
    *values, others, _ = MODELS[model]
    keys = (_GPT2_KEYS if values[0] == "gpt2" else _KEYS).split()
    return {key: value for key, value in zip(keys, values, strict=True) if value is not None} | others


def write_config(model: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(model)))
    return folder
