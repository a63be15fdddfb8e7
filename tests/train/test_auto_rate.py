import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import litlora
from litlora.checkpoint.folder import Checkpoint
from litlora.options.parser import parse_options
from litlora.options.recipes import read_recipe
from litlora.options.run import FinetuneOptions, OptimizerOptions, TrainOptions
from litlora.train import auto_rate
from litlora.train.optimizer import learning_rate
from tests.runs import adapter_of, job_of


@pytest.fixture(scope="module")
def options(small_run):
    no_rate = {name: value for name, value in small_run.items() if name != "optimizer.lr"}
    return no_rate | {"train.save_interval": 1, "eval.samples": 0}


@pytest.mark.parametrize(
    ("given", "name", "rate"),
    [
        ({}, "spectral", "auto"),
        ({"optimizer.lr": 1e-3}, "adamw", 1e-3),
        ({"optimizer.name": "adamw"}, "adamw", "auto"),
        ({"optimizer.name": "spectral", "optimizer.lr": 0.1, "optimizer.weight_decay": 0.1}, "spectral", 0.1),
        ({"optimizer.weight_decay": 0.1}, "adamw", 2e-4),
        ({"optimizer.betas": [0.9, 0.999], "optimizer.eps": 1e-8}, "adamw", 2e-4),
        ({"train.min_lr": 1e-5}, "adamw", 2e-4),
        ({"optimizer": "AdamW"}, "adamw", 2e-4),
        ({"optimizer.class_path": "AdamW", "optimizer.lr": "auto"}, "adamw", "auto"),
        ({"method": "full", "optimizer.weight_decay": 0.1}, "adamw", 2e-5),
    ],
)
def test_settings_that_were_chosen_for_adamw_keep_it(given, name, rate):
    parsed = parse_options("model", None, given)[0]
    assert (parsed.optimizer_name, parsed.optimizer.lr) == (name, rate)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer.name": "spectral", "optimizer.eps": 1e-6}, "has no optimizer.eps"),
        ({"optimizer.name": "spectral", "method": "full"}, "trains only adapters"),
        ({"train.lr_warmup_steps": 3, "train.lr_warmup_fraction": 0.1}, "both set the warm-up"),
        ({"train.lr_warmup_fraction": 1.5}, "from 0 to 1"),
        ({"train.lr_schedule": "constant", "train.min_lr": 1e-5}, "never falls"),
    ],
)
def test_no_option_is_ignored(given, message):
    with pytest.raises(litlora.OptionError, match=message):
        parse_options("model", None, given)


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
def test_schedules_are_those_of_transformers_a_step_early_in_the_warm_up(schedule):
    from transformers import get_scheduler

    train = TrainOptions(lr_schedule=schedule, lr_warmup_fraction=0.12)
    ours = FinetuneOptions("model", train=train, optimizer=OptimizerOptions(lr=1.0))
    name = "constant_with_warmup" if schedule == "constant" else schedule
    (theirs,) = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 3, 20).lr_lambdas
    expected = [theirs(step) for step in (1, 2, 3, *range(3, 20))]
    assert [learning_rate(step, 20, ours) for step in range(1, 21)] == pytest.approx(expected)


def test_the_rate_follows_the_frozen_weights_whatever_their_format(options, tied_llama, tmp_path):
    larger = shutil.copytree(tied_llama, tmp_path / "larger")
    tensors = load_file(larger / "model.safetensors")
    save_file({name: 10 * tensor for name, tensor in tensors.items()}, larger / "model.safetensors")
    median = torch.stack([t.square().mean().sqrt() for name, t in tensors.items() if "proj.weight" in name]).median()
    assert auto_rate.weight_scale(Checkpoint.open(str(tied_llama)).with_weights()) == pytest.approx(
        median.item(), rel=0.05
    )

    def rate(**changes):
        with job_of(options | changes, tmp_path / "run") as job:
            return job.options.optimizer.lr

    assert rate(checkpoint_dir=larger) == pytest.approx(10 * rate())
    assert rate(quantize="nf4", devices=2) == rate()


def checkpoint_of(result, folder):
    return shutil.copytree(result.out_dir / "step-000001", folder / "step-000001")


def test_the_rate_is_printed_and_stored_and_a_resumed_run_keeps_it(options, tmp_path, monkeypatch, capsys):
    whole = litlora.finetune_lora(**options, out_dir=tmp_path / "whole")
    stored = read_recipe(whole.adapter_dir / "hyperparameters.yaml")["optimizer"]
    assert stored["name"] == "spectral"
    monkeypatch.setattr(auto_rate, "weight_scale", lambda checkpoint: 7.0)
    checkpoint_of(whole, tmp_path / "resumed")
    with pytest.raises(litlora.OptionError, match=r'optimizer\.name was "spectral" and is "adamw"'):
        litlora.finetune_lora(**options, optimizer={"lr": stored["lr"]}, out_dir=tmp_path / "resumed", resume=True)
    resumed = litlora.finetune_lora(**options, out_dir=tmp_path / "resumed", resume=True)
    assert capsys.readouterr().out.count(f"Optimizer: spectral, learning rate {stored['lr']} (auto)") == 2
    assert read_recipe(resumed.adapter_dir / "hyperparameters.yaml")["optimizer"] == stored
    torch.testing.assert_close(adapter_of(resumed), adapter_of(whole), atol=0, rtol=0)


def test_a_run_of_an_earlier_release_that_named_no_rate_resumes_with_adamw(options, tmp_path):
    whole = litlora.finetune_lora(**options, optimizer={"lr": 2e-4}, out_dir=tmp_path / "whole")
    with pytest.raises(litlora.OptionError, match=r"optimizer\.lr was 0\.0002"):  # This one did name it.
        litlora.finetune_lora(**options, out_dir=whole.out_dir, resume=True)
    path = checkpoint_of(whole, tmp_path / "old") / "resume/state.json"
    record = json.loads(path.read_text())
    del record["identity"]["chosen"], record["identity"]["options"]["optimizer.name"]
    path.write_text(json.dumps(record))
    with pytest.raises(litlora.OptionError, match=r'optimizer\.name was "adamw"'):
        litlora.finetune_lora(**options, optimizer={"name": "spectral"}, out_dir=tmp_path / "old", resume=True)
    for _ in ("unfinished", "finished"):
        resumed = litlora.finetune_lora(**options, out_dir=tmp_path / "old", resume=True)
        torch.testing.assert_close(adapter_of(resumed), adapter_of(whole), atol=0, rtol=0)


def test_weights_that_are_zero_never_make_the_rate_zero(tied_llama, tmp_path):
    tensors = load_file(tied_llama / "model.safetensors")

    def scale_with_only(kept):
        folder = shutil.copytree(tied_llama, tmp_path / kept)
        save_file({name: tensor * (kept in name) for name, tensor in tensors.items()}, folder / "model.safetensors")
        return auto_rate.weight_scale(Checkpoint.open(str(folder)).with_weights())

    query = tensors["model.layers.0.self_attn.q_proj.weight"]
    assert scale_with_only("q_proj") == pytest.approx(query.square().mean().sqrt().item(), rel=0.1)
    with pytest.raises(litlora.OptionError, match="are zero"):
        scale_with_only("norm")
