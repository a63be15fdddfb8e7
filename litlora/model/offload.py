"""Keeping tensors in pinned host memory until the device needs them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def host_tensor(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=device.type == "cuda")


@dataclass
class _Parked:
    host: Tensor
    earlier: "_Parked | None"  # The backward pass needs that one next
    returned: Tensor | None = None


class ParkedInputs:
    """A block's input leaves during that block's forward pass, and returns during the backward pass of the next block.

    Device memory is only ever taken and freed on the main stream, so the allocator needs no word of the copies.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._copies = self._streams.Stream()
        self._latest: _Parked | None = None

    @contextlib.contextmanager
    def saving(self, first: bool) -> Iterator[None]:
        if first:
            self._latest = None
        with torch.autograd.graph.saved_tensors_hooks(self._park, self._take):
            yield
        self._streams.current_stream().wait_stream(self._copies)  # The input is freed next.

    def _park(self, x: Tensor) -> _Parked | Tensor:
        if not x.numel():  # Checkpointing saves a placeholder beside the input.
            return x
        self._latest = _Parked(self._copy(x.detach(), host_tensor(x, self._device)), self._latest)
        return self._latest

    def _take(self, parked: _Parked | Tensor) -> Tensor:
        if isinstance(parked, Tensor):
            return parked
        x = self._fetch(parked)
        self._streams.current_stream().wait_stream(self._copies)
        parked.returned = self._latest = None
        if parked.earlier is not None:
            self._fetch(parked.earlier)
        return x

    def _fetch(self, parked: _Parked) -> Tensor:
        if parked.returned is None:
            room = torch.empty(parked.host.shape, dtype=parked.host.dtype, device=self._device)
            parked.returned = self._copy(parked.host, room)
        return parked.returned

    def _copy(self, source: Tensor, target: Tensor) -> Tensor:
        self._copies.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copies):
            return target.copy_(source, non_blocking=True)


def stream_weight(layer: nn.Module, device: torch.device) -> None:
    """Give a layer's frozen weight its memory on the host, and lend the layer a copy on the device for each call.

    Its block must be recomputed, or the backward pass would keep every copy.
    """
    forward = layer.forward
    layer.weight = nn.Parameter(host_tensor(layer.get_parameter("weight"), device), requires_grad=False)

    def streamed(*arguments: Any) -> Tensor:
        kept = layer.get_parameter("weight")
        layer.weight = nn.Parameter(kept.to(device, non_blocking=True, copy=True), requires_grad=False)
        try:
            return forward(*arguments)
        finally:
            layer.weight = kept

    layer.forward = streamed
