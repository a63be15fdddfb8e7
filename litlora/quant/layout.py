"""The one way that every quantised format is held in memory.

A weight is the value of its code, less its group's zero, times its group's scale. Each row is packed by itself, so
sharding, loading and offloading can cut between any two rows without knowing the format. Its bytes travel as float32:
torch 2.11 shards no integers, and CUDA's gather alters bfloat16's NaNs. They may be copied and viewed, but never cast.
"""

import functools
import itertools
import json
from dataclasses import astuple, dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

WORD = 4  # Bytes of the carrier. Each field of a row starts on a word.


@dataclass(frozen=True)
class Layout:
    inputs: int
    values: Literal["integer", "nf4", "fp8"]  # What a code stands for. Only integers have zeros
    bits: int  # 2, 4 or 8. The first code lies in the lowest bits
    group: int  # Inputs that share a scale
    scales: str = "float32"  # Their dtype. uint8 is a code too: a level, times a second scale, plus the row's offset
    run: int = 0  # Groups that share a second scale
    # Each checkpoint module brings a table: the group of each input (GPTQ's act-order), or the levels of uint8 scales.
    tabled: bool = False

    @property
    def name(self) -> str:
        """Ops take no Python objects."""
        return json.dumps(astuple(self))

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group)

    @property
    def nested(self) -> bool:
        return self.scales == "uint8"

    @property
    def shuffled(self) -> bool:
        return self.tabled and not self.nested

    @property
    def runs(self) -> int:
        """The most that one row has a part in. A checkpoint's runs go on from one row into the next."""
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
        words = (-(-count * dtype.itemsize // WORD) for dtype, count in self.fields.values())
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
def named_layout(name: str) -> Layout:
    return Layout(*json.loads(name))


def pack_codes(codes: Tensor, bits: int) -> Tensor:  # (n, in) -> (n, bytes), uint8
    per_byte = 8 // bits
    codes = F.pad(codes.to(torch.uint8), (0, -codes.shape[1] % per_byte))
    return functools.reduce(torch.bitwise_or, (codes[:, i::per_byte] << bits * i for i in range(per_byte)))
