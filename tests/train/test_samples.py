"""The answers that a run generates."""

import pytest
import torch

from litlora.generation.engine import Engine, Request
from litlora.model import lora
from litlora.options.inference import SamplingOptions
from litlora.parallel.fabric import Ranks
from litlora.train.setup import set_up
from tests.runs import job_of, run_together
from tests.tiny import generate

PROMPTS = [[5, 80, 13, 200], [7]]


@pytest.fixture
def trainer_of(small_run, tmp_path, request):
    def started(**options):
        context = job_of(small_run | {"compile": False} | options, tmp_path)
        job = context.__enter__()
        request.addfinalizer(lambda: context.__exit__(None, None, None))
        return set_up(job, Ranks(job.devices), lambda event: None)

    return started


def answers(trainer, tokens):
    return trainer.generate([Request(each, SamplingOptions(max_new_tokens=tokens)) for each in PROMPTS], pytest.fail)


def train_a_little(trainer):
    trainer.optimizer.gradients.copy_(torch.randn(len(trainer.optimizer.gradients)))
    trainer.optimizer.step(1, 0.1)


def test_doras_gains_are_worked_out_once_for_each_answer(trainer_of, monkeypatch):
    trainer, calls, row_norms = trainer_of(lora_dora=True, lora_head=True), [], lora.row_norms.row_norms
    before = answers(trainer, 6)
    train_a_little(trainer)
    expected = generate(Engine(trainer.model), PROMPTS, 6, ())
    monkeypatch.setattr(lora.row_norms, "row_norms", lambda *inputs: calls.append(1) or row_norms(*inputs))
    assert answers(trainer, 6) == expected != before
    assert len(calls) == len(trainer.model.adapted_layers())


@pytest.mark.slow
def test_sharded_runs_give_the_same_samples(small_run, tmp_path):
    options = small_run | {"lora_dora": True, "eval.samples": 2, "optimizer.lr": 0.05}
    results = run_together({"alone": options}, 1, tmp_path / "alone")
    sharded = {policy: options | {"wrap_policy": policy} for policy in ("block", "frozen_linear")}
    results |= run_together(sharded, 2, tmp_path / "sharded")
    pages = [(result.out_dir / "report.html").read_text(encoding="utf-8") for result in results.values()]
    alone, *others = (page.partition("<h2>Sample answers")[2].partition("<h2>")[0] for page in pages)
    assert "After" in alone and others == [alone, alone]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "graphed"),
    [({}, True), ({"grad_checkpoint": True, "lora_head": True}, True), ({"cuda_graphs": False}, False)],
    ids=str,
)
def test_answers_are_graphed_and_follow_the_adapters(trainer_of, options, graphed, monkeypatch):
    trainer, replays, replay = trainer_of(accelerator="cuda", **options), [], torch.cuda.CUDAGraph.replay
    before = answers(trainer, 5)
    train_a_little(trainer)
    expected = generate(Engine(trainer.model), PROMPTS, 5, ())
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    built, up = [], lora.LoRALinear._scaled_b
    monkeypatch.setattr(lora.LoRALinear, "_scaled_b", lambda layer: built.append(layer) or up(layer))
    assert answers(trainer, 5) == expected != before
    assert len(replays) == 4 * graphed and len(built) == len(set(built))
