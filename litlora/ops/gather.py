"""Picking tokens, of which a shared one may be picked many times."""

from typing import Any

import torch
from torch import Tensor


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with its gradient summed in float32.

    The index `len(x)` marks an unused row, whose gradient is dropped: flash attention leaves it unwritten.
    """
    return _GatherRows.apply(x, index)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.tokens = len(x)
        return x.index_select(0, index.clamp(max=len(x) - 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        summed = gradient.new_zeros((ctx.tokens + 1, *gradient.shape[1:]), dtype=torch.float32)
        return summed.index_add_(0, ctx.saved_tensors[0], gradient.float())[:-1].to(gradient.dtype), None
