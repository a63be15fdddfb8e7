"""NVIDIA ModelOpt's NVFP4 and FP8."""

import fnmatch
import re

from litlora.checkpoint.quantised.fp4 import nvfp4_format, read_fp4
from litlora.checkpoint.quantised.fp8 import fp8_format, read_fp8
from litlora.checkpoint.quantised.scheme import Module, PackedTensor, Scheme
from litlora.families.family import Settings, Unsupported
from litlora.quant.format import QuantFormat

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")


class ModelOpt(Scheme):
    label, markers = "NVIDIA ModelOpt", ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not settings.get("quant_algo"):
            raise Unsupported(f"{self.label} of no single quant_algo")
        self._is_fp4 = "nvfp4" in str(self.choice(("quant_algo",), _ALGORITHMS))
        if self._is_fp4:
            self.choice(("group_size",), (16,))
        wildcards = settings.get("ignore") or settings.get("exclude_modules") or ()
        self._ignored = re.compile("|".join(map(fnmatch.translate, wildcards)) or "(?!)")

    def quant_format(self, module: str, inputs: int) -> QuantFormat | None:
        if self._ignored.match(module):
            return None
        return nvfp4_format(inputs) if self._is_fp4 else fp8_format(inputs, None)

    def read(self, module: Module) -> PackedTensor:
        return read_fp4(module, "weight", "weight_scale_2") if self._is_fp4 else read_fp8(module, "weight_scale", None)
