"""Each way of saving memory, forced on a run that has no need of it, leaves the result as it is."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from litlora.model import offloading
from litlora.model.config import LoRAConfig
from litlora.model.lora import linear_layers
from litlora.model.transforms import ActivationCheckpointing, ActivationPolicy
from litlora.parallel.fsdp import Sharding, offload
from litlora.planner.plan import MicroBatchPlan, Plan
from litlora.planner.planner import Planner
from litlora.planner.tracing import LiveBytes
from litlora.train.start import run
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
TIED, WEIGHED = "tied, with dropout", (("parallel", "a replicated block"), ("parallel", "a block kept"))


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
    damped = base | {"optimizer.eps": 1e-4}  # AdamW would magnify the rounding of a gradient that is nearly zero.
    return {
        TIED: base | {"lora_dropout": 0.2, "lora_head": True},
        "NF4, last two blocks": base | {"checkpoint_dir": untied_qwen, "quantize": "nf4", "lora_layers": 2},
        "experts": base | {"checkpoint_dir": write_variant("mixtral", tmp_path_factory.mktemp("mixtral"))},
        "parallel": base | {"checkpoint_dir": write_variant("gpt_neox", tmp_path_factory.mktemp("neox"))},
        "recurrent": damped | {"checkpoint_dir": write_variant("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))},
        "carry": damped | {"checkpoint_dir": write_variant("gemma4", tmp_path_factory.mktemp("gemma4"))},
    }


@pytest.fixture(scope="module")
def expected(setups, tmp_path_factory):
    return run_together(setups, 1, tmp_path_factory.mktemp("expected"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_saving_memory_never_changes_the_result(ranks, setups, expected, tmp_path):
    runs = {(setup, name): options for setup, options in setups.items() for name in FORCED[ranks]}
    # One setup takes every case, and the others those that combine the most, or whose weights are compared below.
    runs = {key: options for key, options in runs.items() if key[0] == TIED or key[1] in MOST or key in WEIGHED}
    results = run_together(runs, ranks, tmp_path, run_forced)
    for (setup, name), result in results.items():
        assert result.plan.sharding == FORCED[ranks][name][0]
        assert_same_training(result, expected[setup])
    if ranks == 2:
        replicated, partly = (
            run.ranks[0].weights_gib for run in (expected["parallel"], results["parallel", "a replicated block"])
        )
        assert results["parallel", "a block kept"].ranks[0].weights_gib < 0.55 * replicated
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloaded_weights_are_copied_a_block_ahead(untied_qwen, device, monkeypatch):
    device, lora = torch.device(device), LoRAConfig(tiny.BLOCK_PARTS)
    model = tiny.load_model(untied_qwen, lora, device=device)[0]
    batch = tiny.one_batch(tiny.random_examples([9, 12]))[0].to(device)
    _, expected = tiny.adapter_gradients(model, batch)
    weights = {layer: layer.weight for layer in linear_layers(model.blocks)}
    ActivationCheckpointing(model, device, ActivationPolicy(3))
    offload(model, Sharding(cpu_offloaded_blocks=3), device, rank=0)
    for layer, weight in weights.items():
        layer.weight.copy_(weight)
    events, copy = [], offloading._CopyStream.copy
    blocks = {block.qkv.weight.data_ptr(): index for index, block in enumerate(model.blocks)}

    def noting_copy(stream, source, target):
        events.extend([f"copy {blocks[source.data_ptr()]}"] if source.data_ptr() in blocks else [])
        return copy(stream, source, target)

    monkeypatch.setattr(offloading._CopyStream, "copy", noting_copy)
    for index, block in enumerate(model.blocks):
        block.qkv.register_forward_hook(lambda *_, index=index: events.append(str(index)))
    model.zero_grad()
    _, gradients = tiny.adapter_gradients(model, batch)
    assert ", ".join(events) == "copy 0, copy 1, 0, copy 2, 1, 2, 2, copy 0, 1, 0"
    assert tiny.relative_error(gradients, expected) < 1e-5 and all(layer.weight.is_cpu for layer in weights)


@pytest.mark.gpu
def test_per_layer_embeddings_are_looked_up_on_the_cpu(tmp_path):
    device = torch.device("cuda")
    model = tiny.load_model(write_variant("gemma4", tmp_path), LoRAConfig(), device=device)[0]
    batch, table = tiny.one_batch(tiny.random_examples([9]))[0].to(device), model.layer_inputs.layer_embedding
    expected, weight = model.embed(batch), table.weight
    offload(model, Sharding(offloads_table=True), device, rank=0)
    assert table.weight.copy_(weight).is_cpu
    torch.testing.assert_close(model.embed(batch), expected)
