"""Four-bit floats: MXFP4 as gpt-oss is published, and what the readers of NVFP4 share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.checkpoint.quantised.scheme import SCALE_DTYPES, Module, PackedTensor, Scheme
from litlora.checkpoint.tensors import StoredTensor
from litlora.quant.format import QuantFormat


def mxfp4_format(inputs: int) -> QuantFormat:
    return QuantFormat(inputs, "fp4", 4, 32, "uint8", run=-(-inputs // 32), levels="e8m0")


def nvfp4_format(inputs: int) -> QuantFormat:
    return QuantFormat(inputs, "fp4", 4, 16, "uint8", run=-(-inputs // 16), levels="e4m3")


@dataclass(frozen=True)
class FP4Tensor(PackedTensor):
    """The files' codes and scales are already the bytes that we hold."""

    codes: StoredTensor
    scales: StoredTensor
    global_scale: StoredTensor | None = None
    divides: bool = False  # By the global scale, where others multiply

    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        factor = 1.0 if self.global_scale is None else self.global_scale.read().float().item()
        return self.quant.join(
            codes=self.codes.rows(start, stop).to(device),
            scales=self.scales.rows(start, stop).view(torch.uint8).to(device),
            second_scales=torch.full((stop - start,), 1 / factor if self.divides else factor, device=device),
            offset=torch.zeros(stop - start, device=device),
        )


def read_fp4(module: Module, codes_piece: str, global_piece: str | None, divides: bool = False) -> PackedTensor:
    """NVFP4 has a global scale, and MXFP4 none."""
    codes = module.require(codes_piece, ["U8"], None, None)
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    quant = nvfp4_format(inputs) if global_piece else mxfp4_format(inputs)
    scales = module.require("weight_scale", ["F8_E4M3"] if global_piece else ["U8", "F8_E8M0"], outputs, quant.groups)
    global_scale = module.require_scalar(global_piece, SCALE_DTYPES) if global_piece else None
    return FP4Tensor(f"{module.name}.weight", outputs, quant, module.used, codes, scales, global_scale, divides)


class MXFP4(Scheme):
    """Only experts are stored this way."""

    label, markers = "MXFP4", ("blocks",)

    def quant_format(self, module: str, inputs: int) -> QuantFormat | None:
        return mxfp4_format(inputs) if ".experts." in module else None

    def read(self, module: Module) -> PackedTensor:
        codes = module.require("blocks", ["U8"], None, None, 16)
        outputs, groups, _ = codes.shape
        scales = module.require("scales", ["U8", "F8_E8M0"], outputs, groups)
        return FP4Tensor(f"{module.name}.weight", outputs, mxfp4_format(32 * groups), module.used, codes, scales)
