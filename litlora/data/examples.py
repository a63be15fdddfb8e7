"""Tokenised data, in flat arrays that every rank can map from one copy on disk."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_OPENING_TOKENS = 48  # The prompt of an example that has no answer


@dataclass(frozen=True)
class Examples:
    """An example is one token sequence. A row of the user's file gives one example, or several if it was split.

    Every row has at least one example, and every example at least one trained token.
    """

    tokens: NDArray[np.int32]  # All examples end to end.
    trained: NDArray[np.bool_]  # Per token: is it a target? Never the first of an example, which nothing predicts.
    example_bounds: NDArray[np.int64]  # Example i is tokens[example_bounds[i] : example_bounds[i + 1]].
    row_bounds: NDArray[np.int64]  # Row j is the examples row_bounds[j] to row_bounds[j + 1] - 1.
    answer_starts: NDArray[
        np.int64
    ]  # Per example: its first answer's position, trained prompt or not. Plain text has 1.

    @classmethod
    def blank(cls, count: int, length: int) -> "Examples":
        """Stand-ins to plan with, which take no memory."""
        rows, total = np.arange(count + 1), count * length
        tokens, trained = np.broadcast_to(np.int32(0), total), np.broadcast_to(True, total)
        return cls(tokens, trained, rows * length, rows, np.ones(count, np.int64))

    @property
    def row_count(self) -> int:
        return len(self.row_bounds) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.example_bounds)

    def span(self, example: int) -> slice:
        return slice(self.example_bounds[example], self.example_bounds[example + 1])

    def prompt(self, example: int) -> list[int]:
        """The tokens that a sample answer continues."""
        tokens, start = self.tokens[self.span(example)], self.answer_starts[example]
        return tokens[: start if 1 < start < len(tokens) else min(len(tokens) // 2, _OPENING_TOKENS)].tolist()

    def of_rows(self, rows: NDArray[np.int64]) -> list[int]:
        return [example for row in rows for example in range(self.row_bounds[row], self.row_bounds[row + 1])]

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for array in fields(self):
            np.save(folder / array.name, getattr(self, array.name))

    @classmethod
    def open(cls, folder: Path) -> "Examples":
        return cls(*(np.asarray(np.load(folder / f"{array.name}.npy", mmap_mode="r")) for array in fields(cls)))
