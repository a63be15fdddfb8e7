"""What published folders hold that the tiny ones, which today's Transformers writes, do not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import litlora
from litlora.adapters.peft import write_adapter
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.storage import packable_layers
from litlora.families import FAMILIES
from litlora.model.config import Dtypes, LoRAConfig
from tests import oracles, tiny
from tests.checkpoint.test_experts import assert_logits
from tests.export.adapters import logits, write_random_adapter

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}


def changed(source, folder, change, **config):
    shutil.copytree(source, folder)
    tensors = change(load_file(source / "model.safetensors"))
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", **config)
    return folder


@pytest.mark.parametrize(
    ("model_type", "spelling", "usual"),
    [
        ("olmo3", {"rope_parameters": YARN | {"rope_theta": 5e5}}, {"rope_scaling": YARN}),
        ("qwen3_5_moe_text", {"output_gate_type": "swish", "attn_output_gate": True}, {}),
        ("qwen4_exp_text", {"layer_types": ["qwen_sparse_attention"] * 40}, {"layer_types": ["full_attention"] * 40}),
    ],
)
def test_another_spelling_gives_the_same_config(model_type, spelling, usual):
    assert FAMILIES[model_type].gpt_config(spelling) == FAMILIES[model_type].gpt_config(usual)


@pytest.mark.parametrize(
    ("model_type", "text", "tied"),
    [
        ("mistral3", {"model_type": "mistral"}, False),  # Mistral Small 3.1
        ("mistral3", {"model_type": "ministral3", "tie_word_embeddings": True}, True),
        ("qwen3_5", {"tie_word_embeddings": True}, True),
        ("gemma3", {"hidden_size": 2560}, True),
    ],
)
def test_the_text_model_says_whether_the_head_is_tied_where_its_wrapper_does_not(model_type, text, tied):
    assert FAMILIES[model_type].gpt_config({"text_config": text}).tied_head == tied


def test_trained_tokens_merge_where_only_the_weights_show_that_the_head_is_its_own(folders, tmp_path):
    folder = changed(folders["mistral3 small"], tmp_path / "model", dict, tie_word_embeddings=True)
    model, checkpoint = tiny.load_model(folder, LoRAConfig(frozenset({"query"}), tokens=(9,)))
    torch.nn.init.normal_(model.tokens.inputs), torch.nn.init.normal_(model.tokens.outputs)
    (adapter := tmp_path / "adapter").mkdir()
    write_adapter(adapter, model, checkpoint, tiny.trained_values(model))
    assert_logits(adapter, oracles.transformers_model(litlora.merge_lora(adapter, check=False).out_dir))


def test_merging_an_adapted_head_unties_it_under_lfm2s_key_too(folders, tmp_path):
    folder = changed(folders["lfm2"], tmp_path / "model", dict, tie_embedding=True)
    merged = litlora.merge_lora(write_random_adapter(folder, tmp_path / "adapter"), check=False).out_dir
    assert not Checkpoint.open(str(merged)).config.tied_head


def test_qwen4_hashes_with_the_factors_in_its_file(folders, tmp_path):
    def other_factors(tensors):
        return tensors | {name: t + 2 for name, t in tensors.items() if name.endswith("layer_multipliers")}

    folder = changed(folders["qwen4_moe"], tmp_path / "model", other_factors)
    oracle = oracles.transformers_model(folder)
    assert not torch.allclose(logits(oracle), logits(oracles.transformers_model(folders["qwen4_moe"])), atol=1e-2)
    assert_logits(folder, oracle)


def test_the_shards_of_an_fp8_table_share_one_scale(folders, tmp_path):
    def in_fp8(tensors):
        codes = {name: (4 * t).to(torch.float8_e4m3fn) for name, t in tensors.items() if ".shard_" in name}
        return tensors | codes | {name.partition("shard_")[0] + "weight_scale": torch.tensor([0.25]) for name in codes}

    def rounded(tensors):
        return tensors | {name: t.float() / 4 for name, t in in_fp8(tensors).items() if ".shard_" in name}

    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = changed(folders["qwen4_moe"], tmp_path / "model", in_fp8, quantization_config=scheme)
    twin = changed(folders["qwen4_moe"], tmp_path / "twin", rounded)
    assert_logits(folder, oracles.transformers_model(twin))
    assert not any(name.endswith("scale") for name in Checkpoint.open(str(folder)).with_weights().tensors)


def test_gpt_oss_is_read_with_its_experts_in_lists(folders, tmp_path):
    def in_lists(tensors):
        found = {name.replace(".router.", ".router.linear."): t for name, t in tensors.items()}
        for name in [name for name in found if ".experts." in name]:
            module, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
            found |= {f"{module}s.{expert}.{kind}": own.t() for expert, own in enumerate(found.pop(name))}
        return found

    folder = changed(folders["gpt_oss"], tmp_path / "model", in_lists)
    assert_logits(folder, oracles.transformers_model(folders["gpt_oss"]))


def test_modelopt_may_give_each_module_its_own_format(tmp_path):
    layers = {"linear_attn.in_proj_z": {"quant_algo": "FP8"}, "mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
    layers = {f"model.layers.0.{name}": own for name, own in layers.items()}
    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "num_experts": 8, "quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = Checkpoint.open(str(tmp_path)).empty_model(LoRAConfig(), Dtypes())
    found = {name: layer.quant_format.values for name, layer in packable_layers(model) if layer.quant_format}
    assert found == {"blocks.0.delta_gate": "fp8", "blocks.0.gate_up": "fp4", "blocks.0.down": "fp4"}
