"""What lies between the linear layers: embeddings, norms and activations."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litlora.model.config import Dtypes, GPTConfig, LoRAConfig, NormKind
from litlora.model.lora import LoRALinear, frozen
from litlora.ops.activation import ACTIVATIONS, gated_activation


def look_up(index: Tensor, table: Tensor, padding: int | None) -> Tensor:
    """Where there is a gradient to add to, a CPU adds just the rows that were used. A new dense one is slow there."""
    return F.embedding(index, table, padding, sparse=table.is_cpu and table.is_leaf and table.grad is not None)


class SmallLinear(LoRALinear):
    """A router or a gate. Its errors count most and its size least, so it is never quantised."""


def small_linear(
    inputs: int, parts: dict[str, int], lora: LoRAConfig, dtypes: Dtypes, bias: bool = False
) -> LoRALinear:
    return SmallLinear(inputs, parts, bias, lora, replace(dtypes, matmul="exact"))


def rounded(scale: float, dtype: torch.dtype) -> float:
    """As Transformers holds an embedding's scale: bfloat16 makes 55.5 of 55.43."""
    return torch.tensor(scale, dtype=dtype, device="cpu").item()


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int, dtype: torch.dtype, parts: dict[str, int] | None = None) -> None:
        super().__init__()
        self.parts = parts or {"": rows}  # The rows of each stored table that it stacks
        self.weight = frozen(rows, width, dtype=dtype)

    def forward(self, index: Tensor, padding: int | None = None) -> Tensor:
        return look_up(index, self.weight, padding)


class Norm(nn.Module):
    """The config's kind of norm. Its result is ready for a matmul, or with `ends_branch` for the residual stream."""

    def __init__(
        self, size: int, config: GPTConfig, dtypes: Dtypes, ends_branch: bool = False, kind: NormKind | None = None
    ) -> None:
        super().__init__()
        self.kind, self.eps = kind or config.norm, config.norm_eps
        if ends_branch and config.norm_eps_after is not None:
            self.eps = config.norm_eps_after
        self.dtype = dtypes.residual if ends_branch else dtypes.weights
        if self.kind != "weightless_rms":
            self.weight = frozen(size, dtype=dtypes.weights)
        self.bias = frozen(size, dtype=dtypes.weights) if self.kind == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.float32 if self.kind == "offset_rms" else torch.promote_types(x.dtype, self.dtype))
        if self.kind == "weightless_rms":
            return F.rms_norm(x, x.shape[-1:], None, self.eps).to(self.dtype)
        weight = self.weight.to(x.dtype)
        if self.bias is not None:
            return F.layer_norm(x, weight.shape, weight, self.bias.to(x.dtype), self.eps).to(self.dtype)
        return F.rms_norm(x, weight.shape, 1 + weight if self.kind == "offset_rms" else weight, self.eps).to(self.dtype)


class Cast(nn.Module):
    """Takes the norm's place where a block has none in front of a matmul."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class Activation(nn.Module):
    def __init__(self, config: GPTConfig, interleaved: bool = False) -> None:
        super().__init__()
        self.kind, self.gated, self.interleaved = config.activation, config.gated_mlp, interleaved

    def forward(self, x: Tensor) -> Tensor:
        return gated_activation(x, self.kind, self.interleaved) if self.gated else ACTIVATIONS[self.kind](x)
