"""What the data asks of a rank."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

from litlora.data.batches import MicroBatch, Packing
from litlora.data.examples import Examples
from litlora.data.updates import Update, count_updates, updates
from litlora.options.run import FinetuneOptions

_SAMPLED_UPDATES = 200


@dataclass(frozen=True)
class Workload:
    options: FinetuneOptions
    train: Examples
    val: Examples | None
    share_prefixes: bool
    _shares: dict[int, int] = field(default_factory=dict)

    @cached_property
    def longest(self) -> int:
        return max(int(examples.lengths.max()) for examples in (self.train, self.val) if examples is not None)

    @property
    def tokens(self) -> float:
        """Of the whole run."""
        rows = min(self.options.train.global_batch_size, self.train.row_count)
        return count_updates(self.train, self.options.train) * rows * len(self.train.tokens) / self.train.row_count

    def packing(self, max_tokens: int) -> Packing:
        return Packing(max_tokens, self.options.train.micro_batch_size, self.share_prefixes)

    def passes(self, max_tokens: int, ranks: int) -> list[list[int]]:
        """For each of the first updates, the size of each pass on the rank where it is largest."""
        deals = (self.packing(max_tokens).deal(self.train, update.examples, ranks) for update in self._first_updates)
        return [pass_sizes(hands) for hands in deals]

    def largest_share(self, ranks: int) -> int:
        """The most tokens that a rank could take in one pass, if memory were no object."""
        if ranks not in self._shares:
            self._shares[ranks] = max(map(max, self.passes(2**62, ranks)))
        return self._shares[ranks]

    @cached_property
    def _first_updates(self) -> list[Update]:
        return list(itertools.islice(updates(self.train, self.options.train, self.options.data_seed), _SAMPLED_UPDATES))


def pass_sizes(hands: list[list[MicroBatch]]) -> list[int]:
    return [max(sum(entry.cost for entry in entries) for entries in together) for together in zip(*hands, strict=True)]
