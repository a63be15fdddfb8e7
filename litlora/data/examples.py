"""Tokenised data in flat arrays, which every rank maps from one copy on disk, and its validation split."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from hashlib import blake2b
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# What is read from a row: answers to learn, a chosen and a rejected one, good and bad ones, or only a prompt
DataKind = Literal["answers", "pairs", "labelled", "prompts"]
_OPENING_TOKENS = 48  # The prompt of an example that has no answer
Ranges = list[tuple[int, int]]  # The trained tokens of an example, each range from its start up to its end.
_DEFAULT_FRACTION = 0.05
_DEFAULT_MOST_ROWS = 1000


class Example(NamedTuple):
    ids: list[int]
    ranges: Ranges
    answer_start: int = 1


@dataclass(frozen=True)
class Examples:
    """An example is one token sequence. A row of the user's file gives one example, or several if it was split.

    Every row has at least one example, and every example at least one trained token. A pair is one row, with its chosen
    answer first. After a prompt that is to be sampled for, a stop token stands in for the answer.
    """

    tokens: NDArray[np.int32]  # All examples end to end.
    trained: NDArray[np.bool_]  # Per token: is it a target? Never the first of an example, which nothing predicts.
    example_bounds: NDArray[np.int64]  # Example i is tokens[example_bounds[i] : example_bounds[i + 1]].
    row_bounds: NDArray[np.int64]  # Row j is the examples row_bounds[j] to row_bounds[j + 1] - 1.
    answer_starts: NDArray[np.int64]  # Per example: where its first answer starts. 1 for plain text.
    # Under `data.weights`, for each file in turn: its number of rows, and how many an epoch takes from it.
    mix: NDArray[np.int64] = field(default_factory=lambda: np.empty((0, 2), np.int64))
    # Per example, unless they are all answers to learn: 0 for one to avoid, and 1 for one to prefer. For a prompt, a
    # digest of the fields that the rewards read.
    values: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def blank(cls, count: int, length: int, per_row: int = 1) -> "Examples":
        """Placeholders to plan with, which take no memory."""
        bounds, total = np.arange(count * per_row + 1), count * per_row * length
        tokens, trained = np.broadcast_to(np.int32(0), total), np.broadcast_to(True, total)
        return cls(tokens, trained, bounds * length, bounds[::per_row], np.ones(count * per_row, np.int64))

    @property
    def row_count(self) -> int:
        return len(self.row_bounds) - 1

    @property
    def epoch_rows(self) -> int:
        return int(self.mix[:, 1].sum()) if len(self.mix) else self.row_count

    @property
    def epoch_tokens(self) -> float:
        """On average, since a fractional weight takes other rows in each epoch."""
        if not len(self.mix):
            return len(self.tokens)
        tokens = np.diff(self.example_bounds[self.row_bounds[_bounds(self.mix[:, 0])]])
        return float((tokens * (self.mix[:, 1] / self.mix[:, 0])).sum())

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.example_bounds)

    def span(self, example: int) -> slice:
        return slice(self.example_bounds[example], self.example_bounds[example + 1])

    def target_count(self, example: int) -> int:
        return int(np.count_nonzero(self.trained[self.span(example)]))

    def is_rejected(self, example: int) -> bool:
        return bool(len(self.values)) and not self.values[example]

    def score_prompts(self) -> None:
        """Make the prompts of the chosen answers targets too."""
        for example in np.flatnonzero(self.values).tolist():
            self.trained[self.span(example)][1 : self.answer_starts[example]] = True

    def rows_of(self, examples: Sequence[int]) -> NDArray[np.int64]:
        return np.searchsorted(self.row_bounds, examples, side="right") - 1

    def prompt(self, example: int) -> list[int]:
        """The tokens that a sample answer continues."""
        tokens, start = self.tokens[self.span(example)], self.answer_starts[example]
        return tokens[: start if 1 < start < len(tokens) else min(len(tokens) // 2, _OPENING_TOKENS)].tolist()

    def of_rows(self, rows: NDArray[np.int64]) -> list[int]:
        return [example for row in rows for example in range(self.row_bounds[row], self.row_bounds[row + 1])]

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for each in fields(self):
            np.save(folder / each.name, getattr(self, each.name))

    @classmethod
    def open(cls, folder: Path) -> "Examples":
        return cls(*(np.asarray(np.load(folder / f"{array.name}.npy", mmap_mode="r")) for array in fields(cls)))


@dataclass(frozen=True)
class TracedExamples:
    """Examples, with where each of their rows came from."""

    examples: Examples
    row_numbers: NDArray[np.int64]  # In the user's data, from 1. The windows of a long text share theirs.
    prompts: NDArray[np.int64]  # A digest, equal for rows with the same prompt.

    def divide(self, held_out: NDArray[np.bool_]) -> tuple["TracedExamples", "TracedExamples"]:
        """The rows that stay and those held out. The former overwrite this object's arrays, to save a copy."""
        held = self._select(held_out, in_place=False)
        return self._select(~held_out, in_place=True), held

    def _select(self, rows: NDArray[np.bool_], in_place: bool) -> "TracedExamples":
        source = self.examples
        counts = np.diff(source.row_bounds)
        kept = np.repeat(rows, counts)
        example_bounds = _bounds(source.lengths[kept])
        size = example_bounds[-1]
        tokens = source.tokens[:size] if in_place else np.empty(size, np.int32)
        trained = source.trained[:size] if in_place else np.empty(size, np.bool_)
        edges = np.flatnonzero(np.diff(rows, prepend=False, append=False))
        filled = 0
        for start, end in source.example_bounds[source.row_bounds[edges]].reshape(-1, 2):
            tokens[filled : filled + end - start] = source.tokens[start:end]
            trained[filled : filled + end - start] = source.trained[start:end]
            filled += end - start
        starts, values = source.answer_starts[kept], source.values[kept[: len(source.values)]]
        examples = Examples(tokens, trained, example_bounds, _bounds(counts[rows]), starts, values=values)
        return TracedExamples(examples, self.row_numbers[rows], self.prompts[rows])


class ExampleStore:
    """Collects examples in growing arrays, which `finish` wraps without a copy."""

    def __init__(self) -> None:
        self._tokens, self._trained = array("i"), bytearray()
        self._example_bounds, self._row_bounds = array("q", [0]), array("q", [0])
        self._row_numbers, self._prompts, self._answer_starts = array("q"), array("q"), array("q")
        self._values = array("q")

    def add_row(self, number: int, prompt: int, examples: Sequence[Example], values: Sequence[int] = ()) -> None:
        self._values.extend(values)
        for ids, ranges, answer_start in examples:
            mask = bytearray(len(ids))
            for start, end in ranges:
                mask[start:end] = b"\1" * (end - start)
            self._tokens.fromlist(ids)
            self._trained += mask
            self._answer_starts.append(answer_start)
            self._example_bounds.append(len(self._tokens))
        self._row_bounds.append(len(self._example_bounds) - 1)
        self._row_numbers.append(number)
        self._prompts.append(prompt)

    def finish(self) -> TracedExamples:
        examples = Examples(
            np.asarray(self._tokens),
            np.frombuffer(self._trained, np.bool_),
            np.asarray(self._example_bounds),
            np.asarray(self._row_bounds),
            np.asarray(self._answer_starts),
            values=np.asarray(self._values),
        )
        return TracedExamples(examples, np.asarray(self._row_numbers), np.asarray(self._prompts))


def examples_of(rows: Iterable[Sequence[Example]]) -> Examples:
    store = ExampleStore()
    for examples in rows:
        store.add_row(0, 0, examples)
    return store.finish().examples


def answered(prompt: Sequence[int], answer: Sequence[int]) -> Example:
    return Example([*prompt, *answer], [(len(prompt), len(prompt) + len(answer))], len(prompt))


def hold_out(prompts: NDArray[np.int64], fraction: float | None, seed: int) -> NDArray[np.bool_]:
    """Rows with the same prompt stay together, or validation would measure recall of the training rows."""
    if fraction is None:
        wanted = min(round(_DEFAULT_FRACTION * len(prompts)), _DEFAULT_MOST_ROWS)
    else:
        wanted = min(max(round(fraction * len(prompts)), 1), len(prompts) - 1) if fraction else 0
    _, group_of_row, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), np.bool_)
    room = wanted
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        if not room:
            break
        if sizes[group] <= room:
            chosen[group] = True
            room -= sizes[group]
    # Every group is larger than was asked for. One will do, if it leaves most rows to train on.
    if wanted and room == wanted and sizes.min() <= len(prompts) // 4:
        chosen[sizes.argmin()] = True
    return chosen[group_of_row]


def digest(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)


def _bounds(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes)])
