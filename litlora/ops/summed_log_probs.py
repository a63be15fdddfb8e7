"""The targets' summed log-probability under a head that is itself trained. Its reference is `log_probs_reference`."""

from typing import Any

import torch
from torch import Tensor

from litlora.batch import NO_TARGET
from litlora.ops.log_probs import chunk_rows, head_product, softmax_gradient_
from litlora.ops.weight_gradient import weight_gradient

_CPU_TILE_ROWS = 2048  # Of the weight's gradient. A whole one comes fresh from the kernel, and its page faults show.


def summed_log_probs(
    hidden: Tensor,  # (N, D)
    weight: Tensor,  # (V, D), float32
    targets: Tensor,  # (N,)
    bias: Tensor | None = None,  # (V,)
    cap: float | None = None,
    centre: bool = False,
) -> Tensor:  # (1,), float32
    """As a sum, every token has the same factor in the backward pass, so no logits are kept or made again for it."""
    return _SummedLogProbs.apply(hidden, weight, targets, bias, cap, centre)


def trained_chunk_rows(vocab_size: int, width: int, dtype: torch.dtype, device: torch.device) -> int:
    """Each chunk adds a whole (V, D) gradient, which would cost more than the matmuls of a much smaller one."""
    return max(chunk_rows(vocab_size, dtype, device), 2 * width)


class _SummedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, cap: float | None, centre: bool
    ) -> Tensor:
        weight, wanted = weight.to(hidden.dtype), (targets != NO_TARGET)[:, None].to(hidden.dtype)
        size = trained_chunk_rows(*weight.shape, weight.dtype, weight.device)
        tile = _CPU_TILE_ROWS if weight.is_cpu else len(weight)
        total, d_hidden = hidden.new_zeros(1, dtype=torch.float32), torch.empty_like(hidden)
        d_weight = torch.empty_like(weight, dtype=torch.float32)
        d_bias = None if bias is None else torch.zeros_like(bias)
        for rows in (slice(first, first + size) for first in range(0, len(hidden), size)):
            logits = head_product(hidden[rows], weight, None, None, centre)
            total += (softmax_gradient_(logits, targets[rows], bias, cap) * wanted[rows, 0]).sum()
            torch.mm(logits, weight, out=d_hidden[rows])
            kept = hidden[rows] * wanted[rows]
            for part, columns in zip(d_weight.split(tile), logits.split(tile, 1), strict=True):
                (part.add_ if rows.start else part.copy_)(weight_gradient(columns, kept))
            if d_bias is not None:
                d_bias += weight_gradient(logits, wanted[rows])[:, 0]
            del logits, columns  # Or they would still be held while the next chunk is made.
        ctx.gradients = d_hidden.mul_(wanted), d_weight, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and handed over, since a copy of the weight's would be the largest tensor of the pass.
        d_hidden, d_weight, d_bias = (None if kept is None else kept.mul_(d_total) for kept in ctx.gradients)
        del ctx.gradients
        return d_hidden, d_weight, None, d_bias, None, None
