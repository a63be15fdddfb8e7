"""The micro-batches that the data gives each rank, sampled from the first steps."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from litlora.data.batches import (
    Entries,
    GlobalBatch,
    Packing,
    RowsShare,
    Shape,
    choose_shapes,
    cost_of,
    count_steps,
    count_tokens,
    global_batches,
    largest_pair,
    shape_of,
)
from litlora.data.examples import DataKind, Examples
from litlora.objectives import Objective, Supervised
from litlora.options.run import FinetuneOptions
from litlora.planner.stages import Cut, PipelinePacking

Step = Sequence[Sequence[Shape]]  # The micro-batches of each replica
_SAMPLED_STEPS, _TIMED_STEPS, _TIMED_EXAMPLES = 200, 16, 192
# Of the tokens. Under prefix sharing, a padded micro-batch copies its keys by index even if it shares none.
_LEAST_SHARED_FRACTION = 0.03
_ROWS_SHARE: dict[DataKind, RowsShare] = {
    "answers": "nothing",
    "pairs": "micro-batch",
    "labelled": "rank",
    "prompts": "rank",
}


@dataclass(frozen=True)
class Workload:
    options: FinetuneOptions
    train: Examples
    val: Examples | None
    share_prefixes: bool
    objective: Objective = field(default_factory=Supervised)
    new_tokens: int = 0  # If the answers are sampled, the most in one. The examples then stand in for the samples.
    _timed: dict[tuple[Packing, int], list[Step]] = field(default_factory=dict)

    @cached_property
    def longest(self) -> int:
        """Of what can't be split between micro-batches: an example, or a pair."""
        splits = [examples for examples in (self.train, self.val) if examples is not None]
        if self.objective.group_size == 2:
            return max(largest_pair(examples, self.share_prefixes) for examples in splits)
        return max(int(examples.lengths.max()) for examples in splits)

    @property
    def extra_forward_passes(self) -> int:
        """Of each step, without gradients: the reference model's, and two for KTO's estimate of the KL divergence."""
        return ("reference" in self.objective.columns) + 2 * ("kl" in self.objective.columns)

    @cached_property
    def steps(self) -> int:
        return count_steps(self.train, self.options.train)

    @cached_property
    def tokens(self) -> float:
        """Of the whole run."""
        if self.steps <= _SAMPLED_STEPS:
            return sum(batch.tokens for batch in self._first_steps)
        return count_tokens(self.train, self.options.train)

    @cached_property
    def most_examples(self) -> int:
        """In one step. A pair counts as one."""
        return max(len(batch.examples) for batch in self._first_steps) // self.objective.group_size

    def packing(self, max_tokens: int, cut: Cut | None = None) -> Packing:
        """With a `cut`, for a pipeline."""
        settings = max_tokens, self.options.train.micro_batch_size, self.share_prefixes
        share = _ROWS_SHARE[self.objective.data]
        return Packing(*settings, (), share) if cut is None else PipelinePacking(*settings, (), share, cut=cut)

    def sampled_sizes(self, packing: Packing, ranks: int) -> list[list[int]]:
        """The `micro_batch_sizes` of each of the first steps."""
        return [micro_batch_sizes(by_rank) for by_rank in self._assignments(packing, ranks, self._first_steps)]

    def timed_steps(self, packing: Packing, ranks: int) -> list[Step]:
        """Enough of the first steps to compare layouts by."""
        packing = replace(packing, max_tokens=min(packing.max_tokens, self._most_timed_tokens))
        if (packing, ranks) not in self._timed:
            steps = self._assignments(packing, ranks, self._timed_batches)
            self._timed[packing, ranks] = [[list(map(shape_of, own)) for own in by_rank] for by_rank in steps]
        return self._timed[packing, ranks]

    def computed_tokens(self, ranks: int) -> float:
        """Of the whole run, if each rank computes a step's shared prefixes only once."""
        steps = self.timed_steps(self.packing(self._most_timed_tokens), ranks)
        each = [sum(shape.tokens for shape in itertools.chain(*step)) for step in steps]
        return statistics.mean(each) * self.run_in_timed_steps

    @property
    def run_in_timed_steps(self) -> float:
        """The run's length, in the mean of those steps."""
        return self.tokens / statistics.mean(batch.tokens for batch in self._timed_batches)

    def padded_packing(self, packing: Packing, ranks: int, target_cost: float, shape_cost: float) -> Packing:
        """With the shapes that suit the first steps. The costs are those of `choose_shapes`, for the whole run."""
        steps, most = self._assignments(packing, ranks, self._first_steps), packing.max_tokens
        sample = [shape_of(entries) for by_rank in steps for entries in itertools.chain(*by_rank)]
        shared, tokens = sum(shape.shared for shape in sample), sum(shape.tokens for shape in sample)
        if 0 < shared < _LEAST_SHARED_FRACTION * tokens and self.objective.group_size == 1:  # `longest` counts on it.
            return self.padded_packing(replace(packing, share_prefixes=False), ranks, target_cost, shape_cost)
        shape_cost *= ranks * len(self._first_steps) / self.steps
        usual = [shape for shape in sample if shape.tokens <= most] or [Shape(most, segments=1)]
        longest = min(most, int(self.train.lengths.max()))
        return replace(packing, shapes=choose_shapes(usual, longest, target_cost, shape_cost))

    def _assignments(self, packing: Packing, ranks: int, batches: list[GlobalBatch]) -> Iterator[list[list[Entries]]]:
        return (packing.assign_to_ranks(self.train, batch.examples, ranks) for batch in batches)

    @cached_property
    def _timed_batches(self) -> list[GlobalBatch]:
        return self._first_steps[: min(_TIMED_STEPS, math.ceil(_TIMED_EXAMPLES / self.most_examples))]

    @cached_property
    def _most_timed_tokens(self) -> int:
        return max(batch.tokens for batch in self._timed_batches)

    @cached_property
    def _first_steps(self) -> list[GlobalBatch]:
        batches = global_batches(self.train, self.options.train, self.options.data_seed)
        return list(itertools.islice(batches, _SAMPLED_STEPS))


def micro_batch_sizes(by_rank: list[list[Entries]]) -> list[int]:
    """The size of each micro-batch of a step, on the rank where it is largest."""
    return [max(map(cost_of, together)) for together in zip(*by_rank, strict=True)]
