"""Squashing scores or logits smoothly into (-cap, cap)."""

from torch import Tensor


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


def soft_cap_(x: Tensor, cap: float) -> Tensor:
    """In place. Returns the slope of each value."""
    slopes = x.div_(cap).tanh_().square().neg_().add_(1)
    x.mul_(cap)
    return slopes
