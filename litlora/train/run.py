"""What each rank does around the loop, and each way that a run can end."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import torch

from litlora.data.batches import count_steps
from litlora.errors import Interrupted
from litlora.options.parser import command_line
from litlora.parallel.launch import Report, StopRequest
from litlora.report.page import Page, render_page
from litlora.runs import atomic
from litlora.runs.folder import FINAL, LOGS, SAMPLES_FILE, SUMMARY_FILE, step_folder
from litlora.runs.foreign import report_path
from litlora.runs.state import MetricsRow, State, best_step
from litlora.train import memory
from litlora.train.batch_source import BatchSource
from litlora.train.callbacks import Callbacks, UserFunctionFailed
from litlora.train.checkpointer import Checkpointer, cannot_write, restore, write_model_files
from litlora.train.divergence import Diverged, DivergenceDetector, explain_divergence
from litlora.train.job import Job, Split
from litlora.train.loggers import RunLogger
from litlora.train.loop import fit
from litlora.train.metrics import Metrics, collective_stopwatch
from litlora.train.result import Ending, Result
from litlora.train.rollouts import Rollouts
from litlora.train.trainer import Trainer
from litlora.train.validation import Samples, Validator

_TO_CONTINUE = "To continue, run it again with --resume true (in Python, resume=True)."


class Run:
    """What the loop needs beside the model, and what follows the loop. Every rank makes the same calls."""

    def __init__(self, job: Job, trainer: Trainer, stack: contextlib.ExitStack, report: Report) -> None:
        options, ranks, model = job.options, trainer.ranks, trainer.model
        self._job, self._trainer, self._ranks, self._report = job, trainer, ranks, report
        history = restore(job.state, trainer.optimizer, ranks) if job.state else []
        self._stop = stack.enter_context(StopRequest())

        self._logger = stack.enter_context(contextlib.closing(RunLogger(options, job.out_dir / LOGS, report)))
        if ranks.index == 0:
            ranks.fabric.loggers.append(self._logger)
            stack.callback(ranks.fabric.loggers.remove, self._logger)
        self._metrics = metrics = self._new_metrics(history)
        write_model = functools.partial(write_model_files, model, job.checkpoint, job.tokenizer, options)
        identity = job.identity.with_precision(trainer.plan.precision)
        checkpointer = Checkpointer(
            job.out_dir, options, identity, trainer.optimizer, write_model, ranks, metrics, report
        )
        self._checkpointer = stack.enter_context(contextlib.closing(checkpointer))

        generate = functools.partial(trainer.generate, report=report)
        samples_file = job.out_dir / SAMPLES_FILE
        self._samples = Samples(job.inputs, job.tokenizer, generate, samples_file, ranks, report)
        self._callbacks = Callbacks(job.has_callbacks, job.has_metrics, metrics, ranks, report)
        held_out = None if job.val is None else self._new_source("val", recurs=True)
        self._validator = Validator(trainer, held_out, self._samples, self._callbacks, metrics, self._stop, report)
        epoch = math.ceil(job.train.epoch_rows / options.train.global_batch_size)
        self._source = self._new_source("train", recurs=metrics.steps > epoch or bool(len(job.train.mix)))

    def _new_source(self, split: Split, recurs: bool) -> BatchSource:
        job, trainer = self._job, self._trainer
        sample = Rollouts(job, split, trainer, self._callbacks.reward, self._report) if job.inputs.generations else None
        return BatchSource(trainer, getattr(job, split), recurs, sample)

    def _new_metrics(self, history: list[MetricsRow]) -> Metrics:
        job, model, ranks = self._job, self._trainer.model, self._ranks
        return Metrics(
            ranks.fabric,
            self._trainer.objective,
            steps=count_steps(job.train, job.options.train),
            log_interval=job.options.train.log_interval,
            history=history,
            waiting=collective_stopwatch(model, ranks.device, ranks.count),
            divergence=DivergenceDetector(model.config.vocab_size, model.dtypes.weights == torch.float16),
            name_rows=job.name_rows,
            report=self._report,
        )

    def train(self) -> Result:
        with self._saved_if_a_function_fails():
            return self._train()

    @contextlib.contextmanager
    def _saved_if_a_function_fails(self) -> Iterator[None]:
        try:
            yield
        except UserFunctionFailed:
            self._save_and_wait()
            self._ranks.barrier()  # The first rank to raise ends the others.
            raise

    def train_until(self, step: int, rows: int) -> float:
        """A part of the run, for a sweep. It leaves a checkpoint, and returns its badness on that many validation rows.

        If the run has diverged, that is infinite and nothing is saved.
        """
        with self._saved_if_a_function_fails():
            ending = self._fit(step)
        with self._metrics.paused():
            if ending == "signal" or (figures := self._validator.figures(rows)) is None:
                self._interrupt()
            loss = self._trainer.objective.badness(figures)
            if self._metrics.divergence.found or not math.isfinite(loss):
                return math.inf
            if step == self._metrics.steps and self._metrics.divergence.found_at_the_end():
                return math.inf
            self._save_and_wait()
        return loss

    def _fit(self, until: int | None = None) -> Ending:
        with self._metrics.paused():
            if self._metrics.step:
                self._samples.load_before()
            elif not self._job.restarts:  # After a restart, memory is known to be short.
                self._samples.answer_before()
        helpers = self._source, self._metrics, self._validator, self._checkpointer, self._callbacks
        return fit(self._trainer, *helpers, self._stop, self._report, until)

    def _train(self) -> Result:
        metrics, ending = self._metrics, self._fit()
        with metrics.paused():
            self._raise_if_failed(ending)
            adapter_step = self._stop_early(ending) if ending != "complete" else metrics.step
            self._checkpointer.save_final()  # Before validating, so that a kill there leaves the result.
            val_loss = self._validator.run(final=True) if self._job.options.eval.final_validation else None
            if val_loss is None and self._signal():
                self._interrupt()
        result = self._result(ending, adapter_step, val_loss)
        if not self._signal() and not self._job.restarts:
            self._samples.answer_after()
        if self._ranks.index == 0:
            self._write_report(result)  # Before summary.json, which marks the run as finished.
            try:
                result.save()
            except OSError as error:
                raise cannot_write(self._job.out_dir / SUMMARY_FILE, error) from None
        self._logger.succeeded = True
        self._report(result.closing_lines())
        self._ranks.barrier()  # A rank that left now with a signal would have rank 0 killed while it writes.
        return result

    def _signal(self) -> int:
        return max(self._ranks.gather(self._stop.signal))

    def _raise_if_failed(self, ending: Ending) -> None:
        if ending == "signal":
            self._interrupt()
        detector, job = self._metrics.divergence, self._job
        divergence = detector.found_at_the_end() if ending == "complete" else detector.found
        if divergence:
            self._checkpointer.wait()
            self._report_unfinished("diverged")
            precision, measure = self._trainer.plan.precision, self._trainer.cross_entropy
            message = explain_divergence(divergence, job.inputs, precision, measure, job.name_rows, job.out_dir)
            raise Diverged(self._ranks.gather(message)[0])

    def _save_and_wait(self) -> None:
        self._checkpointer.save()
        self._checkpointer.wait()

    def _interrupt(self) -> NoReturn:
        self._save_and_wait()
        self._report_unfinished("signal")
        step, steps = self._metrics.step, self._metrics.steps
        saved = (
            f"after step {step} of {steps}, which is saved in {step_folder(self._job.out_dir, step)}. {_TO_CONTINUE}"
        )
        raise Interrupted(f"Interrupted {saved if step else 'before the first step.'}", self._signal())

    def _stop_early(self, ending: Ending) -> int:
        """After `eval.patience`, `train.max_time` or a callback. Returns the step whose weights are the result."""
        job, metrics, best = self._job, self._metrics, None
        self._save_and_wait()
        where = f"after step {metrics.step} of {metrics.steps}"
        if ending == "callback":
            self._report(f"Stopping {where}: a callback asked for it.\n{_TO_CONTINUE}")
            return metrics.step
        if ending == "max_time":
            self._report(
                f"Stopping {where}: train.max_time ({job.options.train.max_time:g} s) is reached.\n{_TO_CONTINUE}"
            )
            return metrics.step
        if self._ranks.index == 0:
            step = best_step(job.out_dir, metrics.comparable_val_losses()) or metrics.step
            best = State.open(step_folder(job.out_dir, step))
        best = self._ranks.gather(best)[0]
        assert best is not None
        restore(best, self._trainer.optimizer, self._ranks)
        figure = "reward" if job.inputs.generations else "loss"
        self._report(
            f"Stopping early {where}: no better {figure} in {job.options.eval.patience} validations "
            "(--eval.patience).\n"
            f"The result has the weights of step {best.step}, which was the best."
        )
        return best.step

    def _report_unfinished(self, ending: Ending) -> None:
        if self._metrics.step:
            result = self._result(ending, self._metrics.step, None)
            if self._ranks.index == 0:
                self._write_report(result)
            self._ranks.barrier()  # The first rank to raise ends the others.

    def _result(self, ending: Ending, adapter_step: int, val_loss: float | None) -> Result:
        ranks, metrics, rows = self._ranks, self._metrics, self._metrics.step_rows
        return Result(
            out_dir=self._job.out_dir,
            adapter_dir=self._job.out_dir / FINAL,
            steps=metrics.step,
            ending=ending,
            adapter_step=adapter_step,
            skipped_steps=metrics.skipped_steps,
            train_loss=[row["loss"] for row in rows],
            val_loss=val_loss,
            validations=metrics.validations,
            tokens=metrics.tokens,
            trained_tokens=metrics.trained_tokens,
            train_seconds=rows[-1]["train_seconds"],
            tokens_per_second=metrics.tokens / rows[-1]["train_seconds"],
            seconds=metrics.seconds_by_activity(),
            plan=self._trainer.plan,
            ranks=ranks.gather(memory.measure(self._trainer.model, ranks.device, ranks.index)),
            train_reward=[row["reward"] for row in rows if self._job.inputs.generations],
            train_metrics=metrics.step_metrics(),
        )

    def _write_report(self, result: Result) -> None:
        job, rows, path = self._job, self._metrics.step_rows, report_path(self._job.out_dir)
        try:
            splits = {"training": job.train, "validation": job.val}
            page = Page(
                name=f"{Path(job.options.checkpoint_dir).name} on {_data_name(job.options.data.path)}",
                model=job.options.checkpoint_dir,
                command=command_line(job.options),
                learning_rates=[row["learning_rate"] for row in rows],
                speeds=[row["tokens_per_second"] for row in rows],
                lengths={name: examples.lengths for name, examples in splits.items() if examples is not None},
                samples=self._samples.items,
                sample_source=self._samples.source,
            )
            atomic.write_text(path, render_page(asdict(result), page))
        except Exception as error:  # Whatever it is, the run's result matters more.
            self._report(f"Could not write {path} ({type(error).__name__}: {error}). The run is not affected.")
        else:
            self._report(f"The report is in {path}")


def _data_name(paths: str | list[str] | None) -> str:
    first, *others = [paths] if isinstance(paths, str) else paths or ["the demo set"]
    return Path(first).name + f" and {len(others)} more" * bool(others)
