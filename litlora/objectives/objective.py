"""An objective turns a micro-batch's log-probabilities into a loss and its metrics. Supervised training is the first.

A is the number of answers in a micro-batch, and L the tokens of the longest.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.data.batches import Columns, Entries, GlobalBatch
from litlora.data.examples import DataKind

Losses = tuple[Tensor, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Answers:
    """Each is (A, L), and 0 past an answer's end. Rows that only pad a micro-batch are left out of the loss."""

    log_probs: Tensor
    mask: Tensor  # Of the answers' tokens
    prompt_log_probs: Tensor  # Of the chosen answers' prompts, for an objective that `scores_prompts`
    columns: Mapping[str, Tensor]  # Those that `Objective.columns` names

    @property
    def log_prob(self) -> Tensor:  # (A,)
        return self.log_probs.sum(1)

    @property
    def length(self) -> Tensor:  # (A,)
        return self.mask.sum(1)

    @property
    def mean_log_prob(self) -> Tensor:  # (A,)
        return self.log_prob / self.length

    @property
    def reference(self) -> Tensor:
        """The reference model's log-probabilities."""
        return self.columns["reference"] * self.mask

    @property
    def log_ratio(self) -> Tensor:  # (A,), of the model to the reference
        return (self.log_probs - self.reference).sum(1)

    def value(self, column: str) -> Tensor:  # (A,), of a column that has one value for each answer
        return self.columns[column][:, 0]

    def pairs(self) -> tuple["Answers", "Answers"]:
        """The chosen answers, and the rejected ones."""
        return self._every_other(0), self._every_other(1)

    def _every_other(self, first: int) -> "Answers":
        rows = slice(first, None, 2)
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Answers(self.log_probs[rows], self.mask[rows], self.prompt_log_probs[rows], columns)


class Objective(ABC):
    """Define `loss`, and set those attributes that differ. tutorials/objectives.md has an example."""

    data: ClassVar[DataKind] = "answers"  # What is read from each row
    mean_over: ClassVar[Literal["answers", "tokens"]] = "answers"  # What a step's summed loss is divided by
    scores_prompts: ClassVar[bool] = False
    rate_factor: ClassVar[float] = 1.0  # Of `optimizer.lr: auto`
    # The figure that is a cross-entropy of text that the model should write. At the level of guessing, it has diverged.
    cross_entropy: ClassVar[str | None] = None

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def learns_only_from_advantages(self) -> bool:
        """Whether a sample with an advantage of 0 adds nothing to the loss, and so need not be run."""
        return False

    @abstractmethod
    def loss(self, answers: Answers) -> Losses:
        """A loss for each answer or pair, and named metrics of that shape, which are NaN where they don't apply.

        A CUDA graph may record this, so it must not read a tensor on the host.
        """

    @property
    def is_supervised(self) -> bool:
        return type(self) is Supervised

    @property
    def group_size(self) -> int:
        """The answers that one loss is taken of."""
        return 2 if self.data == "pairs" else 1

    @property
    def columns(self) -> list[str]:
        """What `train/batch_source.py` gives each target."""
        wanted = {
            "reference": self.uses_reference,
            "in_prompt": self.scores_prompts,
            "mean_chosen_tokens": self.data == "pairs",  # Over the global batch
            "desirable": self.data == "labelled",
            "kl": self.data == "labelled" and self.uses_reference,
            "advantage": self.data == "prompts",
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """From a trial on made-up answers, since most of a pipeline's ranks never see a loss."""
        log_probs = torch.full((4, 3), -1.0, requires_grad=True)
        columns = dict.fromkeys(self.columns, torch.ones(4, 3))
        losses, metrics = self.loss(Answers(log_probs, torch.ones(4, 3, dtype=torch.bool), log_probs, columns))
        if any(each.shape != (4 // self.group_size,) for each in (losses, *metrics.values())):
            unit = "pair" if self.group_size == 2 else "answer"
            raise ValueError(f"the loss and each metric must have one value for each {unit}")
        if not losses.requires_grad:
            raise ValueError("the loss does not depend on the log-probabilities")
        return list(metrics)

    def count(self, batch: GlobalBatch) -> int:
        """What a global batch's summed loss is divided by."""
        return batch.trained_tokens if self.mean_over == "tokens" else batch.answer_count // self.group_size

    def badness(self, figures: Mapping[str, float]) -> float:
        """What validations are compared by. A policy's loss is near 0 however good it is, so there it is the reward."""
        value = -figures.get("reward", math.nan) if self.data == "prompts" else figures["loss"]
        return math.inf if math.isnan(value) else value

    def lay_out(self, batch: Batch, entries: Entries, columns: Columns) -> Batch:
        """Add where each target lies in `Answers`, and its columns. That runs on the host."""
        if self.is_supervised:
            return batch
        counts = [entry.targets for entry in entries]
        rows, length = len(counts), max(counts, default=1)
        if batch.fixed_shape:
            rows, length = len(batch.token_bounds), batch.longest
        rows = max(1, math.ceil(rows / self.group_size)) * self.group_size
        places = np.full(len(batch.picked), rows * length)  # Padding lands past the end.
        values = np.zeros((len(places), len(self.columns)), np.float32)
        start, found = 0, [columns[name] for name in self.columns]
        for row, entry in enumerate(entries):
            own, start = slice(start, start + entry.targets), start + entry.targets
            places[own] = row * length + np.arange(entry.targets)
            for index, column in enumerate(found):
                values[own, index] = column[entry.example]
        return replace(batch, places=torch.from_numpy(places), columns=torch.from_numpy(values), grid=(rows, length))

    def summed(self, log_probs: Tensor, batch: Batch) -> Tensor:
        """A micro-batch's loss, then each metric, then how many values each metric had.

        They are sums, so the result is the same however a step was split.
        """
        if self.is_supervised:  # Which also takes the single sum that a trained head returns
            return -log_probs.sum(0, keepdim=True)
        answers = _answers(log_probs, batch, self.columns)
        losses, metrics = self.loss(answers)
        is_real = answers.mask.any(1)[:: self.group_size]
        values = [metrics[name].detach().float().where(is_real, math.nan) for name in self.metric_names]
        counts = [(~value.isnan()).sum().float() for value in values]
        return torch.stack([losses.float().where(is_real, 0).sum(), *(value.nansum() for value in values), *counts])

    def means(self, sums: Sequence[float], count: int) -> dict[str, float]:
        """From the total of `summed`: the loss, and each metric that had a value."""
        names = self.metric_names
        metrics = zip(names, sums[1:], sums[1 + len(names) :], strict=False)
        return {"loss": sums[0] / count} | {name: total / values for name, total, values in metrics if values}


def _answers(log_probs: Tensor, batch: Batch, names: Sequence[str]) -> Answers:
    assert batch.places is not None and batch.columns is not None
    places, size = batch.places, math.prod(batch.grid)

    def dense(values: Tensor) -> Tensor:  # (N,) -> (A, L)
        return values.new_zeros(size + 1).scatter(0, places, values)[:size].view(batch.grid)

    columns = {name: dense(batch.columns[:, index]) for index, name in enumerate(names)}
    every, is_target = dense(log_probs), dense(torch.ones_like(places, dtype=torch.bool))
    mask = is_target & (columns["in_prompt"] == 0) if "in_prompt" in columns else is_target
    return Answers(every.where(mask, 0), mask, every.where(~mask, 0), columns)


class Supervised(Objective):
    """Cross-entropy. Every token weighs the same, so `summed` takes a shortcut."""

    mean_over = "tokens"
    cross_entropy = "loss"

    def loss(self, answers: Answers) -> Losses:
        return -answers.log_prob, {}


def preference_metrics(chosen: Answers, chosen_reward: Tensor, rejected_reward: Tensor) -> dict[str, Tensor]:
    return {
        "accuracy": chosen_reward > rejected_reward,
        "margin": chosen_reward - rejected_reward,
        "chosen_reward": chosen_reward,
        "rejected_reward": rejected_reward,
        "chosen_nll": -chosen.mean_log_prob,
    }
