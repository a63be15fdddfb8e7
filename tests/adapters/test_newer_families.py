"""Adapters of multimodal models and of stacked experts, to and from PEFT, and in the form that vLLM reads."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import litlora
from litlora.adapters.peft import StoredAdapter, write_adapter
from litlora.adapters.setup import lora_config
from litlora.chat_format.tokenizer import Tokenizer
from litlora.checkpoint.folder import Checkpoint
from litlora.export.card import model_card
from litlora.options.parser import parse_options
from tests import oracles, tiny
from tests.export.adapters import TOKENS, logits, write_random_adapter
from tests.families.variants import write_variant

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_logits(folder, oracle):
    with litlora.load(folder, accelerator="cpu", precision="32-true") as llm:
        torch.testing.assert_close(llm.logits(TOKENS.tolist(), last=99)[0], logits(oracle), atol=2e-4, rtol=1e-4)


def test_stacked_experts_have_the_names_and_shapes_that_vllm_reads(tmp_path):
    """vLLM takes `experts.base_layer` for gate and up and `experts` for down, and needs both."""
    adapter = write_random_adapter(write_variant("qwen3_5_moe", tmp_path / "model"), tmp_path / "adapter", head=False)
    tensors, experts = load_file(adapter / "adapter_model.safetensors"), "model.language_model.layers.1.mlp.experts"
    found = {key.partition(experts)[2]: tuple(value.shape) for key, value in tensors.items() if experts in key}
    assert found == {
        ".base_layer.lora_A.weight": (5 * 3, 28),
        ".base_layer.lora_B.weight": (2 * 12, 3 * 5),
        ".lora_A.weight": (5 * 3, 12),
        ".lora_B.weight": (28, 3 * 5),
    }
    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in tensors)


@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        ("qwen3_5_moe", "all-linear"),
        ("qwen3_5_moe_text", ["in_proj_a", "1.mlp.experts.gate_up_proj", "mlp.gate"]),
        ("qwen3_next", ["in_proj_qkvz", "shared_expert.down_proj"]),
        ("qwen3_next", "all-linear"),
        ("gemma4_text", ["mlp.gate_proj", "experts.down_proj", "router.proj"]),
        ("gpt_oss", ["gate_proj", "up_proj", "down_proj", "router"]),
        ("lfm2", ["out_proj"]),
        ("lfm3", "all-linear"),
    ],
    ids=str,
)
def test_peft_applies_what_was_chosen_by_name(variant, targets, tmp_path):
    folder = write_variant(variant, tmp_path / "model")
    options = parse_options(folder, None, {"lora_target_modules": targets, "lora_r": 2, "lora_dropout": 0.1})[0]
    model, checkpoint = tiny.load_model(folder, lora_config(options, Checkpoint.open(str(folder))))
    (adapter := tmp_path / "adapter").mkdir()
    write_adapter(adapter, model, checkpoint, {n: p.detach() for n, p in model.named_parameters() if p.requires_grad})
    peft = oracles.peft_model(folder, adapter)
    assert all(parameter.any() for parameter in oracles.peft_parameters(peft).values())  # None is left new.
    assert_logits(adapter, peft)
    assert StoredAdapter.open(adapter).on(checkpoint).lora_config(checkpoint).parts == model.lora.parts


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("qwen3_5_moe", {"target_modules": "all-linear", "target_parameters": ["gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}),
        ("gemma4", {"target_modules": r".*language_model.*(_proj|_projection|_gate)"}),
    ],
)
def test_an_adapter_that_peft_made_on_the_causal_class_loads_and_merges(variant, settings, tmp_path):
    """For Qwen3.5 that is the text model alone, under other names."""
    folder = write_variant(variant, tmp_path / "model")
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=2, **settings)).eval()
    for parameter in oracles.peft_parameters(peft).values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    peft.save_pretrained(tmp_path / "adapter")
    assert_logits(tmp_path / "adapter", peft)
    merged = oracles.transformers_model(litlora.merge_lora(tmp_path / "adapter", check=False).out_dir)
    torch.testing.assert_close(logits(merged), logits(peft), atol=2e-4, rtol=1e-4)


def test_peft_refuses_a_multimodal_adapter_on_the_text_model_rather_than_ignore_it(tmp_path):
    folder = write_variant("qwen3_5_moe", tmp_path / "model")
    adapter = write_random_adapter(folder, tmp_path / "adapter", head=False)
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter)


def test_the_model_cards_code_applies_a_multimodal_adapter(tmp_path):
    folder = write_variant("qwen3_5", tmp_path / "model")
    adapter = write_random_adapter(folder, tmp_path / "adapter", head=False)
    Tokenizer.from_folder(folder).save(adapter)
    code = model_card("adapter", adapter, None).partition("```python")[2].partition("messages =")[0]
    exec(code.replace('"..."', repr(str(adapter))), names := {})
    torch.testing.assert_close(logits(names["model"]), logits(oracles.peft_model(folder, adapter)), atol=1e-4, rtol=0)
