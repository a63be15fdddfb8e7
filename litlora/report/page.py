"""Filling the templates. They escape every value, so no text of the user's or the model's becomes markup."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from litlora.report.chart import Chart, Series, chart

Summary = Mapping[str, Any]  # A run's result, as a dict
_BINS = 30
_ENDINGS = {
    "complete": "",
    "early": ", stopped early with the result of step {adapter_step:,}",
    "max_time": ", stopped by train.max_time",
    "signal": ", interrupted",
    "fault": ", stopped by bad numbers",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("litlora.report", ""),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    before: str | None = None
    after: str | None = None


@dataclass(frozen=True)
class Page:
    """What the page shows beyond the summary."""

    name: str
    model: str
    command: str
    learning_rates: Sequence[float]  # One per update
    speeds: Sequence[float]  # Tokens per second, also one per update
    lengths: Mapping[str, NDArray[np.int64]]  # Of each split's examples
    samples: Sequence[Sample]
    sample_source: str


def render_page(summary: Summary, page: Page) -> str:
    rates = Series("learning rate", range(1, len(page.learning_rates) + 1), page.learning_rates)
    speeds = Series("speed", rates.xs, page.speeds)
    return _TEMPLATES.get_template("page.html.jinja").render(
        summary=summary,
        page=page,
        figures=_figures(summary),
        curves=[_loss(summary), chart("Learning rate", "step", rates), chart("Tokens per second", "step", speeds)],
        data=_describe_lengths(page.lengths),
        lengths=_histogram(page.lengths),
        plan={name: str(value).lower() for name, value in summary["plan"].items() if isinstance(value, str | int)},
    )


def render_notebook(summary: Summary) -> str:
    return _part("notebook", _figures(summary), _loss(summary))


def render_progress(bars: Mapping[str, tuple[int, int, str]], status: str) -> str:
    """A bar is what is done, its total, and the text beside it."""
    return _part("progress", bars, status)


def _part(macro: str, *arguments: object) -> str:
    return str(getattr(_TEMPLATES.get_template("parts.html.jinja").module, macro)(*arguments))


def _figures(summary: Summary) -> dict[str, str]:
    plan, ranks, validations = summary["plan"], summary["ranks"], summary["validations"]
    skipped = f" ({summary['skipped_steps']:,} skipped)" if summary["skipped_steps"] else ""
    ending = _ENDINGS[summary["ending"]].format(**summary)
    saved = {} if summary["ending"] in ("signal", "fault") else {"Saved in": str(summary["adapter_dir"])}
    return {
        "Updates": f"{summary['steps']:,}{skipped}{ending}",
        "Training loss": _first_to_last(summary["train_loss"]),
        "Validation loss": _first_to_last([v["loss"] for v in validations if v["rows"] == validations[-1]["rows"]]),
        "Tokens": f"{summary['tokens']:,}, of which {summary['trained_tokens']:,} trained",
        "Speed": f"{summary['tokens_per_second']:,.0f} tok/s for {summary['train_seconds']:,.1f} s",
        "Ranks": f"{len(ranks)}, wrap_policy {plan['wrap_policy']}, precision {plan['precision']}",
        "Peak memory": f"{max(rank['peak_gib'] for rank in ranks):.2f} GiB, planned {plan['predicted_peak_gib']:.2f}",
        **saved,
    }


def _first_to_last(losses: Sequence[float]) -> str:
    ends = [*losses[:1], *losses[1:][-1:]]
    return " → ".join(f"{loss:.3f}" for loss in ends) or "not measured"


def _loss(summary: Summary) -> Chart | None:
    losses, validations = summary["train_loss"], summary["validations"]
    train = Series("training", range(1, len(losses) + 1), losses)
    most = max((v["rows"] for v in validations), default=0)  # A loss over fewer rows has a level of its own.
    groups = {"validation": [v for v in validations if v["rows"] == most]}
    groups["validation, some rows"] = [v for v in validations if v["rows"] < most]
    vals = [Series(name, [v["step"] for v in vs], [v["loss"] for v in vs], "dots") for name, vs in groups.items()]
    return chart("Loss", "step", train, *vals, from_zero=False)


def _describe_lengths(lengths: Mapping[str, NDArray[np.int64]]) -> dict[str, str]:
    return {
        split.capitalize(): f"{len(counts):,} examples of {counts.min():,} to {counts.max():,} tokens, "
        f"median {np.median(counts):,.0f}"
        for split, counts in lengths.items()
    }


def _histogram(lengths: Mapping[str, NDArray[np.int64]]) -> Chart | None:
    width = math.ceil(max(counts.max() + 1 for counts in lengths.values()) / _BINS)
    bins = {split: np.unique(counts // width * width, return_counts=True) for split, counts in lengths.items()}
    bars = [Series(split, starts.tolist(), sizes.tolist(), "bars", width) for split, (starts, sizes) in bins.items()]
    return chart("Examples by length", "tokens", *bars)
