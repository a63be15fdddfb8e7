"""Prepared data described row by row, decoded from the very tokens that a run would train on."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import merge
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.examples import Examples, TracedExamples, digest
from litlora.data.prepare import PreparedData
from litlora.data.stats import DataStats


class Located(NamedTuple):
    row: int  # In the user's data.
    examples: Examples
    position: int

    def pieces(self, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
        """The example's text in runs, each with whether it is trained."""
        span = self.examples.span(self.position)
        tokens, trained = self.examples.tokens[span], self.examples.trained[span]
        bounds = [0, *np.flatnonzero(np.diff(trained)) + 1, len(tokens)]
        pieces = []
        for start, end in pairwise(bounds):
            # Decoded alone, a run would lose its leading space with a SentencePiece tokenizer.
            context = max(start - 4, 0)
            before, through = tokenizer.decode(tokens[context:start]), tokenizer.decode(tokens[context:end])
            text = through[len(before) :] if through.startswith(before) else tokenizer.decode(tokens[start:end])
            pieces.append((text, bool(trained[start])))
        return pieces


def training_file_splits(data: PreparedData) -> list[TracedExamples]:
    held_out = data.traced_val is not None and len(data.stats) == 1
    return [split for split in (data.traced_train, data.traced_val if held_out else None) if split]


def in_file_order(splits: list[TracedExamples]) -> Iterator[Located]:
    def locate(split: TracedExamples) -> Iterator[Located]:
        rows = np.repeat(split.row_numbers, np.diff(split.examples.row_bounds))
        return (Located(int(row), split.examples, position) for position, row in enumerate(rows))

    return merge(*map(locate, splits), key=lambda example: example.row)


def duplicates(splits: list[TracedExamples]) -> list[list[int]]:
    """The groups of rows that give exactly the same examples."""
    digests: defaultdict[int, int] = defaultdict(int)
    for row, examples, position in in_file_order(splits):
        span = examples.span(position)
        value = examples.values[position : position + 1].tobytes()
        digests[row] += digest(examples.tokens[span].tobytes() + examples.trained[span].tobytes() + value)
    groups = defaultdict(list)
    for row, content in digests.items():
        groups[content].append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def describe(data: PreparedData) -> dict[str, Any]:
    """The training data before any split, and under `validation` the same for validation files."""
    report = _describe_rows(training_file_splits(data), data.stats[0], data.tokenizer)
    if data.traced_val is not None and len(data.stats) > 1:
        report["validation"] = _describe_rows([data.traced_val], data.stats[1], data.tokenizer)
    elif data.traced_val is not None:
        report["held_out"] = np.unique(data.traced_val.row_numbers).tolist()
    weights = [file._asdict() for file in data.weights]
    return report | {"overlap": data.overlap, "labels": data.labels, "weights": weights, "notes": data.notes}


def describe_example(example: Located, stats: DataStats, tokenizer: Tokenizer) -> dict[str, Any]:
    tokens = example.examples.tokens[example.examples.span(example.position)]
    if stats.kind == "prompts":  # Without the token that stands in for the answer
        expected = stats.for_rewards[example.row].expected
        return {"row": example.row, "text": tokenizer.decode(tokens[:-1]), "trained": [], "expected": expected}
    trained = [text for text, is_trained in example.pieces(tokenizer) if is_trained]
    described = {"row": example.row, "text": tokenizer.decode(tokens), "trained": trained}
    verdicts = {"pairs": ("chosen", "rejected"), "labelled": ("desirable", "undesirable")}.get(stats.kind)
    return described | ({"answer": verdicts[example.examples.is_rejected(example.position)]} if verdicts else {})


def _describe_rows(splits: list[TracedExamples], stats: DataStats, tokenizer: Tokenizer) -> dict[str, Any]:
    samples = [describe_example(example, stats, tokenizer) for example in in_file_order(splits)]
    skipped = sorted((row, reason) for reason, rows in stats.skipped.items() for row in rows)
    return {
        "rows": stats.rows,
        "samples": samples,
        "skipped": [{"row": row, "reason": reason} for row, reason in skipped],
        "tokens": sum(len(split.examples.tokens) for split in splits),
        "trained_tokens": sum(int(split.examples.trained.sum()) for split in splits),
        "duplicates": duplicates(splits),
    }
