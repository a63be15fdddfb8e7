"""Choosing a plan.

Memory is saved in order of cost: smaller micro-batches, activation checkpointing, sharding, offloading activations to
the CPU, tiling the MLP, turning off prefetch, and offloading frozen weights to the CPU.
"""

import bisect
import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litlora.data.batches import Packing, memory_cost
from litlora.errors import OptionError
from litlora.model.gpt import GPT
from litlora.model.lora import linear_layers
from litlora.model.transforms import ActivationPolicy
from litlora.options.run import FinetuneOptions, Precision
from litlora.parallel.fsdp import Sharding
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.memory import MemoryModel
from litlora.planner.plan import MicroBatchPlan, Plan, StagePlan
from litlora.planner.stages import PipelinePacking
from litlora.planner.workload import Workload

# Micro-batches below the first size cost more time than activation checkpointing does. Those above the second are no
# faster, and on a CPU they fall out of the cache. Both are doubled where each one all-gathers or dequantises weights.
_EFFICIENT_TOKENS, _ENOUGH_TOKENS = {"cpu": 256, "gpu": 1024}, {"cpu": 2048, "gpu": 16384}
_MLP_TILES = (8192, 4096, 2048, 1024, 512)
_SIZE_RATIO = 1.25  # Between the micro-batch sizes that each get their own activation checkpointing
_WORTHWHILE_SAVING = 0.0005  # Of the peak. `optimize: memory` gives up no time for less.
_TIGHTER_SHARE = 0.6  # Of the activations, after running out of memory
# The work from which compiling saves more time than it takes: a minute or two of the device's time.
_FLOPS_WORTH_COMPILING = {"cpu": 4e13, "cuda": 1e16}
# About 7 ms of the fastest GPU's time per block. The host keeps ahead of that, so graphs would only add padding.
# 8-bit and quantised matmuls take twice the launches, and 8-bit ones also run 1.6 times as fast.
_BLOCK_FLOPS_THAT_HIDE_LAUNCHES, _MORE_LAUNCHES, _EIGHT_BIT_SPEED = 4e12, 2, 1.6
_BLOCK_FLOPS_OF_A_CAPTURE = 1.5e12
_RARE_SHARE = 0.02  # Of the steps. If more have an example that is too long for the CUDA graphs, none are used.
# On a GPU that holds all weights, the largest steps take a second micro-batch. That costs about 1% of the time, where
# making room for them would take a third more activation memory.
_SHARE_IN_ONE_MICRO_BATCH = 0.9


class Planner:
    """`model` is unsharded, on the meta device, and stays so. Equal inputs give every rank the same plan."""

    def __init__(self, model: GPT, precision: Precision, workload: Workload, hardware: Hardware) -> None:
        self.model, self.precision, self.workload, self.hardware = model, precision, workload, hardware
        self._options, self._longest = workload.options, workload.longest
        self._block_flops = 4 * sum(layer.inputs * layer.active_outputs for layer in linear_layers(model.blocks[0]))
        self._compiled = self._worth_compiling() if self._options.compile == "auto" else self._options.compile
        self.memory = MemoryModel(model, hardware, self._compiled, self._longest)
        self._need = self.memory.needed_gib
        self._budget = hardware.limit_bytes / GIB
        self._padded_packing = functools.cache(self._choose_shapes)
        self._fast = _fast_shardings(self._options, model, hardware)
        self._low_memory = [group[-1] for group in self._fast]
        self._low_memory += _slow_shardings(self._low_memory[-1], self._options, model, hardware.device_type)
        self._on_device = [sharding for sharding in self._low_memory if not sharding.cpu_offloaded_blocks]

    def needed_gib(self) -> float:
        """The least limit that would do with all weights on the device."""
        return min(map(self._least_need, self._on_device))

    def fits(self) -> bool:
        return any(self._least_need(sharding) <= self._budget for sharding in self._low_memory)

    def plan(self, memory_share: float = 1.0) -> Plan:
        """If nothing fits, the plan that comes closest."""
        budget = memory_share * self._budget
        if self._options.wrap_policy == "pipeline" and self._low_memory[0].stages:
            return self._pipeline_plan(self._low_memory[0], budget)
        if self._options.optimize == "memory":
            least = self.needed_gib() * (1 + _WORTHWHILE_SAVING)
            if least <= budget:
                sharding = next(sharding for sharding in self._on_device if self._least_need(sharding) <= least)
                return self._plan(sharding, least, self._longest)
        for group in self._fast:
            if costs := {sharding: cost for sharding in group if (cost := self._cost(sharding, budget)) < math.inf}:
                return self._plan(min(costs, key=costs.__getitem__), budget)
        fitting = (sharding for sharding in self._low_memory if self._least_need(sharding) <= budget)
        return self._plan(next(fitting, None) or min(self._low_memory, key=self._least_need), budget)

    def _pipeline_plan(self, sharding: Sharding, budget: float) -> Plan:
        per_replica = self.workload.most_tokens_per_rank(sharding.data_parallel_size(self.hardware.ranks))
        plan = self._plan(Sharding(), budget, max(1, per_replica // (4 * sharding.shard_ranks)), graphs=False)
        stages = [StagePlan(blocks, plan.passes, plan.memory) for blocks in sharding.stages]
        return replace(plan, **Plan.fields_of(sharding), stages=stages)

    def tighter(self, plan: Plan) -> Plan | None:
        """The same sharding with less memory for activations, if there is such a plan."""
        sharding, least = plan.sharding, self._least_need(plan.sharding)
        budget = max(self._need(sharding, size.savers, size.tokens) for size in plan.passes)
        while budget > 0:  # A budget of 0 gives the smallest micro-batches, each with the least memory.
            budget = least + _TIGHTER_SHARE * (budget - least) if budget > 1.01 * least else 0
            tighter = self._plan(sharding, budget, plan.micro_batch_tokens if budget else 1, graphs=False)
            if tighter.passes != plan.passes:
                return tighter
        return None

    def packing(self, plan: Plan) -> Packing:
        if plan.stages:
            return PipelinePacking.of(self.workload.packing(plan.micro_batch_tokens), len(plan.stages))
        if plan.cuda_graphs or self.hardware.device_type == "mps":  # MPS compiles a graph for every new shape.
            return self._padded_packing(plan.micro_batch_tokens)
        return self.workload.packing(plan.micro_batch_tokens)

    def _choose_shapes(self, tokens: int) -> Packing:
        target_cost = 4 * self.model.head.weight.numel() / (self._block_flops * self.model.config.layers)
        shape_cost = _BLOCK_FLOPS_OF_A_CAPTURE / self._block_flops
        workload, padded_longest = self.workload, -(-self._longest // 64) * 64
        sliding = any(window is not None and window < padded_longest for window in self.model.config.windows)
        # Torch 2.11 gets that kernel's backward pass wrong for a sliding window behind a shared prefix, so `attention`
        # falls back there, which a CUDA graph can't.
        if sliding and "efficient_attention" in self.hardware.fast_paths:
            workload = replace(workload, share_prefixes=False)
        return workload.padded_packing(tokens, self.hardware.ranks, target_cost, shape_cost)

    def _plan(self, sharding: Sharding, budget: float, most_tokens: float = math.inf, graphs: bool = True) -> Plan:
        allowed = int(min(self._allowed_tokens(sharding, budget), most_tokens))
        sampled = self.workload.sampled_sizes(allowed, self.hardware.ranks)
        # Memory is set aside for the largest micro-batch of the first steps. A rare larger step takes one more.
        sizes = [self._longest, *(size for step in sampled for size in step)]
        tokens = max((size for size in sizes if size <= allowed), default=min(sizes))
        if sharding == Sharding() and self.hardware.device_type == "cuda":
            usual = int(np.quantile(sizes[1:], _SHARE_IN_ONE_MICRO_BATCH, method="higher"))
            tokens = min(tokens, max(usual, self._longest))
        by_size: list[MicroBatchPlan] = []
        for size in self._sizes_from(tokens):
            policy = self._fastest_policy(sharding, size, budget)
            if len(by_size) > 1 and by_size[-1].savers == policy:
                by_size.pop()
            by_size.append(MicroBatchPlan(size, policy, self.memory.peak(sharding, policy, size).total_gib))
        peaks = [self.memory.peak(sharding, size.savers, size.tokens) for size in by_size]
        if graphs := graphs and self._use_graphs(sharding, by_size[0], budget, sampled):
            peaks.append(self.memory.peak(sharding, by_size[0].savers, *self._graphed_size(tokens)))
        worst = max(peaks, key=lambda peak: peak.total_gib)
        traffic = self.memory.traffic_bytes(sharding, by_size[0].savers, statistics.mean(map(len, sampled)))
        return Plan(
            **Plan.fields_of(sharding),
            precision=self.precision,
            grad_checkpoint=any(size.savers.recomputed_blocks for size in by_size),
            compile=self._compiled,
            cuda_graphs=graphs,
            micro_batch_tokens=tokens,
            passes=by_size,
            predicted_peak_gib=worst.total_gib,
            memory=worst,
            memory_limit_gib=self.hardware.limit_bytes / GIB,
            host_gib=max(self.memory.host_bytes(sharding, size.savers, size.tokens) for size in by_size) / GIB,
            exchanged_gib_per_update=traffic / GIB,
        )

    def _sizes_from(self, tokens: int) -> Iterator[int]:
        yield tokens
        while tokens < self._longest:
            tokens = min(self._longest, max(math.ceil(tokens * _SIZE_RATIO), 64))
            yield tokens

    def _policies(self, sharding: Sharding, tokens: int) -> list[ActivationPolicy]:
        """All activation policies that the options allow, from the fastest."""
        blocks, asked = self.memory.adapted_blocks, self._options.grad_checkpoint
        if asked is False:
            return [ActivationPolicy()]
        fewest = blocks if asked is True or sharding.cpu_offloaded_blocks else 0
        policies = [ActivationPolicy(count) for count in range(fewest, blocks + 1)]
        # Other devices share the CPU's memory, so offloading would save nothing.
        offloads = range(1, blocks + 1) if self.hardware.device_type == "cuda" else ()
        policies += [ActivationPolicy(blocks, count) for count in offloads]
        tiles = [] if sharding.wrap_policy == "frozen_linear" else [tile for tile in _MLP_TILES if tile < tokens]
        return policies + [ActivationPolicy(blocks, count, tile) for tile in tiles for count in (0, *offloads)]

    def _fastest_policy(self, sharding: Sharding, tokens: int, budget: float) -> ActivationPolicy:
        policies = self._policies(sharding, tokens)
        fitting = (policy for policy in policies if self._need(sharding, policy, tokens) <= budget)
        return next(fitting, None) or min(policies, key=lambda policy: self._need(sharding, policy, tokens))

    def _least_need(self, sharding: Sharding) -> float:
        return min(self._need(sharding, policy, self._longest) for policy in self._policies(sharding, self._longest))

    def _most_tokens(self, sharding: Sharding, checkpointing: bool, budget: float) -> int:
        """The largest micro-batch that fits, with activation checkpointing on all blocks or on none."""
        if self._options.grad_checkpoint != "auto":
            checkpointing = self._options.grad_checkpoint is True
        policy = ActivationPolicy(self.memory.adapted_blocks if checkpointing or sharding.cpu_offloaded_blocks else 0)
        sizes = range(1, self._scaled(_ENOUGH_TOKENS, sharding) + 1)
        return bisect.bisect(sizes, budget, key=lambda tokens: self._need(sharding, policy, tokens))

    def _scaled(self, tokens: dict[str, int], sharding: Sharding) -> int:
        repeats_work = sharding != Sharding() or any(
            layer.quant_format for layer in linear_layers(self.model.blocks[0])
        )
        return tokens["cpu" if self.hardware.device_type == "cpu" else "gpu"] * (2 if repeats_work else 1)

    def _allowed_tokens(self, sharding: Sharding, budget: float) -> int:
        plain, checkpointed = (self._most_tokens(sharding, checkpointing, budget) for checkpointing in (False, True))
        if sharding != Sharding():  # Fetching the weights for another micro-batch costs more than checkpointing.
            return max(checkpointed, min(self._longest, self._scaled(_EFFICIENT_TOKENS, sharding)))
        return max(1, plain, min(checkpointed, self._scaled(_EFFICIENT_TOKENS, sharding)))

    def _cost(self, sharding: Sharding, budget: float) -> float:
        """The traffic per step, or infinity if the sharding leaves no room for efficient micro-batches."""
        per_rank = self.workload.most_tokens_per_rank(self.hardware.ranks)
        tokens = self._most_tokens(sharding, True, budget)
        if tokens < min(per_rank, self._scaled(_EFFICIENT_TOKENS, sharding)):
            return math.inf
        if self._need(sharding, self._fastest_policy(sharding, self._longest, budget), self._longest) > budget:
            return math.inf
        return self.memory.traffic_bytes(sharding, ActivationPolicy(), math.ceil(per_rank / tokens))

    def _use_graphs(self, sharding: Sharding, usual: MicroBatchPlan, budget: float, sampled: list[list[int]]) -> bool:
        asked, all_on_device = self._options.cuda_graphs, sharding == Sharding() and not usual.savers.offloaded_blocks
        possible = all_on_device and "cuda_graphs" in self.hardware.fast_paths
        if asked is True and not possible:
            raise OptionError("cuda_graphs needs a GPU that holds all weights and activations. Set it to auto.")
        if asked != "auto" or not possible:
            return asked is True
        # A longer example drops the graphs to have their memory, and they are then captured again.
        if self._longest > usual.tokens and statistics.mean(max(s) > usual.tokens for s in sampled) > _RARE_SHARE:
            return False
        layer = linear_layers(self.model.blocks[0])[0]
        hiding = _BLOCK_FLOPS_THAT_HIDE_LAUNCHES * (1 if layer.arithmetic == "exact" else _MORE_LAUNCHES)
        hiding *= 1 if self.model.dtypes.matmul == "exact" else _EIGHT_BIT_SPEED
        if statistics.median(size for sizes in sampled for size in sizes) * self._block_flops >= hiding:
            return False
        tokens, queries = self._graphed_size(usual.tokens)
        validation = self.memory.without_gradients(usual.tokens) / GIB  # It can't use the graphs' memory.
        return self._need(sharding, usual.savers, tokens, queries) + validation <= budget

    def _graphed_size(self, tokens: int) -> tuple[int, int]:
        """Of the largest shape: its cost in tokens, and its queries if each segment were the longest."""
        shape = self._padded_packing(tokens).shapes[-1]
        return memory_cost(shape.tokens, shape.shared), shape.padded_segments * shape.longest

    def _worth_compiling(self) -> bool:
        flops = self.workload.tokens / self.hardware.ranks * self.model.config.layers * self._block_flops
        return "compile" in self.hardware.fast_paths and flops > _FLOPS_WORTH_COMPILING[self.hardware.device_type]


def _fast_shardings(options: FinetuneOptions, model: GPT, hardware: Hardware) -> list[list[Sharding]]:
    """Those that the options allow, in groups from the fastest: replicated, sharded within a machine, and across all.

    Each group ends with its most sharded.
    """
    policy = options.wrap_policy
    replicated = [[Sharding()]] if policy in ("auto", "none") or hardware.ranks == 1 else []
    if policy == "none":
        return replicated
    group_sizes = sorted({hardware.ranks // hardware.nodes, hardware.ranks} - {1})
    if policy == "pipeline":
        layers = len(model.blocks)
        count = max(n for n in range(1, layers + 1) if hardware.ranks % n == 0 and n <= min(group_sizes, default=1))
        stages = tuple(layers * (n + 1) // count - layers * n // count for n in range(count))
        return [[Sharding("pipeline", count, stages=stages[::-1]) if count > 1 else Sharding()]]
    if policy != "auto":
        return replicated + [[Sharding(policy, ranks)] for ranks in group_sizes]
    frozen = any(not parameter.requires_grad for parameter in model.blocks.parameters())
    counts = range(len(model.blocks) - 1 if frozen else 0, -1, -1)
    return replicated + [[Sharding("block", ranks, replicated_blocks=n) for n in counts] for ranks in group_sizes]


def _slow_shardings(most_sharded: Sharding, options: FinetuneOptions, model: GPT, device_type: str) -> list[Sharding]:
    """Those that need still less memory: with no prefetch, and then with ever more weights offloaded to the CPU."""
    shardings = []
    if most_sharded.stages:
        return []
    if most_sharded.uses_fsdp:
        shardings.append(most_sharded := replace(most_sharded, prefetch=False))
        if options.wrap_policy == "auto":
            shardings.append(replace(most_sharded, wrap_policy="frozen_linear"))
    frozen = not any(layer.weight.requires_grad for layer in linear_layers(model.blocks))
    if device_type == "cuda" and options.grad_checkpoint is not False and frozen:
        shardings += [replace(most_sharded, cpu_offloaded_blocks=count + 1) for count in range(len(model.blocks))]
    return shardings
