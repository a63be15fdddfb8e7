import json

import pytest
import torch
from safetensors.torch import load_file

import litlora
from litlora.checkpoint.tensors import StoredTensor
from litlora.cli import main
from litlora.train.optimizer import AdapterOptimizer
from litlora.train.sweep import rounds
from tests.runs import adapter_of, assert_same_training

GRID = {"optimizer.lr": [0.003, 0.03], "lora_r": [1, 4]}


@pytest.fixture(scope="module")
def options(small_run):
    shared = {name: value for name, value in small_run.items() if name not in GRID}
    return shared | {"train.max_steps": 10, "eval.interval": 5, "eval.samples": 1, "quantize": "nf4"}


@pytest.fixture(scope="module")
def swept(options, tmp_path_factory):
    return litlora.sweep(**options, grid=GRID, out_dir=tmp_path_factory.mktemp("sweep"))


@pytest.mark.slow
def test_survivors_equal_the_same_runs_alone_and_the_best_is_an_ordinary_run(swept, options, tmp_path):
    assert sorted(trial.outcome for trial in swept.trials) == ["best", "dropped", "dropped", "finished"]
    for number, trial in enumerate(swept.trials, 1):
        if trial.outcome == "finished":
            alone = litlora.finetune_lora(**options | trial.settings, out_dir=tmp_path / "second")
            kept = load_file(swept.out_dir / f"logs/trial-{number}/step-000010/adapter_model.safetensors")
            torch.testing.assert_close(kept, adapter_of(alone), atol=0, rtol=0)
            assert trial.losses[100] == alone.val_loss > swept.val_loss
    alone = litlora.finetune_lora(config=swept.out_dir / "final/hyperparameters.yaml", out_dir=tmp_path / "best")
    assert (swept.train_loss, swept.val_loss) == (alone.train_loss, alone.val_loss)
    torch.testing.assert_close(adapter_of(swept), adapter_of(alone), atol=0, rtol=0)
    assert "<h3>Before</h3>" in (swept.out_dir / "report.html").read_text()
    page = (swept.out_dir / "sweep.html").read_text()
    assert page.count("<svg") == 3 and f"<td>{swept.val_loss:.4f}</td><td>best</td>" in page


@pytest.mark.slow
def test_it_resumes_and_repeats_no_saved_step(swept, options, tmp_path, monkeypatch):
    step, made = AdapterOptimizer.step, []

    def failing_once(*arguments):
        made.append(None)
        if len(made) == 6:  # The second trial of the second round
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(AdapterOptimizer, "step", failing_once)
    with pytest.raises(KeyboardInterrupt):
        litlora.sweep(**options, grid=GRID, out_dir=tmp_path)
    for _ in ("unfinished", "finished"):
        result = litlora.sweep(**options, grid=GRID, out_dir=tmp_path, resume=True)
        assert (result.trials, result.train_loss, result.out_dir) == (swept.trials, swept.train_loss, tmp_path)
        assert len(made) == sum(trial.steps for trial in swept.trials) + 1
    with pytest.raises(litlora.OptionError, match="grid was"):
        litlora.sweep(**options, grid=GRID | {"lora_r": [1, 5]}, out_dir=tmp_path, resume=True)
    with pytest.raises(litlora.OptionError, match="grid was"):
        litlora.finetune_lora(**options, lora_r=1, optimizer={"lr": 0.003}, out_dir=tmp_path, resume=True)


@pytest.mark.slow
def test_the_command_tries_eight_rates_on_a_model_that_it_reads_once(options, tmp_path, monkeypatch, capsys):
    rows, reads = StoredTensor.rows, []
    monkeypatch.setattr(StoredTensor, "rows", lambda self, *span: reads.append(self.name) or rows(self, *span))
    assert main(["sweep", *(f"--{name}={value}" for name, value in options.items()), f"--out_dir={tmp_path}"]) == 0
    trials = json.loads((tmp_path / "logs/sweep.json").read_text())["trials"]
    assert len({trial["settings"]["optimizer.lr"] for trial in trials}) == 8
    assert sum(trial["steps"] for trial in trials) <= 3 * 10
    assert reads.count("model.norm.weight") == 2  # Once for the digest
    assert "Loss at 100%" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["block", "pipeline"])
def test_two_ranks_give_the_same(policy, options, tmp_path):
    options = options | {"train.max_steps": 2, "eval.samples": 0, "eval.initial_validation": False}
    options |= {"optimizer.name": "spectral"}
    result = litlora.sweep(**options, grid={"lora_r": [1, 3]}, devices=2, wrap_policy=policy, out_dir=tmp_path / "two")
    best = next(trial for trial in result.trials if trial.outcome == "best")
    assert_same_training(result, litlora.finetune_lora(**options | best.settings, out_dir=tmp_path / "alone"))


def test_a_trial_that_diverges_is_dropped(options, tmp_path):
    options = options | {"train.max_steps": 2, "out_dir": tmp_path}
    result = litlora.sweep(**options, grid={"optimizer": {"lr": [1e30, "1e-2", 0.01]}})
    assert [trial.outcome for trial in result.trials] == ["diverged", "best"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid", "{seed: [1, 2]}"], "can't vary seed"),
        (["--grid", "{optimizer.lrr: [1]}"], "Did you mean 'optimizer.lr'"),
        (["--grid", "{lora_r: 4}"], "a list of values for lora_r"),
        (["--grid", "{lora_r: [4, 0]}"], "lora_r is 0"),
        (["--grid", "[1, 2]"], "grid takes"),
        (["--grid", "{lora_r: [4]}", "--lora_r", "2"], "both by itself and in the grid"),
        (["--grid", f"{{lora_r: {[*range(1, 21)]}, lora_alpha: {[*range(1, 21)]}}}"], "400 combinations"),
        (["--eval.patience", "2"], "Remove eval.patience"),
        (["--data.val_split_fraction", "0"], "no validation data"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, message, tied_llama, data_file, tmp_path, capsys):
    assert main(["sweep", str(tied_llama), f"--data={data_file}", f"--out_dir={tmp_path / 'run'}", *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_eight_trials_make_the_steps_of_under_three_runs():
    alive, made, cost = 8, 0, 0
    for percent, survivors in rounds(alive):
        alive, made, cost = survivors, percent, cost + alive * (percent - made)
    assert cost == 275
