"""Whole runs with each objective."""

import json
import math
from dataclasses import dataclass

import pytest
import torch

import litlora
from litlora.objectives import Supervised
from litlora.train.trainer import Trainer
from tests.objectives.cases import CASES, SAMPLING, options_of, pairs
from tests.runs import adapter_of, run_together

WITH_MOST_PARTS = ("dpo with a supervised term", "kto", "grpo with a KL penalty", "grpo")


def assert_same(result, expected):
    assert result.train_loss == pytest.approx(expected.train_loss, rel=1e-4, abs=1e-6)
    assert (result.val_loss or 0) == pytest.approx(expected.val_loss or 0, rel=1e-4, abs=1e-6)
    assert (result.train_reward, result.tokens) == (expected.train_reward, expected.tokens)
    torch.testing.assert_close(adapter_of(result), adapter_of(expected), atol=2e-4, rtol=0)


def spectral(options):
    """AdamW would turn the rounding of a gradient near zero into a whole step."""
    return options | {"optimizer.name": "spectral"}


@pytest.mark.parametrize("case", ["dpo with a supervised term", "kto", "grpo"])
def test_micro_batches_and_resuming_change_nothing(case, tied_llama, tmp_path):
    options = spectral(options_of(case, tied_llama)) | {"train.max_steps": 3, "eval.initial_validation": False}
    whole = litlora.finetune_lora(**options, out_dir=tmp_path / "whole")
    options |= {"out_dir": tmp_path / "parts", "train.micro_batch_size": 1}
    litlora.finetune_lora(**options, callbacks=[lambda event: event.stop()])
    assert_same(litlora.finetune_lora(**options, resume=True), whole)
    summary = json.loads((whole.out_dir / "summary.json").read_text())
    if case == "grpo":
        logs = [(tmp_path / run / "logs/completions.jsonl").read_text() for run in ("whole", "parts")]
        assert logs[0] == logs[1] and len(logs[0].splitlines()) == len(summary["train_reward"]) == 3
    else:
        assert {"accuracy", "margin"} <= summary["train_metrics"].keys() & summary["validations"][-1]["metrics"].keys()


@pytest.mark.slow
def test_ranks_and_wrap_policies_change_nothing(untied_qwen, tmp_path):
    cases = {case: spectral(options_of(case, untied_qwen, rows=5)) for case in WITH_MOST_PARTS}
    cases["kto"] |= {"new_tokens": ["river"], "quantize": "int8"}
    alone = run_together(cases, 1, tmp_path / "alone")
    dpo, kto, with_kl, grpo = cases
    pairings = [(dpo, "ignored_states"), (dpo, "none"), (kto, "pipeline"), (with_kl, "block"), (grpo, "pipeline")]
    pairings += [(grpo, "frozen_linear")]
    shared = run_together({each: cases[each[0]] | {"wrap_policy": each[1]} for each in pairings}, 2, tmp_path / "two")
    for (case, _), result in shared.items():
        assert_same(result, alone[case])


def test_the_reference_is_the_initial_adapter_and_is_computed_once(tied_llama, tmp_path, monkeypatch):
    options = options_of("dpo", tied_llama, rows=4, held_out=0) | {"train.max_steps": 3}
    first = litlora.finetune_lora(**options, out_dir=tmp_path / "first")
    calls, log_probs = [], Trainer.log_probs
    monkeypatch.setattr(Trainer, "log_probs", lambda *given, **named: calls.append(1) or log_probs(*given, **named))
    options |= {"initial_adapter": first.out_dir, "out_dir": tmp_path / "second"}
    litlora.finetune_lora(**options, callbacks=[lambda event: event.step == 2 and event.stop()])
    assert len(calls) == 1
    second = litlora.finetune_lora(**options, resume=True)
    assert first.train_loss[-1] < 0.6 and first.train_metrics["accuracy"][-1] == 1
    assert second.train_loss[0] == pytest.approx(math.log(2), rel=1e-5) and second.train_loss[2] < second.train_loss[1]


def test_a_step_without_signal_runs_no_backward_pass(tied_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "accumulate", pytest.fail)
    options = spectral(options_of("grpo", tied_llama, held_out=0))
    options["objective"] = SAMPLING | {"rewards": lambda completions: [0.1] * len(completions)}
    result = litlora.finetune_lora(**options, out_dir=tmp_path)
    assert result.train_reward == pytest.approx([0.1, 0.1]) and result.train_metrics["no_signal"] == [1, 1]
    assert not any(tensor.any() for name, tensor in adapter_of(result).items() if "lora_B" in name)
    assert "nothing to learn from" in capsys.readouterr().out


@pytest.mark.slow
def test_an_objective_of_ones_own_can_repeat_supervised_training(small_run, tmp_path):
    @dataclass
    class Scaled(litlora.Objective):
        beta: float = 2.0
        mean_over = "tokens"

        def loss(self, answers):
            return self.beta * Supervised().loss(answers)[0], {"answer_tokens": answers.length}

    options = small_run | {"eval.samples": 0, "train.max_steps": 2}
    expected = litlora.finetune_lora(**options, out_dir=tmp_path / "sft")
    own = options | {"objective": {"name": Scaled(), "beta": 1.0}}
    (result,) = run_together({"own": own}, 2, tmp_path).values()
    assert_same(result, expected)
    assert sum(result.train_metrics["answer_tokens"]) * 7 == pytest.approx(result.trained_tokens)
    with pytest.raises(litlora.OptionError, match="Scaled was given from Python"):
        litlora.finetune_lora(config=result.adapter_dir / "hyperparameters.yaml", out_dir=tmp_path / "again")


class Averaged(litlora.Objective):
    def loss(self, answers):
        return -answers.log_prob.mean(), {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "ppo"}, "Use one of sft, dpo"),
        ({"objective": {"beta": 0.1}}, "objective.beta does not apply to the objective sft"),
        ({"objective": {"name": "dpo", "rewards": ["valid_json"]}}, "objective.rewards does not apply"),
        ({"objective": {"name": "orpo", "sft_weight": 1}}, "objective.sft_weight does not apply"),
        ({"objective": {"name": "dpo", "beta": 0}}, "would learn no preference"),
        ({"objective": "grpo"}, "needs --objective.rewards"),
        ({"objective": "kto", "train.global_batch_size": 1}, "Raise train.global_batch_size"),
        ({"objective": "dpo", "data.mask_prompt": False}, "data.mask_prompt does not apply"),
        ({"data.rejected_field": "bad"}, "data.rejected_field does not apply"),
        ({"objective": Averaged()}, "one value for each answer"),
        ({"objective": Averaged}, "an instance of litlora.Objective"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_an_objective_cannot_use_is_refused(options, message, tied_llama, tmp_path):
    with pytest.raises(litlora.OptionError, match=message):
        litlora.finetune_lora(tied_llama, **{"data.path": pairs(4)} | options, out_dir=tmp_path)


def test_the_plan_counts_rounds_of_sampling(tied_llama):
    options = options_of("grpo", tied_llama, rows=64) | {"accelerator": "cuda", "train.global_batch_size": 64}
    options["objective"] = SAMPLING | {"max_new_tokens": 200}
    fastest, least = (litlora.plan(**options, gpu="h100", optimize=aim) for aim in ("runtime", "memory"))
    assert (fastest.sampled_at_once, least.sampled_at_once) == (192, 3)
    assert least.estimated_seconds > 3 * fastest.estimated_seconds


def test_full_fine_tuning_refuses_other_objectives(tied_llama, tmp_path):
    with pytest.raises(litlora.OptionError, match="use finetune_lora"):
        litlora.finetune_full(tied_llama, data=pairs(4), objective="dpo", out_dir=tmp_path)


@pytest.mark.slow
def test_a_sweep_keeps_the_highest_reward(tied_llama, tmp_path):
    options = options_of("grpo", tied_llama)
    del options["optimizer.lr"]
    result = litlora.sweep(**options, grid={"optimizer.lr": [1e-6, 0.1]}, out_dir=tmp_path)
    losses = [trial.losses[100] for trial in result.trials]
    assert result.validations[-1].metrics["reward"] == pytest.approx(-min(losses)) and len(set(losses)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_cpus_result(case, tied_llama, tmp_path):
    options = spectral(options_of(case, tied_llama, held_out=0))
    expected = litlora.finetune_lora(**options, out_dir=tmp_path / "cpu")
    options |= {"accelerator": "cuda", "cuda_graphs": "auto" if "grpo" in case else True}
    assert_same(litlora.finetune_lora(**options, out_dir=tmp_path / "cuda"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["dpo", "grpo"])
def test_a_gpus_default_precision(case, tied_llama, tmp_path):
    """That is bfloat16, or on an older GPU float16 with a scaled loss."""
    options = spectral(options_of(case, tied_llama))
    expected = litlora.finetune_lora(**options, out_dir=tmp_path / "cpu")
    del options["precision"]
    result = litlora.finetune_lora(**options | {"accelerator": "cuda", "cuda_graphs": True}, out_dir=tmp_path / "cuda")
    assert "16" in result.plan.precision and result.plan.cuda_graphs
    assert not result.skipped_steps and math.isfinite(result.val_loss)
    assert case == "grpo" or result.train_loss == pytest.approx(expected.train_loss, abs=0.003)  # Samples may differ.
