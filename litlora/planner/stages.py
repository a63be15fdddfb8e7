"""Balancing a pipeline's stages, and cutting a step into micro-batches for them."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from litlora.data.batches import Entries, Packing, cost_of
from litlora.data.examples import Examples

Stages = tuple[int, ...]  # The number of blocks in each


class Cut(NamedTuple):
    """More micro-batches shrink a pipeline's bubble, but each has to read all weights again."""

    micro_batches: int = 1  # For each replica. A step gets more if they would be too large, and fewer for few rows.
    # How many times as large the middle ones are as the first and the last, during which other stages are idle
    taper: int = 1


@dataclass(frozen=True)
class PipelinePacking(Packing):
    """For `assign_to_ranks`, each replica of the pipeline counts as one rank."""

    cut: Cut = field(kw_only=True)

    def assign_to_ranks(self, examples: Examples, chosen: Sequence[int], ranks: int) -> list[list[Entries]]:
        """Neighbouring stages wait for each other, so the sizes rise and then fall, without jumps."""
        units = self.units(examples, chosen)
        count, most = self.cut.micro_batches, math.ceil(len(units) / ranks)
        count = min(most, max(count, math.ceil(most / (self.max_examples or most))))
        while True:
            groups = [group for group in self._groups(examples, units, count, ranks) if group]
            packed = [entries for group in groups for entries in Packing.assign_to_ranks(self, examples, group, 1)[0]]
            if len(packed) == len(groups) or count == most:  # Else some were too large, and left small remainders.
                break
            count = min(most, count + math.ceil((len(packed) - len(groups)) / (2 * ranks)))
        packed.sort(key=lambda entries: -cost_of(entries))
        packed += [[] for _ in range(-len(packed) % ranks)]
        by_replica = (packed[replica::ranks] for replica in range(ranks))
        return [own[1::2][::-1] + own[::2] for own in by_replica]

    def _groups(self, examples: Examples, units: list[list[int]], count: int, ranks: int) -> list[list[int]]:
        """From the longest example or row on, each goes where the most room is left."""
        sized = [(sum(span.stop - span.start for span in map(examples.span, unit)), unit) for unit in units]
        shares = [min(index + 1, count - index, self.cut.taper) for index in range(count)] * ranks
        per_share = sum(size for size, _ in sized) / sum(shares)
        filled = sorted((-share * per_share, index) for index, share in enumerate(shares))
        groups: list[list[int]] = [[] for _ in shares]
        for size, unit in sorted(sized, key=lambda each: -each[0]):
            excess, index = filled[0]
            groups[index] += unit
            heapq.heapreplace(filled, (excess + size, index))
        return groups


def even_stages(layers: int, count: int) -> Stages:
    return tuple(layers // count + (stage < layers % count) for stage in range(count))


def balanced(stages: Stages, cost: Callable[[Stages, int], Any]) -> Stages:
    """Move blocks away from the costliest stage for as long as that helps. A stage's cost depends on its own alone."""
    known: dict[tuple[int, int, int], Any] = {}

    def costs(stages: Stages) -> list[Any]:
        keys = list(zip(itertools.count(), itertools.accumulate(stages), stages))
        known.update({key: cost(stages, key[0]) for key in keys if key not in known})
        return [known[key] for key in keys]

    while True:
        own = costs(stages)
        worst = max(range(len(stages)), key=lambda stage: (stages[stage] > 1, own[stage]))
        takers = [taker for taker in range(len(stages)) if taker != worst and stages[worst] > 1]
        moved = [tuple(n - (i == worst) + (i == taker) for i, n in enumerate(stages)) for taker in takers]
        best = min([stages, *moved], key=lambda stages: sorted(costs(stages), reverse=True))
        if best == stages:
            return stages
        stages = best
