"""compressed-tensors, as LLM Compressor writes it: FP8, integers of 4 or 8 bits, NVFP4 and MXFP4."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from litlora.checkpoint.quantised.fp4 import mxfp4_format, nvfp4_format, read_fp4
from litlora.checkpoint.quantised.fp8 import checked_block, fp8_format, read_fp8
from litlora.checkpoint.quantised.scheme import SCALE_DTYPES, Module, PackedTensor, Scheme, tags
from litlora.families.family import Settings, Unsupported
from litlora.quant.format import QuantFormat

_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_STRATEGIES = {  # By the weights' type and bits
    ("float", 8): ("tensor", "channel", "block"),
    ("float", 4): ("tensor_group", "group"),
    ("int", 8): ("tensor", "channel", "group"),
    ("int", 4): ("tensor", "channel", "group"),
}
_FP4_FORMATS = {16: nvfp4_format, 32: mxfp4_format}  # By group size


@dataclass(frozen=True)
class IntegerTensor(PackedTensor):
    """Packed codes and zeros are raised by half their range, and others are signed."""

    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        if "weight_packed" in self.pieces:
            words = self.pieces["weight_packed"].rows(start, stop)
            codes = words.contiguous().view(torch.uint8)[:, : self.quant.fields["codes"][1]]
        else:
            codes = self.pieces["weight"].rows(start, stop).view(torch.uint8) ^ 128
        scales = self.pieces["weight_scale"].read().view(-1, self.quant.groups).expand(self.outputs, -1)
        return self.quant.join(
            codes=codes.to(device),
            scales=scales[start:stop].to(device),
            zeros=self._zeros(start, stop).to(device),
            tag=tags(table, torch.zeros(stop - start, device=device)),
        )

    def table(self) -> Tensor:
        return self.pieces["weight_g_idx"].read().to(torch.int16)

    def _zeros(self, start: int, stop: int) -> Tensor:  # (n, groups)
        bits, groups, stored = self.quant.bits, self.quant.groups, self.pieces.get("weight_zero_point")
        if stored is None or stored.dtype == "I8":
            signed = torch.zeros(1, groups) if stored is None else stored.read().view(-1, groups).float()
            return signed.expand(self.outputs, -1)[start:stop] + 2 ** (bits - 1)
        rows, per_word = torch.arange(start, stop), 32 // bits  # Packed along the outputs
        return stored.read()[rows // per_word] >> (rows % per_word * bits)[:, None] & (2**bits - 1)


class CompressedTensors(Scheme):
    label, markers = "compressed-tensors", ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise Unsupported(f"{self.label} of the sparse format '{sparsity}'")
        if settings.get("transform_config"):
            raise Unsupported(f"{self.label} with a transform_config")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        if not groups:
            raise Unsupported(f"'{self.label}' that names no weights in config_groups")
        for group in groups:
            self._require_readable(group["weights"], group.get("format") or settings.get("format"))
        # A module's name or a pattern for it wins over its class.
        groups.sort(key=lambda group: "Linear" in group["targets"])
        self._groups = [(_any_of(group["targets"]), group["weights"]) for group in groups]
        self._ignored = _any_of(settings.get("ignore") or ())

    def _require_readable(self, weights: Settings, stored_as: object) -> None:
        if stored_as not in _FORMATS:
            raise Unsupported(f"{self.label} of format '{stored_as}'")
        kind, strategy = _kind(weights), weights.get("strategy")
        if strategy not in _STRATEGIES.get(kind, ()):
            raise Unsupported(f"{self.label} of {kind[1]}-bit {kind[0]} weights and strategy '{strategy}'")
        if kind[0] == "float" and not weights.get("symmetric", True):
            raise Unsupported(f"{self.label} of asymmetric floats")
        if kind == ("float", 4) and weights.get("group_size") not in _FP4_FORMATS:
            raise Unsupported(f"{self.label} of 4-bit floats in groups of {weights.get('group_size')}")
        checked_block(weights.get("block_structure"), "block_structure")

    def _weights_of(self, module: str) -> Settings | None:
        return next((weights for targets, weights in self._groups if targets.match(module)), None)

    def quant_format(self, module: str, inputs: int) -> QuantFormat | None:
        if self._ignored.match(module) or (weights := self._weights_of(module)) is None:
            return None
        (kind, bits), size = _kind(weights), weights.get("group_size") or 0
        if kind == "float":
            return fp8_format(inputs, weights.get("block_structure")) if bits == 8 else _FP4_FORMATS[size](inputs)
        shuffled = weights.get("actorder") in (True, "group", "dynamic")
        return QuantFormat(inputs, "integer", bits, size if 0 < size < inputs else inputs, "bfloat16", tabled=shuffled)

    def read(self, module: Module) -> PackedTensor:
        """By the tensors, since the config names modules as they were loaded, and not as the files do."""
        if module.dtype("weight_packed") == "U8":
            global_scale = "weight_global_scale" if module.dtype("weight_scale") == "F8_E4M3" else None
            return read_fp4(module, "weight_packed", global_scale, divides=True)
        if module.dtype("weight") == "F8_E4M3":
            block = next(filter(None, (weights.get("block_structure") for _, weights in self._groups)), None)
            is_by_row_or_tensor = module.shape("weight_scale") in ((), (1,), (*module.shape("weight")[:1], 1))
            return read_fp8(module, "weight_scale", None if is_by_row_or_tensor else block)
        return self._read_integers(module)

    def _read_integers(self, module: Module) -> PackedTensor:
        if "weight_packed" in module:
            outputs, inputs = module.require("weight_shape", ["I32", "I64"], 2).read().tolist()
            bits = 4 if module.shape("weight_packed")[1:] == (-(-inputs // 8),) else 8
            module.require("weight_packed", ["I32"], outputs, -(-inputs * bits // 32))
        else:
            (outputs, inputs), bits = module.require("weight", ["I8"], None, None).shape, 8
        shape = module.shape("weight_scale")
        groups = shape[1] if len(shape) == 2 else 1
        if len(shape) == 2:
            scales = module.require("weight_scale", SCALE_DTYPES, outputs, None)
        else:
            scales = module.require_scalar("weight_scale", SCALE_DTYPES)
        if inputs % groups:
            raise module.damaged(f"its {groups} groups don't divide {inputs} inputs")
        if module.dtype("weight_zero_point") == "I32":
            module.require("weight_zero_point", ["I32"], -(-outputs * bits // 32), groups)
        elif "weight_zero_point" in module:
            module.require("weight_zero_point", ["I8"], *shape)
        elif not any(weights.get("symmetric", True) for _, weights in self._groups):
            raise module.damaged("it has no weight_zero_point")
        quant = QuantFormat(inputs, "integer", bits, inputs // groups, SCALE_DTYPES[scales.dtype])
        if "weight_g_idx" in module:
            order = module.require("weight_g_idx", ["I32", "I64"], inputs).read()
            if order.max() >= groups or order.min() < 0 <= order.max():
                raise module.damaged("its weight_g_idx names groups that it has no scales for")
            quant = replace(quant, tabled=bool(order.max() >= 0))  # All -1 stands for the usual order.
        return IntegerTensor(f"{module.name}.weight", outputs, quant, module.used)


def _kind(weights: Settings) -> tuple[str, int]:
    return weights.get("type", "int"), weights.get("num_bits", 8)


def _any_of(targets: Iterable[str]) -> re.Pattern[str]:
    """Each is a module's full name, a class, or `re:` and a pattern for how the name begins."""
    patterns = (
        target[3:] if target.startswith("re:") else "" if target == "Linear" else re.escape(target) + "$"
        for target in targets
    )
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
