"""What the mixers with a state of fixed size share."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.block import Block, Mixed
from litlora.model.cache import CacheLayout, StateCache
from litlora.model.config import Dtypes
from litlora.model.lora import frozen
from litlora.ops.convolution import causal_convolution, convolution_step

State = tuple[tuple[int, ...], torch.dtype]  # The shape and dtype of what a cache holds of one sequence


class RecurrentBlock(Block):
    _states: list[State]

    @property
    def cache_bytes_per_sequence(self) -> int:
        return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in self._states)

    def new_cache(self, layout: CacheLayout) -> StateCache:
        return StateCache(layout, *self._states)

    def _mix(self, inputs: list[Tensor], batch: Batch, cache: StateCache | None) -> Mixed:
        with carried_states(cache, inputs[0].device, len(self._states)) as states:
            return self._continue(inputs, batch, states, cache)

    @abstractmethod
    def _continue(
        self, inputs: Sequence[Tensor], batch: Batch, states: Sequence[Tensor | None], cache: StateCache | None
    ) -> Mixed:
        """With a cache, update each of its `states` in place."""


@contextlib.contextmanager
def carried_states(cache: StateCache | None, device: torch.device, count: int) -> Iterator[Sequence[Tensor | None]]:
    """The states before the batch's segments, which the cache takes back afterwards. Without a cache, each is None."""
    if cache is None:
        yield [None] * count
        return
    states = cache.read(device)
    yield states
    if not cache.decoding:  # Then they were copies.
        cache.write(*states)


def convolve(
    x: Tensor, weight: Tensor, batch: Batch, tails: Tensor | None, cache: StateCache | None, **settings: Any
) -> Tensor:
    if tails is not None and cache is not None and cache.decoding:
        return convolution_step(x, weight, tails, **settings)
    return causal_convolution(x, weight, batch, tails, **settings)


class Convolution(nn.Module):
    """Causal and depthwise."""

    def __init__(
        self, channels: int, taps: int, dtypes: Dtypes, bias: bool = False, silu: bool = False, dilation: int = 1
    ) -> None:
        super().__init__()
        self.weight = frozen(channels, 1, taps, dtype=dtypes.weights)
        self.bias = frozen(channels, dtype=dtypes.weights) if bias else None
        self._settings = {"silu": silu, "dilation": dilation}
        self.tail: State = ((taps - 1) * dilation, channels), dtypes.weights

    def forward(self, x: Tensor, batch: Batch, tails: Tensor | None, cache: StateCache | None) -> Tensor:
        return convolve(x, self.weight[:, 0], batch, tails, cache, bias=self.bias, **self._settings)
