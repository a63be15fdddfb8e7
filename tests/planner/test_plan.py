import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from litlora import OptionError
from litlora.checkpoint.folder import Checkpoint
from litlora.files import write_json
from litlora.model.fast_paths import Case, FastPaths
from litlora.model.transforms import ActivationPolicy
from litlora.options.parser import parse_options
from litlora.parallel.devices import Devices
from litlora.planner import hardware
from litlora.planner.cards import named_card
from litlora.planner.describe import describe_plan
from litlora.planner.hardware import GIB, Hardware, require_precision
from litlora.planner.inputs import PlanInputs
from tests import tiny

PCIE, NVLINK = (named_card(name).speeds(torch.bfloat16) for name in ("rtx4090", "a100"))


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    """For Mistral-7B, whose weights take 13.5 GiB."""
    folder = tmp_path_factory.mktemp("mistral")
    write_json(folder / "config.json", {"model_type": "mistral"})
    checkpoint = Checkpoint.open(str(folder))

    def make(gib, ranks=1, lengths=(300,) * 32, device="cuda", nodes=1, host_gib=math.inf, speeds=None, **options):
        examples = tiny.random_examples(lengths, shared=options.pop("shared", 0))
        inputs = PlanInputs(parse_options(folder, None, options)[0], checkpoint, examples)
        paths = FastPaths.assumed(inputs.empty_model("bf16-true"), device).used
        machine = Hardware(gib * GIB, 0, host_gib * GIB, device, ranks, nodes, paths, speeds)
        return inputs.fitting_planner("bf16-true", machine)

    return make


@pytest.fixture(scope="module")
def plan(planner):
    return lambda *arguments, **options: planner(*arguments, **options).plan()


@pytest.mark.slow
def test_memory_is_saved_in_order_of_cost_and_the_limit_always_holds(plan):
    plans = [plan(gib, 4, (1000,) * 16, speeds=NVLINK) for gib in (80, 24, 12, 8, 3)]
    assert all(0.5 * p.memory_limit_gib < p.predicted_peak_gib < p.memory_limit_gib for p in plans[1:])
    assert all(p.memory.total_gib == p.predicted_peak_gib for p in plans)
    roomy, smaller, *sharded, offloading = plans
    assert (roomy.wrap_policy, roomy.micro_batch_tokens, roomy.grad_checkpoint) == ("none", 3996, False)
    assert (smaller.wrap_policy, smaller.micro_batch_tokens, smaller.grad_checkpoint) == ("none", 1000, False)
    assert all(p.wrap_policy != "none" for p in sharded)
    assert [p.streamed_blocks > 0 for p in plans] == [False] * 4 + [True] and offloading.host_gib > 1
    assert roomy.estimated_seconds < sharded[-1].estimated_seconds < offloading.estimated_seconds


def test_the_link_decides_between_fsdp_and_a_pipeline(plan):
    """One long row for each rank: a pipeline would stand idle for much of the step."""
    rows = {"lengths": (4000,) * 8, "train.global_batch_size": 4}
    fast, slow = (plan(13, 4, speeds=replace(NVLINK, link=link, network=link), **rows) for link in (2e11, 2e9))
    assert fast.sharding.uses_fsdp and slow.wrap_policy == "pipeline"
    assert 0 < fast.whole_blocks < 32 and slow.exchanged_gib_per_update < 0.1 * fast.exchanged_gib_per_update


def test_replicas_on_other_machines_are_reached_over_the_network(plan):
    """Each reduce-scatter of HSDP ends in an all-reduce of all gradients between the machines."""
    full = {"method": "full", "wrap_policy": "block", "lengths": (300,) * 16}
    slow, slower = (plan(80, 16, nodes=2, speeds=replace(NVLINK, network=rate), **full) for rate in (2e9, 1e9))
    assert slow.shard_ranks == 8
    assert slower.estimated_seconds - slow.estimated_seconds == pytest.approx(4 * 7.24e9 / 2e9, rel=0.1)


def test_the_optimizers_workspace_lies_outside_the_graphs_pool(planner):
    short = {"lengths": (100,) * 16, "train.global_batch_size": 2}
    roomy = planner(80, **short)
    graphed, workspace = roomy.plan(), roomy.memory.optimizer_workspace / GIB
    assert graphed.cuda_graphs and workspace == 0.5
    memory = graphed.memory
    limit = 1.01 * (memory.weights_gib + memory.adapters_and_optimizer_gib) + 2 * workspace
    assert not planner(limit, **short).plan().cuda_graphs


def test_a_pipeline_that_can_not_be_formed_is_refused(planner):
    with pytest.raises(OptionError, match="37 devices can't be divided into pipelines of at most 32 stages"):
        planner(80, 37, wrap_policy="pipeline")


def test_a_named_policy_that_is_far_slower_says_so(plan):
    rows = {"lengths": (200,) * 1600, "speeds": replace(PCIE, link=5e9, network=5e9)}
    named, chosen = plan(10, 4, wrap_policy="block", **rows), plan(10, 4, **rows)
    assert named.faster_policy == chosen.wrap_policy == "pipeline" and chosen.faster_policy is None
    assert named.estimated_seconds > 3 * named.faster_seconds == pytest.approx(3 * chosen.estimated_seconds, rel=0.1)
    assert plan(10, 4, wrap_policy="pipeline", **rows).faster_policy is None


def test_named_fsdp_spends_spare_memory_on_fewer_all_gathers(plan):
    rows = {"lengths": (200,) * 1600, "speeds": PCIE, "wrap_policy": "block"}
    tight, some, roomy = (plan(gib, 4, **rows) for gib in (7, 12, 40))
    assert tight.unsharded_blocks < some.unsharded_blocks < roomy.unsharded_blocks == 32
    # Adapters are all-gathered and reduce-scattered, and the spectral optimizer all-reduces three copies of them.
    assert roomy.exchanged_gib_per_update == pytest.approx((13.49 + (2 + 2 * 3) * 0.156) * 3 / 4, rel=0.01)
    assert plan(40, 4, optimize="memory", **rows).unsharded_blocks == 0


def test_as_few_blocks_are_checkpointed_as_fit(planner):
    chooser = planner(18, lengths=(1000,) * 16)
    chosen = chooser.plan()
    fewer = ActivationPolicy(chosen.passes[0].savers.recomputed_blocks - 1)
    assert chooser.memory.needed_gib(chosen.sharding, fewer, 1000) > 18


def test_a_rare_long_example_slows_no_other_micro_batch(plan):
    usual, with_long = plan(24, lengths=(300,) * 2000), plan(24, lengths=(300,) * 1999 + (60_000,))
    assert with_long.passes[0] == usual.passes[0] and usual.passes[0].savers == ActivationPolicy()
    longest = with_long.passes[-1]
    assert longest.tokens == 60_000 and longest.savers.offloaded_blocks and longest.savers.mlp_tile
    assert with_long.activation_policy(300) == ActivationPolicy()
    assert with_long.activation_policy(59_000) == longest.savers
    assert with_long.predicted_peak_gib < 24


def test_optimize_memory_takes_the_least_and_keeps_the_weights_on_the_device(plan):
    least = plan(80, 4, (512,) * 16, optimize="memory")
    assert least.predicted_peak_gib * GIB < 4.55e9 and least.micro_batch_tokens <= 512 and not least.streamed_blocks
    assert least.memory.weights_gib == pytest.approx(13.49 / 4, rel=0.01)


def test_machines_each_hold_a_replica_if_they_can(plan):
    for policy in ("block", "pipeline"):
        assert [plan(gib, 8, nodes=2, wrap_policy=policy).shard_ranks for gib in (10, 3.4)] == [4, 8]


def test_explicit_options_are_obeyed(plan):
    chosen = plan(80, 2, wrap_policy="frozen_linear", grad_checkpoint=True, compile=False)
    assert (chosen.wrap_policy, chosen.whole_blocks, chosen.compile) == ("frozen_linear", 0, False)
    assert chosen.passes[0].savers == ActivationPolicy(32)
    assert not plan(17, grad_checkpoint=False, optimize="memory").grad_checkpoint
    assert plan(80, **{"train.micro_batch_size": 2}).micro_batch_tokens == 598


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gib", "settings", "remedy"),
    [
        (12, {"ranks": 2, "wrap_policy": "none", "host_gib": 1}, "with --wrap_policy auto, or with --quantize nf4"),
        (12, {"host_gib": 1}, "with --quantize nf4, or with --devices 2"),
        (20, {"lengths": [4000], "grad_checkpoint": False}, "with --grad_checkpoint auto, .*max_seq_length 512"),
        (12, {"device": "cpu"}, r"needs 1\d.\d+ GiB and has 12.00 GiB. It would fit with --quantize nf4\.$"),
        (2.2, {"device": "cpu", "ranks": 8}, r"It would fit with (.*, or with )?--devices 1"),
        (0.3, {}, "Choose a smaller model"),
        (0.3, {"memory_limit": 0.3, "device": "cpu"}, r"It would fit with a higher --memory_limit\.$"),
        (12, {"method": "full"}, "with finetune_lora, or with --devices 8 --num_nodes 2"),
    ],
)
def test_a_refusal_says_what_would_fit(plan, gib, settings, remedy):
    with pytest.raises(OptionError, match=remedy):
        plan(gib, **settings)


@pytest.mark.parametrize(
    ("gib", "settings", "words"),
    [
        (80, {}, r"^Plan: 1 x cuda in bfloat16 .* of 80.0 GiB\.\n  No sharding .*\n  No activation checkpointing"),
        (80, {"ranks": 2, "matmul": "int8"}, r"each device has its own replica .*\(--matmul int8\)"),
        (10, {}, r"layers are offloaded to the CPU.* pins \d\.\d GiB .* --quantize nf4"),
        (10, {"ranks": 16, "nodes": 2, "wrap_policy": "block"}, r"32 of 32 layers over 8 devices .* with 2 replicas"),
        (10, {"ranks": 4, "wrap_policy": "pipeline"}, r"A pipeline of 4 stages .* 2 steps with 9,600 tokens, estim"),
        (7, {"ranks": 4, "wrap_policy": "block", "lengths": (50,) * 999}, r"block is estimated to be .* times slower"),
        (80, {"ranks": 4, "optimize": "memory"}, r"no prefetch.* on 32 of 32 layers .* inputs of \d+ offloaded"),
        (24, {"lengths": (300,) * 99 + (60_000,)}, r"No activation .* of 60,000 tokens, gets .* MLP in tiles"),
    ],
)
def test_a_plan_says_what_it_does_within_100_columns(planner, gib, settings, words):
    chooser = planner(gib, **settings)
    options, devices = chooser.workload.options, Devices("cuda", chooser.hardware.ranks)
    inputs = PlanInputs(options, Checkpoint.open(options.checkpoint_dir), chooser.workload.train)
    text = describe_plan(chooser.plan(), inputs, devices)
    assert re.search(words, text, re.DOTALL) and max(map(len, text.splitlines())) <= 100, text


@pytest.mark.parametrize(("window", "capability", "shares"), [(256, 7, False), (320, 7, True), (256, 9, True)])
def test_a_t4s_graphs_share_no_prefixes_under_a_sliding_window(window, capability, shares, tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": window})
    options = parse_options(tmp_path, None, {"cuda_graphs": True})[0]
    inputs = PlanInputs(options, Checkpoint.open(str(tmp_path)), tiny.random_examples((300,) * 16, shared=200))
    paths = FastPaths(
        Case(inputs.empty_model("16-mixed"), torch.device("cuda"), (capability, 5), device_present=False)
    ).used
    chooser = inputs.planner("16-mixed", Hardware(16 * GIB, 0, math.inf, "cuda", 1, 1, paths))
    assert any(shape.shared for shape in chooser.packing(chooser.plan()).shapes) == shares


def test_tightening_keeps_the_sharding_and_ends_with_one_example_per_micro_batch(planner):
    chooser = planner(40, 2, wrap_policy="block")
    plans = [chooser.plan()]
    while tighter := chooser.tighter(plans[-1]):
        plans.append(tighter)
    peaks = [p.predicted_peak_gib for p in plans]
    assert 3 < len(plans) < 20 and peaks == sorted(peaks, reverse=True) and peaks[1] < 0.9 * peaks[0]
    assert {p.sharding for p in plans} == {plans[0].sharding} and plans[-1].micro_batch_tokens == 299


def test_auto_compiles_only_a_run_that_repays_it(plan):
    assert plan(80, lengths=(300,) * 2000).compile and not plan(80).compile
    assert not plan(80, lengths=(300,) * 2000, shared=290).compile


def test_graphs_are_for_small_micro_batches_of_an_unsharded_model(plan):
    assert plan(80, lengths=(100,) * 32).cuda_graphs and not plan(80, 2, wrap_policy="block").cuda_graphs
    assert not plan(80, lengths=[8000]).cuda_graphs and plan(80, lengths=[8000], cuda_graphs=True).cuda_graphs
    with pytest.raises(OptionError, match="cuda_graphs needs"):
        plan(80, device="cpu", cuda_graphs=True)


def test_on_mps_the_stored_scores_count(plan):
    assert plan(48, lengths=[3000], device="mps").grad_checkpoint and not plan(48, lengths=[3000]).grad_checkpoint


@pytest.mark.slow
def test_graphs_are_used_where_the_usual_micro_batch_would_wait_for_the_host(plan):
    lengths = np.random.default_rng(0).lognormal(np.log(135), 0.7, 16 * 200).clip(16, 1024).astype(int)
    assert all(plan(80, lengths=lengths, matmul=matmul).cuda_graphs for matmul in ("exact", "int8"))
    larger = {"lengths": lengths, "train.global_batch_size": 48}
    assert plan(80, **larger, matmul="int8").cuda_graphs and not plan(80, **larger).cuda_graphs


def test_a_gpu_is_refused_a_precision_that_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: False)
    with pytest.raises(OptionError, match="has no bfloat16"):
        require_precision("bf16-true", torch.device("mps"))


def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/task\n")
    (tmp_path / "job" / "task").mkdir(parents=True)
    for group, limit in (("job", "5000"), ("job/task", "max")):
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 900\nfile 3000\nshmem 100\nanon_thp 500\n")
    monkeypatch.setattr(hardware, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_GROUP", tmp_path / "own")
    assert hardware.free_bytes(tiny.CPU, 2) == 2000


def test_a_pipelines_stages_are_balanced_by_time_and_memory(plan):
    rows = {"lengths": (500,) * 64, "wrap_policy": "pipeline", "train.global_batch_size": 32}
    roomy, tight = plan(80, 4, **rows), plan(5.5, 4, **rows)
    assert roomy.sharding.stages == (8, 8, 8, 8) and not roomy.grad_checkpoint and roomy.pipeline_micro_batches >= 12
    activations = [stage.memory.activations_gib for stage in roomy.stages]
    assert activations[0] > activations[1] > activations[2] and activations[0] > 2.5 * activations[3]
    recomputed = [tight.of_rank(rank).passes[0].savers.recomputed_blocks for rank in range(4)]
    assert recomputed[0] > recomputed[-1] == 0
    assert max(tight.of_rank(rank).predicted_peak_gib for rank in range(4)) == tight.predicted_peak_gib < 5.5
    # Blocks with no backward pass take half the time, so the first stages get more.
    assert plan(80, 2, lora_layers=16, **rows).sharding.stages[0] > 18


def test_a_pipeline_leaves_room_for_any_mixture_of_sizes(planner):
    chooser = planner(6, 4, (300,) * 1999 + (8000,), wrap_policy="pipeline")
    chosen = chooser.plan()
    for index, stage in enumerate(chosen.stages):
        needs = [
            chooser.memory.running_and_waiting_gib(chosen.sharding, size.savers, size.tokens, stage=index)
            for size in stage.passes
        ]
        assert len(needs) > 1 and sum(map(max, zip(*needs, strict=True))) <= 6
    assert chosen.micro_batch_tokens < 1500 and chooser.tighter(chosen).sharding == chosen.sharding
