"""A linear layer whose float32 weight is trained, in the arithmetic of its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.ops.adapted_matmul import Recomputing
from litlora.ops.weight_gradient import weight_gradient


def trained_matmul_reference(
    x: Tensor,  # (T, in)
    weight: Tensor,  # (out, in)
    bias: Tensor | None = None,  # (out,)
) -> Tensor:  # (T, out)
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def trained_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, ends_block: bool = False) -> Tensor:
    """The backward pass casts the weight again, so no 16-bit copy of the model waits for it."""
    return _TrainedMatmul.apply(x, weight, bias, ends_block)


class _TrainedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ends_block: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.biased = bias is not None
        return cast_product(x, weight, bias, False, ends_block)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        summed_in = torch.float32 if d_y.dtype == torch.float16 else d_y.dtype  # A long pass would overflow float16.
        d_bias = d_y.sum(0, dtype=summed_in) if ctx.biased else None
        return cast_product(d_y, weight, None, True, False), weight_gradient(d_y, x), d_bias, None


# An op of its own, or the compiler would keep the cast from one pass to the other.
@torch.library.custom_op("litlora::cast_product", mutates_args=())
def cast_product(x: Tensor, weight: Tensor, bias: Tensor | None, backward: bool, ends_block: bool) -> Tensor:
    if ends_block and Recomputing.active():
        return _product_shape(x, weight, bias, backward, ends_block)
    return trained_matmul_reference(x, weight.T if backward else weight, bias)


@cast_product.register_fake
def _product_shape(x: Tensor, weight: Tensor, bias: Tensor | None, backward: bool, ends_block: bool) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1 if backward else 0]))
