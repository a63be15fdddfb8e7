"""Which of a model's linear layers are quantised, and the values that they then have."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from litlora.checkpoint.quantised.bnb import BitsAndBytes
from litlora.checkpoint.quantised.scheme import Scheme
from litlora.errors import OptionError
from litlora.model.gpt import GPT
from litlora.model.layers import SmallLinear
from litlora.model.lora import LoRALinear
from litlora.ops.dequantise import dequantise
from litlora.quant.format import QuantFormat
from litlora.quant.quantise import quantise


class Weight(Protocol):
    """A tensor of a checkpoint, in whatever format."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def rows(self, start: int, stop: int) -> Tensor: ...


def packable_layers(model: GPT) -> Iterator[tuple[str, LoRALinear]]:
    """The head and the routers are small, and their errors count most, so they are never quantised."""
    for name, layer in model.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, LoRALinear) and not isinstance(layer, SmallLinear):
            yield name, layer


def require_one_format(name: str, scheme: Scheme | None, quantize: str | None, matmul: str) -> None:
    if quantize and matmul != "exact":
        raise OptionError(f"quantize {quantize} and matmul {matmul} each choose how weights are stored. Set only one.")
    if scheme is None:
        return
    # A QLoRA recipe gets what it asks for from a checkpoint that is NF4 already.
    redundant = isinstance(scheme, BitsAndBytes) and "nf4" in str(quantize)
    asked = f"matmul {matmul}" if matmul != "exact" else None if redundant or not quantize else f"quantize {quantize}"
    if asked:
        raise OptionError(
            f"{name} is quantised already ({scheme.label}), and {asked} would round its weights a second time. "
            "Leave that option out (`none` overrides a recipe's quantize), or use the unquantised model."
        )


@dataclass(frozen=True)
class RoundedWeight:
    """A weight after quantising and dequantising it: the values that a run with `quantize` sees."""

    stored: Weight
    quant: QuantFormat

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def rows(self, start: int, stop: int) -> Tensor:
        return dequantise(quantise(self.stored.rows(start, stop), self.quant), self.quant.name, None, torch.float32)
