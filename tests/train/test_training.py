import csv
import dataclasses
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import litlora
from litlora.data.batches import global_batches
from litlora.train.optimizer import learning_rate
from litlora.train.start import run
from tests import oracles, tiny
from tests.runs import adapter_of, job_of


def test_steps_equal_peft_under_torchs_own_adamw(small_run, tied_llama, tmp_path):
    options = small_run | {
        "lora_head": True,
        "lora_alpha": 5,
        "train": {"max_steps": 7, "max_norm": 0.5, "lr_warmup_steps": 2, "min_lr": 0.002, "micro_batch_size": 3},
        "optimizer": {"weight_decay": 0.3, "betas": (0.8, 0.95)},
    }
    untrained = litlora.finetune_lora(**options | {"train": {}, "optimizer.lr": 0.0, "out_dir": tmp_path / "start"})
    oracle = oracles.peft_model(tied_llama, untrained.adapter_dir)
    parameters = oracles.peft_parameters(oracle)
    adamw = torch.optim.AdamW(parameters.values(), betas=(0.8, 0.95), weight_decay=0.3)
    rates = [0.005, 0.01, *(0.002 + 0.004 * (1 + math.cos(math.pi * i / 5)) for i in range(5))]

    with job_of(options, tmp_path / "run") as job:
        result, losses, norms = run(job, print), [], []
        for global_batch, rate in zip(
            global_batches(job.train, job.options.train, job.options.seed), rates, strict=True
        ):
            loss = oracles.loss(oracle, job.train, global_batch.examples)
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), 0.5))
            adamw.param_groups[0]["lr"] = rate
            adamw.step()
            adamw.zero_grad()
            losses.append(loss.item())
        val_loss = oracles.loss(oracle, job.val, range(5)).item()

    assert max(norms) > 0.5
    assert result.train_loss == pytest.approx(losses, rel=1e-5)
    assert result.val_loss == pytest.approx(val_loss, rel=1e-5)
    torch.testing.assert_close(adapter_of(result), parameters, atol=5e-5, rtol=0)


@pytest.fixture(scope="module")
def in_float32(small_run, tmp_path_factory):
    return litlora.finetune_lora(**small_run, out_dir=tmp_path_factory.mktemp("float32"))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16-true", 1e-2), ("bf16-mixed", 1e-2), ("16-true", 2e-3), ("16-mixed", 2e-3)]
)
def test_every_precision_follows_float32(precision, tolerance, in_float32, small_run, tmp_path):
    result = litlora.finetune_lora(**small_run | {"precision": precision}, out_dir=tmp_path)
    assert result.skipped_steps == 0
    assert result.train_loss == pytest.approx(in_float32.train_loss, rel=tolerance)
    assert result.train_loss != in_float32.train_loss
    assert result.ranks[0].weights_gib == in_float32.ranks[0].weights_gib / 2
    assert {tensor.dtype for tensor in adapter_of(result).values()} == {torch.float32}
    assert tiny.relative_error(adapter_of(result), adapter_of(in_float32)) < 10 * tolerance


@pytest.mark.slow
def test_float16_skips_overflowing_updates_and_lowers_its_scale(small_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("litlora.train.optimizer._FIRST_LOSS_SCALE", 2.0**17)
    options = small_run | {"precision": "16-true", "train": {"max_steps": 16, "save_interval": 1}}
    result = litlora.finetune_lora(**options | {"optimizer.weight_decay": 0.5}, out_dir=tmp_path)
    assert 2 <= result.skipped_steps < 12 and "Step 1 was skipped" in capsys.readouterr().out
    first, second = (load_file(tmp_path / f"step-00000{i}" / "adapter_model.safetensors") for i in (1, 2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert result.val_loss < result.validations[0].loss - 0.02


@pytest.fixture(scope="module")
def beyond_float16(tmp_path_factory):
    path = tiny.write_checkpoint(tmp_path_factory.mktemp("large")) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.down_proj.weight"] *= 1e5
    save_file(tensors, path)
    return path.parent


@pytest.mark.slow
def test_the_default_leaves_float16_if_the_model_overflows_it(small_run, beyond_float16, tmp_path, monkeypatch):
    monkeypatch.setattr("litlora.train.setup.native_precision", lambda device: "16-mixed")
    options = small_run | {"precision": None, "out_dir": tmp_path / "run"}
    assert litlora.finetune_lora(**options).plan.precision == "16-mixed"
    result = litlora.finetune_lora(**options | {"checkpoint_dir": beyond_float16})
    assert result.plan.precision == "32-true" and math.isfinite(result.val_loss)


def test_a_run_that_never_trained_saves_no_adapter(small_run, beyond_float16, tmp_path):
    with pytest.raises(litlora.TrainingError, match="No step had a finite gradient"):
        litlora.finetune_lora(
            **small_run | {"checkpoint_dir": beyond_float16, "precision": "16-true"}, out_dir=tmp_path
        )
    assert not (tmp_path / "final").exists()


def test_what_a_run_prints_and_leaves(small_run, tmp_path, capsys):
    train = {"max_steps": 5, "micro_batch_size": 4, "log_interval": 4, "save_interval": 2}
    result = litlora.finetune_lora(**small_run, train=train, eval={"interval": 3}, out_dir=tmp_path)
    printed = capsys.readouterr().out
    line = (
        r"^step (\d)/5 \| loss (\d\.\d{3}) \| lr \d\.\de-0\d \| [\d.]+ m?s/step \| [\d,]+ tok/s \| "
        r"peak \d+\.\d\d GiB \| \d\d:\d\d left$"
    )
    assert re.findall(line, printed, re.M) == [(str(n), f"{result.train_loss[n - 1]:.3f}") for n in (1, 2, 5)]
    figures = (rf"{name} [\d.]+ GiB" for name in ("weights", "steady", "peak", "reserved", "predicted"))
    assert re.search(r"^Rank 0 \| " + r" \| ".join(figures) + "$", printed, re.M)

    assert {path.name for path in tmp_path.iterdir()} == {
        "final",
        "logs",
        "report.html",
        "step-000002",
        "step-000004",
        "summary.json",
    }
    summary = json.loads((tmp_path / "summary.json").read_text())
    for name in ("steps", "train_loss", "val_loss", "tokens", "trained_tokens", "train_seconds", "tokens_per_second"):
        assert summary[name] == getattr(result, name)
    assert summary["ranks"] == [vars(result.ranks[0])] and summary["plan"] == dataclasses.asdict(result.plan)
    assert [validation["step"] for validation in summary["validations"]] == [0, 3, 5]
    rows = list(csv.DictReader((tmp_path / "logs/csv/version_0/metrics.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows if row["loss"]] == result.train_loss
    assert [float(row["val_loss"]) for row in rows if row["val_loss"]] == [v.loss for v in result.validations]


def test_tokens_are_those_of_the_examples(in_float32, data_file):
    rows = [json.loads(line) for line in data_file.read_text().splitlines()]
    assert in_float32.trained_tokens == sum(len(row["completion"]) + 1 for row in rows)
    markup = len("Suser\nESassistant\n")
    assert in_float32.tokens == in_float32.trained_tokens + sum(len(row["prompt"]) + markup for row in rows)


@pytest.mark.slow
def test_validation_can_be_cut_short_or_left_out(small_run, in_float32, tmp_path):
    options = small_run | {"train": {"global_batch_size": 2, "max_steps": 3}, "optimizer.lr": 0.0}
    first, part, same_part, last = litlora.finetune_lora(**options, eval={"max_iters": 1}, out_dir=tmp_path).validations
    assert first.loss == last.loss != part.loss == same_part.loss
    ends = {"initial_validation": False, "final_validation": False}
    result = litlora.finetune_lora(**small_run, eval=ends, out_dir=tmp_path / "ends")
    assert result.validations == in_float32.validations[1:3] and result.val_loss is None


@pytest.mark.slow
def test_time_limits_stop_and_save(small_run, tmp_path, monkeypatch):
    result = litlora.finetune_lora(**small_run, train={"max_time": 1e-9}, out_dir=tmp_path / "stopped")
    assert result.steps == len(result.train_loss) == 1 and result.adapter_dir.exists()
    monkeypatch.setattr("litlora.train.checkpointer._SAVE_SECONDS", 0)
    monkeypatch.setattr("litlora.train.checkpointer._MAX_STALL_FRACTION", math.inf)
    result = litlora.finetune_lora(**small_run, out_dir=tmp_path / "saving")
    assert sorted(path.name for path in result.out_dir.glob("step-*")) == ["step-000001", "step-000002"]


@pytest.mark.parametrize("warmup", [None, 0, 40])
def test_the_schedule_reaches_its_peak_and_never_wastes_a_step(warmup):
    from litlora.options.run import FinetuneOptions, OptimizerOptions, TrainOptions

    options = FinetuneOptions("model", train=TrainOptions(lr_warmup_steps=warmup), optimizer=OptimizerOptions(lr=2e-4))
    rates = [learning_rate(step, 40, options) for step in range(1, 41)]
    assert min(rates) > 0 and rates.index(2e-4) + 1 == {None: 2, 0: 1, 40: 40}[warmup]
