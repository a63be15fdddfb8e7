"""Complete runs with rsLoRA, DoRA, new tokens and an initial adapter."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import yaml

import litlora
from litlora import InputError
from litlora.adapters.setup import with_initial_settings
from litlora.checkpoint.folder import Checkpoint
from litlora.options.run import FinetuneOptions
from tests import oracles, tiny
from tests.runs import adapter_of, assert_same_training, run_together

# Five of them fill the embedding's unused rows. The last is in the vocabulary already.
TOKENS = ["river", "stone", "north", "sun", "Say it", "again", ": ", "<|end|>"]


@pytest.fixture(scope="module")
def setups(small_run, untied_qwen):
    untied = small_run | {"checkpoint_dir": untied_qwen}
    return {
        "tied": small_run | {"new_tokens": TOKENS, "lora_dora": True, "quantize": "nf4", "lora_dropout": 0.2},
        "untied": untied | {"new_tokens": TOKENS, "lora_rslora": True, "lora_layers": 1, "lora_key": False},
        "head": untied | {"lora_dora": True, "lora_head": True, "lora_value": False},
    }


@pytest.fixture(scope="module")
def runs(setups, tmp_path_factory):
    return run_together(setups, 1, tmp_path_factory.mktemp("runs"))


@pytest.mark.slow
def test_every_wrap_policy_and_activation_checkpointing_give_the_same_result(setups, runs, tmp_path):
    setups = setups | {"continued": setups["head"] | {"initial_adapter": runs["head"].adapter_dir}}
    expected = runs | run_together({"continued": setups["continued"]}, 1, tmp_path / "alone")
    ways = [
        {"wrap_policy": "block", "grad_checkpoint": True},
        {"wrap_policy": "frozen_linear", "optimize": "memory"},
        {"wrap_policy": "ignored_states", "train.micro_batch_size": 2},
    ]
    pairs = [("tied", 0), ("tied", 1), ("untied", 2), ("head", 1), ("continued", 0)]
    together = {(name, i): setups[name] | ways[i] for name, i in pairs}
    for (name, _), result in run_together(together, 2, tmp_path).items():
        assert_same_training(result, expected[name])


def test_peft_loads_new_tokens_by_itself_and_agrees_with_load_and_merge(runs, untied_qwen, tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    folder, text = runs["untied"].adapter_dir, "Say it again: river stone<|end|>"
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)
    assert [token for token in tokens if token > 256] == [262, 263, 264, 258, 259, 257]
    expected = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    litlora.merge_lora(folder, out_dir=tmp_path / "merged", precision="32-true")
    torch.testing.assert_close(
        oracles.transformers_model(tmp_path / "merged")(torch.tensor([tokens])).logits[0],
        expected,
        atol=1e-4,
        rtol=1e-4,
    )
    with litlora.load(folder, accelerator="cpu", precision="32-true") as llm:
        assert llm.tokenizer.encode(text) == tokens and isinstance(llm.generate(text, max_new_tokens=3), str)
        torch.testing.assert_close(llm.logits([tokens], last=99)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_evaluate_finds_the_runs_first_and_last_losses(name, runs, val_file):
    report = litlora.evaluate(runs[name].adapter_dir, data=val_file, precision="32-true", exact_match=False)
    assert report["base"]["loss"] == pytest.approx(runs[name].validations[0].loss, rel=1e-5)
    assert report["tuned"]["loss"] == pytest.approx(runs[name].val_loss, rel=1e-5)


def test_a_new_token_starts_as_the_mean_of_its_pieces(setups, untied_qwen, tmp_path):
    run = run_together({"still": setups["untied"] | {"optimizer.lr": 0.0}}, 1, tmp_path)["still"]
    tensors, pieces = Checkpoint.open(str(untied_qwen)).with_weights().tensors, [81, 72, 85, 68, 81]  # Of `river`
    for module in ("model.embed_tokens", "lm_head"):
        frozen = tensors[f"{module}.weight"].read()
        rows = adapter_of(run)[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"]
        torch.testing.assert_close(rows[:2], torch.stack([frozen[257], frozen[pieces].mean(0)]))


def test_new_tokens_keep_a_template_that_the_model_never_learned(small_run, tied_llama, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tied_llama, tmp_path / "model")
    tensors = load_file(tied_llama / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].index_fill(
        0, torch.tensor([256, 257]), 0
    )
    save_file(tensors, folder / "model.safetensors")
    options = small_run | {"checkpoint_dir": folder, "train.max_steps": 1}
    done = run_together({"without": options, "with": options | {"new_tokens": ["<|start|>", "<|end|>"]}}, 1, tmp_path)
    kept = {name: (run.adapter_dir / "chat_template.jinja").read_text() == tiny.TEMPLATE for name, run in done.items()}
    assert kept == {"without": False, "with": True}


@pytest.mark.parametrize("name", ["tied", "untied", "head"])
def test_a_run_starts_where_its_initial_adapter_ended(name, setups, runs, tmp_path):
    options = {key: value for key, value in setups[name].items() if not key.startswith(("lora_", "new_"))}
    result = run_together({name: options | {"initial_adapter": runs[name].out_dir}}, 1, tmp_path)[name]
    assert result.validations[0].loss == pytest.approx(runs[name].val_loss, rel=1e-6)
    assert result.val_loss < runs[name].val_loss
    before, after = (json.loads((run.adapter_dir / "adapter_config.json").read_text()) for run in (runs[name], result))
    assert before | {"lora_dropout": 0.0} == after
    assert yaml.safe_load((result.adapter_dir / "hyperparameters.yaml").read_text())["lora_r"] == 2


def test_rslora_agrees_with_a_plain_initial_adapter_of_the_same_scale(runs, tmp_path):
    folder = shutil.copytree(runs["head"].adapter_dir, tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", remove=["use_rslora"], lora_alpha=3 * 2**0.5)
    options = FinetuneOptions("model", initial_adapter=str(folder), lora_rslora=True, lora_alpha=3)
    assert (with_initial_settings(options).lora_rslora, with_initial_settings(options).lora_alpha) == (True, 3)
    with pytest.raises(InputError, match="lora_alpha is 4"):
        with_initial_settings(replace(options, lora_alpha=4))


def test_tokens_can_be_added_to_an_initial_adapters(small_run, untied_qwen, runs, tmp_path):
    options = small_run | {"checkpoint_dir": untied_qwen, "initial_adapter": runs["untied"].adapter_dir}
    result = run_together({"more": options | {"new_tokens": ["sun sun"], "optimizer.lr": 0.0}}, 1, tmp_path)["more"]
    key = "base_model.model.lm_head.token_adapter.trainable_tokens_delta"
    assert len(adapter_of(result)[key]) == 9 and torch.equal(
        adapter_of(result)[key][:8], adapter_of(runs["untied"])[key]
    )


@pytest.mark.parametrize(
    ("initial", "options", "message"),
    [
        ("head", {"lora_r": 4}, "lora_r is 4, but the initial_adapter has 2"),
        ("untied", {"lora_dora": True}, "lora_dora is True"),
        ("untied", {"lora_mlp": False}, "choose other layers"),
        ("untied", {"lora_layers": 2}, "choose other layers"),
        ("tied", {}, "does not fit"),
        ("head", {"new_tokens": ["sun"]}, "beside an adapter on the head"),
        (None, {"initial_adapter": "nowhere"}, "has no adapter_config.json"),
        (None, {"new_tokens": ["sun"], "lora_head": True}, "beside an adapter on the head"),
        (None, {"new_tokens": [""]}, "can't hold ''"),
        (None, {"new_tokens": ["é"]}, "can't hold 'é'"),  # The spelling of the byte 0xE9
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_run_starts(initial, options, message, runs, untied_qwen, tmp_path):
    start = {"initial_adapter": runs[initial].adapter_dir} if initial else {}
    with pytest.raises(InputError, match=message):
        litlora.finetune_lora(untied_qwen, out_dir=tmp_path / "out", **start, **options)
    assert not (tmp_path / "out").exists()
