"""The micro-batches that the data gives each rank, sampled from the first steps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from litlora.data.batches import (
    Entries,
    GlobalBatch,
    Packing,
    Shape,
    choose_shapes,
    count_steps,
    count_tokens,
    global_batches,
    shape_of,
)
from litlora.data.examples import Examples
from litlora.options.run import FinetuneOptions

_SAMPLED_STEPS = 200
# Of the tokens. Under prefix sharing, a padded micro-batch copies its keys by index even if it shares none.
_LEAST_SHARED_FRACTION = 0.03


@dataclass(frozen=True)
class Workload:
    options: FinetuneOptions
    train: Examples
    val: Examples | None
    share_prefixes: bool
    _largest: dict[int, int] = field(default_factory=dict)

    @cached_property
    def longest(self) -> int:
        return max(int(examples.lengths.max()) for examples in (self.train, self.val) if examples is not None)

    @property
    def tokens(self) -> float:
        """Of the whole run."""
        return count_tokens(self.train, self.options.train)

    def packing(self, max_tokens: int) -> Packing:
        return Packing(max_tokens, self.options.train.micro_batch_size, self.share_prefixes)

    def sampled_sizes(self, max_tokens: int, ranks: int) -> list[list[int]]:
        """The `micro_batch_sizes` of each of the first steps."""
        return [micro_batch_sizes(by_rank) for by_rank in self._assignments(max_tokens, ranks)]

    def padded_packing(self, max_tokens: int, ranks: int, target_cost: float, shape_cost: float) -> Packing:
        """With the shapes that suit the first steps. The costs are those of `choose_shapes`, for the whole run."""
        steps = self._assignments(max_tokens, ranks)
        sample = [shape_of(entries) for by_rank in steps for entries in itertools.chain(*by_rank)]
        if 0 < sum(shape.shared for shape in sample) < _LEAST_SHARED_FRACTION * sum(shape.tokens for shape in sample):
            return replace(self, share_prefixes=False).padded_packing(max_tokens, ranks, target_cost, shape_cost)
        shape_cost *= ranks * len(self._first_steps) / count_steps(self.train, self.options.train)
        usual = [shape for shape in sample if shape.tokens <= max_tokens] or [Shape(max_tokens, segments=1)]
        longest = min(max_tokens, int(self.train.lengths.max()))
        return replace(self.packing(max_tokens), shapes=choose_shapes(usual, longest, target_cost, shape_cost))

    def most_tokens_per_rank(self, ranks: int) -> int:
        """The most tokens that a rank gets in one step, if they all go in one micro-batch."""
        if ranks not in self._largest:
            self._largest[ranks] = max(map(max, self.sampled_sizes(2**62, ranks)))
        return self._largest[ranks]

    def _assignments(self, max_tokens: int, ranks: int) -> Iterator[list[list[Entries]]]:
        packing = self.packing(max_tokens)
        return (packing.assign_to_ranks(self.train, batch.examples, ranks) for batch in self._first_steps)

    @cached_property
    def _first_steps(self) -> list[GlobalBatch]:
        batches = global_batches(self.train, self.options.train, self.options.data_seed)
        return list(itertools.islice(batches, _SAMPLED_STEPS))


def micro_batch_sizes(by_rank: list[list[Entries]]) -> list[int]:
    """The size of each micro-batch of a step, on the rank where it is largest."""
    return [
        max(sum(entry.cost for entry in entries) for entries in together) for together in zip(*by_rank, strict=True)
    ]
