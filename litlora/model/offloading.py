"""Tensors in pinned CPU memory, which are copied to and from the device while it computes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.ops.matmul import Recomputation


def host_tensor(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=device.type == "cuda")


class _CopyStream:
    """Device memory is allocated and freed only on the main CUDA stream, so no tensor needs `record_stream`."""

    def __init__(self, device: torch.device) -> None:
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream()

    def copy(self, source: Tensor, target: Tensor) -> Tensor:
        """After the main stream's work so far, which may be the last to use the target's memory."""
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            return target.copy_(source, non_blocking=True)

    def join(self) -> None:
        """The main stream's later work waits for all copies so far."""
        self._backend.current_stream().wait_stream(self._stream)


class WeightFetcher:
    """Holds the running block's offloaded weights on the device, and with `prefetch` those of the next one too."""

    def __init__(self, by_block: Sequence[Sequence[Tensor]], device: torch.device, prefetch: bool) -> None:
        self._by_block, self._device, self._prefetch = by_block, device, prefetch
        self._stream, self._running = _CopyStream(device), -1
        self._on_device: dict[int, list[Tensor]] = {}

    def weights_of(self, block: int) -> list[Tensor]:
        if block != self._running:
            wanted = [block, self._following(block)] if self._prefetch else [block]
            if self._on_device.keys() - wanted:
                self._stream.join()  # A prefetch that was wrong may still be writing to what is freed here.
            self._on_device = {index: held for index, held in self._on_device.items() if index in wanted}
            self._running = block
            self._fetch(block)
            self._stream.join()
            self._fetch(wanted[-1])
        return self._on_device[block]

    def _following(self, block: int) -> int:
        """Training turns round at both ends, where validation and generation start again from the first block."""
        last = len(self._by_block) - 1
        if not torch.is_grad_enabled():
            return block + 1 if block < last else 0
        backward = block == last or (block > 0 and Recomputation.active())
        return max(0, block - 1) if backward else block + 1

    def _fetch(self, block: int) -> None:
        if block not in self._on_device:
            self._on_device[block] = [
                self._stream.copy(weight.detach(), torch.empty(weight.shape, dtype=weight.dtype, device=self._device))
                for weight in self._by_block[block]
            ]


@dataclass
class _OffloadedInput:
    host: Tensor
    previous: "_OffloadedInput | None"  # The previous block's, which the backward pass needs next
    on_device: Tensor | None = None


class InputOffloader:
    """Copies a block's input to the CPU during its forward pass, and prefetches it during the next block's backward."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _CopyStream(device)
        self._latest: _OffloadedInput | None = None

    @contextlib.contextmanager
    def saving(self, first: bool) -> Iterator[None]:
        if first:
            self._latest = None
        with torch.autograd.graph.saved_tensors_hooks(self._offload, self._restore):
            yield
        self._stream.join()  # The input is freed next.

    def _offload(self, x: Tensor) -> _OffloadedInput | Tensor:
        if not x.numel():  # Torch's `checkpoint` saves a placeholder beside the input.
            return x
        self._latest = _OffloadedInput(self._stream.copy(x.detach(), host_tensor(x, self._device)), self._latest)
        return self._latest

    def _restore(self, saved: _OffloadedInput | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        x = self._prefetch(saved)
        self._stream.join()
        saved.on_device = self._latest = None
        if saved.previous is not None:
            self._prefetch(saved.previous)
        return x

    def _prefetch(self, saved: _OffloadedInput) -> Tensor:
        if saved.on_device is None:
            target = torch.empty(saved.host.shape, dtype=saved.host.dtype, device=self._device)
            saved.on_device = self._stream.copy(saved.host, target)
        return saved.on_device
