"""The one way that every quantised format is held in memory.

A weight is the value of its code, less its group's zero, times its group's scale. Each row is packed by itself, so
sharding, loading and offloading can cut between any two rows without knowing the format. Its bytes are held as float32:
torch 2.11 shards no integers, and FSDP2's all-gather on CUDA alters bfloat16's NaNs. Copy or view them, but never cast.
"""

import functools
import itertools
import json
from dataclasses import astuple, dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

_WORD = 4  # Bytes in a float32. Each field of a row starts on a word.

# Quantiles of the normal distribution, from appendix E of the QLoRA paper.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1's magnitudes. The fourth bit is the sign.


@dataclass(frozen=True)
class QuantFormat:
    inputs: int
    values: Literal["integer", "nf4", "fp4", "fp8"]  # What a code stands for. Only integers have zeros
    bits: int  # 2, 4 or 8. The first code lies in the lowest bits
    group: int  # Inputs that share a scale
    scales: str = "float32"  # Their dtype. uint8 is a code too: a level, times a second scale, plus the row's offset
    run: int = 0  # Groups that share a second scale
    # Each checkpoint module brings a table: the group of each input (GPTQ's act-order), or the levels of uint8 scales.
    tabled: bool = False
    levels: Literal["dynamic", "e8m0", "e4m3"] = "dynamic"  # Of uint8 scales with no table: QLoRA's, MXFP4's, NVFP4's

    @property
    def name(self) -> str:
        """For custom ops, which take no Python objects. `named_format` is the inverse."""
        return json.dumps(astuple(self))

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group)

    @property
    def nested(self) -> bool:
        """Whether the scales are quantised too, as in QLoRA's double quantisation."""
        return self.scales == "uint8"

    @property
    def shuffled(self) -> bool:
        """Whether a table gives each input's group: GPTQ's act-order."""
        return self.tabled and not self.nested

    @property
    def runs(self) -> int:
        """The most second scales that one row needs. A checkpoint's runs go on from one row into the next."""
        return 1 if self.run % self.groups == 0 else -(-self.groups // self.run) + 1

    @functools.cached_property
    def fields(self) -> dict[str, tuple[torch.dtype, int]]:
        """A row's contents in order, each with its dtype and count."""
        fields = {
            "codes": (torch.uint8, -(-self.inputs * self.bits // 8)),
            "scales": (getattr(torch, self.scales), self.groups),
            "zeros": (torch.uint8, self.groups if self.values == "integer" else 0),
            "offset": (torch.float32, int(self.nested)),
            "second_scales": (torch.float32, self.runs if self.nested else 0),
            # The row's table, and how many groups of its first run lie in earlier rows.
            "tag": (torch.int16, 2 if self.tabled else 0),
        }
        return {name: field for name, field in fields.items() if field[1]}

    @functools.cached_property
    def starts(self) -> dict[str, int]:
        """In words. `end` is the width of the packed parameter."""
        words = (-(-count * dtype.itemsize // _WORD) for dtype, count in self.fields.values())
        return dict(zip([*self.fields, "end"], itertools.accumulate(words, initial=0), strict=True))

    def empty_tables(self, modules: int, device: torch.device) -> Tensor | None:
        if not self.tabled:
            return None
        size, dtype = (256, torch.float32) if self.nested else (self.inputs, torch.int16)
        return torch.empty(modules, size, dtype=dtype, device=device)

    def join(self, **fields: Tensor) -> Tensor:  # (n, count) each -> (n, words), float32
        codes = fields["codes"]
        packed = codes.new_zeros(len(codes), self.starts["end"], dtype=torch.float32)
        for name in self.fields:
            self.field(packed, name).copy_(fields[name].reshape(len(codes), -1))
        return packed

    def field(self, packed: Tensor, name: str) -> Tensor:  # (n, words) -> (n, count), a view
        dtype, count = self.fields[name]
        return packed[:, self.starts[name] :].view(dtype)[:, :count]


@functools.cache
def named_format(name: str) -> QuantFormat:
    return QuantFormat(*json.loads(name))


def pack_codes(codes: Tensor, bits: int) -> Tensor:  # (n, in) -> (n, bytes), uint8
    per_byte = 8 // bits
    codes = F.pad(codes.to(torch.uint8), (0, -codes.shape[1] % per_byte))
    return functools.reduce(torch.bitwise_or, (codes[:, i::per_byte] << bits * i for i in range(per_byte)))


# Each table is computed on the CPU, so that every device holds the same values.
@functools.cache
def code_values(values: str, device: torch.device) -> Tensor:  # (codes,), float32
    if values == "fp8":  # Looked up, because MPS and GPUs before Ada can't convert float8.
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    if values == "fp4":
        return torch.tensor([*_FP4, *(-value for value in _FP4)], dtype=torch.float32).to(device)
    return (torch.tensor(_NF4) if values == "nf4" else torch.arange(256)).to(device, torch.float32)


@functools.cache
def byte_values(values: str, bits: int, device: torch.device) -> Tensor:  # (256, codes in a byte), float32
    codes = torch.arange(256)[:, None] >> torch.arange(0, 8, bits) & (2**bits - 1)
    return code_values(values, device)[codes.to(device)]


@functools.cache
def scale_levels(device: torch.device, levels: str = "dynamic") -> Tensor:  # (256,), float32
    """What each code of a scale stands for."""
    if levels == "e4m3":
        return code_values("fp8", device)
    if levels == "e8m0":
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu).float().to(device)
    # QLoRA's, rising: 64 even steps in the decade below 1, and half as many in each lower one.
    steps = [(torch.arange(2**k, dtype=torch.float64) + 0.5) / 2**k for k in range(7)]
    positive = torch.cat([(0.1 + 0.9 * step) * 10.0 ** (k - 6) for k, step in enumerate(steps)]).float()
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)]).to(device)
