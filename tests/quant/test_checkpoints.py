"""Whole quantised models: their sizes, their results and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import litlora
from litlora import CheckpointError, OptionError
from litlora.adapters.peft import to_peft, write_adapter
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.storage import packable_layers
from litlora.model.config import Dtypes, LoRAConfig
from litlora.options.parser import parse_options
from tests import oracles, tiny
from tests.quant.cases import BNB
from tests.quant.folders import PACKABLE, write_dense_twin, write_variant

KINDS = ["gptq", "act-order", "awq", "bnb", "fp8"]
LORA = LoRAConfig(tiny.BLOCK_PARTS, rank=3, alpha=5)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def formats(checkpoint):
    return {name: layer.quant_format for name, layer in packable_layers(checkpoint.empty_model(LORA, Dtypes()))}


def assert_equals_peft(folder, quantize, tmp_path):
    model, checkpoint = tiny.load_model(folder, LORA, quantize=quantize)
    write_adapter(tmp_path, model, checkpoint, tiny.trained_values(model))
    peft = oracles.peft_model(write_dense_twin(folder, tmp_path / "dense", quantize), tmp_path)
    examples = tiny.random_examples()
    batch, order = tiny.one_batch(examples)
    loss, gradients = tiny.adapter_gradients(model, batch)
    expected = oracles.loss(peft, examples, order, "sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    expected_gradients = {name: p.grad for name, p in oracles.peft_parameters(peft).items()}
    assert tiny.relative_error(to_peft(model, checkpoint, gradients), expected_gradients) < 1e-5


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_quantising_while_loading_equals_peft_on_the_rounded_weights(quantize, untied_qwen, tmp_path):
    assert_equals_peft(untied_qwen, quantize, tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_published_format_equals_peft_on_its_dequantised_weights(kind, published, packable, tmp_path):
    checkpoint = Checkpoint.open(str(published(kind)))
    assert formats(checkpoint) == formats(checkpoint.with_weights()) and all(formats(checkpoint).values())
    name = "model.layers.1.mlp.down_proj.weight"
    original, read = load_file(packable / "model.safetensors")[name], checkpoint.with_weights().tensors[name]
    assert 0.01 < (read.rows(0, 32) - original).norm() / original.norm() < 0.15
    assert_equals_peft(published(kind), None, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"hidden_size": 32}),
        ("phi3", PACKABLE | {"pad_token_id": None}),
        ("qwen3_moe", PACKABLE | {"moe_intermediate_size": 24, "num_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_act_order_on_transposed_fused_and_expert_modules(model_type, settings, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", model_type, **settings)
    folder = write_variant(source, tmp_path / "model", "act-order")
    batch, _ = tiny.one_batch(tiny.random_examples())
    packed, dense = (tiny.load_model(path, LORA)[0] for path in (folder, write_dense_twin(folder, tmp_path / "dense")))
    assert all(layer.quant_format.shuffled for _, layer in packable_layers(packed))
    torch.testing.assert_close(
        *(tiny.adapter_gradients(model, batch) for model in (packed, dense)), atol=1e-4, rtol=1e-4
    )


def test_the_tensors_decide_which_modules_are_packed(packable, tmp_path):
    skipped = ("model.layers.0.mlp.down_proj", "model.layers.1.self_attn.k_proj")
    folder = write_variant(packable, tmp_path / "model", "fp8", skipped)
    from_config = formats(Checkpoint.open(str(folder)))
    assert [name for name, quant in from_config.items() if quant is None] == ["blocks.0.down", "blocks.1.qkv"]
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    assert formats(Checkpoint.open(str(folder)).with_weights()) == from_config
    assert_equals_peft(folder, None, tmp_path)


def test_a_model_that_transformers_saved_in_nf4_gives_its_logits(untied_qwen, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    examples, folder = tiny.random_examples(), tmp_path / "nf4"
    batch, order = tiny.one_batch(examples)
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(untied_qwen, quantization_config=settings, device_map="cpu")
        theirs.save_pretrained(folder)
        expected = oracles.loss(theirs.dequantize(torch.float32), examples, order, "sum")
        assert -tiny.load_model(folder)[0](batch).sum().item() == pytest.approx(expected.item(), rel=1e-5)


def test_an_early_gptq_folder_is_read(published, tmp_path):
    folder, stem = shutil.copytree(published("act-order"), tmp_path / "model"), "gptq_model-4bit-8g"
    tiny.edit_json(folder / "config.json", remove=["quantization_config"])
    settings = {"bits": 4, "group_size": 8, "model_file_base_name": stem}  # Not even desc_act
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
    batch, _ = tiny.one_batch(tiny.random_examples())
    assert torch.equal(*(tiny.load_model(path)[0](batch) for path in (folder, published("act-order"))))


@pytest.mark.parametrize(
    ("quantize", "settings", "bits"),
    [
        ("nf4", None, 4.135),
        ("int8", None, 8.01),
        (None, BNB | {"bnb_4bit_use_double_quant": True}, 4.14),
        (None, GPTQ | {"desc_act": True}, 4.2),
        (None, GPTQ | {"quant_method": "awq"}, 4.19),
        (None, {"quant_method": "fp8", "weight_block_size": [128, 128]}, 8.26),
        (None, {"quant_method": "fp8"}, 8.01),
        (None, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.51),
    ],
)
def test_a_70b_block_takes_few_bits_and_little_memory_to_dequantise(quantize, settings, bits, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config | shape))
    model = Checkpoint.open(str(tmp_path)).empty_model(LoRAConfig(), Dtypes.of("bf16-true"), quantize)
    layers = [layer for _, layer in packable_layers(model)]
    held = sum(tensor.nbytes for layer in layers for tensor in (*layer.parameters(), *layer.buffers()))
    assert bits - 0.02 < 8 * held / sum(layer.inputs * len(layer.weight) for layer in layers) < bits
    assert all(32 * 2**20 < layer.workspace_bytes("cuda") <= 64 * 2**20 for layer in layers)


def compressed(stored_as, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
        ({"quant_method": "compressed-tensors"}, "'compressed-tensors'"),
        (compressed("marlin-24", num_bits=4, strategy="channel"), "of format 'marlin-24'"),
        (compressed("pack-quantized", num_bits=3, strategy="group"), "3-bit int weights"),
        (compressed("float-quantized", type="float", strategy="group"), "8-bit float weights and strategy 'group'"),
        (compressed("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("int-quantized") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (GPTQ | {"bits": 5}, "GPTQ of bits '5'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "can't read"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ of version 'gemv'"),
        (BNB | {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes' fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"weight_block_size \[128\]"),
        (GPTQ | {"group_size": 16}, r"its qzeros is I32 \[\d, \d\]"),
        (GPTQ | {"group_size": 8, "bits": 8}, "its qzeros is"),
        ({"quant_method": "awq", "group_size": 8}, "its qzeros is"),
        (None, "weight as floats.*lacks it"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(settings, message, published, tmp_path):
    folder = shutil.copytree(published("gptq"), tmp_path / "model")
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(folder)).with_weights()


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("gptq", "self_attn.q_proj.g_idx", torch.full((32,), 4, dtype=torch.int32), "no scales for"),
        ("awq", "mlp.act.scales", torch.ones(56), "divides an activation"),
        ("bnb", "mlp.up_proj.weight.quant_state.bitsandbytes__nf4", torch.ones(3, dtype=torch.uint8), "quant_state"),
    ],
)
def test_tensors_that_would_give_wrong_weights_are_refused(kind, name, value, message, published, tmp_path):
    path = shutil.copytree(published(kind), tmp_path / "model") / "model.safetensors"
    save_file(load_file(published(kind) / path.name) | {f"model.layers.0.{name}": value}, path)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(path.parent)).with_weights()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (None, {"quantize": "bnb.fp4-dq"}, "bnb.fp4-dq"),
        (None, {"quantize": "nf4", "matmul": "int8"}, "Set only one"),
        ("gptq", {"quantize": "nf4"}, r"quantised already \(GPTQ\), and quantize nf4"),
        ("bnb", {"quantize": "int8"}, "and quantize int8"),
        ("fp8", {"matmul": "fp8"}, "and matmul fp8"),
    ],
)
def test_options_that_contradict_are_refused_before_a_run_starts(kind, options, message, published, packable, tmp_path):
    with pytest.raises(OptionError, match=message):
        litlora.finetune_lora(published(kind) if kind else packable, out_dir=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_none_overrides_a_recipes_quantize(packable, tmp_path):
    (tmp_path / "qlora.yaml").write_text("quantize: bnb.nf4\n")
    assert parse_options(packable, tmp_path / "qlora.yaml", {"quantize": "none"})[0].quantize is None
