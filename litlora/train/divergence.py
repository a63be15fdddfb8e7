"""Telling from its losses and gradients that a run has diverged, and saying why."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from litlora.data.batches import global_batches
from litlora.data.examples import Examples
from litlora.errors import TrainingError
from litlora.planner.inputs import PlanInputs
from litlora.runs.folder import saved_steps, step_folder

_MAX_SKIPS = 10  # This many skipped steps within twice as many steps is a divergence.
_MAX_SKIPS_WHILE_SCALING = 25  # Each halves float16's loss scale, which may be all that was needed.
_STEPS_AT_CHANCE = 20  # So are this many steps in a row with a loss near that of guessing.
_BAD_STEPS_AT_THE_END = 5  # At the end of a run, this many of either kind in a row are enough.
_MEDIAN_STEPS = 5  # The best loss is the lowest median over this many steps.
# A loss is high above both 0.6 ln(vocabulary) and 1.5 times the best loss. A diverged model guesses common tokens,
# which costs about two thirds of ln(vocabulary).
_CHANCE, _CLIMB = 0.6, 1.5
DivergenceKind = Literal["not finite", "chance"]
_TRIED_EXAMPLES = 32
_OVERFLOW = "The model likely overflows float16. Try --precision bf16-true or 32-true."
_BROKEN_WEIGHTS = "The model's own weights are likely not finite. Download it again, or try --precision 32-true."


@dataclass(frozen=True)
class Divergence:
    kind: DivergenceKind
    steps: list[int]  # The steps that show it
    since: int  # The first sign of it, which may be a climb before gradients that are not finite
    best_loss: float


class DivergenceDetector:
    """Its verdict depends on the history alone, so ranks agree, and a resumed run agrees with an unbroken one."""

    def __init__(self, vocabulary: int, scales_loss: bool) -> None:
        self.found: Divergence | None = None
        self._chance = _CHANCE * math.log(vocabulary)
        self._max_skips = _MAX_SKIPS_WHILE_SCALING if scales_loss else _MAX_SKIPS
        self._skips: deque[int] = deque(maxlen=self._max_skips)
        self._losses: deque[float] = deque(maxlen=_MEDIAN_STEPS)
        self._best_loss = math.inf
        self._step = self._skips_in_a_row = self._high_in_a_row = 0

    @property
    def may_be_diverging(self) -> bool:
        return bool(self.found or self._skips_in_a_row or self._high_in_a_row)

    def add(self, loss: float, gradient_norm: float) -> None:
        """`loss` is a cross-entropy, or NaN if the step has none."""
        self._step += 1
        self._skips_in_a_row = 0 if math.isfinite(gradient_norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row:
            self._skips.append(self._step)
        if math.isfinite(loss):
            self._high_in_a_row = self._high_in_a_row + 1 if loss > max(self._chance, _CLIMB * self._best_loss) else 0
            self._losses.append(loss)
            self._best_loss = min(self._best_loss, statistics.median_high(self._losses))
        elif self._high_in_a_row:
            self._high_in_a_row += 1
        if self.found is None:
            if len(self._skips) == self._max_skips and self._step - self._skips[0] < 2 * self._max_skips:
                self.found = self._divergence("not finite", list(self._skips))
            elif self._high_in_a_row >= _STEPS_AT_CHANCE:
                self.found = self._last("chance", self._high_in_a_row)

    def found_at_the_end(self) -> Divergence | None:
        """A stricter test for the last step, since no steps are left to recover in."""
        if self.found is None and self._skips_in_a_row >= min(self._step, _BAD_STEPS_AT_THE_END):
            return self._last("not finite", self._skips_in_a_row)
        if self.found is None and self._high_in_a_row >= _BAD_STEPS_AT_THE_END:
            return self._last("chance", self._high_in_a_row)
        return self.found

    def _last(self, kind: DivergenceKind, count: int) -> Divergence:
        return self._divergence(kind, list(range(self._step - count + 1, self._step + 1)))

    def _divergence(self, kind: DivergenceKind, steps: list[int]) -> Divergence:
        return Divergence(kind, steps, min(steps[0], self._step - self._high_in_a_row + 1), self._best_loss)


class Diverged(TrainingError):
    """Resuming would only arrive here again."""


def explain_divergence(
    divergence: Divergence,
    inputs: PlanInputs,
    precision: str,
    cross_entropy: Callable[[Examples, Sequence[int]], float],
    name_rows: Callable[[Sequence[int]], str],
    out_dir: Path,
) -> str:
    """The likely cause, the rows involved and the last good checkpoint. Every rank calls this, for `cross_entropy`."""
    options, first, last = inputs.options, divergence.steps[0], divergence.steps[-1]
    clipping = ", and set --train.max_norm 1" if options.train.max_norm is None else ""
    name = "--optimizer.name spectral and " * (options.optimizer_name == "spectral")  # A rate alone means AdamW.
    remedy = f"start again with {name}--optimizer.lr below {options.optimizer.lr:g}{clipping}"
    lower_rate = f"The learning rate is likely too high: {remedy}."

    def examples_of(step: int) -> Sequence[int]:
        return next(
            itertools.islice(global_batches(inputs.train, options.train, options.data_seed), step - 1, None)
        ).examples

    if divergence.kind == "chance":
        before, chance = max(1, first - 1), math.log(inputs.checkpoint.config.vocab_size)
        figure = "loss" if inputs.objective.is_supervised else f"cross-entropy ({inputs.objective.cross_entropy})"
        message = (
            f"The {figure} climbed from {divergence.best_loss:.2f} to the level of guessing at step {first}, "
            f"and stayed there for {len(divergence.steps)} steps (uniform guessing gives {chance:.2f}). {lower_rate} "
            f"Step {before}, just before that, had {name_rows(examples_of(before))}."
        )
    else:
        tried = examples_of(last)[:_TRIED_EXAMPLES]
        bad = [example for example in tried if not math.isfinite(cross_entropy(inputs.train, [example]))]
        never_finite = first == 1 and last == len(divergence.steps)
        if never_finite:
            message = f"No step had a finite gradient in precision {precision}."
        else:
            message = f"The gradient was not finite in {len(divergence.steps)} steps from step {first} to step {last}."
        if 0 < len(bad) < len(tried):
            message += (
                f" In step {last}, only some rows have a loss that is not finite: {name_rows(bad)}. They likely hold a "
                "token whose weights are broken, or overflow this precision. Remove such rows, or try "
                "--precision 32-true."
            )
        else:
            cause = _OVERFLOW if precision.startswith("16-") else _BROKEN_WEIGHTS if never_finite else lower_rate
            message += f" {cause} Step {first} had {name_rows(examples_of(first))}."
    # The first bad loss came from the weights after the step before it, so that step's checkpoint is bad too.
    good = [step for step in saved_steps(out_dir) if step < divergence.since - 1]
    kept = f"The last good checkpoint is {step_folder(out_dir, good[-1])}" if good else "There is no good checkpoint"
    return f"{message} No final adapter was saved. {kept}."
