"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it."""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from litlora.checkpoint.quantised.scheme import SCALE_DTYPES, Module, PackedTensor, Scheme, tags
from litlora.families.family import Settings
from litlora.quant.format import QuantFormat, pack_codes

_HELD_BITS = {4: 4, 2: 2, 3: 4, 8: 8}  # Three bits would straddle words.


@dataclass(frozen=True)
class GPTQTensor(PackedTensor):
    bits: int
    lowered_zeros: bool  # Version 1 stores each zero less one

    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        words = self.pieces["qweight"].read(slice(None), slice(start, stop)).to(device).T
        return self.quant.join(
            codes=pack_codes(_split(words, 3), 4) if self.bits == 3 else _bytes(words),
            scales=self.pieces["scales"].read(slice(None), slice(start, stop)).T.to(device),
            zeros=self._zeros(start, stop).T.to(device),
            tag=tags(table, torch.zeros(stop - start, device=device)),
        )

    def table(self) -> Tensor:
        if "g_idx" not in self.pieces:
            return (torch.arange(self.quant.inputs) // self.quant.group).to(torch.int16)
        return self.pieces["g_idx"].read().to(torch.int16)

    def _zeros(self, start: int, stop: int) -> Tensor:  # (groups, n)
        bits, first = self.bits, start // 32  # Every 32 zeros fill `bits` words.
        words = self.pieces["qzeros"].read(slice(None), slice(first * bits, -(-stop // 32) * bits))
        if not self.lowered_zeros:
            zeros = _split(words, bits)
        elif bits == 3:
            zeros = _split(words, bits) + 1 & 7
        else:  # By the word, as they were lowered: a zero of 0 has borrowed from its neighbour.
            zeros = _split(words + (2**32 - 1) // (2**bits - 1), bits)
        return zeros[:, start - 32 * first : stop - 32 * first]


def _bytes(words: Tensor) -> Tensor:  # (n, w) -> (n, 4 * w)
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _split(words: Tensor, bits: int) -> Tensor:  # (n, w), int32 -> (n, 32 * w / bits), uint8
    """Each row is one string of bits, lowest first."""
    places = torch.arange(8, dtype=torch.uint8, device=words.device)
    string = (_bytes(words)[..., None] >> places & 1).view(len(words), -1, bits)
    return (string << places[:bits]).sum(2, dtype=torch.uint8)


class GPTQ(Scheme):
    label, markers = "GPTQ", ("qweight",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.lowered_zeros = self.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2")) == "gptq"
        self.choice(("bits",), tuple(_HELD_BITS))
        self.choice(("pack_dtype",), ("int32",))
        self.choice(("is_marlin_format",), (False,))
        # GPTQModel's settings per module. The first pattern that matches counts, and `-:` leaves a module out.
        self._exceptions = [
            (re.compile(pattern.removeprefix("-:").removeprefix("+:")), None if pattern.startswith("-:") else changes)
            for pattern, changes in (settings.get("dynamic") or {}).items()
        ]

    def quant_format(self, module: str, inputs: int) -> QuantFormat | None:
        changes, steps = self._changes(module), self.settings.get("modules_in_block_to_quantize")
        if changes is None or (steps and not any(module.endswith(name) for step in steps for name in step)):
            return None
        return self._quant_format({**self.settings, **changes}, inputs)

    def read(self, module: Module) -> PackedTensor:
        words, outputs = module.require("qweight", ["I32"], None, None).shape
        settings = {**self.settings, **(self._changes(module.name) or {})}
        bits = settings.get("bits", 4)
        if bits not in _HELD_BITS or words * 32 % bits:
            raise module.damaged(f"its qweight does not hold codes of {bits} bits")
        quant = self._quant_format(settings, words * 32 // bits)
        module.require("qzeros", ["I32"], quant.groups, -(-outputs * bits // 32))
        quant = replace(quant, scales=SCALE_DTYPES[module.require("scales", SCALE_DTYPES, quant.groups, outputs).dtype])
        if "g_idx" in module:
            groups = module.require("g_idx", ["I32", "I64"], quant.inputs).read()
            if groups.min() < 0 or groups.max() >= quant.groups:
                raise module.damaged("its g_idx names groups that it has no scales for")
            if (groups != torch.arange(quant.inputs) // quant.group).any():
                quant = replace(quant, tabled=True)
        return GPTQTensor(f"{module.name}.weight", outputs, quant, module.used, bits, self.lowered_zeros)

    def _changes(self, module: str) -> Settings | None:
        return next((changes for pattern, changes in self._exceptions if pattern.match(module)), {})

    def _quant_format(self, settings: Settings, inputs: int) -> QuantFormat:
        group = size if 0 < (size := settings.get("group_size", -1)) < inputs else inputs
        shuffled = bool(settings.get("desc_act")) and group < inputs
        return QuantFormat(inputs, "integer", _HELD_BITS[settings.get("bits", 4)], group, "float16", tabled=shuffled)
