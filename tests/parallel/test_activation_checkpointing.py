"""Each way of saving memory, forced on a run that has no need of it, leaves the result as it is."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from litlora.model.config import LoRAConfig
from litlora.model.transforms import ActivationCheckpointing, ActivationPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.plan import MicroBatchPlan, Plan
from litlora.planner.planner import Planner
from litlora.planner.tracing import LiveBytes
from litlora.train.run import run
from tests import tiny
from tests.families.variants import write_variant
from tests.runs import assert_same_training, run_together

EVERY = ActivationPolicy(3, 2, 7)
FORCED = {  # A sharding, and the activation checkpointing of micro-batches of over the usual 70 tokens
    1: {
        "one block checkpointed": (Sharding(), ActivationPolicy(1)),
        "checkpointed, offloaded and tiled": (Sharding(), EVERY),
        "weights offloaded": (Sharding(cpu_offloaded_blocks=2), EVERY),
        "all weights offloaded": (Sharding(cpu_offloaded_blocks=3, offloads_table=True), EVERY),
    },
    2: {
        "a replicated block": (Sharding("block", 2, replicated_blocks=1), EVERY),
        "units of two, one kept": (Sharding("block", 2, unsharded_blocks=2, blocks_per_unit=2), EVERY),
        "a block kept": (Sharding("ignored_states", 2, unsharded_blocks=1, offloads_table=True), ActivationPolicy(1)),
        "blocks, no prefetch": (Sharding("block", 2, prefetch=False), EVERY),
        "layers, no prefetch": (Sharding("frozen_linear", 2, prefetch=False), ActivationPolicy(3, 3)),
        "layers": (Sharding("frozen_linear", 2), ActivationPolicy(2, 1)),
        "sharded, weights offloaded": (Sharding("ignored_states", 2, cpu_offloaded_blocks=1, prefetch=False), EVERY),
    },
}
MOST = ("all weights offloaded", "units of two, one kept", "layers, no prefetch")


def run_forced(jobs, report):
    results, make_plan = {}, Planner.plan
    for (setup, name), job in jobs.items():
        sharding, policy = FORCED[job.devices.count][name]
        if policy == EVERY:
            policy = replace(policy, recomputed_blocks=job.checkpoint.config.layers)
        usual = ActivationPolicy(policy.recomputed_blocks) if sharding.cpu_offloaded_blocks else ActivationPolicy()
        forced = Plan.fields_of(sharding) | {"passes": [MicroBatchPlan(70, usual, 9), MicroBatchPlan(999, policy, 9)]}

        def plan(planner, share, forced=forced):
            return replace(make_plan(planner, share), micro_batch_tokens=70, stages=[], **forced)

        with mock.patch.object(Planner, "plan", plan):
            results[setup, name] = run(job, report)
    return results


@pytest.fixture(scope="module")
def setups(small_run, untied_qwen, tmp_path_factory):
    base = small_run | {"train.global_batch_size": 5, "train.max_steps": 2, "train.max_norm": 0.3}
    return {
        "tied, with dropout": base | {"lora_dropout": 0.2, "lora_head": True},
        "NF4, last two blocks": base | {"checkpoint_dir": untied_qwen, "quantize": "nf4", "lora_layers": 2},
        "experts": base | {"checkpoint_dir": write_variant("mixtral", tmp_path_factory.mktemp("mixtral"))},
        "parallel": base | {"checkpoint_dir": write_variant("gpt_neox", tmp_path_factory.mktemp("neox"))},
        "recurrent": base | {"checkpoint_dir": write_variant("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))},
        "carry": base | {"checkpoint_dir": write_variant("gemma4", tmp_path_factory.mktemp("gemma4"))},
    }


@pytest.fixture(scope="module")
def expected(setups, tmp_path_factory):
    return run_together(setups, 1, tmp_path_factory.mktemp("expected"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_saving_memory_never_changes_the_result(ranks, setups, expected, tmp_path):
    runs = {(setup, name): options for setup, options in setups.items() for name in FORCED[ranks]}
    # The larger models take only the cases that combine the most.
    runs = {key: options for key, options in runs.items() if key[0] not in ("recurrent", "carry") or key[1] in MOST}
    results = run_together(runs, ranks, tmp_path, run_forced)
    for (setup, name), result in results.items():
        assert result.plan.sharding == FORCED[ranks][name][0]
        assert_same_training(result, expected[setup])
    if ranks == 2:
        replicated, partly = (
            run.ranks[0].weights_gib for run in (expected["parallel"], results["parallel", "a replicated block"])
        )
        assert 0.55 < partly / replicated < 0.7


def test_checkpointing_and_tiling_lower_the_peak(untied_qwen):
    batch, _ = tiny.one_batch(tiny.random_examples([40] * 20, shared=0))
    model = tiny.load_model(untied_qwen, LoRAConfig(tiny.BLOCK_PARTS))[0]
    transform, peaks = ActivationCheckpointing(model, tiny.CPU), []
    for settings in ((), (2,), (3,), (3, 0, 50)):
        transform.policy = ActivationPolicy(*settings)
        with LiveBytes() as counter:
            model(batch).sum().backward()
        peaks.append(max(counter.timeline))
    assert peaks == sorted(peaks, reverse=True) and peaks[2] < 0.6 * peaks[0] and peaks[3] < 0.95 * peaks[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloaded_inputs_leave_the_device_and_come_back(untied_qwen, device):
    model = tiny.load_model(untied_qwen, LoRAConfig(tiny.BLOCK_PARTS), device=torch.device(device))[0]
    batch = tiny.one_batch(tiny.random_examples())[0].to(torch.device(device))
    _, expected = tiny.adapter_gradients(model, batch)
    inputs = []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    ActivationCheckpointing(model, torch.device(device), ActivationPolicy(3, 2))
    model.zero_grad()
    loss = -model(batch).sum()
    assert [held() is not None for held in inputs[1:]] == [False, True]
    loss.backward()
    assert tiny.relative_error({name: model.get_parameter(name).grad for name in expected}, expected) < 1e-5
