"""Completing a global batch with what its objective reads: the reference's log-probabilities, labels or samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from litlora.data.batches import Columns, GlobalBatch
from litlora.data.examples import Example, Examples, examples_of
from litlora.train.trainer import Trainer


class BatchSource:
    """Of one split. Every rank makes the same calls, and gets the same batches."""

    def __init__(
        self, trainer: Trainer, examples: Examples, recurs: bool, sample: Callable[[GlobalBatch], GlobalBatch] | None
    ) -> None:
        """`recurs` says whether a row can come again. Only then are its reference log-probabilities kept."""
        self._trainer, self._examples, self._recurs, self._sample = trainer, examples, recurs, sample
        self._references: dict[int, NDArray] = {}

    def complete(self, batch: GlobalBatch) -> GlobalBatch:
        batch = self._sample(batch) if self._sample else batch
        examples, chosen = batch.to_train(self._examples)
        find: dict[str, Callable[[Examples, Sequence[int]], dict]] = {
            "reference": self._reference,
            "in_prompt": _in_prompt,
            "mean_chosen_tokens": _mean_chosen_tokens,
            "desirable": _desirable,
            "kl": self._kl,
        }
        lacking = [name for name in self._trainer.objective.columns if name not in batch.columns]
        columns: Columns = {name: find[name](examples, chosen) for name in lacking}
        return replace(batch, columns={**batch.columns, **columns})

    def _reference(self, examples: Examples, chosen: Sequence[int]) -> dict[int, NDArray]:
        known = self._references if self._recurs and examples is self._examples else {}
        if new := [example for example in dict.fromkeys(chosen) if example not in known]:
            known |= self._trainer.log_probs(examples, new, of_reference=True)
        return {example: known[example] for example in chosen}

    def _kl(self, examples: Examples, chosen: Sequence[int]) -> dict[int, float]:
        """KTO's estimate, from each prompt with an answer of the row before it. One serves the global batch."""
        rows, others, limit = examples.rows_of(chosen), [], self._trainer.inputs.max_length
        if rows.min() == rows.max():
            return dict.fromkeys(chosen, 0.0)
        for index, example in enumerate(chosen):
            other = chosen[(index - 1 - (rows[index - 1] == rows[index])) % len(chosen)]
            others.append([_with_answer_of(examples, example, other, limit)])
        mismatched, every = examples_of(others), range(len(chosen))
        own, reference = (self._trainer.log_probs(mismatched, every, of_reference) for of_reference in (False, True))
        kl = math.fsum(float((own[each] - reference[each]).sum()) for each in every) / len(chosen)
        return dict.fromkeys(chosen, max(kl, 0))


def _with_answer_of(examples: Examples, example: int, other: int, limit: int) -> Example:
    prompt, start = (
        examples.tokens[examples.span(example)][: examples.answer_starts[example]],
        examples.answer_starts[other],
    )
    answer = slice(start, start + limit - len(prompt))
    tokens, trained = (each[examples.span(other)][answer] for each in (examples.tokens, examples.trained))
    ranges = len(prompt) + np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
    return Example([*prompt.tolist(), *tokens.tolist()], [(first, end) for first, end in ranges.tolist()], len(prompt))


def _in_prompt(examples: Examples, chosen: Sequence[int]) -> dict[int, NDArray]:
    return {
        each: np.flatnonzero(examples.trained[examples.span(each)]) < examples.answer_starts[each] for each in chosen
    }


def _mean_chosen_tokens(examples: Examples, chosen: Sequence[int]) -> dict[int, float]:
    return dict.fromkeys(chosen, float(np.mean([examples.target_count(example) for example in chosen[::2]])))


def _desirable(examples: Examples, chosen: Sequence[int]) -> dict[int, float]:
    return {example: not examples.is_rejected(example) for example in chosen}
