"""Collecting examples in flat arrays, and moving rows out of them without a second copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litlora.data.examples import Examples

Ranges = list[tuple[int, int]]  # The trained tokens of an example, each range from its start up to its end.


class Example(NamedTuple):
    ids: list[int]
    ranges: Ranges
    answer_start: int = 1


def digest(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)


@dataclass(frozen=True)
class TracedExamples:
    """Examples, with where each of their rows came from."""

    examples: Examples
    row_numbers: NDArray[np.int64]  # In the user's data, from 1. The windows of a long text share theirs.
    prompts: NDArray[np.int64]  # A digest, equal for rows with the same prompt.

    def divide(self, held_out: NDArray[np.bool_]) -> tuple["TracedExamples", "TracedExamples"]:
        """The rows that stay and those held out. The first reuse this object's arrays, which spoils it."""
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
        examples = Examples(tokens, trained, example_bounds, _bounds(counts[rows]), source.answer_starts[kept])
        return TracedExamples(examples, self.row_numbers[rows], self.prompts[rows])


def _bounds(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes)])


class ExampleStore:
    def __init__(self) -> None:
        self._tokens, self._trained = array("i"), bytearray()
        self._example_bounds, self._row_bounds = array("q", [0]), array("q", [0])
        self._row_numbers, self._prompts, self._answer_starts = array("q"), array("q"), array("q")

    def add_row(self, number: int, prompt: int, examples: Sequence[Example]) -> None:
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
        )
        return TracedExamples(examples, np.asarray(self._row_numbers), np.asarray(self._prompts))
