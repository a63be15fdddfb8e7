"""Which rows make each update. That depends on the data, the seed and the batch size alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from litlora.data.examples import Examples
from litlora.options.run import TrainOptions


@dataclass(frozen=True)
class Update:
    step: int  # From 1
    epoch: int  # From 1
    examples: list[int]
    tokens: int
    trained_tokens: int


def count_updates(examples: Examples, train: TrainOptions) -> int:
    per_epoch = math.ceil(examples.row_count / train.global_batch_size)
    if train.epochs is None:
        return train.max_steps or per_epoch
    return min(train.epochs * per_epoch, train.max_steps or train.epochs * per_epoch)


def updates(examples: Examples, train: TrainOptions, seed: int) -> Iterator[Update]:
    """Each epoch is a new permutation of the rows, and ends with a smaller update if they don't divide."""
    size, steps = train.global_batch_size, iter(range(1, count_updates(examples, train) + 1))
    for epoch in itertools.count(1):
        order = np.random.default_rng([seed, epoch]).permutation(examples.row_count)
        for first in range(0, len(order), size):
            if (step := next(steps, None)) is None:
                return
            chosen = examples.of_rows(order[first : first + size])
            masks = [examples.trained[examples.span(example)] for example in chosen]
            yield Update(step, epoch, chosen, sum(map(len, masks)), sum(int(mask.sum()) for mask in masks))
