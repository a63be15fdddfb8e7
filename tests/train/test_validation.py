import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import litlora
from litlora.options.run import FinetuneOptions
from litlora.report.console import Console, Working
from litlora.train.validation import rows_to_read
from tests import tiny
from tests.runs import adapter_of


@pytest.mark.parametrize("val_rows", [50, 300, 1000])
def test_validations_together_read_a_fifth_of_the_trained_tokens_at_most(val_rows):
    sizes = np.random.default_rng(0).integers(20, 400, val_rows)
    first, between = rows_to_read(sizes, 2e6, 9, FinetuneOptions("model"))
    assert sizes[:first].sum() + 9 * sizes[:between].sum() + sizes.sum() <= 4e5
    assert (first == val_rows, between == val_rows) == (val_rows <= 300, val_rows == 50)


def test_a_large_set_is_sampled_until_the_end_and_shows_progress(small_run, tmp_path, capsys, monkeypatch):
    options = small_run | {"data.val_path": tiny.write_rows(tmp_path / "val.jsonl", 200, seed=1)}
    monkeypatch.setattr("litlora.report.console._QUIET_SECONDS", 0)
    result = litlora.finetune_lora(**options, out_dir=tmp_path / "parts")
    printed, (first, *_, last) = capsys.readouterr().out, result.validations
    assert first.rows < 12 and last.rows == 200 and f"read {first.rows} of the 200 rows" in printed
    assert printed.count(f"ms | {first.rows} of 200 rows") == len(result.validations) - 1
    assert 'data-series="validation (subset)"' in (result.out_dir / "report.html").read_text()
    assert len({line for line in printed.splitlines() if line.startswith("Validating |")}) > 2

    monkeypatch.setattr("litlora.train.validation._MICRO_BATCHES_PER_PART", 1000)
    at_once = litlora.finetune_lora(**options, out_dir=tmp_path / "whole")
    assert result.val_loss == pytest.approx(at_once.val_loss, rel=1e-6)


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    console = Console()
    for done in (0, 10):
        console(Working("Validating", done, 10, "row"))
    assert "Validating:   0%" in capsys.readouterr().out


@pytest.mark.slow
def test_early_stopping_returns_the_best_adapter_even_across_a_resume(small_run, tmp_path, monkeypatch, capsys):
    losses = iter([0.1, 3, 1, 2, 9, 2, 1, 0.7])  # The 9 is the last validation of the first start.
    monkeypatch.setattr(
        "litlora.train.trainer.Trainer.evaluate", lambda _, __, batch: [next(losses) * batch.trained_tokens]
    )
    options = small_run | {"train.max_steps": 20, "eval": {"interval": 1, "patience": 3}, "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr("litlora.train.metrics.Metrics.seconds", property(lambda self: self.step + 1e-3 * self.tokens))
        assert litlora.finetune_lora(**options | {"train.max_time": 3.5}, out_dir=tmp_path).steps == 3
    result = litlora.finetune_lora(**options, out_dir=tmp_path)
    assert (result.ending, result.steps, result.adapter_step, result.val_loss) == ("early", 5, 2, 0.7)
    assert "Stopping early after step 5 of 20" in capsys.readouterr().out
    best = load_file(tmp_path / "step-000002/adapter_model.safetensors")
    torch.testing.assert_close(adapter_of(result), best, atol=0, rtol=0)


def test_patience_needs_validation_data(small_run, tmp_path):
    options = small_run | {"data.val_path": None, "data.val_split_fraction": 0, "eval.patience": 1}
    with pytest.raises(litlora.OptionError, match="no validation data"):
        litlora.finetune_lora(**options, out_dir=tmp_path)


def test_samples_answer_the_whole_prompt_also_when_it_is_trained(small_run, tmp_path, capsys):
    options = small_run | {"data.val_path": None, "data.val_split_fraction": 0.05, "data.mask_prompt": False}
    result = litlora.finetune_lora(**options, train={"max_steps": 1}, eval={"max_new_tokens": 1}, out_dir=tmp_path)
    (sample,) = json.loads((result.out_dir / "logs" / "samples.json").read_text())["samples"]
    assert sample["prompt"].endswith("<|start|>assistant\n")
    assert f"Prompt: {sample['prompt']!r}" in capsys.readouterr().out
