"""The GPU version of `log_probs.softmax_gradient_reference_`: two reads and one write of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 16384, 16


@triton.jit
def softmax_gradient_kernel(
    logits: tl.tensor, targets: tl.tensor, results: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * V
    target = tl.maximum(tl.load(targets + row), 0)
    wanted = tl.load(logits + target).to(tl.float32)
    top = -float("inf")
    total = 0.0
    for first in range(0, V, BLOCK):
        at = first + tl.arange(0, BLOCK)
        z = tl.load(logits + at, at < V, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(z))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))
        top = new_top
    log_total = top + tl.log(total)
    tl.store(results + row, wanted - log_total)
    tl.debug_barrier()  # Every thread must have read `wanted` before one of them overwrites it.
    for first in range(0, V, BLOCK):
        at = first + tl.arange(0, BLOCK)
        z = tl.load(logits + at, at < V, -float("inf")).to(tl.float32)
        gradient = (at == target).to(tl.float32) - tl.exp(z - log_total)
        tl.store(logits + at, gradient.to(logits.dtype.element_ty), at < V)


def softmax_gradient_(logits: Tensor, targets: Tensor) -> Tensor:
    results = logits.new_empty(len(logits), dtype=torch.float32)
    softmax_gradient_kernel[(len(logits),)](logits, targets, results, logits.shape[1], BLOCK, num_warps=WARPS)
    return results
