"""`log_probs` for a head in which some tokens have rows of their own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.batch import NO_TARGET
from litlora.ops.log_probs import chunk_rows, softmax_gradient_

_ALIGNMENT = 8  # Of the logits' rows. Fast matmul kernels need it, and new tokens seldom come in eights.


def with_own_logits(logits: Tensor, ids: Tensor, own: Tensor, vocab_size: int) -> Tensor:  # (N, V) -> (N, vocab_size)
    return F.pad(logits, (0, vocab_size - logits.shape[1])).index_copy(1, ids, own)


def token_log_probs(
    hidden: Tensor,  # (N, D)
    weight: Tensor,  # (V, D), frozen
    targets: Tensor,  # (N,)
    ids: Tensor,  # (n,), with all from V to `vocab_size`
    own: Tensor,  # (N, n), the logits of those tokens, without the bias
    vocab_size: int,
    bias: Tensor | None = None,  # (vocab_size,), frozen
    cap: float | None = None,
    shifts: Tensor | None = None,  # (N, 1), to centre the logits by. `own` has had them taken off
) -> Tensor:  # (N,), float32, 0 at NO_TARGET
    settings = (vocab_size, bias, cap, shifts, torch.is_grad_enabled())
    return _TokenLogProbs.apply(hidden, own, weight, targets, ids, *settings)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, own: Tensor, weight: Tensor, targets: Tensor, *others: Any) -> Tensor:
        ids, vocab_size, bias, cap, shifts, training = others
        size = chunk_rows(vocab_size, weight.dtype, weight.device)
        space = hidden.new_empty(min(size, len(hidden)), vocab_size + -vocab_size % _ALIGNMENT)
        results, d_hidden, d_own = [], torch.empty_like(hidden), torch.empty_like(own)
        for rows in (slice(first, first + size) for first in range(0, len(hidden), size)):
            logits = space[: len(hidden[rows]), :vocab_size]
            frozen = logits[:, : len(weight)]
            if shifts is not None:
                torch.addmm(-shifts[rows], hidden[rows], weight.T, out=frozen)
            else:
                torch.mm(hidden[rows], weight.T, out=frozen)
            results.append(softmax_gradient_(logits.index_copy_(1, ids, own[rows]), targets[rows], bias, cap))
            if training:
                d_own[rows] = logits.index_select(1, ids)
                logits.index_fill_(1, ids, 0)
                torch.mm(frozen, weight, out=d_hidden[rows])
        ctx.save_for_backward(d_hidden, d_own, targets)
        return torch.cat(results).masked_fill_(targets == NO_TARGET, 0)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, targets = ctx.saved_tensors
        factors = d_result.masked_fill(targets == NO_TARGET, 0)[:, None]
        return *((gradient * factors).to(gradient.dtype) for gradient in gradients), *(None,) * 8
