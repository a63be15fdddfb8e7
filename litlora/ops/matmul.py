"""The matmuls of a linear layer: a frozen weight with or without LoRA adapters, or a weight that is itself trained.

`arithmetic` is `exact` for a dense weight, `int8` or `fp8`, or the name of a quantised weight's `QuantFormat`.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.ops import eight_bit, quantised_matmul
from litlora.ops.kernels import uses
from litlora.quant.format import named_format

_TILE_ROWS = 32
_ONEDNN_USES = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
_IS_AVX2 = _ONEDNN_USES == "AVX2"
_IS_AMD_AVX512 = _ONEDNN_USES == "AVX512" and torch.cpu.get_capabilities().get("sse4a")  # Only AMD has SSE4a.
_recomputing = ContextVar("recomputing", default=False)


class Recomputation:
    """Marks activation checkpointing's second forward pass, which is run only for the tensors that it saves."""

    @staticmethod
    def active() -> bool:
        return _recomputing.get()

    def __enter__(self) -> None:
        _recomputing.set(True)

    def __exit__(self, *error: object) -> None:
        _recomputing.set(False)


class TrainedAdapters(NamedTuple):
    """The float32 adapters that `a` and `b` were cast from. Their gradients come straight out of the matmuls."""

    lora_a: Tensor
    lora_b: Tensor
    scale: float = 1.0  # Which `b` includes, and `lora_b` does not
    blocks: tuple[int, ...] | None = None  # Where the parts of `lora_b` lie in `b`: see `weight_gradient`


def adapted_matmul_reference(
    x: Tensor,  # (T, in)
    weight: Tensor,  # (out, in), frozen
    a: Tensor,  # (R, in)
    b: Tensor,  # (out, R), scaled
) -> Tensor:  # (T, out)
    return x @ weight.T + x @ a.T @ b.T


def adapted_matmul(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    arithmetic: str = "exact",
    ends_block: bool = False,
    tables: Tensor | None = None,
    trained: TrainedAdapters | None = None,
) -> Tensor:
    """Forward and backward, the two products are added inside one matmul, which saves a read and a write.

    `ends_block` says that no backward pass reads the result or anything that is made from it within the block, so that
    activation checkpointing need not recompute it. `tables` are those of a `QuantFormat` that has them.
    """
    if _needs_no_op(arithmetic):
        return exact_product(x, weight, x @ a.T, b)
    if trained is None:
        trained, a, b = TrainedAdapters(a, b), a.detach(), b.detach()
    return _AdaptedMatmul.apply(x, *trained, weight, a, b, arithmetic, ends_block, tables)


def frozen_matmul(
    x: Tensor,
    weight: Tensor,
    xa: Tensor | None,
    b: Tensor | None,
    arithmetic: str = "exact",
    ends_block: bool = False,
    tables: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + xa @ b.T`, for a layer with no adapters, or whose adapters read `x` through dropout."""
    if _needs_no_op(arithmetic):
        return exact_product(x, weight, xa, b)
    return _FrozenMatmul.apply(x, xa, b, weight, arithmetic, ends_block, tables)


def _needs_no_op(arithmetic: str) -> bool:
    """Going through autograd and a custom op takes a tenth of a small model's time for a generated token."""
    return arithmetic == "exact" and not torch.is_grad_enabled() and not torch.compiler.is_compiling()


class _AdaptedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        lora_a: Tensor,
        lora_b: Tensor,
        scale: float,
        blocks: tuple[int, ...] | None,
        weight: Tensor,
        a: Tensor,
        b: Tensor,
        arithmetic: str,
        ends_block: bool,
        tables: Tensor | None,
    ) -> Tensor:
        xa = x @ a.T
        ctx.save_for_backward(x, weight, a, xa, b, tables)
        ctx.arithmetic, ctx.scale, ctx.blocks = arithmetic, scale, blocks
        return forward_product(x, weight, xa, b, arithmetic, ends_block, tables)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, xa, b, tables = ctx.saved_tensors
        d_xa, d_b = d_y @ b, weight_gradient(d_y, xa, ctx.scale, ctx.blocks)
        d_x = backward_product(d_y, weight, d_xa, a.T, ctx.arithmetic, x.shape[1], tables)
        return d_x, weight_gradient(d_xa, x), d_b, *(None,) * 8


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        xa: Tensor | None,
        b: Tensor | None,
        weight: Tensor,
        arithmetic: str,
        ends_block: bool,
        tables: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, xa, b, tables)
        ctx.arithmetic, ctx.inputs = arithmetic, x.shape[1]
        return forward_product(x, weight, xa, b, arithmetic, ends_block, tables)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        weight, xa, b, tables = ctx.saved_tensors
        d_xa, d_b = (None, None) if b is None else (d_y @ b, d_y.T @ xa)
        d_x = backward_product(d_y, weight, None, None, ctx.arithmetic, ctx.inputs, tables)
        return d_x, d_xa, d_b, None, None, None, None


# Custom ops, which the compiler can't see into: torch 2.11 turns an `addmm_` that it finds inside an autograd
# function into wrong gradients.
@torch.library.custom_op("litlora::forward_product", mutates_args=())
def forward_product(
    x: Tensor,
    weight: Tensor,
    xa: Tensor | None,
    b: Tensor | None,
    arithmetic: str,
    ends_block: bool,
    tables: Tensor | None,
) -> Tensor:
    if ends_block and Recomputation.active():
        return _forward_shape(x, weight)
    if arithmetic == "exact":
        return exact_product(x, weight, xa, b)
    if arithmetic not in eight_bit.CODES:
        return quantised_matmul.forward(x, weight, named_format(arithmetic), tables, xa, b)
    if not uses(arithmetic, x.device, x.dtype):
        return eight_bit.forward_reference(x, weight, arithmetic, xa, b)
    from litlora.ops.triton import eight_bit as eight_bit_triton

    return eight_bit_triton.forward(x, weight, arithmetic, xa, b)


@torch.library.custom_op("litlora::backward_product", mutates_args=())
def backward_product(
    d_y: Tensor,
    weight: Tensor,
    d_xa: Tensor | None,
    a_t: Tensor | None,  # `a.T`
    arithmetic: str,
    inputs: int,
    tables: Tensor | None,
) -> Tensor:
    if arithmetic == "exact":
        return exact_product(d_y, weight.T, d_xa, a_t)
    if arithmetic not in eight_bit.CODES:
        return quantised_matmul.backward(d_y, weight, named_format(arithmetic), tables, d_xa, a_t)
    if not uses(arithmetic, d_y.device, d_y.dtype):
        return eight_bit.backward_reference(d_y, weight, arithmetic, d_xa, a_t, inputs)
    from litlora.ops.triton import eight_bit as eight_bit_triton

    return eight_bit_triton.backward(d_y, weight, arithmetic, d_xa, a_t, inputs)


def exact_product(x: Tensor, weight: Tensor, xa: Tensor | None, b: Tensor | None) -> Tensor:
    if x.is_cpu and (y := _cpu_product(x, weight)) is not None:
        return y if xa is None or b is None else y.addmm_(xa, b.T)
    return x @ weight.T if xa is None or b is None else (xa @ b.T).addmm_(x, weight.T)


def _cpu_product(x: Tensor, weight: Tensor) -> Tensor | None:
    """`x @ weight.T` where MKL is slow in float32. None where no other way is known to be faster."""
    rows = x.shape[0]
    if rows < 2 or x.dtype != torch.float32 or weight.numel() < 2**18:
        return None
    if _IS_AMD_AVX512 and (weight.is_contiguous() or weight.T.is_contiguous()):  # MKL has half oneDNN's speed there.
        return _onednn_product(x.contiguous(), weight)
    if rows > 64 or not weight.is_contiguous():
        return None
    # For a few tokens, a matmul mostly repacks the weight. As the left operand, the weight is read where it lies: by
    # MKL for up to 6 tokens, and by oneDNN for any number.
    if _IS_AVX2 and rows <= 6:
        return (weight @ x.contiguous().T).T.contiguous()
    if _IS_AVX2 and rows <= 24:
        return _onednn_product(weight, x.contiguous()).T.contiguous()
    if weight.numel() < 2**23 or len(weight) % _TILE_ROWS:
        return None
    tiles = weight.view(-1, _TILE_ROWS, weight.shape[1])  # The repacked tile stays in the cache.
    return torch.bmm(x.expand(len(tiles), -1, -1), tiles.mT).transpose(0, 1).reshape(rows, -1)


def _onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@forward_product.register_fake
def _forward_shape(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


@backward_product.register_fake
def _backward_shape(
    d_y: Tensor, weight: Tensor, d_xa: Any, a_t: Any, arithmetic: str, inputs: int, tables: Any
) -> Tensor:
    return d_y.new_empty((d_y.shape[0], inputs))


def trained_matmul_reference(
    x: Tensor,  # (T, in)
    weight: Tensor,  # (out, in)
    bias: Tensor | None = None,  # (out,)
) -> Tensor:  # (T, out)
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def trained_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, ends_block: bool = False) -> Tensor:
    """For a float32 weight, computed in the dtype of `x`.

    The backward pass casts the weight again, so no 16-bit copy of the model is saved for it.
    """
    return _TrainedMatmul.apply(x, weight, bias, ends_block)


class _TrainedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ends_block: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.biased = bias is not None
        return _cast_product(x, weight, bias, False, ends_block)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        summed_in = torch.float32 if d_y.dtype == torch.float16 else d_y.dtype  # A long sum would overflow float16.
        d_bias = d_y.sum(0, dtype=summed_in) if ctx.biased else None
        return _cast_product(d_y, weight, None, True, False), weight_gradient(d_y, x), d_bias, None


# A custom op, or the compiler would save the cast weight for the backward pass.
@torch.library.custom_op("litlora::cast_product", mutates_args=())
def _cast_product(x: Tensor, weight: Tensor, bias: Tensor | None, backward: bool, ends_block: bool) -> Tensor:
    if ends_block and Recomputation.active():
        return _cast_product_shape(x, weight, bias, backward, ends_block)
    return trained_matmul_reference(x, weight.T if backward else weight, bias)


@_cast_product.register_fake
def _cast_product_shape(x: Tensor, weight: Tensor, bias: Tensor | None, backward: bool, ends_block: bool) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1 if backward else 0]))


def weight_gradient_reference(
    d_y: Tensor,  # (T, out)
    x: Tensor,  # (T, in)
) -> Tensor:  # (out, in), float32
    return d_y.T.float() @ x.float()


@torch.library.custom_op("litlora::weight_gradient", mutates_args=())
def weight_gradient(d_y: Tensor, x: Tensor, scale: float = 1.0, blocks: Sequence[int] | None = None) -> Tensor:
    """A float32 gradient from 16-bit factors. The sum over tokens is never float16, which it could overflow.

    For a block-diagonal weight, `blocks` has the first and the end row of each block. The blocks divide the
    columns evenly, and their gradients are returned stacked along the rows.
    """
    if x.dtype == torch.float32 or uses("float32_gradients", x.device):
        gradient = _gradient_shape(d_y, x)
        widened = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}  # Only CUDA has this form.
        torch.addmm(gradient, d_y.T, x, beta=0, alpha=scale, out=gradient, **widened)
    else:
        gradient = (d_y.T @ x).float() if x.dtype == torch.bfloat16 else weight_gradient_reference(d_y, x)
        gradient = gradient if scale == 1 else gradient.mul_(scale)
    if blocks is None:
        return gradient
    columns = gradient.chunk(len(blocks) // 2, 1)
    return torch.cat([own[start:end] for own, start, end in zip(columns, blocks[::2], blocks[1::2], strict=True)])


@weight_gradient.register_fake
def _gradient_shape(d_y: Tensor, x: Tensor, scale: float = 1.0, blocks: Sequence[int] | None = None) -> Tensor:
    blocks = blocks or (0, d_y.shape[1])
    return x.new_empty((sum(blocks[1::2]) - sum(blocks[::2]), x.shape[1] // (len(blocks) // 2)), dtype=torch.float32)
