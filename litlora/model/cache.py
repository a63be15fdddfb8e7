"""The keys and values of one block, kept while generating."""

import torch
from torch import Tensor


class KVCache:
    def __init__(self) -> None:
        self._store: Tensor | None = None  # (2, capacity, G, E)
        self._length = 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append (T, G, E) keys and values, and return all so far."""
        start, self._length = self._length, self._length + len(k)
        if self._store is None or self._length > self._store.shape[1]:
            grown = k.new_empty(2, 2 * self._length, *k.shape[1:])
            if self._store is not None:
                grown[:, :start] = self._store[:, :start]
            self._store = grown
        self._store[:, start : self._length] = torch.stack([k, v])
        return self._store[0, : self._length], self._store[1, : self._length]
