import functools
import re

import pytest
import torch

import litlora
from litlora.train import start as attempts
from litlora.train.pipeline_trainer import PipelineTrainer
from litlora.train.start import run
from litlora.train.trainer import Trainer
from tests.faults import during_step, during_validation
from tests.kills import outcome_of
from tests.processes import complete
from tests.runs import assert_same_training


@pytest.fixture(scope="module")
def options(small_run):
    return small_run | {"train.max_steps": 5, "lora_dropout": 0.2}


@pytest.fixture(scope="module")
def roomy(options, tmp_path_factory):
    return litlora.finetune_lora(**options, out_dir=tmp_path_factory.mktemp("roomy"))


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def shrink_memory(set_attribute=setattr, rank=None):
    """From step 4 on, the first plan's micro-batches fail half-way through the backward pass, with gradients added."""
    now = {}

    def cramped(self, accumulate, *arguments):
        first_plan = now.setdefault("plan", self.plan)
        if "short" not in now or self.plan != first_plan or rank not in (None, self.ranks.index):
            return accumulate(self, *arguments)
        with self.model.blocks[2 if self.plan.stages else 1].register_full_backward_pre_hook(allocate_too_much):
            return accumulate(self, *arguments)

    for kind, name in ((Trainer, "accumulate"), (PipelineTrainer, "accumulate_together")):
        set_attribute(kind, name, functools.partialmethod(cramped, getattr(kind, name)))
    during_step(4, lambda: now.update(short=True), set_attribute)


@pytest.mark.slow
def test_the_update_is_redone_with_a_tighter_plan(options, roomy, tmp_path, monkeypatch, capsys):
    shrink_memory(monkeypatch.setattr)
    result = litlora.finetune_lora(**options, out_dir=tmp_path)
    assert "Rank 0 ran out of memory in step 4, which is retried" in capsys.readouterr().out
    assert result.plan.passes != roomy.plan.passes
    assert_same_training(result, roomy)


@pytest.mark.slow
def test_unsharded_ranks_redo_it_together(options, roomy, tmp_path):
    printed = complete(options | {"wrap_policy": "none"}, tmp_path, 2, functools.partial(shrink_memory, rank=1))
    assert "Rank 1 ran out of memory in step 4, which is retried" in printed
    torch.testing.assert_close(outcome_of(tmp_path), outcome_of(roomy.out_dir), atol=5e-5, rtol=0)


def run_short_of_memory_at_first(job, report, work):
    if not job.restarts:
        shrink_memory(rank=1)
    return run(job, report, work)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["block", "pipeline"])
def test_sharded_ranks_restart_from_the_last_checkpoint(policy, options, roomy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(attempts, "run", run_short_of_memory_at_first)
    sharded = {"devices": 2, "wrap_policy": policy, "train.save_interval": 1}
    result = litlora.finetune_lora(**options | sharded, out_dir=tmp_path)
    printed = capsys.readouterr().out
    assert re.search(r"Rank 1 ran out of memory, so the run starts again from .*step-00000[23] with a tighter", printed)
    first, second = re.findall(r"^Plan: .*(?:\n  .*)*", printed, re.M)
    assert first != second
    assert_same_training(result, roomy)


@pytest.mark.slow
def test_a_validation_that_runs_out_restarts_the_run(options, roomy, tmp_path, monkeypatch, capsys):
    during_validation(3, allocate_too_much, monkeypatch.setattr)
    assert_same_training(litlora.finetune_lora(**options, out_dir=tmp_path), roomy)
    assert "starts again from the first step" in capsys.readouterr().out


@pytest.mark.slow
def test_when_no_plan_helps_it_says_what_would(options, tmp_path, monkeypatch):
    monkeypatch.setattr(attempts, "_MAX_RESTARTS", 1)
    during_step(3, allocate_too_much, monkeypatch.setattr)
    with pytest.raises(litlora.TrainingError, match=r"ran out of memory.*--quantize nf4.*continue from .*step-000002"):
        litlora.finetune_lora(**options | {"train.save_interval": 2}, out_dir=tmp_path)
