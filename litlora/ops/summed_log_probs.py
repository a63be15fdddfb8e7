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
    """As a sum, every token has the same factor in the backward pass, so no logits are made again for it.

    Where `weight.grad` exists, the backward pass adds to it directly. A second one would be the pass's largest tensor.
    """
    return _SummedLogProbs.apply(hidden, weight, targets, bias, cap, centre)


def trained_chunk_rows(vocab_size: int, width: int, dtype: torch.dtype, device: torch.device) -> int:
    """Each chunk adds a whole (V, D) gradient, which would cost more than the matmuls of a much smaller one."""
    return max(chunk_rows(vocab_size, dtype, device), 3 * width)


def _add_gradient(into: Tensor, d_logits: Tensor, hidden: Tensor, factor: Tensor) -> None:
    tile = _CPU_TILE_ROWS if into.is_cpu else len(into)
    for part, columns in zip(into.split(tile), d_logits.split(tile, 1), strict=True):
        part.addcmul_(weight_gradient(columns, hidden), factor)


class _SummedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, cap: float | None, centre: bool
    ) -> Tensor:
        cast, wanted = weight.to(hidden.dtype), (targets != NO_TARGET)[:, None].to(hidden.dtype)
        size = trained_chunk_rows(len(cast), cast.shape[1], cast.dtype, cast.device)
        total, d_hidden = hidden.new_zeros(1, dtype=torch.float32), torch.empty_like(hidden)
        d_bias = None if bias is None else torch.zeros_like(bias)
        earlier = torch.zeros_like(weight) if len(hidden) > size else None  # The gradient of all chunks but the last
        for rows in (slice(first, first + size) for first in range(0, len(hidden), size)):
            logits = head_product(hidden[rows], cast, None, None, centre)
            total += (softmax_gradient_(logits, targets[rows], bias, cap) * wanted[rows, 0]).sum()
            torch.mm(logits, cast, out=d_hidden[rows])
            if d_bias is not None:
                d_bias += weight_gradient(logits, wanted[rows])[:, 0]
            if earlier is not None and rows.stop < len(hidden):
                _add_gradient(earlier, logits, hidden[rows] * wanted[rows], torch.ones_like(total))
                del logits  # Or it would still be held while the next chunk is made.
        ctx.kept = weight, d_hidden.mul_(wanted), d_bias, earlier, logits, hidden[rows] * wanted[rows]
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        weight, d_hidden, d_bias, earlier, last_logits, last_hidden = ctx.kept
        del ctx.kept
        if direct := weight.is_leaf and weight.grad is not None:
            d_weight = weight.grad if earlier is None else weight.grad.addcmul_(earlier, d_total)
        else:
            d_weight = torch.zeros_like(weight) if earlier is None else earlier.mul_(d_total)
        _add_gradient(d_weight, last_logits, last_hidden, d_total)
        d_bias = None if d_bias is None else d_bias.mul_(d_total)
        return d_hidden.mul_(d_total), None if direct else d_weight, None, d_bias, None, None
