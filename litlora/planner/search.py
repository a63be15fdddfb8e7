"""The shardings that a wrap policy allows, and the fastest of them that fits."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from litlora.data.batches import Shape, memory_cost
from litlora.model.gpt import GPT
from litlora.model.lora import linear_layers
from litlora.options.run import WrapPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.activations import ActivationChooser
from litlora.planner.hardware import Hardware
from litlora.planner.stages import Cut, Stages, balanced, even_stages
from litlora.planner.timing import TimeModel
from litlora.planner.workload import Step, Workload

# Micro-batches below the first size cost more time than activation checkpointing does. Those above the second are no
# faster, and on a CPU they fall out of the cache. Both are doubled where each one all-gathers or dequantises weights.
_EFFICIENT_TOKENS, _ENOUGH_TOKENS = {"cpu": 256, "gpu": 1024}, {"cpu": 2048, "gpu": 16384}
USUAL_SHARE = 0.9  # Of the micro-batches. The largest of these is the usual size.
# For a smaller gain the simpler layout stays: within a policy, where the gain costs memory, and between policies.
_CLEARLY_FASTER, _FASTER_POLICY = 1.05, 1.02
_MICRO_BATCHES_PER_STAGE, _TAPERS = (1, 1.5, 2, 3, 4, 6, 8, 16), (1, 2, 3)
_BLOCKS_PER_UNIT, _FURTHER_RUNGS = (2, 4), (0, 1, 2, 4, 8, 16)
_WORTH_MEMORY = 0.5  # Seconds that a whole run must gain, for FSDP to hold more than it has to
_MOST_COUNTS = 16  # Of replicated or unsharded blocks that are tried, before those around the best


class Layout(NamedTuple):
    sharding: Sharding
    most_tokens: int  # Of a micro-batch
    cut: Cut | None = None  # Of a pipeline's step
    seconds: float = math.inf  # Of a step


class Search:
    """Budgets are in GiB. `may_graph` says whether micro-batches of some size could use CUDA graphs in a budget."""

    def __init__(
        self,
        model: GPT,
        workload: Workload,
        hardware: Hardware,
        activations: ActivationChooser,
        timing: TimeModel,
        may_graph: Callable[[Sharding, int, float], bool],
    ) -> None:
        self._model, self._workload, self._hardware = model, workload, hardware
        self._activations, self._timing, self._may_graph = activations, timing, may_graph
        self._options, self._layers = workload.options, len(model.blocks)
        self._quantised = any(layer.quant_format for layer in linear_layers(model.blocks))
        self._frozen = not model.lora.every_weight
        # Looking rows up on the host costs far less than all-gathering the table, or than leaving a stage no room.
        self._split = functools.partial(Sharding, offloads_table=self._frozen and model.layer_inputs is not None)
        self.fastest = functools.cache(self._find_fastest)
        self._smallest_pipeline = functools.cache(self._balance_memory)

    def by_memory(self, policy: str) -> Iterator[Sharding]:
        """The most sharded of each kind, and then those that give up ever more time for memory."""
        if policy == "pipeline" and self._stage_counts(policy):
            yield from map(self._smallest_pipeline, self._stage_counts(policy))
            return
        shardings = self._replicated(policy) + self._sharded(policy)
        yield from shardings
        for ladder in self._slow_ladders(shardings[-1], policy):
            yield from ladder

    def has_layout(self, policy: str) -> bool:
        """On one rank every policy is `none`. On more, a pipeline's length must divide them."""
        return policy != "pipeline" or self._hardware.ranks == 1 or bool(self._stage_counts(policy))

    def fits(self, policy: str, budget: float) -> bool:
        pipelines = map(self._smallest_pipeline, self._stage_counts(policy))
        return bool(self._first_fitting(self.by_memory(policy), budget) or self._first_fitting(pipelines, budget))

    def allowed_tokens(self, sharding: Sharding, budget: float) -> int:
        """The micro-batch size that suits this sharding as a rule."""
        plain, checkpointed = self._most_tokens(sharding, budget)
        efficient = self._scaled(_EFFICIENT_TOKENS, sharding)
        if sharding.stages:  # Its `Cut` sets the size.
            return max(1, checkpointed)
        if sharding.fetches_weights:  # Doing that for another micro-batch costs more than checkpointing.
            return max(checkpointed, min(self._workload.longest, efficient))
        return max(1, plain, min(checkpointed, efficient))

    def _find_fastest(self, policy: str, budget: float) -> Layout | None:
        """Replicas, then FSDP, then pipelines. Of those that are about as fast, the first."""
        replicated, sharded = self._replicated(policy), self._sharded(policy)
        layouts = [self._timed(sharding, budget) for sharding in replicated]
        if not self._unbeatable(best := _preferred(layouts)):
            # With replicated adapters, FSDP has nothing to do for a replicated block.
            both = policy == "auto" and self._frozen
            lighter = [replace(sharding, wrap_policy="ignored_states") for sharding in sharded if both]
            layouts += [self._fastest_fsdp(sharding, policy == "auto", budget) for sharding in sharded + lighter]
            if not any(layouts) and (replicated or sharded):
                ladders = self._slow_ladders((replicated + sharded)[-1], policy)
                layouts += [self._fastest_rung(ladder, budget) for ladder in ladders]
            for count in self._stage_counts(policy):
                if policy == "auto" or not any(layouts):  # A named one spans machines only if it has to.
                    layouts.append(self._fastest_pipeline(count, budget))
            if policy != "auto" and sharded:  # And so does named FSDP.
                layouts = [next(filter(None, layouts), None)]
            best = _preferred(layouts, _FASTER_POLICY)
        if self._options.cuda_graphs is True:
            return _preferred(layout for layout in layouts if layout and layout.sharding.may_graph) or best
        return best

    def _unbeatable(self, layout: Layout | None) -> bool:
        """Whether it is about as fast as the bare work would be, shared out evenly."""
        if layout is None or self._hardware.ranks == 1:
            return layout is not None
        steps = self._workload.timed_steps(self._workload.packing(2**62), self._hardware.ranks)
        shape = _mean_shape(steps)
        (policy,) = self._activations.fastest(layout.sharding, 0, [1], math.inf)
        least = self._timing.stage_seconds(layout.sharding, 0, policy, shape, graphed=True)
        return layout.seconds <= _FASTER_POLICY * least

    # The shardings of each policy

    def _replicated(self, policy: str) -> list[Sharding]:
        if policy not in ("auto", "none") and self._hardware.ranks > 1:
            return []
        on_cuda = self._hardware.device_type == "cuda"  # Other devices share the CPU's memory.
        return list(dict.fromkeys([Sharding(), self._split() if on_cuda else Sharding()]))

    def _sharded(self, policy: str) -> list[Sharding]:
        """Within each machine, and across all."""
        if policy in ("none", "pipeline"):
            return []
        hardware, name = self._hardware, cast(WrapPolicy, "block" if policy == "auto" else policy)
        return [self._split(name, ranks) for ranks in sorted({hardware.ranks // hardware.nodes, hardware.ranks} - {1})]

    def _stage_counts(self, policy: str) -> list[int]:
        """`auto` tries all that divide the ranks. A named pipeline fills one machine, or else all."""
        ranks = self._hardware.ranks
        counts = [count for count in range(2, min(ranks, self._layers) + 1) if ranks % count == 0]
        if policy != "pipeline":
            return counts if policy == "auto" else []
        in_a_machine = [count for count in counts if ranks // self._hardware.nodes % count == 0]
        return list(dict.fromkeys(in_a_machine[-1:] + counts[-1:]))

    def _slow_ladders(self, most_sharded: Sharding, policy: str) -> Iterator[list[Sharding]]:
        """Those that need still less memory: with no prefetch, and with ever more weights offloaded to the CPU."""
        if most_sharded.uses_fsdp:
            most_sharded = replace(most_sharded, prefetch=False)
            yield [most_sharded, *[replace(most_sharded, wrap_policy="frozen_linear")] * (policy == "auto")]
        if self._hardware.device_type == "cuda" and self._options.grad_checkpoint is not False and self._frozen:
            ladder = [replace(most_sharded, cpu_offloaded_blocks=count + 1) for count in range(self._layers)]
            yield list(dict.fromkeys([*ladder, replace(ladder[-1], prefetch=False)]))

    def _first_fitting(self, shardings: Iterable[Sharding], budget: float) -> Sharding | None:
        return next((sharding for sharding in shardings if self._activations.least_need(sharding) <= budget), None)

    def _fastest_rung(self, ladder: list[Sharding], budget: float) -> Layout | None:
        """The first that fits leaves so little for activations that going a bit further can be faster."""
        if (first := self._first_fitting(ladder, budget)) is None:
            return None
        rest = ladder[ladder.index(first) :]
        return _preferred(self._timed(rest[rung], budget) for rung in _FURTHER_RUNGS if rung < len(rest))

    # FSDP

    def _fastest_fsdp(self, sharding: Sharding, may_replicate: bool, budget: float) -> Layout | None:
        """Spare memory goes to larger micro-batches, to blocks that need fewer all-gathers, and to larger units."""
        if (plain := self._timed(sharding, budget)) is None:
            return None
        replicating = may_replicate and self._frozen

        @functools.cache
        def sparing(count: int, blocks_per_unit: int = 1) -> Layout | None:
            counts = {"replicated_blocks": count} if replicating else {"unsharded_blocks": count}
            return self._timed(replace(sharding, blocks_per_unit=blocks_per_unit, **counts), budget)  # type: ignore[arg-type]

        def best_of(counts: Iterable[int]) -> int:
            return min(counts, key=lambda count: layout.seconds if (layout := sparing(count)) else math.inf)

        most = self._layers - replicating  # With all replicated it would be `none`.
        stride = math.ceil((most + 1) / _MOST_COUNTS)
        count = best_of([*range(most, 0, -stride), 0])
        count = best_of(range(min(most, count + stride - 1), max(-1, count - stride), -1))
        larger = [sparing(count, size) for size in _BLOCKS_PER_UNIT if sharding.wrap_policy != "frozen_linear"]
        best = _preferred([None if replicating else plain, sparing(count), *larger]) or plain
        return best if replicating or (plain.seconds - best.seconds) * self._workload.steps > _WORTH_MEMORY else plain

    # Pipelines

    def _fastest_pipeline(self, count: int, budget: float) -> Layout | None:
        sharding = self._smallest_pipeline(count)
        if self._activations.least_need(sharding) > budget:
            return None
        rows = self._workload.most_examples / sharding.data_parallel_size(self._hardware.ranks)
        numbers = sorted({math.ceil(min(rows, count * each)) for each in _MICRO_BATCHES_PER_STAGE})
        cuts = [Cut(number, taper) for number in reversed(numbers) for taper in _TAPERS if 2 * taper - 1 <= number]
        cut, best = Cut(numbers[len(numbers) // 2]), None
        for _ in range(2):  # The best stages and the best cut depend on each other.
            if (sharding := self._balance_time(sharding, cut, budget)) == (best and best.sharding):
                break
            best = min(filter(None, (self._timed(sharding, budget, one) for one in cuts)), key=lambda one: one.seconds)
            cut = best.cut or cut
        return best

    def _balance_memory(self, count: int) -> Sharding:
        def need(stages: Stages, stage: int) -> float:
            return self._activations.least_need(self._split("pipeline", count, stages=stages), stage)

        return self._split("pipeline", count, stages=balanced(even_stages(self._layers, count), need))

    def _balance_time(self, sharding: Sharding, cut: Cut, budget: float) -> Sharding:
        """A stage with little memory to spare pays for it in recomputation. `sharding` fits, and so does the result."""
        steps = self._steps(sharding, self.allowed_tokens(sharding, budget), cut)
        usual, shape = _usual_tokens(steps), _mean_shape(steps)
        graphed = self._may_graph(sharding, usual, budget)

        def seconds(stages: Stages, stage: int) -> float:
            other = replace(sharding, stages=stages)
            if self._activations.least_need(other, stage) > budget:
                return math.inf
            (policy,) = self._activations.fastest(other, stage, [usual], budget)
            return self._timing.stage_seconds(other, stage, policy, shape, graphed)

        return replace(sharding, stages=balanced(sharding.stages, seconds))

    # Time

    def _timed(self, sharding: Sharding, budget: float, cut: Cut | None = None) -> Layout | None:
        """With the faster size of micro-batch. None if the longest example does not fit."""
        if self._activations.least_need(sharding) > budget:
            return None
        sizes, layouts = [self.allowed_tokens(sharding, budget)], []
        if sharding.fetches_weights:  # On a fast link, more micro-batches can still beat checkpointing.
            sizes.append(max(1, self._most_tokens(sharding, budget)[0]))
        for tokens in dict.fromkeys(sizes):
            steps = self._steps(sharding, tokens, cut)
            usual = _usual_tokens(steps)
            stages = range(sharding.stage_count)
            policies = [self._activations.fastest(sharding, stage, [usual], budget)[0] for stage in stages]
            graphed = self._may_graph(sharding, usual, budget)
            seconds = self._timing.step_seconds(sharding, steps, lambda stage, _, of=policies: of[stage], graphed)  # type: ignore[misc]
            layouts.append(Layout(sharding, tokens, cut, seconds))
        return _preferred(layouts)

    def _steps(self, sharding: Sharding, tokens: int, cut: Cut | None) -> list[Step]:
        replicas = sharding.data_parallel_size(self._hardware.ranks)
        return self._workload.timed_steps(self._workload.packing(tokens, cut), replicas)

    def _most_tokens(self, sharding: Sharding, budget: float) -> tuple[int, int]:
        """Without activation checkpointing, and with it."""
        enough = self._scaled(_ENOUGH_TOKENS, sharding)
        plain, checkpointed = (self._activations.most_tokens(sharding, on, budget, enough) for on in (False, True))
        return plain, checkpointed

    def _scaled(self, tokens: dict[str, int], sharding: Sharding) -> int:
        repeats_work = sharding.fetches_weights or self._quantised
        return tokens["cpu" if self._hardware.device_type == "cpu" else "gpu"] * (2 if repeats_work else 1)


def _preferred(layouts: Iterable[Layout | None], margin: float = _CLEARLY_FASTER) -> Layout | None:
    """The first that is about as fast as any."""
    fitting = list(filter(None, layouts))
    least = min((layout.seconds for layout in fitting), default=0)
    return next((layout for layout in fitting if layout.seconds <= margin * least), None)


def _shapes(steps: list[Step]) -> list[Shape]:
    return [shape for step in steps for own in step for shape in own]


def _usual_tokens(steps: list[Step]) -> int:
    sizes = [memory_cost(shape.tokens, shape.shared) for shape in _shapes(steps) if shape.tokens]
    return int(np.quantile(sizes, USUAL_SHARE, method="higher"))


def _mean_shape(steps: list[Step]) -> Shape:
    return Shape(*np.mean(_shapes(steps), 0).round().astype(int).tolist())
