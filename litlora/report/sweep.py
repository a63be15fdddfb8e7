"""A sweep's table and plots."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from litlora.report.chart import Series, chart
from litlora.report.page import TEMPLATES

_FIGURES = (("loss", 1), ("reward", -1))


class Trial(Protocol):
    settings: dict[str, Any]
    losses: dict[int, float]  # By the percentage of its steps

    @property
    def outcome(self) -> str: ...


def describe_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def table_text(trials: Sequence[Trial], by_reward: bool = False) -> str:
    """`by_reward` means that the losses are negated rewards."""
    rows = _rows(trials, by_reward)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def render_sweep(trials: Sequence[Trial], by_reward: bool = False) -> str:
    """One plot for each round, since later losses are far lower and are taken on more rows."""
    plots, (figure, sign) = [], _FIGURES[by_reward]
    for percent in _percents(trials):
        losses = {number: trial.losses[percent] for number, trial in enumerate(trials, 1) if percent in trial.losses}
        series = Series(f"held-out {figure}", list(losses), [sign * loss for loss in losses.values()], "dots")
        plots.append(chart(f"Held-out {figure} after {percent}% of the steps", "trial", series, from_zero=False))
    return TEMPLATES.get_template("sweep.html.jinja").render(rows=_rows(trials, by_reward), plots=plots)


def _percents(trials: Sequence[Trial]) -> list[int]:
    return sorted({percent for trial in trials for percent in trial.losses})


def _rows(trials: Sequence[Trial], by_reward: bool) -> list[list[str]]:
    percents, (figure, sign) = _percents(trials), _FIGURES[by_reward]
    rows = [
        ["Trial", *trials[0].settings, *(f"{figure.capitalize()} at {percent}%" for percent in percents), "Outcome"]
    ]
    for number, trial in enumerate(trials, 1):
        losses = (trial.losses.get(percent, math.inf) for percent in percents)
        cells = [f"{sign * loss:.4f}" if math.isfinite(loss) else "" for loss in losses]
        rows.append([str(number), *map(str, trial.settings.values()), *cells, trial.outcome])
    return rows
