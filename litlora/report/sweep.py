"""A sweep's table and plots."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from litlora.report.chart import Series, chart
from litlora.report.page import TEMPLATES


class Trial(Protocol):
    settings: dict[str, Any]
    losses: dict[int, float]  # By the percentage of its steps

    @property
    def outcome(self) -> str: ...


def describe_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def table_text(trials: Sequence[Trial]) -> str:
    rows = _rows(trials)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def render_sweep(trials: Sequence[Trial]) -> str:
    """One plot for each round, since later losses are far lower and are taken on more rows."""
    plots = []
    for percent in _percents(trials):
        losses = {number: trial.losses[percent] for number, trial in enumerate(trials, 1) if percent in trial.losses}
        series = Series("held-out loss", list(losses), list(losses.values()), "dots")
        plots.append(chart(f"Held-out loss after {percent}% of the steps", "trial", series, from_zero=False))
    return TEMPLATES.get_template("sweep.html.jinja").render(rows=_rows(trials), plots=plots)


def _percents(trials: Sequence[Trial]) -> list[int]:
    return sorted({percent for trial in trials for percent in trial.losses})


def _rows(trials: Sequence[Trial]) -> list[list[str]]:
    percents = _percents(trials)
    rows = [["Trial", *trials[0].settings, *(f"Loss at {percent}%" for percent in percents), "Outcome"]]
    for number, trial in enumerate(trials, 1):
        losses = (trial.losses.get(percent, math.inf) for percent in percents)
        cells = [f"{loss:.4f}" if math.isfinite(loss) else "" for loss in losses]
        rows.append([str(number), *map(str, trial.settings.values()), *cells, trial.outcome])
    return rows
