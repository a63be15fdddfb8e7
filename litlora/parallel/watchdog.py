"""Ending a run whose ranks wait for one that hangs or has vanished, and saying which. It needs no supervising process.

A thread of each rank tells rank 0 where its main thread is, over a process group of their own.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from litlora.errors import TrainingError

_TICK_SECONDS = 1.0
_SILENT_SECONDS = 60.0  # Even a busy rank answers within this, so one that doesn't need not get the whole timeout.
_MESSAGE_BYTES = 1024
_DISTRIBUTED = os.path.dirname(dist.__file__)
_beats = 0


def beat() -> None:
    """This process got on with its work, though its main thread may be found on the same line as before."""
    global _beats
    _beats += 1


class Sighting(NamedTuple):
    beats: int
    stack: int  # A hash
    place: str
    waiting: bool  # For other ranks
    closing: bool


class Watchdog:
    """Every rank enters this together. A hang is handed to `report` as an error, and then the process exits."""

    def __init__(self, ranks: int, timeout: float | None, report: Callable[[Any], None]) -> None:
        self._ranks, self._timeout, self._report = ranks, timeout or 0.0, report
        self._silence = min(self._timeout, max(_SILENT_SECONDS, self._timeout / 10))
        self._watched, self._closing = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True) if ranks > 1 and timeout else None

    def __enter__(self) -> None:
        if self._thread is not None:
            self._group = dist.new_group(backend="gloo")
            self._thread.start()

    def __exit__(self, *error: object) -> None:
        if self._thread is not None:
            self._closing.set()
            self._thread.join()
            dist.destroy_process_group(self._group)

    def _watch(self) -> None:
        if (message := self._lead() if dist.get_rank() == 0 else self._follow()) is not None:
            self._report(TrainingError(message))
            time.sleep(2 * _TICK_SECONDS)  # So that this message arrives before the errors which our exit causes.
            os._exit(1)  # The main thread is inside a call that will not return.

    def _lead(self) -> str | None:
        before, still_ticks = None, 0  # Ticks and not the clock, which runs on while the whole job is suspended.
        while True:
            self._closing.wait(_TICK_SECONDS)
            seen = [self._sighting()]
            try:
                for rank in range(1, self._ranks):
                    seen.append(Sighting(*self._receive(rank, self._silence)))
                closing = any(sighting.closing for sighting in seen)
                for rank in range(1, self._ranks):
                    self._send(rank, closing, self._silence)
            except RuntimeError:
                return (
                    f"Rank {rank} stopped answering, so the run was ended. Its process has died, or for "
                    f"{self._silence:g} s has been frozen or cut off from the network."
                )
            if closing:
                return None
            before, still_ticks = seen, still_ticks + 1 if seen == before else 0
            if still_ticks * _TICK_SECONDS >= self._timeout:
                return _blame(seen, self._timeout)

    def _follow(self) -> str | None:
        patience = 2 * self._silence  # Rank 0 may be waiting for a third rank, and then has the better message.
        try:
            while True:
                self._closing.wait(_TICK_SECONDS)
                self._send(0, self._sighting(), patience)
                if self._receive(0, patience):
                    return None
        except RuntimeError:
            time.sleep(_TICK_SECONDS)
            return (
                f"Rank 0 stopped answering rank {dist.get_rank()}. It has died or is frozen, unless it names a cause."
            )

    def _sighting(self) -> Sighting:
        frames = traceback.walk_stack(sys._current_frames()[self._watched])
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
        waiting = any(file.startswith(_DISTRIBUTED) for file, _, _ in stack)
        file, line, function = stack[0]
        place = f"{function:.40} ({os.path.basename(file):.40}:{line})"
        return Sighting(_beats, hash(tuple(stack)), place, waiting, self._closing.is_set())

    def _send(self, rank: int, value: object, seconds: float) -> None:
        message = torch.frombuffer(bytearray(json.dumps(value).encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        self._wait(dist.isend(message, rank, self._group), seconds)

    def _receive(self, rank: int, seconds: float) -> Any:
        message = torch.empty(_MESSAGE_BYTES, dtype=torch.uint8)
        self._wait(dist.irecv(message, rank, self._group), seconds)
        return json.loads(message.numpy().tobytes())

    @staticmethod
    def _wait(work: Any, seconds: float) -> None:
        work.wait(timedelta(seconds=seconds))


def _blame(seen: list[Sighting], timeout: float) -> str:
    hung = [rank for rank, sighting in enumerate(seen) if not sighting.waiting] or range(len(seen))
    places = "; ".join(f"Rank {rank} hangs in {seen[rank].place}" for rank in hung)
    return (
        f"{places}. No rank has moved for {timeout:g} s, so the run was ended. "
        "If it was only slow, raise --train.hang_timeout."
    )
