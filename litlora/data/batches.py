"""From examples to global batches, and from those to each rank's packed micro-batches.

A global batch depends only on the data, the seed and the batch size, so ranks and packing can't change the result.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from litlora.batch import NO_TARGET, Batch
from litlora.data.examples import Examples
from litlora.ops.dropout import KEY_RANGE
from litlora.options.run import TrainOptions

_MOST_SHAPES = 11  # The start-up check captures one more graph for each kind of block.
_ALIGNMENT = 64  # Half a matmul's tile
# Prefix sharing copies all keys, which a few tokens of a template's header would not repay.
_MIN_SHARED_TOKENS, _MIN_SHARED_PART = 8, 1 / 16
_SHARED_TOKEN_COST = 1 / 8  # In memory, against a computed token: only its keys and values are held again.

Columns = Mapping[str, Mapping[int, float | NDArray]]  # By name and example: one value, or one for each target
# Where a row's examples stay together: a pair for its loss, and a prompt's samples to compute that prompt once
RowsShare = Literal["nothing", "rank", "micro-batch"]


@dataclass(frozen=True)
class GlobalBatch:
    """The examples of one optimizer step, over all ranks."""

    step: int  # From 1
    epoch: int  # From 1
    examples: list[int]
    tokens: int
    trained_tokens: int
    columns: Columns = field(default_factory=dict)  # What the objective reads beside the tokens
    # If `examples` are prompts: the answers that are trained on, and how many were sampled, with those that are not
    samples: Examples | None = None
    sample_count: int = 0
    figures: Mapping[str, float] = field(default_factory=dict)  # Such as the samples' mean reward

    @classmethod
    def of(cls, examples: Examples, chosen: Sequence[int], step: int = 0, epoch: int = 0) -> "GlobalBatch":
        masks = [examples.trained[examples.span(example)] for example in chosen]
        return cls(step, epoch, list(chosen), sum(map(len, masks)), sum(int(mask.sum()) for mask in masks))

    @property
    def answer_count(self) -> int:
        return self.sample_count or len(self.examples)

    def to_train(self, examples: Examples) -> tuple[Examples, Sequence[int]]:
        """What runs through the model, given the data that this batch was drawn from."""
        return (examples, self.examples) if self.samples is None else (self.samples, range(len(self.samples.lengths)))


def count_steps(examples: Examples, train: TrainOptions) -> int:
    per_epoch = math.ceil(examples.epoch_rows / train.global_batch_size)
    if train.epochs is None:
        return train.max_steps or per_epoch
    steps = math.ceil(Fraction(str(train.epochs)) * per_epoch)  # In floats, 1.1 * 50 is above 55.
    return min(steps, train.max_steps or steps)


def count_tokens(examples: Examples, train: TrainOptions) -> float:
    """Of the whole run, on average."""
    return (
        examples.epoch_tokens * count_steps(examples, train) / math.ceil(examples.epoch_rows / train.global_batch_size)
    )


def global_batches(examples: Examples, train: TrainOptions, seed: int) -> Iterator[GlobalBatch]:
    """Each epoch is a new permutation of the rows, and ends with a smaller batch if they don't divide."""
    size, steps = train.global_batch_size, iter(range(1, count_steps(examples, train) + 1))
    for epoch in itertools.count(1):
        order = np.random.default_rng([seed, epoch]).permutation(_rows_of_epoch(examples, seed, epoch))
        for first in range(0, len(order), size):
            if (step := next(steps, None)) is None:
                return
            yield GlobalBatch.of(examples, examples.of_rows(order[first : first + size]), step, epoch)


def _rows_of_epoch(examples: Examples, seed: int, epoch: int) -> NDArray[np.int64]:
    """Each file's rows as often as its weight says. The rows that make up a fraction take turns from epoch to epoch."""
    pieces, first = [], 0
    for file, (rows, taken) in enumerate(examples.mix.tolist() or [(examples.row_count,) * 2]):
        repeats, rest = divmod(taken, rows)
        pieces.append(first + np.tile(np.arange(rows), repeats))
        if rest:
            turns = np.random.default_rng([seed, 0, file]).permutation(rows)
            pieces.append(first + turns[((epoch - 1) * rest + np.arange(rest)) % rows])
        first += rows
    return np.concatenate(pieces)


class Shape(NamedTuple):
    """The sizes of a micro-batch. A run pads to a few of these, since each needs its own CUDA graph."""

    tokens: int = 0  # Tokens that are computed
    targets: int = 0
    shared: int = 0  # Keys beyond the tokens: those of shared prefixes, once for each further segment that reads them
    segments: int = 0  # Not counting padding
    longest: int = 0  # The most keys in one segment

    @property
    def padded_segments(self) -> int:
        """The number of segments, including those that padding may need."""
        return self.segments + math.ceil(self.tokens / self.longest)

    def holds(self, other: "Shape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def joined(self, other: "Shape") -> "Shape":
        """The shape of a micro-batch that holds both."""
        tokens, targets, shared, segments, longest = other
        counts = self.tokens + tokens, self.targets + targets, self.shared + shared, self.segments + segments
        return Shape(*counts, max(self.longest, longest))


_SMALLEST = Shape(2, 2, longest=2)  # Compiled code specialises on 0 and 1, and an empty micro-batch still has to run.


def choose_shapes(sample: Sequence[Shape], longest: int, target_cost: float, shape_cost: float) -> tuple[Shape, ...]:
    """The ascending shapes that pad the sample at the least cost. The last one also holds the longest example alone.

    Costs are in tokens: `target_cost` is that of a row of logits, and `shape_cost` that of having one more shape.
    """
    needs = -(-np.array([shape[:3] for shape in sample]).clip(min=[1, 1, 0]) // _ALIGNMENT) * _ALIGNMENT
    sizes, kinds, counts = np.unique(needs[:, 0], return_inverse=True, return_counts=True)
    # What holds every micro-batch up to each size.
    covers = np.maximum.accumulate([needs[kinds == kind].max(0) for kind in range(len(sizes))])
    each, below = covers[:, 0] + target_cost * covers[:, 1], np.concatenate([[0], counts.cumsum()])

    # After n rounds, costs[i] is the least that the first i sizes cost in up to n shapes, and choices[i] those shapes.
    costs = np.array([0, *[math.inf] * len(sizes)])
    choices: list[list[int]] = [[] for _ in costs]
    for _ in range(_MOST_SHAPES):
        for end in range(len(sizes), 0, -1):
            totals = costs[:end] + (below[end] - below[:end]) * each[end - 1] + shape_cost
            if totals[start := int(totals.argmin())] < costs[end]:
                costs[end], choices[end] = totals[start], [*choices[start], end - 1]

    chosen, alone = covers[choices[-1]], math.ceil(longest / _ALIGNMENT) * _ALIGNMENT
    chosen[-1] = np.maximum(chosen[-1], [alone, alone, 0])
    segments = max(shape.segments for shape in sample)
    return tuple(Shape(size, targets, shared, segments, min(size, alone)) for size, targets, shared in chosen.tolist())


@dataclass(frozen=True)
class Entry:
    """One example in a micro-batch."""

    example: int
    inputs: NDArray[np.int32]  # Its tokens up to the last target. Nothing reads what later ones would produce
    shared: int  # How many of them the entry before it has too
    targets: int

    @property
    def cost(self) -> int:
        return memory_cost(len(self.inputs) - self.shared, self.shared)

    @property
    def shape(self) -> Shape:
        own = len(self.inputs) - self.shared
        return Shape(own, self.targets, self.shared if own else 0, 1, len(self.inputs))


Entries = list[Entry]


def memory_cost(tokens: int, shared: int) -> int:
    return tokens + math.ceil(shared * _SHARED_TOKEN_COST)


def cost_of(entries: Entries) -> int:
    return sum(entry.cost for entry in entries)


def largest_pair(examples: Examples, share_prefixes: bool) -> int:
    """At least the `cost_of` any row's two examples."""
    lengths = examples.lengths.reshape(-1, 2)
    shared = (examples.answer_starts.reshape(-1, 2).min(1) - 1) * share_prefixes  # The answers may go on alike.
    shared *= shared >= np.maximum(_MIN_SHARED_TOKENS, _MIN_SHARED_PART * lengths[:, 1])
    return math.ceil((lengths.sum(1) - (1 - _SHARED_TOKEN_COST) * shared).max())


def shape_of(entries: Entries) -> Shape:
    return functools.reduce(Shape.joined, (entry.shape for entry in entries), Shape())


@dataclass(frozen=True)
class Packing:
    """How a global batch is split into micro-batches."""

    max_tokens: int  # Per micro-batch. A longer example goes alone
    max_examples: int | None = None
    share_prefixes: bool = True
    shapes: tuple[Shape, ...] = ()  # Ascending. A micro-batch is padded to the first that fits; the last is its limit
    rows_share: RowsShare = "nothing"

    def units(self, examples: Examples, chosen: Sequence[int]) -> list[list[int]]:
        """The examples that go to one rank."""
        if self.rows_share == "nothing":
            return [[example] for example in chosen]
        units: list[list[int]] = []
        rows = examples.rows_of(chosen)
        for index, example in enumerate(chosen):
            if not index or rows[index] != rows[index - 1] or example <= chosen[index - 1]:  # A row may come twice.
                units.append([])
            units[-1].append(example)
        return units

    def assign_to_ranks(self, examples: Examples, chosen: Sequence[int], ranks: int) -> list[list[Entries]]:
        """Each rank's micro-batches, balanced by tokens. All get the same number, some of them empty if need be."""
        inputs = {example: _inputs(examples, example) for example in chosen}
        by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        sized = [(sum(len(inputs[example]) for example in unit), unit) for unit in self.units(examples, chosen)]
        for size, unit in sorted(sized, key=lambda each: -each[0]):
            lightest = loads.index(min(loads))
            by_rank[lightest] += [[example] for example in unit] if self.rows_share == "rank" else [unit]
            loads[lightest] += size
        split = [self._split(examples, own, inputs) for own in by_rank]
        count = max(map(len, split))
        return [micro_batches + [[] for _ in range(count - len(micro_batches))] for micro_batches in split]

    def _split(self, examples: Examples, own: list[list[int]], inputs: dict[int, NDArray[np.int32]]) -> list[Entries]:
        """One rank's examples or pairs as micro-batches. Sorting puts those with a common prefix next to each other."""
        batches: list[Entries] = []
        used, shape, last = 0, Shape(), np.empty(0, np.int32)
        for unit in sorted(own, key=lambda unit: inputs[unit[0]].tobytes()):
            entries = []
            for example in unit:
                shared = _shared_length(last, inputs[example]) if self.share_prefixes else 0
                entries.append(Entry(example, last := inputs[example], shared, examples.target_count(example)))
            if (
                not batches
                or used + cost_of(entries) > self.max_tokens
                or len(batches[-1]) // len(unit) == self.max_examples
                or (self.shapes and not self.shapes[-1].holds(shape.joined(shape_of(entries))))
            ):
                batches.append([])
                entries[0], used, shape = replace(entries[0], shared=0), 0, Shape()
            batches[-1] += entries
            used, shape = used + cost_of(entries), shape.joined(shape_of(entries)) if self.shapes else shape
        return batches

    def pack(self, examples: Examples, entries: Entries, dropout_seed: Sequence[int] | None = None) -> Batch:
        """Lay the entries end to end, then pad with segments that have no targets."""
        tokens, positions, lengths, dropout_keys, keys, picked, targets = [], [], [], [], [], [], []
        segments, count, path = [], 0, np.empty(0, np.int64)
        for entry in entries:
            span, own = examples.span(entry.example), np.arange(entry.shared, len(entry.inputs))
            path = np.concatenate([path[: entry.shared], count + own - entry.shared])  # Where each token is computed.
            predicting = np.flatnonzero(examples.trained[span]) - 1
            picked.append(path[predicting])
            targets.append(examples.tokens[span][predicting + 1])
            if len(own):
                tokens.append(entry.inputs[own])
                positions.append(own)
                lengths.append(np.full(len(own), span.stop - span.start))
                keys.append(path)
                segments.append((len(own), len(path)))
                count += len(own)
                if dropout_seed is not None:
                    dropout_keys.append(_dropout_keys(dropout_seed, entry.example, len(path))[own])

        needed = Shape(*map(max, shape_of(entries), _SMALLEST))
        fixed = next((shape for shape in self.shapes if shape.holds(needed)), None)
        size, pick_count, shared, _, longest = fixed or needed
        for first in range(count, size, longest):
            segments.append((min(longest, size - first),) * 2)
        keys.append(np.arange(count, size))
        counts = segments + [(0, 0)] * (fixed.padded_segments - len(segments) if fixed else 0)
        token_bounds, key_bounds = (
            torch.tensor([0, *itertools.accumulate(column)], dtype=torch.int32) for column in zip(*counts, strict=True)
        )
        return Batch(
            tokens=_filled(tokens, size, 0),
            positions=_filled(positions, size, 0),
            lengths=_filled(lengths, size, 1),
            segments=tuple(segments),
            token_bounds=token_bounds,
            key_bounds=key_bounds,
            longest=longest,
            picked=_filled(picked, pick_count, 0),
            targets=_filled(targets, pick_count, NO_TARGET),
            key_index=_filled(keys, size + shared, size) if shared else None,
            dropout_keys=None if dropout_seed is None else _filled(dropout_keys, size, 0),
            fixed_shape=fixed is not None,
        )


def _inputs(examples: Examples, example: int) -> NDArray[np.int32]:
    span = examples.span(example)
    return examples.tokens[span][: np.flatnonzero(examples.trained[span])[-1]]


def _shared_length(before: NDArray[np.int32], tokens: NDArray[np.int32]) -> int:
    common = min(len(before), len(tokens))
    differences = np.flatnonzero(before[:common] != tokens[:common])
    shared = int(differences[0]) if len(differences) else common
    return shared if shared >= max(_MIN_SHARED_TOKENS, _MIN_SHARED_PART * len(tokens)) else 0


def _dropout_keys(seed: Sequence[int], example: int, length: int) -> NDArray[np.int64]:
    return np.random.default_rng([*seed, example]).integers(KEY_RANGE, size=length)


def _filled(pieces: list[NDArray], size: int, filler: int) -> torch.Tensor:
    fill = np.full(size - sum(map(len, pieces)), filler, dtype=np.int64)
    return torch.from_numpy(np.concatenate([*pieces, fill]))
