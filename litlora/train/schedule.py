"""The learning rate of each update."""

import math

from litlora.options.run import FinetuneOptions

_WARMUP_SHARE = 0.05


def learning_rate(step: int, steps: int, options: FinetuneOptions) -> float:
    """Linear warm-up, then cosine decay. `step` counts from 1, and no step is wasted at a rate of 0."""
    peak, floor, warmup = options.optimizer.lr, options.train.min_lr, options.train.lr_warmup_steps
    if warmup is None:
        warmup = math.ceil(_WARMUP_SHARE * steps)
    if step <= warmup:
        return peak * step / warmup
    return floor + (peak - floor) * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
