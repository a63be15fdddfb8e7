"""NVIDIA ModelOpt's NVFP4 and FP8, and checkpoints that mix the two."""

import fnmatch
import re

from litlora.checkpoint.quantised.fp4 import nvfp4_format, read_fp4
from litlora.checkpoint.quantised.fp8 import fp8_format, read_fp8
from litlora.checkpoint.quantised.scheme import Module, PackedTensor, Scheme
from litlora.families.family import Settings, Unsupported
from litlora.quant.format import QuantFormat

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")
_EXPERT = re.compile(r"(?<=\.experts)\..*")


class ModelOpt(Scheme):
    label, markers = "NVIDIA ModelOpt", ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not settings.get("quant_algo"):
            raise Unsupported(f"{self.label} of no single quant_algo")
        layers = settings.get("quantized_layers") if settings["quant_algo"] == "MIXED_PRECISION" else None
        # Whether each module is NVFP4. A block's experts have one entry.
        self._by_module = {name: ModelOpt(own)._all_fp4 for name, own in (layers or {}).items()}
        self._all_fp4: bool | None = None if layers else "nvfp4" in str(self.choice(("quant_algo",), _ALGORITHMS))
        if self._all_fp4:
            self.choice(("group_size",), (16,))
        wildcards = settings.get("ignore") or settings.get("exclude_modules") or ()
        self._ignored = re.compile("|".join(map(fnmatch.translate, wildcards)) or "(?!)")

    def quant_format(self, module: str, inputs: int) -> QuantFormat | None:
        is_fp4 = self._by_module.get(module, self._by_module.get(_EXPERT.sub("", module), self._all_fp4))
        if is_fp4 is None or self._ignored.match(module):
            return None
        return nvfp4_format(inputs) if is_fp4 else fp8_format(inputs, None)

    def read(self, module: Module) -> PackedTensor:
        if module.dtype("weight") == "F8_E4M3":
            return read_fp8(module, "weight_scale", None)
        return read_fp4(module, "weight", "weight_scale_2")
