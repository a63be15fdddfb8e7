"""AWQ in its `gemm` packing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from litlora.checkpoint.quantised.scheme import SCALE_DTYPES, Module, PackedTensor, Scheme
from litlora.checkpoint.tensors import StoredTensor
from litlora.errors import CheckpointError
from litlora.families.family import Settings, Unsupported
from litlora.quant.format import QuantFormat, pack_codes

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # Of the eight outputs that share a word


@dataclass(frozen=True)
class AWQTensor(PackedTensor):
    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        def nibbles(piece: str) -> Tensor:  # (n, in or groups)
            words = self.pieces[piece].read(slice(None), slice(start // 8, -(-stop // 8))).to(device).T.contiguous()
            rows = torch.stack([(words >> shift & 15).to(torch.uint8) for shift in _SHIFTS], 1).flatten(0, 1)
            return rows[start % 8 : start % 8 + stop - start]

        scales = self.pieces["scales"].read(slice(None), slice(start, stop)).T.to(device)
        return self.quant.join(codes=pack_codes(nibbles("qweight"), 4), scales=scales, zeros=nibbles("qzeros"))


class AWQ(Scheme):
    label, markers = "AWQ", ("qweight",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in ("version", "format", "checkpoint_format"):
            self.choice((key,), ("gemm",))
        self.choice(("bits",), (4,))
        self.choice(("zero_point",), (True,))
        if settings.get("backend") == "llm-awq":
            raise Unsupported("AWQ of backend 'llm-awq'")

    def quant_format(self, module: str, inputs: int) -> QuantFormat:
        size = self.settings.get("group_size", 128)
        return QuantFormat(inputs, "integer", 4, size if 0 < size < inputs else inputs, "float16")

    def read(self, module: Module) -> PackedTensor:
        inputs, words = module.require("qweight", ["I32"], None, None).shape
        quant = self.quant_format(module.name, inputs)
        module.require("qzeros", ["I32"], quant.groups, words)
        scales = SCALE_DTYPES[module.require("scales", SCALE_DTYPES, quant.groups, 8 * words).dtype]
        return AWQTensor(f"{module.name}.weight", 8 * words, replace(quant, scales=scales), module.used)

    def weights(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor | PackedTensor]:
        weights = super().weights(tensors)
        if name := next((name for name in weights if name.endswith(".scales")), None):
            raise CheckpointError(
                f"This AWQ model divides an activation by {name}, which litlora does not implement. "
                "Use its GPTQ version, or the unquantised one with --quantize nf4."
            )
        return weights
