"""What a mixer keeps of each sequence between forward passes: a KV cache, or a recurrent state.

A cache has one slot for each sequence. The engine resizes caches and copies their slots, and a mixer only reads and
writes the slots of the current forward pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.ops.rotate import rotate_and_cache


@dataclass
class CacheLayout:
    """What the caches of all blocks share: their size, and where the current forward pass's tokens belong."""

    slots: int = 0
    capacity: int = 0  # Tokens in a slot
    batch: Batch | None = None
    prefilled: Sequence[int] | None = None  # Each segment's slot. None when decoding: token i then belongs to slot i


class Cache:
    """Of one block. It is allocated in the first forward pass, on whichever device that block is.

    A decoding step may be captured as a CUDA graph, so it must change `stores` in place and read no value on the host.
    """

    rewinds: bool  # Whether `stores` are (slots, heads, capacity, size), so that any prefix of a slot is valid too

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.stores: list[Tensor] = []  # Each has the slots as its first dimension

    @property
    def decoding(self) -> bool:
        return self.layout.prefilled is None

    @property
    def batch(self) -> Batch:
        assert self.layout.batch is not None
        return self.layout.batch

    def copy(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        """Copy slots that hold at most `tokens`. All are read before any is written, so two can swap."""
        for store in self.stores:
            used = store[:, :, :tokens] if self.rewinds else store
            used.index_copy_(0, targets.to(store.device), used.index_select(0, sources.to(store.device)))

    def resize(self) -> None:
        """Take the layout's size, and keep what fits."""
        for index, old in enumerate(self.stores):
            new = self.stores[index] = self._zeros(old.shape[1:], old.dtype, old.device)
            common = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
            new[common] = old[common]

    def _zeros(self, slot: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Zeros, because a masked value is still multiplied by its weight of 0."""
        shape = (slot[0], self.layout.capacity, slot[-1]) if self.rewinds else slot
        return torch.zeros(self.layout.slots, *shape, dtype=dtype, device=device)


class KVCache(Cache):
    """Keys and values, each (slots, G, capacity, E). Their sizes are those of the first ones that are added."""

    rewinds = True

    def append(self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, ...]:
        """Decode: apply RoPE and add a token to each of B slots. Returns q, and (B, G, longest, E) keys and values."""
        keys, values = (store[: len(k)] for store in self._allocated(k, v))
        q = rotate_and_cache(q, k, v, cos, sin, keys, values, self.batch.positions.to(k.device))
        return q, keys[:, :, : self.batch.longest], values[:, :, : self.batch.longest]

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Prefill: add (T, G, E) keys and values. Returns all of the segments' (K, G, E)."""
        keys, values = self._allocated(k, v)
        return self._add_segments(keys, k), self._add_segments(values, v)

    def _allocated(self, *like: Tensor) -> list[Tensor]:
        self.stores = self.stores or [self._zeros(t.shape[1:], t.dtype, t.device) for t in like]
        return self.stores

    def _add_segments(self, store: Tensor, new: Tensor) -> Tensor:
        segments, by_token, held = self.batch.segments, store.transpose(1, 2), []
        pieces = new.split([tokens for tokens, _ in segments])
        for slot, piece, (tokens, keys) in zip(self.layout.prefilled or (), pieces, segments, strict=True):
            by_token[slot, keys - tokens : keys] = piece
            held.append(by_token[slot, :keys])
        return torch.cat(held).contiguous()


class StateCache(Cache):
    """The state of a recurrence or a convolution. It has a fixed size, and can be copied but not rewound.

    The engine saves and restores it around a step that it repeats.
    """

    rewinds = False

    def __init__(self, layout: CacheLayout, *states: tuple[Sequence[int], torch.dtype]) -> None:
        """`states` are the shape and dtype of each tensor that one sequence keeps."""
        super().__init__(layout)
        self._states = states
        self.slot_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in states)

    def read(self, device: torch.device) -> list[Tensor]:
        """The (S, ...) states before the batch's segments: zeros for one that begins its sequence.

        When decoding they are views, and changing them in place saves the `write`.
        """
        self.stores = self.stores or [self._zeros(shape, dtype, device) for shape, dtype in self._states]
        slots, segments = self.layout.prefilled, self.batch.segments
        if slots is None:
            return [store[: len(segments)] for store in self.stores]
        fresh = [slot for slot, (tokens, keys) in zip(slots, segments, strict=True) if tokens == keys]
        for store in self.stores if fresh else ():
            store[fresh] = 0
        return [store[list(slots)] for store in self.stores]

    def write(self, *states: Tensor) -> None:
        """Keep the (S, ...) states after the batch's segments."""
        slots = self.layout.prefilled
        for store, state in zip(self.stores, states, strict=True):
            store[slice(len(state)) if slots is None else list(slots)] = state.to(store.dtype)
