"""Choosing the rows to hold out for validation."""

import numpy as np
from numpy.typing import NDArray

DEFAULT_FRACTION = 0.05
DEFAULT_MOST_ROWS = 1000


def hold_out(prompts: NDArray[np.int64], fraction: float | None, seed: int) -> NDArray[np.bool_]:
    """Rows with the same prompt stay together, or validation would measure recall of the training rows."""
    if fraction is None:
        wanted = min(round(DEFAULT_FRACTION * len(prompts)), DEFAULT_MOST_ROWS)
    else:
        wanted = min(max(round(fraction * len(prompts)), 1), len(prompts) - 1) if fraction else 0
    _, group_of_row, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), np.bool_)
    room = wanted
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        if not room:
            break
        if sizes[group] <= room:
            chosen[group] = True
            room -= sizes[group]
    # Every group is larger than was asked for. One will do, if it leaves most rows to train on.
    if wanted and room == wanted and sizes.min() <= len(prompts) // 4:
        chosen[sizes.argmin()] = True
    return chosen[group_of_row]
