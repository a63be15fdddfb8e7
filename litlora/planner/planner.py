"""Choosing a plan: the layout that `search.py` finds fastest, with its micro-batches, checkpointing and CUDA graphs."""

import copy
import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litlora.data.batches import Packing, memory_cost
from litlora.errors import OptionError
from litlora.model.fast_path_checks.kernels import shares_prefixes
from litlora.model.gpt import GPT
from litlora.model.lora import linear_layers
from litlora.model.transforms import ActivationPolicy
from litlora.options.run import Precision, WrapPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.activations import ActivationChooser
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.memory import MemoryModel
from litlora.planner.plan import MicroBatchPlan, Plan, StagePlan, policy_for
from litlora.planner.sampling import SamplingCache, SamplingMemory
from litlora.planner.search import USUAL_SHARE, Layout, Search
from litlora.planner.stages import Cut, PipelinePacking
from litlora.planner.timing import EIGHT_BIT_SPEED, TimeModel, matmul_flops
from litlora.planner.workload import Workload

_SIZE_RATIO = 1.25  # Between the micro-batch sizes that each get their own activation checkpointing
_WORTHWHILE_SAVING = 0.0005  # Of the peak. `optimize: memory` gives up no time for less.
_TIGHTER_SHARE = 0.6  # Of the activations, after running out of memory
# The work from which compiling saves more time than it takes: a minute or two of the device's time.
_FLOPS_WORTH_COMPILING = {"cpu": 4e13, "cuda": 1e16}
# About 7 ms of the fastest GPU's time per block. The host keeps ahead of that, so graphs would only add padding.
# 8-bit and quantised matmuls take twice the launches.
_BLOCK_FLOPS_THAT_HIDE_LAUNCHES, _MORE_LAUNCHES = 4e12, 2
_BLOCK_FLOPS_OF_A_CAPTURE = 1.5e12
_RARE_SHARE = 0.02  # Of the steps. If more have an example that is too long for the CUDA graphs, none are used.
_MUCH_SLOWER, _SECONDS_WORTH_SAYING = 2, 2  # A named policy beside `auto`'s: the factor, and the whole run's loss


class Planner:
    """`model` is unsharded, on the meta device, and stays so. Equal inputs give every rank the same plan."""

    def __init__(self, model: GPT, precision: Precision, workload: Workload, hardware: Hardware) -> None:
        self.model, self.precision, self.workload, self.hardware = model, precision, workload, hardware
        self._options, self._longest = workload.options, workload.longest
        self._policy, self._graphs = self._options.wrap_policy, self._options.cuda_graphs
        self._block_flops = matmul_flops(model.blocks) / len(model.blocks)  # The mean
        self._compiled = self._worth_compiling() if self._options.compile == "auto" else self._options.compile
        self.memory = MemoryModel(model, hardware, self._compiled, self._longest, self._options.optimizer_name)
        self._sampling = SamplingMemory(model, self.memory, workload, hardware)
        self._timing = TimeModel(model, self.memory, self._sampling, hardware, self._compiled, workload)
        asked = self._options.grad_checkpoint
        self._activations = ActivationChooser(self.memory, asked, hardware.device_type, self._longest)
        self._search = Search(model, workload, hardware, self._activations, self._timing, self._may_graph)
        self._budget = hardware.limit_bytes / GIB
        self._padded_packing = functools.cache(self._choose_shapes)
        self._require_layout()

    def under(self, policy: WrapPolicy) -> "Planner":
        """For comparing policies, so one that can't have CUDA graphs goes without."""
        other = copy.copy(self)
        other._policy, other._graphs = policy, "auto" if self._graphs else False
        other._require_layout()
        return other

    def _require_layout(self) -> None:
        if not self._search.has_layout(self._policy):
            raise OptionError(
                f"wrap_policy is pipeline, but {self.hardware.ranks} devices can't be divided into pipelines of at "
                f"most {len(self.model.blocks)} stages, one for each layer. Change devices, or use wrap_policy auto."
            )

    def needed_gib(self) -> float:
        """The least limit that would do with all blocks' weights on the device."""
        return min(map(self._activations.least_need, self._on_device()))

    def fits(self) -> bool:
        return self._search.fits(self._policy, self._budget)

    def plan(self, memory_share: float = 1.0) -> Plan:
        """If nothing fits, the plan that comes closest."""
        budget, least_need = memory_share * self._budget, self._activations.least_need
        if self._options.optimize == "memory" and (least := self.needed_gib() * (1 + _WORTHWHILE_SAVING)) <= budget:
            sharding = next(sharding for sharding in self._on_device() if least_need(sharding) <= least)
            return self._plan(self._by_rule(sharding, least, self._longest), least)
        layout = self._search.fastest(self._policy, budget)
        if layout is None:
            return self._plan(self._by_rule(min(self._search.by_memory(self._policy), key=least_need), budget), budget)
        plan = self._plan(layout, budget)
        if self._policy != "auto" and self.hardware.ranks > 1 and (best := self._search.fastest("auto", budget)):
            seconds = plan.estimated_seconds * best.seconds / layout.seconds
            if plan.estimated_seconds >= max(_MUCH_SLOWER * seconds, seconds + _SECONDS_WORTH_SAYING):
                return replace(plan, faster_policy=best.sharding.wrap_policy, faster_seconds=seconds)
        return plan

    def tighter(self, plan: Plan) -> Plan | None:
        """The same sharding with less memory for activations, if there is such a plan."""

        def passes(plan: Plan) -> list[list[MicroBatchPlan]]:
            return [stage.passes for stage in plan.stages] or [plan.passes]

        sharding, least = plan.sharding, self._activations.least_need(plan.sharding)
        sizes = ((size, stage) for stage, own in enumerate(passes(plan)) for size in own)
        budget = max(self.memory.needed_gib(sharding, size.savers, size.tokens, stage=stage) for size, stage in sizes)
        cache = SamplingCache(plan.sampled_at_once, plan.cached_tokens, plan.state_tokens)
        while budget > 0:  # A budget of 0 gives the smallest micro-batches, each with the least memory.
            budget = least + _TIGHTER_SHARE * (budget - least) if budget > 1.01 * least else 0
            layout = self._by_rule(sharding, budget, plan.micro_batch_tokens if budget else 1, plan.cut)
            if passes(tighter := self._plan(layout, budget, graphs=False, cache=cache)) != passes(plan):
                return tighter
        return None

    def packing(self, plan: Plan) -> Packing:
        packing = self.workload.packing(plan.micro_batch_tokens, plan.cut)
        if plan.cuda_graphs or self.hardware.device_type == "mps":  # MPS compiles a graph for every new shape.
            return self._padded_packing(packing, plan.sharding.data_parallel_size(self.hardware.ranks))
        return packing

    def _on_device(self) -> list[Sharding]:
        return [sharding for sharding in self._search.by_memory(self._policy) if not sharding.cpu_offloaded_blocks]

    def _by_rule(self, sharding: Sharding, budget: float, most_tokens: int = 2**62, cut: Cut | None = None) -> Layout:
        """Where memory decides, and not time."""
        cut = cut or Cut(self.workload.most_examples) if sharding.stages else None
        return Layout(sharding, min(self._search.allowed_tokens(sharding, budget), most_tokens), cut)

    def _plan(self, layout: Layout, budget: float, graphs: bool = True, cache: SamplingCache | None = None) -> Plan:
        sharding, memory, workload = layout.sharding, self.memory, self.workload
        cache = cache or self._sampling.cache(sharding, budget)
        replicas = sharding.data_parallel_size(self.hardware.ranks)
        sampled = workload.sampled_sizes(workload.packing(layout.most_tokens, layout.cut), replicas)
        tokens = self._usual_tokens(layout, [size for step in sampled for size in step if size])
        packing = workload.packing(tokens, layout.cut)
        by_stage = [self._passes(sharding, stage, tokens, budget) for stage in range(sharding.stage_count)]
        graphs = graphs and self._use_graphs(sharding, packing, [own[0] for own in by_stage], budget, sampled)
        stages = []
        for stage, own in enumerate(by_stage):
            peaks = [memory.peak(sharding, size.savers, size.tokens, stage=stage) for size in own]
            if graphs:
                peaks.append(memory.peak(sharding, own[0].savers, *self._graphed_size(packing, replicas), stage))
            if cache.tokens:
                peaks.append(self._sampling.peak(sharding, stage, cache.tokens))
            blocks = len(memory.own_blocks(sharding, stage))
            stages.append(StagePlan(blocks, own, max(peaks, key=lambda peak: peak.total_gib)))
        fullest = max(stages, key=lambda stage: stage.memory.total_gib)
        sizes = [(size, stage) for stage, own in enumerate(by_stage) for size in own]
        step = statistics.mean(map(len, sampled)), statistics.mean(map(sum, sampled))
        traffic = (memory.traffic_bytes(sharding, own[0].savers, *step, stage) for stage, own in enumerate(by_stage))
        timed = workload.timed_steps(packing, replicas)
        seconds = self._timing.step_seconds(
            sharding, timed, lambda stage, n: policy_for(by_stage[stage], n), graphs, cache
        )
        micro_batches, taper = layout.cut or (0, 1)
        return Plan(
            **Plan.fields_of(sharding),
            precision=self.precision,
            grad_checkpoint=any(size.savers.recomputed_blocks for size, _ in sizes),
            compile=self._compiled,
            cuda_graphs=graphs,
            micro_batch_tokens=tokens,
            passes=fullest.passes,
            predicted_peak_gib=fullest.memory.total_gib,
            memory=fullest.memory,
            memory_limit_gib=self.hardware.limit_bytes / GIB,
            host_gib=max(memory.host_bytes(sharding, size.savers, size.tokens, stage) for size, stage in sizes) / GIB,
            exchanged_gib_per_update=max(traffic) / GIB,
            stages=stages if sharding.stages else [],
            pipeline_micro_batches=micro_batches,
            pipeline_taper=taper,
            steps=workload.steps,
            tokens=round(workload.tokens),
            estimated_seconds=seconds * workload.run_in_timed_steps,
            sampled_at_once=cache.answers,
            cached_tokens=cache.tokens,
            state_tokens=cache.state_tokens,
        )

    def _usual_tokens(self, layout: Layout, sampled: list[int]) -> int:
        """Memory is set aside for the largest micro-batch of the first steps. A rare larger step takes one more."""
        sizes = [self._longest, *sampled]
        tokens = max((size for size in sizes if size <= layout.most_tokens), default=min(sizes))
        if layout.sharding.fetches_weights or self.hardware.device_type != "cuda":
            return min(tokens, max(sampled)) if layout.sharding.stages else tokens
        # A further micro-batch in the largest steps costs about 1% of the time, where making room for them would take
        # a third more activation memory.
        usual = int(np.quantile(sampled, USUAL_SHARE, method="higher"))
        longest = min(self._longest, 2 * usual) if layout.sharding.stages else self._longest
        return min(tokens, max(usual, longest))

    def _passes(self, sharding: Sharding, stage: int, tokens: int, budget: float) -> list[MicroBatchPlan]:
        sizes, passes = list(self._sizes_from(tokens)), list[MicroBatchPlan]()
        for size, policy in zip(sizes, self._activations.fastest(sharding, stage, sizes, budget), strict=True):
            if len(passes) > 1 and passes[-1].savers == policy:
                passes.pop()
            passes.append(MicroBatchPlan(size, policy, self.memory.peak(sharding, policy, size, stage=stage).total_gib))
        return passes

    def _sizes_from(self, tokens: int) -> Iterator[int]:
        yield tokens
        while tokens < self._longest:
            tokens = min(self._longest, max(math.ceil(tokens * _SIZE_RATIO), 64))
            yield tokens

    # CUDA graphs and compiling

    def _may_graph(self, sharding: Sharding, tokens: int, budget: float) -> bool:
        """A first guess for the search, which does not choose the padded shapes."""
        if self.workload.new_tokens and self._options.cuda_graphs == "auto":
            return False
        if not (self._options.cuda_graphs and sharding.may_graph and "cuda_graphs" in self.hardware.fast_paths):
            return False
        for stage in range(sharding.stage_count):
            (policy,) = self._activations.fastest(sharding, stage, [tokens], budget)
            if policy.offloaded_blocks or self._need_with_graphs(sharding, policy, tokens, tokens, stage) > budget:
                return False
        return True

    def _need_with_graphs(
        self, sharding: Sharding, policy: ActivationPolicy, tokens: int, queries: int, stage: int
    ) -> float:
        # Neither validation nor the optimizer's step can use the graphs' memory.
        outside = max(self.memory.without_gradients(tokens), self.memory.optimizer_workspace) / GIB
        return self.memory.needed_gib(sharding, policy, tokens, queries, stage) + outside

    def _use_graphs(
        self, sharding: Sharding, packing: Packing, usual: list[MicroBatchPlan], budget: float, sampled: list[list[int]]
    ) -> bool:
        """`usual` has each stage's plan for the usual micro-batch."""
        asked, tokens = self._graphs, packing.max_tokens
        all_on_device = sharding.may_graph and not any(own.savers.offloaded_blocks for own in usual)
        possible = all_on_device and "cuda_graphs" in self.hardware.fast_paths
        if asked is True and not possible:
            raise OptionError("cuda_graphs needs a GPU that holds all weights and activations. Set it to auto.")
        if asked != "auto" or not possible:
            return asked is True
        # Sampling could not use the graphs' memory. And a pair that shared no prompt would outgrow its plan.
        if self.workload.new_tokens or (packing.rows_share == "micro-batch" and not self._graphs_share_prefixes()):
            return False
        # A longer example drops the graphs to have their memory, and they are then captured again.
        if self._longest > tokens and statistics.mean(max(step) > tokens for step in sampled) > _RARE_SHARE:
            return False
        exact = all(layer.arithmetic == "exact" for layer in linear_layers(self.model.blocks))
        hiding = _BLOCK_FLOPS_THAT_HIDE_LAUNCHES * (1 if exact else _MORE_LAUNCHES)
        hiding *= 1 if self.model.dtypes.matmul == "exact" else EIGHT_BIT_SPEED
        if statistics.median(size for sizes in sampled for size in sizes) * self._block_flops >= hiding:
            return False
        graphed = self._graphed_size(packing, sharding.data_parallel_size(self.hardware.ranks))
        needs = (self._need_with_graphs(sharding, own.savers, *graphed, stage) for stage, own in enumerate(usual))
        return max(needs) <= budget

    def _graphed_size(self, packing: Packing, replicas: int) -> tuple[int, int]:
        """Of the largest shape: its cost in tokens, and its queries if each segment were the longest."""
        shape = self._padded_packing(packing, replicas).shapes[-1]
        return memory_cost(shape.tokens, shape.shared), shape.padded_segments * shape.longest

    def _choose_shapes(self, packing: Packing, replicas: int) -> Packing:
        target_cost = 4 * self.model.head.weight.numel() / (self._block_flops * self.model.config.layers)
        shape_cost = _BLOCK_FLOPS_OF_A_CAPTURE / self._block_flops
        if isinstance(packing, PipelinePacking):  # A graph for each pass of each micro-batch in flight
            shape_cost *= self.hardware.ranks / replicas
        if not self._graphs_share_prefixes():
            packing = replace(packing, share_prefixes=False)
        return self.workload.padded_packing(packing, replicas, target_cost, shape_cost)

    def _graphs_share_prefixes(self) -> bool:
        padded_longest = -(-self._longest // 64) * 64
        sliding = [mixer for mixer in self.model.config.attentions if (mixer.window or math.inf) < padded_longest]
        return all(shares_prefixes(mixer, self.hardware.fast_paths) for mixer in sliding)

    def _worth_compiling(self) -> bool:
        ranks = self.hardware.ranks
        flops = self.workload.computed_tokens(ranks) / ranks * self.model.config.layers * self._block_flops
        return "compile" in self.hardware.fast_paths and flops > _FLOPS_WORTH_COMPILING[self.hardware.device_type]
