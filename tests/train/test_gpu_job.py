"""The command as a user runs it, on one GPU and on two, held to the same run on a CPU."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import litlora
from litlora.parallel.fabric import Ranks
from litlora.planner.search import Search
from litlora.train.result import Result
from litlora.train.setup import set_up
from tests import tiny
from tests.runs import adapter_of, job_of, run_each, run_together

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def options(data_file, val_file, tmp_path_factory):
    """Three optimizer steps, at a learning rate with which each changes the next loss by far more than rounding."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2, "vocab_size": 264}
    return {
        "checkpoint_dir": tiny.write_checkpoint(tmp_path_factory.mktemp("model"), **shape),
        "data.path": data_file,
        "data.val_path": val_file,
        "lora_r": 8,
        "train.global_batch_size": 5,
        "optimizer.lr": 0.01,
        "eval.max_new_tokens": 3,
    }


@pytest.fixture(scope="module")
def on_the_cpu(options, tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("cpu")
    return litlora.finetune_lora(**options, accelerator="cpu", precision="32-true", out_dir=out_dir)


def finetune_lora(options, out_dir):
    flags = [f"--{name}={value}" for name, value in (options | {"out_dir": out_dir}).items()]
    command = [sys.executable, "-m", "litlora", "finetune_lora", *flags]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(ended.stdout)
    assert ended.returncode == 0
    # Python's warnings, torch's log lines, Lightning's advice, a failed fast path, and the pretend GPU's complaints
    stray = r"Warning|\b[WE]\d{4} |set_float32_matmul_precision|Using .* in place of|pretend GPU:"
    assert not re.search(stray, ended.stdout)
    return Result.read(out_dir)


def assert_close_in_16_bits(result, expected):
    assert expected.val_loss < 0.97 * expected.validations[0].loss
    assert result.train_loss == pytest.approx(expected.train_loss, rel=5e-3)
    assert result.val_loss == pytest.approx(expected.val_loss, rel=5e-3)
    ups = ({name: t for name, t in adapter_of(run).items() if "lora_B" in name} for run in (result, expected))
    assert tiny.relative_error(*ups) < 0.2


def test_a_compiled_and_graphed_run_has_the_cpus_losses_and_no_stray_warning(options, on_the_cpu, tmp_path):
    result = finetune_lora(options | {"compile": "true"}, tmp_path)
    assert result.plan.compile and result.plan.cuda_graphs and result.plan.precision != "32-true"
    assert_close_in_16_bits(result, on_the_cpu)


@two_gpus
def test_the_command_shards_and_compiles_on_two_gpus(options, on_the_cpu, tmp_path):
    result = finetune_lora(options | {"devices": 2, "wrap_policy": "block", "compile": "true"}, tmp_path)
    assert result.plan.compile and len(result.ranks) == 2
    assert_close_in_16_bits(result, on_the_cpu)


@two_gpus
def test_every_policy_on_two_gpus_has_the_cpus_losses(options, on_the_cpu, tmp_path):
    runs = {
        policy: options | {"wrap_policy": policy, "compile": False, "grad_checkpoint": policy != "ignored_states"}
        for policy in ("none", "block", "ignored_states", "frozen_linear", "pipeline")
    }
    for policy, result in run_together(runs, 2, tmp_path).items():
        assert result.plan.wrap_policy == policy and result.plan.precision != "32-true"
        assert_close_in_16_bits(result, on_the_cpu)


def test_a_graphed_run_resumes_to_the_same_result(options, on_the_cpu, tmp_path):
    """The graphs read the adapters' cast copies, which must follow the checkpoint and every step."""
    settings = options | {"compile": False, "out_dir": tmp_path, "eval.samples": 0, "eval.max_new_tokens": 0}
    assert litlora.finetune_lora(**settings, train={"max_time": 1e-6}).steps == 1
    result = litlora.finetune_lora(**settings, resume=True)
    assert result.plan.cuda_graphs and result.plan.casts_adapters_once
    assert_close_in_16_bits(result, on_the_cpu)


def test_full_fine_tuning_adds_to_its_gradients_in_place(options, tmp_path):
    """Setting them aside until the backward pass ends, as is done for adapters, would hold a second copy of them."""
    settings = {name: value for name, value in options.items() if name != "lora_r"}
    with job_of(settings | {"method": "full", "compile": False, "cuda_graphs": False}, tmp_path) as job:
        trainer = set_up(job, Ranks(job.devices), print)
        with trainer.optimizer.accumulating():
            assert all(parameter.grad is not None for parameter in trainer.model.parameters())


@two_gpus
def test_a_pipelines_stages_replay_cuda_graphs(options, on_the_cpu, tmp_path):
    """One row at a time, so that the first stage has two micro-batches between their forward and backward graphs."""
    graphed = {"wrap_policy": "pipeline", "compile": False, "cuda_graphs": True, "train.micro_batch_size": 1}
    planned = {"wrap_policy": "pipeline", "compile": False, "grad_checkpoint": True}
    for result in run_together({"graphed": options | graphed, "planned": options | planned}, 2, tmp_path).values():
        assert result.plan.cuda_graphs and len(result.plan.stages) == 2
        assert_close_in_16_bits(result, on_the_cpu)


def run_with_spare_memory_spent(jobs, report):
    """A run this short would gain too little for the planner to choose these."""
    fastest = Search._fastest_fsdp

    def sparing(self, sharding, may_replicate, budget):
        layout = fastest(self, sharding, may_replicate, budget)
        size = 2 if sharding.wrap_policy == "block" else 1
        return layout._replace(sharding=replace(layout.sharding, unsharded_blocks=size, blocks_per_unit=size))

    Search._fastest_fsdp = sparing
    return run_each(jobs, report)


@two_gpus
def test_blocks_that_stay_unsharded_through_a_step_have_the_cpus_losses(options, on_the_cpu, tmp_path):
    shared = options | {"compile": False, "train.micro_batch_size": 1, "eval.max_new_tokens": 0}
    runs = {policy: shared | {"wrap_policy": policy} for policy in ("block", "frozen_linear")}
    for result in run_together(runs, 2, tmp_path, run_with_spare_memory_spent).values():
        assert result.plan.unsharded_blocks
        assert_close_in_16_bits(result, on_the_cpu)
