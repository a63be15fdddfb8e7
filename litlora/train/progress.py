"""The record of a run as it goes: its clock, its log lines and the logger's rows."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.fabric.loggers import CSVLogger
from torch import Tensor

from litlora.data.updates import Update, count_updates
from litlora.parallel.launch import Report
from litlora.parallel.ranks import Ranks
from litlora.planner.hardware import GIB
from litlora.train.console import Position
from litlora.train.job import Job
from litlora.train.memory import peak_bytes
from litlora.train.result import Validation

_LINE_SECONDS = 1.0


class Progress:
    """Losses stay on the device until a line is due, because reading one makes the host wait."""

    def __init__(self, job: Job, ranks: Ranks, report: Report) -> None:
        self.steps = count_updates(job.train, job.options.train)
        self.step = self.iterations = self.tokens = self.trained_tokens = self.skipped_steps = 0
        self.train_loss: list[float] = []
        self.validations: list[Validation] = []
        self._ranks, self._report, self._log_interval = ranks, report, job.options.train.log_interval
        self._logger = CSVLogger(job.out_dir / "logs", name="csv") if ranks.index == 0 else None
        self._unread: list[tuple[dict[str, float], Tensor]] = []
        self._read = (0.0, 0, 0)  # Seconds, iterations and tokens when losses were last read
        self._line = (0.0, 0, 0)  # And at the last line
        self._began = time.perf_counter()
        report(Position(0, self.steps))

    @property
    def seconds(self) -> float:
        """Spent on updates."""
        return time.perf_counter() - self._began

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.read_losses()
        seconds = self.seconds
        yield
        self._began = time.perf_counter() - seconds

    def record(self, update: Update, passes: int, learning_rate: float, outcome: Tensor) -> None:
        self.step, self.iterations = update.step, self.iterations + passes
        self.tokens, self.trained_tokens = self.tokens + update.tokens, self.trained_tokens + update.trained_tokens
        row = {"step": self.step, "epoch": update.epoch, "iter": self.iterations, "tokens": self.tokens}
        self._unread.append(({**row, "learning_rate": learning_rate}, outcome))
        if self._line_is_due():
            self.read_losses()
            self._print_line(update.epoch, learning_rate)

    def record_validation(self, loss: float, seconds: float) -> None:
        self.validations.append(Validation(self.step, loss))
        perplexity = torch.tensor(loss).exp().item()
        self._log({"step": self.step, "val_loss": loss, "val_ppl": perplexity})
        self._report(
            f"Validation | step {self.step} | val loss: {loss:.3f} | val ppl: {perplexity:.3f} | "
            f"val time: {seconds * 1e3:.2f} ms"
        )

    def read_losses(self) -> None:
        if not self._unread:
            return
        outcomes = torch.stack([outcome for _, outcome in self._unread]).tolist()
        self._read, (iteration_time, speed) = self._now(), self._rates_since(self._read)
        timing = {"iter_time": iteration_time, "tokens_per_second": speed}
        self._unread[-1][0]["train_seconds"] = self._read[0]  # The device is known to have finished only this update.
        for (row, _), (loss, norm) in zip(self._unread, outcomes, strict=True):
            self.train_loss.append(loss)
            self._log({**row, "loss": loss, "grad_norm": norm, **timing})
            if not math.isfinite(norm):
                self.skipped_steps += 1
                self._report(f"Step {row['step']} changed nothing, because its gradient was not finite.")
        self._unread.clear()
        if self._logger is not None:
            self._logger.save()
        self._report(Position(self.step, self.steps))

    def close(self) -> None:
        if self._logger is not None:
            self._logger.finalize("success")

    def _line_is_due(self) -> bool:
        seconds, iterations, _ = self._line
        if self.step in (1, self.steps):
            return True
        if self._log_interval is None:
            return self.seconds - seconds >= _LINE_SECONDS
        return self.iterations // self._log_interval > iterations // self._log_interval

    def _print_line(self, epoch: int, learning_rate: float) -> None:
        self._line, (iteration_time, speed) = self._now(), self._rates_since(self._line)
        val = f"{self.validations[-1].loss:.3f}" if self.validations else "n/a"
        self._report(
            f"Epoch {epoch} | iter {self.iterations} step {self.step}/{self.steps} | "
            f"loss train: {self.train_loss[-1]:.3f}, val: {val} | lr {learning_rate:.1e} | "
            f"iter time: {iteration_time * 1e3:.2f} ms | {speed:,.0f} tok/s | "
            f"peak {peak_bytes(self._ranks.device) / GIB:.2f} GiB (step)"
        )

    def _now(self) -> tuple[float, int, int]:
        return self.seconds, self.iterations, self.tokens

    def _rates_since(self, then: tuple[float, int, int]) -> tuple[float, float]:
        seconds, iterations, tokens = (now - before for now, before in zip(self._now(), then, strict=True))
        return seconds / iterations, tokens / seconds

    def _log(self, row: dict[str, float]) -> None:
        if self._logger is not None:
            self._logger.log_metrics({**row}, step=int(row["step"]))
