"""The record of a run as it goes: its clock, its history, its log lines and the logger's rows."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from litlora.data.updates import Update, count_updates
from litlora.parallel.launch import Report
from litlora.planner.hardware import GIB
from litlora.resume.state import Row
from litlora.train.console import Position, Status
from litlora.train.health import Health
from litlora.train.loggers import RunLogger
from litlora.train.memory import peak_bytes
from litlora.train.result import Seconds, Validation
from litlora.train.timing import Stopwatch, watch_waits
from litlora.train.trainer import Trainer

_LINE_SECONDS = 1.0


class Mark(NamedTuple):
    seconds: float
    steps: int
    iterations: int
    tokens: int
    data_seconds: float
    wait_seconds: float

    def since(self, earlier: "Mark") -> "Mark":
        return Mark(*(now - then for now, then in zip(self, earlier, strict=True)))  # type: ignore[arg-type]


class Progress:
    """Losses stay on the device until a line is due, because reading one makes the host wait.

    `history` has a row per update and per validation, from step 0 even in a resumed run. The logger gets the same.
    """

    def __init__(self, trainer: Trainer, earlier: list[Row], report: Report) -> None:
        self._job, self._device, self._report = trainer.job, trainer.ranks.device, report
        self.steps = count_updates(self._job.train, self._job.options.train)
        self.history: list[Row] = []
        self.validations: list[Validation] = []
        self.health = Health(trainer.model.config.vocab_size, trainer.model.dtypes.weights == torch.float16)
        self.skipped_steps, self.save_seconds, self.succeeded = 0, 0.0, False
        self._logger = RunLogger(self._job.options, self._job.out_dir, report) if trainer.ranks.index == 0 else None
        self._add(earlier)
        last = self.updates[-1] if self.updates else {}
        counts = (int(last.get(name, 0)) for name in ("step", "iter", "tokens", "trained_tokens"))
        self.step, self.iterations, self.tokens, self.trained_tokens = counts
        self.earlier_seconds = last.get("train_seconds", 0.0)

        self.preparing, self.waiting = Stopwatch(), watch_waits(trainer.model, self._device, trainer.ranks.count)
        self._first_step, self._paused_waits = self.step + 1, 0.0
        self._unread: list[tuple[Update, Row, Tensor]] = []
        self._began = time.perf_counter() - self.earlier_seconds
        self._paused_at: float | None = None
        self._read = self._line = self._now()._replace(seconds=self.earlier_seconds)
        report(Position(self.step, self.steps))

    @property
    def seconds(self) -> float:
        """Spent on updates."""
        return (self._paused_at or time.perf_counter()) - self._began

    @property
    def wait_seconds(self) -> float:
        return self.waiting.seconds - self._paused_waits

    @property
    def updates(self) -> list[Row]:
        return [row for row in self.history if "loss" in row]

    @property
    def is_validated(self) -> bool:
        return bool(self.validations) and self.validations[-1].step == self.step

    @property
    def is_at_best(self) -> bool:
        losses = self.comparable_val_losses() if self.is_validated else {}
        return min(losses, key=losses.__getitem__, default=None) == self.step

    def comparable_val_losses(self) -> dict[int, float]:
        """By step, of the validations after an update that read the same rows as the latest."""
        alike = (found for found in self.validations if found.step and found.rows == self.validations[-1].rows)
        return {found.step: math.inf if math.isnan(found.loss) else found.loss for found in alike}

    def seconds_by_activity(self) -> Seconds:
        columns = ("data_time", "compute_time", "wait_time", "val_time")
        data, compute, waiting, validation = (sum(row.get(name, 0.0) for row in self.history) for name in columns)
        return Seconds(data, compute, waiting, validation, self.save_seconds)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if self._paused_at is not None:
            yield
            return
        self.read_losses()
        self._paused_at, waited = time.perf_counter(), self.waiting.seconds
        yield
        self._paused_waits += self.waiting.seconds - waited
        self._began, self._paused_at = self._began + time.perf_counter() - self._paused_at, None

    def record(self, update: Update, passes: int, learning_rate: float, outcome: Tensor) -> None:
        self.step, self.iterations = update.step, self.iterations + passes
        self.tokens, self.trained_tokens = self.tokens + update.tokens, self.trained_tokens + update.trained_tokens
        row = {"step": self.step, "epoch": update.epoch, "iter": self.iterations, "learning_rate": learning_rate}
        self._unread.append((update, row | {"tokens": self.tokens, "trained_tokens": self.trained_tokens}, outcome))
        if self._line_is_due():
            self.read_losses()
            self._print_line(self.history[-1])

    def record_validation(self, loss: float, rows: int, seconds: float) -> None:
        perplexity = torch.tensor(loss).exp().item()
        self._add([{"step": self.step, "val_loss": loss, "val_ppl": perplexity, "val_rows": rows, "val_time": seconds}])
        assert self._job.val is not None
        part = f" | {rows:,} of {self._job.val.row_count:,} rows" if rows < self._job.val.row_count else ""
        self._report(
            f"Validation | step {self.step} | val loss: {loss:.3f} | val ppl: {perplexity:.3f} | "
            f"val time: {seconds * 1e3:.2f} ms{part}"
        )

    def read_losses(self) -> None:
        if not self._unread:
            return
        outcomes = torch.stack([outcome for _, _, outcome in self._unread]).tolist()
        now = self._now()
        span, self._read = now.since(self._read), now
        timing = {
            "iter_time": span.seconds / span.iterations,
            "tokens_per_second": span.tokens / span.seconds,
            "data_time": span.data_seconds / span.steps,
            "compute_time": max(0.0, span.seconds - span.data_seconds - span.wait_seconds) / span.steps,
            "wait_time": span.wait_seconds / span.steps,
        }
        self._unread[-1][1]["train_seconds"] = now.seconds  # The device is known to have finished only this update.
        for (update, row, _), (loss, norm) in zip(self._unread, outcomes, strict=True):
            row |= {"loss": loss, "grad_norm": norm, **timing}
            if not math.isfinite(norm):
                rows = self._job.name_rows(update.examples)
                self._report(f"Step {update.step} changed nothing, because its gradient was not finite. It had {rows}.")
        self._add([row for _, row, _ in self._unread])
        self._unread.clear()
        self._report(Position(self.step, self.steps))

    def close(self) -> None:
        if self._logger is not None:
            self._logger.close(self.succeeded)

    def _add(self, rows: list[Row]) -> None:
        self.history += rows
        for row in rows:
            if "loss" in row:
                self.health.add(row["loss"], row["grad_norm"])
                self.skipped_steps += not math.isfinite(row["grad_norm"])
            else:
                self.validations.append(Validation(int(row["step"]), row["val_loss"], int(row["val_rows"])))
        if self._logger is not None:
            self._logger.catch_up(self.history)

    def _line_is_due(self) -> bool:
        interval = self._job.options.train.log_interval
        if self.step in (self._first_step, self.steps):
            return True
        if interval is None:
            return self.seconds - self._line.seconds >= _LINE_SECONDS
        return self.iterations // interval > self._line.iterations // interval

    def _print_line(self, row: Row) -> None:
        span, self._line = self._read.since(self._line), self._read
        val = f"{self.validations[-1].loss:.3f}" if self.validations else "n/a"
        line = Status(
            f"Epoch {row['epoch']} | iter {self.iterations} step {self.step}/{self.steps} | "
            f"loss train: {row['loss']:.3f}, val: {val} | lr {row['learning_rate']:.1e} | "
            f"iter time: {span.seconds / span.iterations * 1e3:.2f} ms | {span.tokens / span.seconds:,.0f} tok/s | "
            f"peak {peak_bytes(self._device) / GIB:.2f} GiB (step)"
        )
        self._report(line)

    def _now(self) -> Mark:
        return Mark(self.seconds, self.step, self.iterations, self.tokens, self.preparing.seconds, self.wait_seconds)
