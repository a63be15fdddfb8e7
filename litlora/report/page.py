"""Rendering a run as HTML. The templates escape every value, so no text of the user's or the model's becomes markup."""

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
    "early": ", stopped early, keeping the weights of step {adapter_step:,}",
    "max_time": ", stopped by train.max_time",
    "callback": ", stopped by a callback",
    "signal": ", interrupted",
    "diverged": ", stopped because training diverged",
}
_PLAN_LABELS = {
    "wrap_policy": "Wrap policy",
    "shard_ranks": "Ranks in each shard group",
    "whole_blocks": "Layers replicated instead of sharded",
    "streamed_blocks": "Layers offloaded to the CPU",
    "frugal": "Prefetch off",
    "compile": "torch.compile",
    "cuda_graphs": "CUDA graphs",
    "micro_batch_tokens": "Most tokens in a micro-batch",
}
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("litlora.report", ""),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class Sample:
    """A prompt, the answer in the data, and the model's answers before and after training."""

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
    learning_rates: Sequence[float]  # One per step
    speeds: Sequence[float]  # Tokens per second, also one per step
    lengths: Mapping[str, NDArray[np.int64]]  # Of each split's examples
    samples: Sequence[Sample]
    sample_source: str


def render_page(summary: Summary, page: Page) -> str:
    rates = Series("learning rate", range(1, len(page.learning_rates) + 1), page.learning_rates)
    speeds = Series("speed", rates.xs, page.speeds)
    return TEMPLATES.get_template("page.html.jinja").render(
        summary=summary,
        page=page,
        figures=_figures(summary),
        curves=[
            _loss(summary),
            *_metric_charts(summary),
            chart("Learning rate", "step", rates),
            chart("Tokens per second", "step", speeds),
        ],
        data={split.capitalize(): _describe_lengths(counts) for split, counts in page.lengths.items()},
        lengths=_histogram(page.lengths),
        plan={label: str(summary["plan"][name]).lower() for name, label in _PLAN_LABELS.items()},
    )


def render_notebook(summary: Summary) -> str:
    return _part("notebook", _figures(summary), _loss(summary))


def render_progress(bars: Mapping[str, tuple[int, int, str]], status: str) -> str:
    """Each bar is its count so far, its total, and the text beside it."""
    return _part("progress", bars, status)


def _part(macro: str, *arguments: object) -> str:
    return str(getattr(TEMPLATES.get_template("parts.html.jinja").module, macro)(*arguments))


def _figures(summary: Summary) -> dict[str, str]:
    plan, ranks, validations = summary["plan"], summary["ranks"], summary["validations"]
    skipped = f" ({summary['skipped_steps']:,} skipped)" if summary["skipped_steps"] else ""
    ending = _ENDINGS[summary["ending"]].format(**summary)
    saved = {} if summary["ending"] in ("signal", "diverged") else {"Saved in": str(summary["adapter_dir"])}
    policy, peak = plan["wrap_policy"], max(rank["peak_gib"] for rank in ranks)
    without_fsdp = {"none": ", each with a replica of the model", "pipeline": ", each with a stage of a pipeline"}
    parallelism = without_fsdp.get(policy, f", FSDP with wrap_policy {policy}")
    alike = [v for v in validations if v["rows"] == validations[-1]["rows"]]
    names = [name for name in list(summary["train_metrics"])[:2] if alike]
    return {
        "Optimizer steps": f"{summary['steps']:,}{skipped}{ending}",
        "Training loss": _first_to_last(summary["train_loss"]),
        "Validation loss": _first_to_last([v["loss"] for v in alike]),
        **{f"Validation {name}": _first_to_last([v["metrics"].get(name, math.nan) for v in alike]) for name in names},
        "Tokens": f"{summary['tokens']:,}, with the loss taken on {summary['trained_tokens']:,}",
        "Throughput": f"{summary['tokens_per_second']:,.0f} tokens/s for {summary['train_seconds']:,.1f} s",
        "Devices": f"{len(ranks)}{parallelism if len(ranks) > 1 else ''}",
        "Precision": plan["precision"],
        "Activation checkpointing": "on" if plan["grad_checkpoint"] else "off",
        "Peak memory": f"{peak:.2f} GiB (predicted: {plan['predicted_peak_gib']:.2f} GiB)",
        **saved,
    }


def _first_to_last(losses: Sequence[float]) -> str:
    ends = [*losses[:1], *losses[1:][-1:]]
    return " → ".join(f"{loss:.3f}" for loss in ends) or "not measured"


def _loss(summary: Summary) -> Chart | None:
    return _curve("Loss", summary["train_loss"], summary["validations"])


def _metric_charts(summary: Summary) -> list[Chart | None]:
    def validations(name: str) -> list[Summary]:
        return [v | {"loss": v["metrics"][name]} for v in summary["validations"] if name in v["metrics"]]

    return [_curve(name, values, validations(name)) for name, values in summary["train_metrics"].items()]


def _curve(title: str, values: Sequence[float], validations: Sequence[Summary]) -> Chart | None:
    train = Series("training", range(1, len(values) + 1), values)
    most = max((v["rows"] for v in validations), default=0)  # Losses over other rows can't be compared.
    groups = {"validation": [v for v in validations if v["rows"] == most]}
    groups["validation (subset)"] = [v for v in validations if v["rows"] < most]
    vals = [Series(name, [v["step"] for v in vs], [v["loss"] for v in vs], "dots") for name, vs in groups.items()]
    return chart(title, "step", train, *vals, from_zero=False)


def _describe_lengths(counts: NDArray[np.int64]) -> str:
    if len(counts) == 1:
        return f"1 example of {counts[0]:,} tokens"
    return f"{len(counts):,} examples of {counts.min():,} to {counts.max():,} tokens, median {np.median(counts):,.0f}"


def _histogram(lengths: Mapping[str, NDArray[np.int64]]) -> Chart | None:
    width = math.ceil(max(counts.max() + 1 for counts in lengths.values()) / _BINS)
    bins = {split: np.unique(counts // width * width, return_counts=True) for split, counts in lengths.items()}
    bars = [Series(split, starts.tolist(), sizes.tolist(), "bars", width) for split, (starts, sizes) in bins.items()]
    return chart("Examples by length", "tokens", *bars)
