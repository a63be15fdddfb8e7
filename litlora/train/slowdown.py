"""Noticing that a run has become slow, and saying once what changed."""

import resource
import statistics
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch._dynamo.utils import counters

from litlora.data.batches import GlobalBatch
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report
from litlora.planner.plan import Plan
from litlora.train.metrics import Metrics

_WINDOW_SECONDS = 3.0
_FIRST_WINDOWS, _REMEMBERED_WINDOWS = 3, 100
_SLOW = 0.6  # Of the usual speed
_CAUSE_FRACTION = 0.3  # The share of the lost time that a cause must account for
_SWAP_FAULTS_PER_SECOND = 100
_LONG_ROWS = 1.5  # Times the usual length


@dataclass(frozen=True)
class Reading:
    """One rank's counters: since the start, or as a difference over a window."""

    seconds: float
    steps: int
    tokens: int
    squared_lengths: int
    data_seconds: float
    wait_seconds: float
    page_faults: int  # Those that had to read from a disk
    allocator_retries: int
    compiles: int

    def __sub__(self, earlier: "Reading") -> "Reading":
        return Reading(*(now - then for now, then in zip(vars(self).values(), vars(earlier).values(), strict=True)))

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    @property
    def busy_seconds(self) -> float:
        return max(self.seconds - self.wait_seconds, 1e-9)

    @property
    def length(self) -> float:
        """The mean example length, weighted by tokens. Attention's cost per token grows with it."""
        return self.squared_lengths / self.tokens


Window = list[Reading]  # By rank


class SlowdownDetector:
    """Compares each few seconds of the run with the median of those before."""

    def __init__(self, lengths: NDArray[np.int64], ranks: Ranks, metrics: Metrics, report: Report) -> None:
        self._lengths, self._ranks, self._metrics, self._report = lengths, ranks, metrics, report
        self._squared_lengths, self._reported = 0, set[str]()
        self._plan: Plan | None = None
        self._windows: deque[Window] = deque(maxlen=_REMEMBERED_WINDOWS)
        self._last = ranks.gather(self._read())

    def record(self, global_batch: GlobalBatch) -> None:
        self._squared_lengths += int(np.square(self._lengths[global_batch.examples]).sum())

    def check(self, seconds: float, plan: Plan) -> None:
        """Every rank calls this between steps, with the same reading of the run's clock."""
        self._plan = self._plan or plan
        if seconds - self._last[0].seconds < _WINDOW_SECONDS or self._metrics.step == self._last[0].steps:
            return
        self._metrics.read_losses()  # So that the device has done what the host has counted.
        now = self._ranks.gather(self._read())
        window, self._last = [new - old for new, old in zip(now, self._last, strict=True)], now
        if self._plan != plan:  # Tightened after running out of memory, so earlier speeds don't compare.
            self._plan = plan
            self._windows.clear()
            return
        if len(self._windows) >= _FIRST_WINDOWS:
            self._compare(window, sorted(self._windows, key=lambda old: old[0].speed)[len(self._windows) // 2])
        self._windows.append(window)

    def _compare(self, window: Window, usual: Window) -> None:
        per_step = statistics.median(old[0].seconds / old[0].steps for old in self._windows)
        # A step of few tokens, like the last of an epoch, has a low speed without taking long.
        if window[0].speed > _SLOW * usual[0].speed or window[0].seconds / window[0].steps < per_step:
            return
        causes = explain(window, usual)
        if new := [text for kind, text in causes.items() if kind not in self._reported]:
            self._reported |= causes.keys()
            self._report(
                f"By step {self._metrics.step}, the speed fell from {usual[0].speed:,.0f} to "
                f"{window[0].speed:,.0f} tok/s. {' '.join(new)}"
            )

    def _read(self) -> Reading:
        metrics, device = self._metrics, self._ranks.device
        return Reading(
            seconds=metrics.seconds,
            steps=metrics.step,
            tokens=metrics.tokens,
            squared_lengths=self._squared_lengths,
            data_seconds=metrics.preparing.seconds,
            wait_seconds=metrics.wait_seconds,
            page_faults=resource.getrusage(resource.RUSAGE_SELF).ru_majflt,
            allocator_retries=_allocator_retries(device),
            compiles=counters["stats"]["unique_graphs"],
        )


def _allocator_retries(device: torch.device) -> int:
    return torch.cuda.memory_stats(device)["num_alloc_retries"] if device.type == "cuda" else 0


def explain(window: Window, usual: Window) -> dict[str, str]:
    """What differs between a slow window and a usual one, by kind."""
    now, then, causes = window[0], usual[0], {}
    scale = now.tokens / then.tokens
    enough = _CAUSE_FRACTION * (now.seconds - scale * then.seconds)
    for rank, (reading, before) in enumerate(zip(window, usual, strict=True)):
        if reading.page_faults - scale * before.page_faults > _SWAP_FAULTS_PER_SECOND * now.seconds:
            causes["swapping"] = (
                f"The machine is swapping: rank {rank} waited for the disk {reading.page_faults:,} times. "
                "Close other programs, or resume with a lower --memory_limit."
            )
        if reading.allocator_retries:
            causes["retries"] = (
                f"The GPU of rank {rank} is so full that the allocator had to empty its cache and retry "
                f"({reading.allocator_retries:,} times). Resume with a lower --memory_limit."
            )
        if reading.compiles:
            causes["compiles"] = f"Rank {rank} recompiled the model. If that goes on, resume with --compile false."
    if now.length > _LONG_ROWS * then.length:
        causes["long rows"] = (
            f"These rows are long ({now.length:,.0f} tokens against the usual {then.length:,.0f}), and attention "
            "costs more per token in a long one. --train.max_seq_length bounds them."
        )
    if now.data_seconds - scale * then.data_seconds > enough:
        causes["data"] = (
            f"Preparing batches took {now.data_seconds / now.seconds:.0%} of the time. The tokens are read from the "
            "temporary folder, so point TMPDIR at a fast disk."
        )
    # A pipeline's stages wait unequally by design, and all the longer if all of them compute more slowly.
    pairs = list(zip(window, usual, strict=True))
    pace = max(scale, min(reading.busy_seconds / before.busy_seconds for reading, before in pairs))
    waits = [reading.wait_seconds - pace * before.wait_seconds for reading, before in pairs]
    if causes:
        return causes
    if max(waits) - min(waits) > enough:
        slowest = waits.index(min(waits))
        share = max(reading.wait_seconds for reading in window) / now.seconds
        advice = "Check its device for heat and for other programs."
        return {f"rank {slowest}": f"Rank {slowest} is slow: others waited for it {share:.0%} of the time. {advice}"}
    if min(waits) > enough:
        return {"link": "All ranks wait longer for their collectives. Check the link between them for other traffic."}
    return {
        "compute": "Computing itself got slower, with no swapping, allocator retries, recompiles or long rows. "
        "Check for other programs on the device, and for throttling by heat or by a power limit."
    }
