"""A run's metrics: its clocks, its history, its log lines and the rows that loggers get."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

from litlora.data.batches import GlobalBatch
from litlora.model.gpt import GPT
from litlora.objectives import Objective
from litlora.parallel.fabric import all_gather, reduce_scatter
from litlora.parallel.launch import Report
from litlora.planner.hardware import GIB
from litlora.report.console import Position, Status
from litlora.runs.state import MetricsRow
from litlora.train.divergence import DivergenceDetector
from litlora.train.memory import peak_bytes
from litlora.train.result import Seconds, Validation

_LINE_SECONDS = 1.0
_VALIDATED = "val_"  # Before each figure of a validation
_SCORE = "metric_"  # And then before the name of a user's score, so that it can't replace another figure
# A row's own figures. The others are the objective's metrics.
OF_A_STEP = (
    *("step", "epoch", "iter", "learning_rate", "tokens", "trained_tokens", "loss", "grad_norm", "train_seconds"),
    *("iter_time", "tokens_per_second", "data_time", "compute_time", "wait_time"),
)
OF_A_VALIDATION = ("loss", "ppl", "rows", "time")
_PRINTED = 2  # Of the objective's metrics, the first


class Stopwatch:
    """Adds up the time spent inside its context, on the host. Contexts may nest."""

    def __init__(self) -> None:
        self._seconds, self._depth = 0.0, 0

    def __enter__(self) -> None:
        self._seconds -= 0 if self._depth else time.perf_counter()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        self._seconds += 0 if self._depth else time.perf_counter()

    @property
    def seconds(self) -> float:
        return self._seconds


class CudaStopwatch(Stopwatch):
    """The same on the GPU's own timeline, which the host runs ahead of. It can't nest, and makes nothing wait."""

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


class _TimedCollective:
    """Stands in for one of FSDP's collectives. Over gloo, it returns when all ranks have taken part."""

    def __init__(self, collective: Callable[..., Any], stopwatch: Stopwatch) -> None:
        self._collective, self._stopwatch = collective, stopwatch

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **settings: Any) -> Any:
        with self._stopwatch:
            return self._collective(output_tensor, input_tensor, **settings)


class _NullStopwatch(Stopwatch):
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


def collective_stopwatch(model: GPT, device: torch.device, ranks: int) -> Stopwatch:
    """A stopwatch for the loop's collectives, which also runs while a block waits for sharded weights."""
    stopwatch = _NullStopwatch() if ranks == 1 else CudaStopwatch() if device.type == "cuda" else Stopwatch()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # These run before and after FSDP's own hook, in which a GPU waits for an all-gather on another stream.
            module.register_forward_pre_hook(lambda *_: stopwatch.__enter__(), prepend=True)
            module.register_forward_pre_hook(lambda *_: stopwatch.__exit__())
            if device.type == "cpu":
                module.set_custom_all_gather(_TimedCollective(all_gather, stopwatch))  # type: ignore[arg-type]
                module.set_custom_reduce_scatter(_TimedCollective(reduce_scatter, stopwatch))  # type: ignore[arg-type]
    return stopwatch


class Snapshot(NamedTuple):
    """The counters at one moment, or their difference between two."""

    seconds: float
    steps: int
    micro_batches: int
    tokens: int
    data_seconds: float
    wait_seconds: float

    def since(self, earlier: "Snapshot") -> "Snapshot":
        return Snapshot(*(now - then for now, then in zip(self, earlier, strict=True)))  # type: ignore[arg-type]


class Metrics:
    """Losses stay on the device until a log line is due, because reading one makes the host wait.

    `history` has a row for each step and each validation, from step 0 even in a resumed run. Loggers get the same rows.
    """

    def __init__(
        self,
        fabric: Fabric,
        objective: Objective,
        steps: int,
        log_interval: int | None,
        history: list[MetricsRow],  # Up to the checkpoint that the run resumes from
        waiting: Stopwatch,
        divergence: DivergenceDetector,
        name_rows: Callable[[Sequence[int]], str],
        report: Report,
    ) -> None:
        self._fabric, self._log_interval, self._name_rows, self._report = fabric, log_interval, name_rows, report
        self.steps, self.divergence, self._objective = steps, divergence, objective
        self.history: list[MetricsRow] = []
        self.validations: list[Validation] = []
        self.skipped_steps, self.save_seconds = 0, 0.0
        self._add(history)
        last = self.step_rows[-1] if self.step_rows else {}
        counts = (int(last.get(name, 0)) for name in ("step", "iter", "tokens", "trained_tokens"))
        self.step, self.micro_batches, self.tokens, self.trained_tokens = counts
        self.resumed_step, self.resumed_seconds = self.step, last.get("train_seconds", 0.0)

        self.preparing, self.waiting = Stopwatch(), waiting  # Time spent packing batches, and in collectives
        self._paused_waits = 0.0
        self._unread: list[tuple[GlobalBatch, MetricsRow, Tensor]] = []
        self._began = time.perf_counter() - self.resumed_seconds
        self._paused_at: float | None = None
        start = self._now()._replace(seconds=self.resumed_seconds)
        self._at_last_read = self._at_last_line = self._after_first_step = start
        report(Position(self.step, self.steps))

    @property
    def seconds(self) -> float:
        """Spent on training steps."""
        return (self._paused_at or time.perf_counter()) - self._began

    @property
    def wait_seconds(self) -> float:
        return self.waiting.seconds - self._paused_waits

    @property
    def step_rows(self) -> list[MetricsRow]:
        return [row for row in self.history if "loss" in row]

    @property
    def is_validated(self) -> bool:
        return bool(self.validations) and self.validations[-1].step == self.step

    @property
    def is_at_best(self) -> bool:
        losses = self.comparable_val_losses() if self.is_validated else {}
        return min(losses, key=losses.__getitem__, default=None) == self.step

    def comparable_val_losses(self) -> dict[int, float]:
        """By step, of the validations after step 0 that read the same rows as the latest. The lowest is the best."""
        alike = (found for found in self.validations if found.step and found.rows == self.validations[-1].rows)
        return {found.step: self._objective.badness(found.metrics | {"loss": found.loss}) for found in alike}

    def step_metrics(self) -> dict[str, list[float]]:
        """The objective's, for every step."""
        rows = self.step_rows
        names = dict.fromkeys(name for row in rows for name in row if name not in OF_A_STEP)
        return {name: [row.get(name, math.nan) for row in rows] for name in names}

    def seconds_by_activity(self) -> Seconds:
        columns = ("data_time", "compute_time", "wait_time", "val_time")
        data, compute, waiting, validation = (sum(row.get(name, 0.0) for row in self.history) for name in columns)
        return Seconds(data, compute, waiting, validation, self.save_seconds)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the training clock, as for a validation or a save."""
        if self._paused_at is not None:
            yield
            return
        self.read_losses()
        self._paused_at, waited = time.perf_counter(), self.waiting.seconds
        yield
        self._paused_waits += self.waiting.seconds - waited
        self._began, self._paused_at = self._began + time.perf_counter() - self._paused_at, None

    def log_step(self, global_batch: GlobalBatch, micro_batches: int, lr: float, norm_and_sums: Tensor) -> None:
        self.step, self.micro_batches = global_batch.step, self.micro_batches + micro_batches
        self.tokens += global_batch.tokens
        self.trained_tokens += global_batch.trained_tokens
        row = {"step": self.step, "epoch": global_batch.epoch, "iter": self.micro_batches, "learning_rate": lr}
        row |= {"tokens": self.tokens, "trained_tokens": self.trained_tokens}
        self._unread.append((global_batch, row | dict(global_batch.figures), norm_and_sums))
        if self._line_is_due():
            self.read_losses()
            self._print_line(self.history[-1])

    def log_validation(
        self, figures: dict[str, float], rows: int, all_rows: int, seconds: float, scores: dict[str, float]
    ) -> None:
        """`figures` are the objective's loss and metrics, and `scores` the user's."""
        shown = _first_metrics(figures)
        if self._objective.is_supervised:
            shown["perplexity"] = figures["ppl"] = torch.tensor(figures["loss"]).exp().item()
        row = {_VALIDATED + name: value for name, value in (figures | {"rows": rows, "time": seconds}).items()}
        row = {"step": self.step} | row
        self._add([row | {_VALIDATED + _SCORE + name: score for name, score in scores.items()}])
        part = f" | {rows:,} of {all_rows:,} rows" if rows < all_rows else ""
        scored = "".join(f" | {name} {score:.4g}" for name, score in (*shown.items(), *scores.items()))
        self._report(
            f"Validation | step {self.step} | val loss {figures['loss']:.3f}{scored} | {_duration(seconds)}{part}"
        )

    def read_losses(self) -> None:
        """Fetch the pending steps' losses from the device, which waits for it, and add them to the history."""
        if not self._unread:
            return
        outcomes = torch.stack([outcome for _, _, outcome in self._unread]).tolist()
        now = self._now()
        span, self._at_last_read = now.since(self._at_last_read), now
        timing = {
            "iter_time": span.seconds / max(span.micro_batches, 1),
            "tokens_per_second": span.tokens / span.seconds,
            "data_time": span.data_seconds / span.steps,
            "compute_time": max(0.0, span.seconds - span.data_seconds - span.wait_seconds) / span.steps,
            "wait_time": span.wait_seconds / span.steps,
        }
        self._unread[-1][1]["train_seconds"] = now.seconds  # The device is known to have finished only this step.
        for (global_batch, row, _), (norm, *sums) in zip(self._unread, outcomes, strict=True):
            row |= {**self._objective.means(sums, self._objective.count(global_batch)), "grad_norm": norm, **timing}
            if not math.isfinite(norm):
                rows = self._name_rows(global_batch.examples)
                self._report(f"Step {row['step']} was skipped, because its gradient was not finite. It had {rows}.")
        self._add([row for _, row, _ in self._unread])
        self._unread.clear()
        self._report(Position(self.step, self.steps))

    def _add(self, rows: list[MetricsRow]) -> None:
        self.history += rows
        for row in rows:
            self._fabric.log_dict(row, step=int(row["step"]))
            if "loss" in row:
                self.divergence.add(row.get(self._objective.cross_entropy or "", math.nan), row["grad_norm"])
                self.skipped_steps += not math.isfinite(row["grad_norm"])
            else:
                named = {name.removeprefix(_VALIDATED): value for name, value in row.items() if name != "step"}
                scores = {
                    name.removeprefix(_SCORE): value for name, value in named.items() if name not in OF_A_VALIDATION
                }
                self.validations.append(Validation(int(row["step"]), row["val_loss"], int(row["val_rows"]), scores))
        for logger in self._fabric.loggers:
            logger.save()

    def _line_is_due(self) -> bool:
        if self.step in (self.resumed_step + 1, self.steps):
            return True
        if self._log_interval is None:
            return self.seconds - self._at_last_line.seconds >= _LINE_SECONDS
        return self.micro_batches // self._log_interval > self._at_last_line.micro_batches // self._log_interval

    def _print_line(self, row: MetricsRow) -> None:
        span, self._at_last_line = self._at_last_read.since(self._at_last_line), self._at_last_read
        so_far = self._at_last_read.since(self._after_first_step)
        if self.step == self.resumed_step + 1:  # The first step may compile, so later estimates leave it out.
            self._after_first_step = self._at_last_read
        left = (self.steps - self.step) * so_far.seconds / so_far.steps
        parts = [
            f"step {self.step}/{self.steps}",
            f"loss {row['loss']:.3f}",
            *(f"{name} {value:.3g}" for name, value in _first_metrics(row).items()),
            f"lr {row['learning_rate']:.1e}",
            f"{_duration(span.seconds / span.steps)}/step",
            f"{span.tokens / span.seconds:,.0f} tok/s",
            f"peak {peak_bytes(self._fabric.device) / GIB:.2f} GiB",
            f"{tqdm.format_interval(left)} left",
        ]
        self._report(Status(" | ".join(parts)))

    def _now(self) -> Snapshot:
        return Snapshot(
            self.seconds, self.step, self.micro_batches, self.tokens, self.preparing.seconds, self.wait_seconds
        )


def _first_metrics(figures: MetricsRow) -> dict[str, float]:
    return dict([(name, value) for name, value in figures.items() if name not in OF_A_STEP][:_PRINTED])


def _duration(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.999 else f"{seconds:.2f} s"
