"""Choosing a plan. Memory is saved in order of cost: smaller passes, recomputing, sharding, offloading, streaming."""

import bisect
import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace

from litlora.errors import OptionError
from litlora.model.gpt import GPT
from litlora.model.savers import Savers
from litlora.options.run import Precision
from litlora.parallel.layout import Layout, linear_layers
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.layouts import fast_layouts, last_resorts
from litlora.planner.memory import MemoryModel
from litlora.planner.plan import PassSize, Plan
from litlora.planner.workload import Workload

_USABLE_SHARE = 0.95  # Of the limit. The rest covers the allocator's gaps and the prediction's error.
# Smaller passes than the first figure cost more time than recomputing does. Larger ones than the second are no faster,
# and on a CPU they fall out of the cache. Both are doubled where each pass gathers or unpacks every weight again.
_EFFICIENT_TOKENS, _ENOUGH_TOKENS = {"cpu": 256, "gpu": 1024}, {"cpu": 2048, "gpu": 16384}
_TILES = (8192, 4096, 2048, 1024, 512)
_LONGER_STEP = 1.25  # Between the sizes for which savers are chosen
_WORTHWHILE_SAVING = 0.005  # Of the peak. `optimize: memory` gives up no time for less.
_TIGHTER_SHARE = 0.6  # Of the activations, after running out of memory
# The work from which compiling saves more time than it takes: a minute or two of the device's time.
_FLOPS_WORTH_COMPILING = {"cpu": 4e13, "cuda": 1e16}
# Milliseconds of the fastest GPU's time per block. The host keeps ahead of that, so captures would only cost time.
_BLOCK_FLOPS_THAT_HIDE_LAUNCHES = 4e12
_GRAPH_ROUNDING_TOKENS, _RARE_SHARE = 128, 0.02


class NothingFits(OptionError):
    def __init__(self, message: str, needed_gib: float = math.inf) -> None:
        super().__init__(message)
        self.needed_gib = needed_gib


class Planner:
    """`model` is unsharded, on the meta device, and stays so. Ranks that are given the same choose the same."""

    def __init__(self, model: GPT, precision: Precision, workload: Workload, hardware: Hardware) -> None:
        self.model, self.precision, self.workload, self.hardware = model, precision, workload, hardware
        self._options, self._longest = workload.options, workload.longest
        self._block_flops = 4 * sum(layer.inputs * len(layer.weight) for layer in linear_layers(model.blocks[0]))
        self._compiled = self._worth_compiling() if self._options.compile == "auto" else self._options.compile
        self.memory = MemoryModel(model, hardware, self._compiled, self._longest)

    def plan(self, memory_share: float = 1.0) -> Plan:
        budget = memory_share * _USABLE_SHARE * self.hardware.limit_bytes / GIB
        fast = fast_layouts(self._options, self.model, self.hardware)
        resorts = last_resorts(self._options, self.model, self.hardware)
        if self._options.optimize == "memory":
            resident = [layout for layout in [group[-1] for group in fast] + resorts if not layout.streamed_blocks]
            least = min(map(self._least_peak, resident)) * (1 + _WORTHWHILE_SAVING)
            if least <= budget:
                layout = next(layout for layout in resident if self._least_peak(layout) <= least)
                return self._plan(layout, least, self._longest)
        for group in fast:
            if costs := {layout: cost for layout in group if (cost := self._cost(layout, budget)) < math.inf}:
                return self._plan(min(costs, key=costs.__getitem__), budget)
        every = [group[-1] for group in fast] + resorts
        for layout in every:
            if self._least_peak(layout) <= budget:
                return self._plan(layout, budget)
        needed = min(self._least_peak(layout) for layout in every if not layout.streamed_blocks) / _USABLE_SHARE
        raise NothingFits(
            f"This run does not fit: it needs {needed:.1f} GiB on each of {self.hardware.ranks} rank(s), for examples "
            f"of up to {self._longest:,} tokens, but has {memory_share * self.hardware.limit_bytes / GIB:.1f} GiB.",
            needed,
        )

    def tighter(self, plan: Plan) -> Plan | None:
        """The same layout with less memory for activations, if there is such a plan."""
        least, budget = self._least_peak(plan.layout), plan.predicted_peak_gib
        while budget > least:
            budget = least + _TIGHTER_SHARE * (budget - least) if budget > 1.01 * least else least
            tighter = self._plan(plan.layout, budget, plan.micro_batch_tokens, graphs=False)
            if tighter.passes != plan.passes:
                return tighter
        if plan.micro_batch_tokens > 1:  # One example a pass
            return self._plan(plan.layout, least, 1, graphs=False)
        return None

    def _plan(self, layout: Layout, budget: float, most_tokens: float = math.inf, graphs: bool = True) -> Plan:
        allowed = int(min(self._allowed_tokens(layout, budget), most_tokens))
        sampled = self.workload.passes(allowed, self.hardware.ranks)
        # Memory is set aside for the largest pass of the first updates. A rare larger update takes one more pass.
        sizes = [self._longest, *(size for update in sampled for size in update)]
        tokens = max((size for size in sizes if size <= allowed), default=allowed)
        passes: list[PassSize] = []
        for size in self._sizes_from(tokens):
            savers = self._least_savers(layout, size, budget)
            if len(passes) > 1 and passes[-1].savers == savers:
                passes.pop()
            passes.append(PassSize(size, savers, self._peak(layout, savers, size)))
        worst = max(passes, key=lambda size: size.peak_gib)
        usual_passes = statistics.mean(map(len, sampled))
        rarely_long = sum(max(update) > tokens for update in sampled) <= _RARE_SHARE * len(sampled)
        return Plan(
            **asdict(layout),
            precision=self.precision,
            grad_checkpoint=any(size.savers.recomputed_blocks for size in passes),
            compile=self._compiled,
            cuda_graphs=graphs and self._use_graphs(layout, passes[0], budget, rarely_long),
            micro_batch_tokens=tokens,
            passes=passes,
            predicted_peak_gib=worst.peak_gib,
            memory=self.memory.peak(layout, worst.savers, worst.tokens),
            memory_limit_gib=self.hardware.limit_bytes / GIB,
            host_gib=max(self.memory.host_bytes(layout, size.savers, size.tokens) for size in passes) / GIB,
            exchanged_gib_per_update=self.memory.exchanged_bytes(layout, passes[0].savers, usual_passes) / GIB,
        )

    def _sizes_from(self, tokens: int) -> Iterator[int]:
        yield tokens
        while tokens < self._longest:
            tokens = min(self._longest, max(math.ceil(tokens * _LONGER_STEP), 64))
            yield tokens

    def _peak(self, layout: Layout, savers: Savers, tokens: int) -> float:
        if self.memory.host_bytes(layout, savers, tokens) > _USABLE_SHARE * self.hardware.host_bytes:
            return math.inf
        return self.memory.peak(layout, savers, tokens).total_gib

    def _ladder(self, layout: Layout, tokens: int) -> list[Savers]:
        """All savers that the options allow, from the cheapest."""
        blocks, asked = self.memory.adapted_blocks, self._options.grad_checkpoint
        if asked is False:
            return [Savers()]
        ladder = [Savers(count) for count in range(blocks if asked is True or layout.streamed_blocks else 0, blocks + 1)]
        offloads = range(1, blocks + 1) if self.hardware.device_type == "cuda" else ()  # Others share the host's memory.
        ladder += [Savers(blocks, count) for count in offloads]
        tiles = [] if layout.wrap_policy == "frozen_linear" else [tile for tile in _TILES if tile < tokens]
        return ladder + [Savers(blocks, count, tile) for tile in tiles for count in (0, *offloads)]

    def _least_savers(self, layout: Layout, tokens: int, budget: float) -> Savers:
        ladder = self._ladder(layout, tokens)
        fitting = (savers for savers in ladder if self._peak(layout, savers, tokens) <= budget)
        return next(fitting, None) or min(ladder, key=lambda savers: self._peak(layout, savers, tokens))

    def _least_peak(self, layout: Layout) -> float:
        return min(self._peak(layout, savers, self._longest) for savers in self._ladder(layout, self._longest))

    def _most_tokens(self, layout: Layout, recomputing: bool, budget: float) -> int:
        recomputing = recomputing if self._options.grad_checkpoint == "auto" else self._options.grad_checkpoint is True
        savers = Savers(self.memory.adapted_blocks if recomputing or layout.streamed_blocks else 0)
        sizes = range(1, self._scaled(_ENOUGH_TOKENS, layout) + 1)
        return bisect.bisect(sizes, budget, key=lambda tokens: self._peak(layout, savers, tokens))

    def _scaled(self, tokens: dict[str, int], layout: Layout) -> int:
        repeats_work = layout != Layout() or any(layer.layout for layer in linear_layers(self.model.blocks[0]))
        return tokens["cpu" if self.hardware.device_type == "cpu" else "gpu"] * (2 if repeats_work else 1)

    def _allowed_tokens(self, layout: Layout, budget: float) -> int:
        plain, recomputed = (self._most_tokens(layout, recomputing, budget) for recomputing in (False, True))
        if layout != Layout():  # Each pass fetches the weights again, which costs more than recomputing.
            return max(recomputed, min(self._longest, self._scaled(_EFFICIENT_TOKENS, layout)))
        return max(1, plain, min(recomputed, self._scaled(_EFFICIENT_TOKENS, layout)))

    def _cost(self, layout: Layout, budget: float) -> float:
        """The bytes gathered per update, or infinity if the layout leaves no room for efficient passes."""
        share = self.workload.largest_share(self.hardware.ranks)
        tokens = self._most_tokens(layout, True, budget)
        if tokens < min(share, self._scaled(_EFFICIENT_TOKENS, layout)):
            return math.inf
        if self._peak(layout, self._least_savers(layout, self._longest, budget), self._longest) > budget:
            return math.inf
        return self.memory.exchanged_bytes(layout, Savers(), math.ceil(share / tokens))

    def _use_graphs(self, layout: Layout, usual: PassSize, budget: float, rarely_long: bool) -> bool:
        """A longer example drops the graphs to have their memory, and they are then captured again."""
        possible = layout == Layout() and self.hardware.flash_attention and not usual.savers.offloaded_blocks
        if self._options.cuda_graphs == "auto":
            rounded = usual.tokens + _GRAPH_ROUNDING_TOKENS  # Validation can't use the graphs' memory.
            peak = self._peak(layout, usual.savers, rounded) + self.memory.without_gradients(rounded) / GIB
            launch_bound = usual.tokens * self._block_flops < _BLOCK_FLOPS_THAT_HIDE_LAUNCHES
            return possible and rarely_long and launch_bound and peak <= budget
        if self._options.cuda_graphs and not possible:
            raise OptionError(
                "cuda_graphs needs a GPU with flash attention, and a model that is neither sharded nor offloaded. "
                "Set it to auto."
            )
        return self._options.cuda_graphs

    def _worth_compiling(self) -> bool:
        flops = self.workload.tokens / self.hardware.ranks * self.model.config.layers * self._block_flops
        return self.hardware.can_compile and flops > _FLOPS_WORTH_COMPILING[self.hardware.device_type]
