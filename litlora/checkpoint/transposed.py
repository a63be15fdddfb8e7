"""A weight that is stored as (in, out), read as (out, in)."""

from dataclasses import dataclass

from torch import Tensor

from litlora.checkpoint.weights import StoredTensor


@dataclass(frozen=True)
class Transposed:
    stored: StoredTensor

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    def rows(self, start: int, stop: int) -> Tensor:
        return self.stored.read(slice(None), slice(start, stop)).T.contiguous()
