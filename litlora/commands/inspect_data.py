"""`litlora inspect_data`: show the examples that a run would train on, without training."""

from json import dumps
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from typing_extensions import Unpack

from litlora.adapters.inherit import parse_run_options
from litlora.commands.inputs import read_inputs
from litlora.commands.terminal import printable
from litlora.data.examples import Examples
from litlora.data.inspect import describe, in_file_order, training_file_splits
from litlora.data.prepare import PreparedData
from litlora.data.stats import count_of, first_rows
from litlora.options.keywords import FinetuneKeywords
from litlora.options.parser import PathLike

SHOWN_EXAMPLES = 3
SHOWN_CHARACTERS = 800  # Of each run of trained or untrained text.
HISTOGRAM_BARS, HISTOGRAM_WIDTH = 10, 40


class DataReport(dict[str, Any]):
    """Has a short repr, since a notebook prints the value of a cell's last line."""

    def __repr__(self) -> str:
        return f"<inspect_data report on {count_of(self['rows'])}: a dict with the keys {', '.join(self)}>"


def inspect_data(
    checkpoint_dir: PathLike | None = None,
    *,
    config: PathLike | None = None,
    json: bool = False,
    **options: Unpack[FinetuneKeywords],
) -> dict[str, Any]:
    """Print what `finetune_lora` would train on with the same arguments, and return it row by row.

    Args:
        json: Print the returned dict as JSON, in place of the overview.
    """
    data = read_inputs(*parse_run_options(checkpoint_dir, config, options)).data
    report = DataReport(describe(data))
    if json:
        print(dumps(report))
        return report
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(printable("\n".join(data.notes)))
    _print_examples(data, report["samples"], console)
    _print_histogram(data.train, console)
    _print_totals(data, report, console)
    return report


def _print_examples(data: PreparedData, samples: list[dict[str, Any]], console: Console) -> None:
    are_prompts = data.stats[0].kind == "prompts"
    console.print(
        "\nAnswers are sampled after these prompts."
        if are_prompts
        else "\nTrained tokens are green and between [[ and ]]."
    )
    count = SHOWN_EXAMPLES + ("answer" in samples[0])  # Two pairs
    for example, sample in zip(in_file_order(training_file_splits(data)), samples[:count], strict=False):
        shown = Text()
        for text, is_trained in [(sample["text"], False)] if are_prompts else example.pieces(data.tokenizer):
            text = _shortened(text)
            shown.append(printable(f"[[{text}]]" if is_trained else text), "green" if is_trained else None)
        console.print(", ".join(filter(None, [f"\nRow {example.row}", sample.get("answer")])), style="bold")
        console.print(shown)
        if sample.get("expected"):
            console.print(printable(f"Expected: {_shortened(sample['expected'])}"), style="green")


def _shortened(text: str) -> str:
    hidden, half = len(text) - SHOWN_CHARACTERS, SHOWN_CHARACTERS // 2
    return f"{text[:half]} ... ({hidden:,} more characters) ... {text[-half:]}" if hidden > 100 else text


def _print_histogram(examples: Examples, console: Console) -> None:
    lengths = examples.lengths
    console.print(
        f"\nTokens per training example: median {np.median(lengths):,.0f}, longest {lengths.max():,}", style="bold"
    )
    # Lengths have a long tail, which bars of equal width would hide.
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, HISTOGRAM_BARS + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * int(np.ceil(HISTOGRAM_WIDTH * count / counts.max()))
        console.print(f"{low:>7,} to {high - 1:>7,} | {bar:<{HISTOGRAM_WIDTH}} {count:,}")


def _print_totals(data: PreparedData, report: dict[str, Any], console: Console) -> None:
    console.print()
    for name, examples in (("Training", data.train), ("Validation", data.val)):
        if examples is not None and data.stats[0].kind == "prompts":
            console.print(f"{name}: {count_of(examples.row_count, 'prompt')}")
        elif examples is not None:
            console.print(
                f"{name}: {count_of(examples.row_count)}, {count_of(len(examples.lengths), 'example')}, "
                f"{count_of(len(examples.tokens), 'token')}, {examples.trained.sum():,} of them trained"
            )
    findings = {
        "Skipped": [skipped["row"] for skipped in report["skipped"]],
        "Duplicates of an earlier row": sorted(row for group in report["duplicates"] for row in group[1:]),
        "Validation rows whose prompt is also trained on": report["overlap"],
    }
    for name, rows in findings.items():
        console.print(f"{name}: {len(rows):,} ({first_rows(rows)})" if rows else f"{name}: none")
