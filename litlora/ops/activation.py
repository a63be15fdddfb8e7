"""The MLP's activations, and the soft cap on attention scores and logits."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.ops.kernels import uses

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
# Of `clamped_swiglu`, gpt-oss's gated activation: the largest input, and the slope inside its sigmoid
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702


def gated_activation_reference(
    x: Tensor,  # (T, 2 * width)
    kind: str,
    interleaved: bool = False,  # The gate is the even columns, and not the first half
) -> Tensor:  # (T, width)
    gate, up = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    if kind != "clamped_swiglu":
        return ACTIVATIONS[kind](gate) * up
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return F.silu(gate * SWIGLU_SLOPE) * ((up + 1) / SWIGLU_SLOPE)


def gated_activation(x: Tensor, kind: str, interleaved: bool = False) -> Tensor:
    """One Triton kernel where no gradient is needed. Under torch.compile, Inductor fuses the reference."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not uses("decode", x.device):
        return gated_activation_reference(x, kind, interleaved)
    from litlora.ops.triton import decode

    return decode.gated_activation(x, kind, interleaved)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash values smoothly into (-cap, cap)."""
    return x if cap is None else (x / cap).tanh() * cap


def soft_cap_(x: Tensor, cap: float) -> Tensor:
    """In place. Returns the derivative at each value."""
    slopes = x.div_(cap).tanh_().square().neg_().add_(1)
    x.mul_(cap)
    return slopes
