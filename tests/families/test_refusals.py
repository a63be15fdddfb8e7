import json

import pytest

import litlora
from litlora import CheckpointError, OptionError
from litlora.checkpoint.folder import Checkpoint
from litlora.model.config import Dtypes, LoRAConfig


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function 'quick_gelu'"),
        ("gpt_neox", {"rope_scaling": {"type": "proportional"}}, "partial_rotary_factor 0.25"),
        ("falcon", {"alibi": True}, "alibi"),
        ("falcon", {"new_decoder_architecture": True, "parallel_attn": False}, "without parallel_attn"),
        ("falcon", {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn 2"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("smollm3", {"layer_types": ["chunked_attention"] * 36}, "layer type 'chunked_attention'"),
        ("mixtral", {"num_experts_per_tok": 9}, "9 experts for each token, out of 8"),
        ("gpt2", {"n_embd": 100}, "12 heads can't share a width of 100"),
        ("llama", {"num_key_value_heads": 5}, "can't share 5 key-value heads"),
        ("llama", {"num_hidden_layers": 0}, "layers 0"),
        ("llama", {"head_dim": 7}, "even head size, not 7"),
        ("llama", {"rms_norm_eps": None}, "epsilon None"),
        ("mistral", {"sliding_window": 0}, "sliding window 0"),
        ("llama", {"per_layer_config": {"1": {"num_key_value_heads": 2}}}, "per_layer_config"),
        ("qwen3_5", {"text_config": {"layer_types": ["mamba"] * 32}}, "layer type 'mamba'"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act 'gelu' with Gated DeltaNet"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate false"),
        ("qwen3", {"is_causal": False}, "is_causal false"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "32 value heads can't share 5 key heads"),
        ("qwen4_text", {"output_gate_type": "tanh"}, "output_gate_type 'tanh'"),
        ("qwen4_text", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic' beside an indexer"),
        ("qwen4_moe_text", {"ple_layer_ids": [4], "eos_token_id": 1}, "in a block without Gated DeltaNet"),
        ("qwen4_moe_text", {"ple_layer_ids": [1]}, "eos_token_id None"),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "all"}}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"05": {"intermediate_size": 8}}}, "intermediate_size in per_layer"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "leaves a layer type without keys"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input 9"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit 5.0"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "the text model 'mistral4'"),
        ("lfm2", {"conv_L_cache": 0}, "taps 0"),
    ],
)
def test_a_value_that_we_do_not_implement_is_refused_by_name(model_type, settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(tmp_path))


def test_a_length_past_the_learned_positions_is_refused(folders):
    with pytest.raises(OptionError, match=r"max_seq_length is 257.*only 256 positions"):
        litlora.inspect_data(folders["gpt2"], train={"max_seq_length": 257})


def test_a_length_that_needs_qwen4s_indexer_is_refused(folders):
    with pytest.raises(OptionError, match=r"max_seq_length is 140.*sparse attention past 139 tokens"):
        litlora.inspect_data(folders["qwen4"], train={"max_seq_length": 140})


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss"])
def test_a_float16_residual_stream_is_refused_where_it_overflows(family, folders):
    with pytest.raises(OptionError, match=r"16-true.*bf16-true, or 16-mixed"):
        Checkpoint.open(str(folders[family])).empty_model(LoRAConfig(), Dtypes.of("16-true"))


@pytest.mark.parametrize(("family", "token", "message"), [("gemma4", 263, "per-layer"), ("muse_glimmer", 5, "norm")])
def test_trained_tokens_that_peft_could_not_apply_are_refused(family, token, message, folders):
    with pytest.raises(OptionError, match=message):
        Checkpoint.open(str(folders[family])).empty_model(LoRAConfig(tokens=(token,)), Dtypes())


def test_8_bit_arithmetic_is_refused_for_experts(folders):
    with pytest.raises(OptionError, match=r"matmul int8.*experts"):
        Checkpoint.open(str(folders["mixtral"])).empty_model(LoRAConfig(), Dtypes.of("bf16-true", "int8"))


def test_a_run_says_once_that_the_models_own_dropout_is_off(folders, small_run, tmp_path, capsys):
    litlora.finetune_lora(**small_run | {"checkpoint_dir": folders["gpt2"], "out_dir": tmp_path})
    assert " ".join(capsys.readouterr().out.split()).count("attn_pdrop 0.1, embd_pdrop 0.1, resid_pdrop 0.1") == 1
