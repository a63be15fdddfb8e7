"""bitsandbytes' NF4, with plain or quantised scales. Its blocks run through a weight without regard to rows."""

import json
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.checkpoint.quantised.scheme import SCALE_DTYPES, Module, PackedTensor, Scheme, tags
from litlora.families.family import Settings, Unsupported
from litlora.quant.format import QuantFormat, pack_codes
from litlora.quant.quantise import NF4_GROUP

_NESTED_BLOCK = 256


@dataclass(frozen=True)
class BitsAndBytesTensor(PackedTensor):
    block: int
    offset: float

    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        quant, begin, end = self.quant, start * self.quant.inputs, stop * self.quant.inputs
        pairs = self.pieces["weight"].read().flatten().view(torch.uint8)[begin // 2 : -(-end // 2)].to(device)
        codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[begin % 2 : begin % 2 + end - begin]
        groups = torch.arange(start * quant.groups, stop * quant.groups).view(stop - start, -1)
        fields = {"scales": self.pieces["weight.absmax"].read()[groups * quant.group // self.block]}
        if quant.nested:
            second = self.pieces["weight.nested_absmax"].read()
            runs = groups[:, :1] // quant.run + torch.arange(quant.runs)
            fields["second_scales"] = second[runs.clamp(max=len(second) - 1)]
            fields["offset"] = torch.full((stop - start,), self.offset)
            fields["tag"] = tags(table, groups[:, 0] % quant.run)
        codes = pack_codes(codes.view(stop - start, -1), 4)
        return quant.join(codes=codes, **{name: field.to(device) for name, field in fields.items()})

    def table(self) -> Tensor:
        return self.pieces["weight.nested_quant_map"].read().float()


class BitsAndBytes(Scheme):
    label, markers = "bitsandbytes NF4", ("weight.quant_state.bitsandbytes__nf4",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.get("load_in_8bit"):
            raise Unsupported("bitsandbytes' load_in_8bit")
        if (kind := settings.get("bnb_4bit_quant_type", "fp4")) != "nf4":
            raise Unsupported(f"bitsandbytes' {kind}")

    def quant_format(self, module: str, inputs: int) -> QuantFormat:
        return _quant_format(inputs, NF4_GROUP, _NESTED_BLOCK if self.settings.get("bnb_4bit_use_double_quant") else 0)

    def read(self, module: Module) -> PackedTensor:
        try:
            state = json.loads(module.require(self.markers[0], ["U8"], None).read().numpy().tobytes())
            (outputs, inputs), block, nested = state["shape"], state["blocksize"], state.get("nested_blocksize", 0)
            quant, blocks = _quant_format(inputs, block, nested), -(-outputs * inputs // block)
            offset = float(state["nested_offset"]) if nested else 0.0
        except (ValueError, LookupError, TypeError, ArithmeticError):
            raise module.damaged("its quant_state can't be read") from None
        if quant.run > torch.iinfo(torch.int16).max:
            raise module.damaged(f"its blocks of {block} don't suit {inputs} inputs")
        # With `bnb_4bit_quant_storage`, the same bytes are stored as floats.
        size = module.require("weight", ["U8", *SCALE_DTYPES], None, 1).read().element_size()
        module.require("weight", ["U8", *SCALE_DTYPES], -(-outputs * inputs // (2 * size)), 1)
        module.require("weight.quant_map", SCALE_DTYPES, 16)
        module.require("weight.absmax", ["U8"] if nested else SCALE_DTYPES, blocks)
        if nested:
            module.require("weight.nested_absmax", SCALE_DTYPES, -(-blocks // nested))
            module.require("weight.nested_quant_map", SCALE_DTYPES, 256)
        return BitsAndBytesTensor(f"{module.name}.weight", outputs, quant, module.used, block, offset)


def _quant_format(inputs: int, block: int, nested_block: int) -> QuantFormat:
    group = math.gcd(inputs, block)  # Where blocks straddle rows, each is held as several groups of equal scale.
    if not nested_block:
        return QuantFormat(inputs, "nf4", 4, group)
    return QuantFormat(inputs, "nf4", 4, group, "uint8", run=nested_block * block // group, tabled=True)
