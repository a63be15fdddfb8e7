"""A frozen matmul plus its adapters' low-rank product."""

from typing import Any

import torch
from torch import Tensor


def adapted_matmul_reference(
    x: Tensor,  # (T, in)
    weight: Tensor,  # (out, in), frozen
    down: Tensor,  # (R, in)
    up: Tensor,  # (out, R), scaled
) -> Tensor:  # (T, out)
    return x @ weight.T + x @ down.T @ up.T


def adapted_matmul(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Each pass adds its two products inside one matmul, which saves a read and a write of the result."""
    return _AdaptedMatmul.apply(x, weight, down, up)


# An op of its own, because torch 2.11 compiles this `addmm_` inside an autograd function to wrong gradients.
@torch.library.custom_op("litlora::matmul_with_tail", mutates_args=())
def matmul_with_tail(x: Tensor, weight: Tensor, low: Tensor, up: Tensor) -> Tensor:
    return (low @ up.T).addmm_(x, weight.T)


@matmul_with_tail.register_fake
def _matmul_with_tail_shape(x: Tensor, weight: Tensor, low: Tensor, up: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


class _AdaptedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        low = x @ down.T
        ctx.save_for_backward(x, weight, down, up, low)
        return matmul_with_tail(x, weight, low, up)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, weight, down, up, low = ctx.saved_tensors
        d_low = d_y @ up
        return matmul_with_tail(d_y, weight.T, d_low, down.T), None, d_low.T @ x, d_y.T @ low
