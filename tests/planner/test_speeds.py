"""What is measured is checked for its use, never for its size."""

import itertools
import math
import types
from dataclasses import astuple

import pytest
import torch

import litlora
from benchmarks.model_shapes import write_config
from litlora.checkpoint.folder import Checkpoint
from litlora.cli import main
from litlora.model.config import Dtypes, LoRAConfig
from litlora.parallel.fabric import Ranks
from litlora.planner import inputs, speeds
from litlora.planner.cards import named_card
from litlora.train.start import run
from tests.runs import run_together


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ticks", [[1e-3], [1e-9, 5.0, 1e-4]], ids=["steady", "erratic"])
def test_any_clock_gives_usable_speeds(untied_qwen, device, ticks, monkeypatch):
    clock = itertools.accumulate(itertools.cycle(ticks))
    monkeypatch.setattr(speeds, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setitem(speeds._MANY_TOKENS, "gpu", 64)
    model = Checkpoint.open(str(untied_qwen)).empty_model(LoRAConfig(), Dtypes(), None)
    found = speeds.measure_device(model, torch.device(device), speeds.ASSUMED_CPU)
    assert all(0 < value < math.inf for value in astuple(found)) and found.link == speeds.ASSUMED_CPU.link
    if len(ticks) == 1:
        assert found.host_ops == pytest.approx(100 / 1e-3 * (1 if device == "cpu" else 4))


def run_with_one_slow_link(jobs, report):
    """The measurement is real, but for the link that the second rank finds."""
    measure = speeds._bus_bandwidth

    def bandwidth(ranks: Ranks, group):
        assert measure(ranks, group) > 0
        return 1e12 if ranks.index == 0 else 1.0

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(inputs._FLOPS_WORTH_MEASURING, "cpu", 0)
        patch.setattr(speeds, "_bus_bandwidth", bandwidth)
        patch.setitem(speeds._LARGEST_MESSAGE, "cpu", 0)
        return {name: run(job, report) for name, job in jobs.items()}


@pytest.mark.slow
def test_all_ranks_plan_for_the_slowest_link(small_run, tmp_path):
    options = small_run | {"lora_r": 64, "train.max_steps": 1}  # Its gradients outweigh a step's activations.
    plan = run_together({"auto": options}, 2, tmp_path, run_with_one_slow_link)["auto"].plan
    assert plan.wrap_policy == "pipeline" and plan.estimated_seconds > plan.exchanged_gib_per_update * 2**30 / 2


def test_a_short_run_is_not_measured(small_run, monkeypatch):
    monkeypatch.setattr(speeds, "_seconds", lambda *_: pytest.fail("It was measured."))
    assert litlora.plan(**small_run, json=True).estimated_seconds > 0


def test_the_estimate_for_an_h200_is_near_a_measured_step(tmp_path):
    """A prototype of litlora's step took 0.50 s there, for four rows of 2,048 tokens."""
    folder = write_config("meta-llama/Llama-3.1-8B-Instruct", tmp_path)
    plan = litlora.plan(folder, gpu="h200", compile=True, train={"global_batch_size": 4}, json=True)
    assert plan.estimated_seconds == pytest.approx(0.5, rel=0.25)


def test_a_card_is_found_by_its_usual_names(tmp_path, capsys):
    names = [
        "NVIDIA GeForce RTX 4090",
        "4090",
        "Tesla T4",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA H100 80GB HBM3",
        "A100 40GB",
    ]
    assert [named_card(name).name for name in names] == ["rtx4090", "rtx4090", "t4", "a100", "h100", "a100-40gb"]
    folder = str(write_config("meta-llama/Llama-3.2-1B-Instruct", tmp_path))
    refusals = {
        "--gpu rtx9090": "not one of t4, ",
        "--gpu t4 --precision bf16-true": "t4 has no bfloat16",
        "--gpu h100 --accelerator cpu": "but accelerator is cpu",
        "--gpu a10g --matmul fp8": "compute capability 8.9",
    }
    for flags, words in refusals.items():
        assert main(["plan", folder, *flags.split()]) == 2 and words in capsys.readouterr().err
