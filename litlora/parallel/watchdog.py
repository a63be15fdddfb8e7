"""Ending a run whose ranks wait for one that has failed, hangs or has vanished, and saying which.

It needs no supervising process. A thread of each rank tells rank 0 where its main thread is, over a process group of
their own, until every rank has left the run.
"""

import faulthandler
import functools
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

from litlora.errors import Interrupted, LitLoRAError, TrainingError

SUPERVISED = "LITLORA_SUPERVISED"  # In the environment of ranks whose caller ends them all at the first error
PATIENCE = timedelta(days=7)  # The timeout of a collective that is left to the watchdog

_TICK_SECONDS = 1.0
_GRACE_SECONDS = 30.0  # Most errors come to all ranks, and rank 0 closes its logs before it raises its own.
_EXIT_SECONDS = 10.0  # For a rank to print its error and leave, after the others were ended
_MESSAGE_BYTES, _TEXT_LENGTH = 8192, 500  # JSON takes up to 12 bytes for a character.
_DISTRIBUTED = os.path.dirname(dist.__file__)
_SCHEDULES = os.path.join(_DISTRIBUTED, "pipelining")
_heartbeats = 0


def heartbeat() -> None:
    """Tell the watchdog of progress, even though the main thread may be found on the same line as before."""
    global _heartbeats
    _heartbeats += 1


class _Status(NamedTuple):
    heartbeats: int
    stack: int  # A hash
    place: str
    waiting: bool  # For other ranks
    left: bool  # The `Watchdog`'s context
    failure: str | None  # The error that it left with


class _Verdict(NamedTuple):
    message: str | None  # None if every rank has left
    about_failure: bool = False  # Then the ranks that failed raise their own errors.


class Watchdog:
    """Every rank enters this together. A hang is handed to `report` as an error, and then the process exits.

    An error that all ranks raise passes through. One that leaves other ranks waiting ends every process.
    """

    def __init__(self, ranks: int, timeout: float | None, report: Callable[[Any], None]) -> None:
        self._ranks, self._timeout, self._report = ranks, timeout or PATIENCE.total_seconds(), report
        self._grace = min(self._timeout, _GRACE_SECONDS)
        self._watched, self._left, self._all_left = threading.get_ident(), threading.Event(), False
        self._failure: str | None = None
        self._deadline = threading.Lock()
        self._thread = threading.Thread(target=self._watch, daemon=True) if ranks > 1 else None

    def __enter__(self) -> None:
        if self._thread is not None:
            self._group = dist.new_group(backend="gloo")
            self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, frames: object) -> None:
        if self._thread is None:
            return
        self._failure = None if error is None else _summary(error)
        self._left.set()
        if error is None:
            self._thread.join()
        elif SUPERVISED not in os.environ:
            # If the others stay inside a collective, NCCL's shutdown in Fabric's exit hook waits for them for good.
            wait = self._grace + 5 * _TICK_SECONDS
            with self._deadline:
                if not self._all_left:
                    faulthandler.dump_traceback_later(wait + _EXIT_SECONDS, file=_nowhere(), exit=True)
            self._thread.join(wait)
        if self._all_left:
            dist.destroy_process_group(self._group)

    def _watch(self) -> None:
        verdict = self._lead() if dist.get_rank() == 0 else self._follow()
        if verdict.message is None:
            with self._deadline:
                self._all_left = True
                faulthandler.cancel_dump_traceback_later()
        elif not (verdict.about_failure and self._failure):
            self._report(TrainingError(verdict.message))
            time.sleep(2 * _TICK_SECONDS)  # So that this message arrives before the errors which our exit causes.
            os._exit(1)  # The main thread is inside a call that will not return.

    def _lead(self) -> _Verdict:
        before, stalled_ticks, failed_ticks = None, 0, 0  # Not the clock, which runs on while the job is suspended.
        while True:
            self._pause()
            statuses, verdict = [self._status()], None
            try:
                # A silent rank gets the whole timeout: a kernel launch may hold its GIL while it waits for a slow peer.
                for rank in range(1, self._ranks):
                    statuses.append(_Status(*self._receive(rank, self._timeout)))
                before, stalled_ticks = statuses, stalled_ticks + 1 if statuses == before else 0
                failed_ticks += any(status.failure for status in statuses)
                if all(status.left for status in statuses):
                    verdict = _Verdict(None)
                elif failed_ticks * _TICK_SECONDS >= self._grace:
                    verdict = _Verdict(_describe_failure(statuses), about_failure=True)
                elif stalled_ticks * _TICK_SECONDS >= self._timeout:
                    verdict = _Verdict(_describe_hang(statuses, self._timeout))
                for rank in range(1, self._ranks):
                    self._send(rank, verdict, self._timeout)
            except RuntimeError:
                if before and before[rank].failure:  # It gave up waiting for us.
                    return _Verdict(_describe_failure(before))
                return _Verdict(
                    f"Rank {rank} stopped answering, so the run was ended. Its process has died, or for "
                    f"{self._timeout:g} s (train.hang_timeout) has been frozen or cut off from the network."
                )
            if verdict is not None:
                return verdict

    def _follow(self) -> _Verdict:
        patience = 2 * self._timeout  # Rank 0 may be waiting for a third rank, and then has the better message.
        try:
            while True:
                self._pause()
                self._send(0, self._status(), patience)
                if verdict := self._receive(0, patience):
                    return _Verdict(*verdict)
        except RuntimeError:
            time.sleep(_TICK_SECONDS)
            return _Verdict(
                f"Rank 0 stopped answering rank {dist.get_rank()}. It has died or is frozen, unless it names a cause."
            )

    def _pause(self) -> None:
        """For a tick, which leaving cuts short."""
        if self._left.is_set():
            time.sleep(_TICK_SECONDS)
        else:
            self._left.wait(_TICK_SECONDS)

    def _status(self) -> _Status:
        frames = traceback.walk_stack(sys._current_frames()[self._watched])
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
        file, line, function = stack[0]
        # A pipeline's schedule also calls its stage's forward and backward passes.
        callers = [caller for caller, _, _ in stack if not caller.startswith(_SCHEDULES)]
        waiting = any(name.startswith(_DISTRIBUTED) for name in (file, *callers))
        place = f"{function:.40} ({os.path.basename(file):.40}:{line})"
        left = self._left.is_set()
        return _Status(_heartbeats, hash(tuple(stack)), place, waiting, left, self._failure)

    def _send(self, rank: int, value: object, seconds: float) -> None:
        message = torch.frombuffer(bytearray(json.dumps(value).encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        self._wait(dist.isend(message, rank, self._group), seconds)

    def _receive(self, rank: int, seconds: float) -> Any:
        message = torch.empty(_MESSAGE_BYTES, dtype=torch.uint8)
        self._wait(dist.irecv(message, rank, self._group), seconds)
        return json.loads(message.numpy().tobytes())

    def _wait(self, work: Any, seconds: float) -> None:
        with self._deadline:
            if self._failure is None:  # This timer needs no GIL, so it ends a process that never gives it back to us.
                faulthandler.dump_traceback_later(3 * self._timeout + _EXIT_SECONDS, file=2, exit=True)
        work.wait(timedelta(seconds=seconds))


@functools.cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _summary(error: BaseException) -> str:
    named = str(error) if isinstance(error, LitLoRAError | Interrupted) else f"{type(error).__name__}: {error}"
    return named.partition("\n")[0][:_TEXT_LENGTH] or type(error).__name__


def _describe_failure(statuses: list[_Status]) -> str:
    rank = next(rank for rank, status in enumerate(statuses) if status.failure)
    return f"Rank {rank} failed, so the run was ended. Its error: {statuses[rank].failure}"


def _describe_hang(statuses: list[_Status], timeout: float) -> str:
    staying = [rank for rank, status in enumerate(statuses) if not status.left]
    hung = [rank for rank in staying if not statuses[rank].waiting] or staying
    places = "; ".join(f"Rank {rank} hangs in {statuses[rank].place}" for rank in hung)
    return (
        f"{places:.{_TEXT_LENGTH}}. No rank has moved for {timeout:g} s, so the run was ended. "
        "If it was only slow, raise --train.hang_timeout."
    )
