"""Laying tokens out as rows sorted by expert, and back. Every shape follows from the number of tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A CPU builds a 16-bit kernel for each size of matmul, which takes longer than running it. So few sizes must occur.
_CPU_ROW_STEP = 16


@torch.library.custom_op("litlora::sort_by_expert", mutates_args=())
def sort_by_expert(
    chosen: Tensor,  # (T, k), each token's experts
    experts: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The token of each row (M,), the rows of each token (T, k), and the bounds of the experts' rows.

    Rows that only fill up hold token 0, and are no token's rows.
    """
    tokens, places, _ = _sorted_shapes(chosen, experts)
    ranked, order = chosen.flatten().int().sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(experts + 1, dtype=torch.int32, device=chosen.device))
    rows = torch.arange(len(order), device=chosen.device)
    if not chosen.is_cuda:
        counts = bounds.diff()
        fillers = F.pad((-counts % _CPU_ROW_STEP * (counts > _CPU_ROW_STEP)).cumsum(0), (1, 0))
        rows, bounds = rows + fillers[ranked], bounds + fillers
    places.view(-1).scatter_(0, order, rows)
    return tokens.zero_().scatter_(0, rows, order // chosen.shape[1]), places, bounds.int()


def _sorted_shapes(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = chosen.numel()
    rows += 0 if chosen.is_cuda else torch.sym_min(rows, experts * _CPU_ROW_STEP)
    return chosen.new_empty(rows), chosen.new_empty(chosen.shape), chosen.new_empty(experts + 1, dtype=torch.int32)


sort_by_expert.register_fake(_sorted_shapes)


def spread(x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:  # (T, D) -> (M, D)
    return _Move.apply(x, tokens, places)


def collect(rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:  # (M, D) -> (T, D), summed over the experts
    """Filling rows get their token's gradient too, so what made them must have been multiplied by 0."""
    return _Move.apply(rows, places, tokens)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    rows = x.index_select(0, index.flatten())
    return rows if index.dim() == 1 else rows.unflatten(0, index.shape).sum(1)


class _Move(torch.autograd.Function):
    """Each way is the other's backward pass. Both only gather, so no sum depends on the order of atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return _gather(x, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.saved_tensors[0]), None, None
