"""The gradient of a trained matmul's float32 weight, from 16-bit factors."""

import torch
from torch import Tensor


def weight_gradient_reference(
    d_y: Tensor,  # (T, out)
    x: Tensor,  # (T, in)
) -> Tensor:  # (out, in), float32
    return d_y.T.float() @ x.float()


@torch.library.custom_op("litlora::weight_gradient", mutates_args=())
def weight_gradient(d_y: Tensor, x: Tensor) -> Tensor:
    """The sum over tokens never passes through float16, where a long pass would overflow."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(d_y.T, x, out_dtype=torch.float32)  # Only CUDA has this form.
    return (d_y.T @ x).float() if x.dtype == torch.bfloat16 else weight_gradient_reference(d_y, x)


@weight_gradient.register_fake
def _shape(d_y: Tensor, x: Tensor) -> Tensor:
    return x.new_empty((d_y.shape[1], x.shape[1]), dtype=torch.float32)
