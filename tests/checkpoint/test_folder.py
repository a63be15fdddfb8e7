import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import litlora
from litlora import CheckpointError
from litlora.checkpoint.folder import Checkpoint
from tests import tiny


@pytest.fixture
def folder(untied_qwen, tmp_path):
    return shutil.copytree(untied_qwen, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'.*llama, .*mistral"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_scaling": {"type": "spiral"}}, "RoPE type 'spiral'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"layer_types": ["linear_attention"] * 3}, "layer type 'linear_attention'"),
        ({"hidden_size": "wide"}, "holds an invalid value"),
        ({"intermediate_size": 44}, r"gate_proj.weight as floats of shape \[44, 28\].*holds F32 \[43, 28\]"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(folder)).with_weights()


@pytest.mark.parametrize("style", ["auto", "template"])
def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(style, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, vocab_size=256)
    with pytest.raises(CheckpointError, match="only 256 rows"):
        litlora.inspect_data(folder, data={"prompt_style": style})


def drop_the_head(path):
    save_file({name: t.clone() for name, t in load_file(path).items() if name != "lm_head.weight"}, path)


def point_outside(path):
    path.unlink()
    path.with_suffix(".safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda path: path.unlink(), "no config.json"),
        ("config.json", lambda path: path.write_text("{"), "not valid JSON"),
        ("model.safetensors", lambda path: path.rename(path.with_name("other.pt")), "no model.safetensors"),
        ("model.safetensors", lambda path: path.rename(path.with_name("lit_model.pth")), "convert_from_litgpt"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "Can't read"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9]), "Can't read"),
        ("model.safetensors", drop_the_head, "lm_head.weight.*lacks it"),
        ("model.safetensors", point_outside, "in its own folder"),
    ],
)
def test_a_damaged_folder_is_refused(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(folder)).with_weights()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "NVIDIA ModelOpt.*w4a8_awq"),
        (
            "config.json",
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}},
            "ModelOpt.*nvfp4_awq",
        ),
        ("config.json", {"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("config.json", {"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMV"}, "AWQ of version 'gemv'"),
    ],
)
def test_quantisation_is_found_without_the_weights_wherever_it_is_declared(file, content, message, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / file).write_text(json.dumps({"model_type": "llama"} | content))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(tmp_path))
