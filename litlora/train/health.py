"""Telling from its losses and gradients that a run has gone wrong for good."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal

_MOST_SKIPS = 10  # Among twice as many updates
_MOST_SKIPS_WHILE_SCALING = 25  # Each halves float16's loss scale, which may be all that was needed.
_UPDATES_AT_CHANCE = 20
_UPDATES_TO_SPOIL_AN_END = 5
_LEVEL_UPDATES = 5
# A wrecked model guesses common tokens, which costs about two thirds of guessing among all.
_CHANCE, _CLIMB = 0.6, 1.5
Kind = Literal["not finite", "chance"]


@dataclass(frozen=True)
class Fault:
    kind: Kind
    steps: list[int]  # The updates that show it
    since: int  # The first sign of it, which may be a climb before gradients that are not finite
    level: float  # The loss that the run had reached


class Health:
    """Its verdict depends on the history alone, so ranks agree, and a resumed run agrees with one that went on."""

    def __init__(self, vocabulary: int, scales_loss: bool) -> None:
        self.fault: Fault | None = None
        self._chance = _CHANCE * math.log(vocabulary)
        self._most_skips = _MOST_SKIPS_WHILE_SCALING if scales_loss else _MOST_SKIPS
        self._skips: deque[int] = deque(maxlen=self._most_skips)
        self._losses: deque[float] = deque(maxlen=_LEVEL_UPDATES)
        self._level = math.inf
        self._step = self._skips_in_a_row = self._high_in_a_row = 0

    @property
    def in_doubt(self) -> bool:
        return bool(self.fault or self._skips_in_a_row or self._high_in_a_row)

    def add(self, loss: float, gradient_norm: float) -> None:
        self._step += 1
        self._skips_in_a_row = 0 if math.isfinite(gradient_norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row:
            self._skips.append(self._step)
        if math.isfinite(loss):
            self._high_in_a_row = self._high_in_a_row + 1 if loss > max(self._chance, _CLIMB * self._level) else 0
            self._losses.append(loss)
            self._level = min(self._level, statistics.median_high(self._losses))
        elif self._high_in_a_row:
            self._high_in_a_row += 1
        if self.fault is None:
            if len(self._skips) == self._most_skips and self._step - self._skips[0] < 2 * self._most_skips:
                self.fault = self._fault("not finite", list(self._skips))
            elif self._high_in_a_row >= _UPDATES_AT_CHANCE:
                self.fault = self._last("chance", self._high_in_a_row)

    def fault_at_the_end(self) -> Fault | None:
        """With no updates left to recover in, less will do."""
        if self.fault is None and self._skips_in_a_row >= min(self._step, _UPDATES_TO_SPOIL_AN_END):
            return self._last("not finite", self._skips_in_a_row)
        if self.fault is None and self._high_in_a_row >= _UPDATES_TO_SPOIL_AN_END:
            return self._last("chance", self._high_in_a_row)
        return self.fault

    def _last(self, kind: Kind, count: int) -> Fault:
        return self._fault(kind, list(range(self._step - count + 1, self._step + 1)))

    def _fault(self, kind: Kind, steps: list[int]) -> Fault:
        return Fault(kind, steps, min(steps[0], self._step - self._high_in_a_row + 1), self._level)
