"""Where the time of an update goes: preparing its data, and waiting for other ranks. The rest is compute."""

import time
from collections import deque
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from litlora.model.gpt import GPT


class Stopwatch:
    """Adds up the time spent inside its context, on the host."""

    def __init__(self) -> None:
        self._seconds = self._started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self._seconds += time.perf_counter() - self._started

    @property
    def seconds(self) -> float:
        return self._seconds


class CudaStopwatch(Stopwatch):
    """The same on the GPU's own timeline, behind which the host runs ahead. It never makes the host wait."""

    def __init__(self) -> None:
        super().__init__()
        self._events: deque[torch.cuda.Event] = deque()  # Starts and ends in turn

    def __enter__(self) -> None:
        self._mark()

    def __exit__(self, *error: object) -> None:
        self._mark()

    @property
    def seconds(self) -> float:
        while len(self._events) > 1 and self._events[1].query():
            self._seconds += self._events.popleft().elapsed_time(self._events.popleft()) / 1e3
        return self._seconds

    def _mark(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()


class Unused(Stopwatch):
    """For the waits of a rank that is alone."""

    def __exit__(self, *error: object) -> None:
        pass


def watch_waits(model: GPT, device: torch.device, ranks: int) -> Stopwatch:
    """A stopwatch for the loop's exchanges, which also runs while a forward pass waits for sharded weights."""
    stopwatch = Unused() if ranks == 1 else CudaStopwatch() if device.type == "cuda" else Stopwatch()

    def start(*hook_arguments: Any) -> None:
        stopwatch.__enter__()

    def stop(*hook_arguments: Any) -> None:
        stopwatch.__exit__()

    for module in model.modules():
        if isinstance(module, FSDPModule):  # These two stand on either side of FSDP's own hook.
            module.register_forward_pre_hook(start, prepend=True)
            module.register_forward_pre_hook(stop)
    return stopwatch
