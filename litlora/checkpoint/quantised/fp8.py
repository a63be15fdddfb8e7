"""Float8 weights with one scale per block, as DeepSeek and Qwen publish them, per row or per tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.checkpoint.quantised.scheme import SCALE_DTYPES, Module, PackedTensor, Scheme
from litlora.checkpoint.tensors import StoredTensor
from litlora.families.family import Settings, Unsupported
from litlora.quant.format import QuantFormat

_EXPONENT_DTYPES = ("U8", "F8_E8M0")


@dataclass(frozen=True)
class FP8Tensor(PackedTensor):
    scales: StoredTensor
    block_rows: int

    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        scales = self.scales.read()
        scales = scales.view(torch.float8_e8m0fnu) if self.scales.dtype in _EXPONENT_DTYPES else scales
        scales = scales.float().view(-1, self.quant.groups)
        return self.quant.join(
            codes=self.pieces["weight"].rows(start, stop).view(torch.uint8).to(device),
            scales=scales[torch.arange(start, stop) // self.block_rows].to(device),
        )


def fp8_format(inputs: int, block: Sequence[int] | None) -> QuantFormat:
    return QuantFormat(inputs, "fp8", 8, block[1] if block else inputs)


def read_fp8(module: Module, scale_piece: str, block: Sequence[int] | None) -> PackedTensor:
    """Without a `block` of rows and columns, there is one scale for each row or one for all."""
    outputs, inputs = module.require("weight", ["F8_E4M3"], None, None).shape
    quant, dtypes = fp8_format(inputs, block), [*SCALE_DTYPES, *_EXPONENT_DTYPES]
    if block:
        rows, scales = block[0], module.require(scale_piece, dtypes, -(-outputs // block[0]), quant.groups)
    elif (shape := module.shape(scale_piece)) in ((outputs,), (outputs, 1)):
        rows, scales = 1, module.require(scale_piece, dtypes, *shape)
    else:
        rows, scales = outputs, module.require_scalar(scale_piece, dtypes)
    return FP8Tensor(f"{module.name}.weight", outputs, quant, module.used, scales, rows)


def checked_block(block: Sequence[int] | None, key: str) -> Sequence[int] | None:
    if block is not None and (len(block) != 2 or min(block) < 1):
        raise Unsupported(f"FP8 of {key} {block}")
    return block


class FP8(Scheme):
    label, markers = "FP8", ("weight_scale_inv", "weight_scale")  # Both multiply.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.choice(("fmt",), ("e4m3",))
        self.choice(("expert_dtype",), ("fp8",))
        self.block = checked_block(settings.get("weight_block_size"), "weight_block_size")

    def quant_format(self, module: str, inputs: int) -> QuantFormat:
        return fp8_format(inputs, self.block)

    def read(self, module: Module) -> PackedTensor:
        scales = next(marker for marker in self.markers if marker in module)
        return read_fp8(module, scales, None if module.shape(scales) in ((), (1,)) else self.block)
