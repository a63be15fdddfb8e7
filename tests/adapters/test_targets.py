"""`lora_target_modules`, against what PEFT adapts when it is given the same."""

import pytest
from peft import LoraConfig, get_peft_model

from litlora import OptionError
from litlora.adapters.peft_names import target_settings
from litlora.adapters.setup import lora_config
from litlora.checkpoint.folder import Checkpoint
from litlora.model.config import Dtypes
from litlora.options.parser import parse_options
from tests import oracles, tiny


def adapted(folder, targets, **options):
    checkpoint = Checkpoint.open(str(folder))
    settings = parse_options(folder, None, {"lora_target_modules": targets, **options})[0]
    model = checkpoint.empty_model(lora_config(settings, checkpoint), Dtypes())
    layers = model.adapted_layers().items()
    paths = {checkpoint.peft_module(name, part) for name, layer in layers for part in layer.adapted}
    return paths, target_settings(model, checkpoint)


def adapted_by_peft(folder, **settings):
    return set(get_peft_model(oracles.transformers_model(folder), LoraConfig(**settings)).targeted_module_names)


@pytest.mark.parametrize(
    "targets",
    [
        ["q_proj", "v_proj"],
        ["gate_proj", "lm_head"],
        ["lm_head"],
        ["1.self_attn.k_proj", "model.layers.2.mlp.down_proj"],
        r".*\.[02]{1,2}\.mlp\.(up|down)_proj",
        "all-linear",
    ],
    ids=str,
)
def test_the_same_modules_are_adapted_and_saved_as_in_peft(targets, untied_qwen):
    paths, saved = adapted(untied_qwen, targets)
    assert paths == adapted_by_peft(untied_qwen, target_modules=targets) == adapted_by_peft(untied_qwen, **saved)


def test_names_may_be_one_text_and_combine_with_lora_layers(untied_qwen):
    paths, _ = adapted(untied_qwen, "q_proj, up_proj", lora_layers=1)
    assert paths == {"model.layers.2.self_attn.q_proj", "model.layers.2.mlp.up_proj"}


@pytest.mark.parametrize(
    ("model_type", "targets", "options", "message"),
    [
        ("phi3", ["q_proj", "o_proj"], {}, "'q_proj', which is no linear layer.*Did you mean qkv_proj.*gate_up_proj"),
        ("llama", ["q_proj", "embed_tokens"], {}, "no adapter on the embedding"),
        ("llama", "(q|v_proj", {}, "no name or regular expression"),
        ("llama", [], {}, "is empty"),
        ("llama", "q_proj", {"lora_mlp": False}, "takes the place of"),
        ("llama", "0.mlp.up_proj", {"lora_layers": 1}, "that lora_layers leaves"),
        ("mixtral", ["gate"], {"lora_dora": True}, "no DoRA for a router"),
        ("mixtral", ["w1", "w2"], {}, "gate and up together. Add w3"),
    ],
)
def test_a_name_that_would_be_ignored_is_refused(model_type, targets, options, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        adapted(tiny.write_checkpoint(tmp_path, model_type), targets, **options)
