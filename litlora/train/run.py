"""A run from start to end: launching its ranks, what each rank does around the loop, and each way that it can end."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import torch

from litlora.data.batches import count_steps
from litlora.errors import Interrupted, OptionError, TrainingError
from litlora.options.parser import command_line
from litlora.parallel.devices import release_memory
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report, StopRequest, launch
from litlora.parallel.watchdog import Watchdog
from litlora.report.page import Page, render_page
from litlora.runs import atomic
from litlora.runs.folder import FINAL, LOGS, SAMPLES_FILE, SUMMARY_FILE, step_folder
from litlora.runs.foreign import report_path
from litlora.runs.state import MetricsRow, State, best_step, newest_state
from litlora.train import memory
from litlora.train.auto_rate import describe_optimizer
from litlora.train.batch_source import BatchSource
from litlora.train.callbacks import Callbacks, UserFunctionFailed
from litlora.train.checkpointer import Checkpointer, cannot_write, restore, write_model_files
from litlora.train.divergence import Diverged, DivergenceDetector, explain_divergence
from litlora.train.job import Job, Split
from litlora.train.loggers import RunLogger
from litlora.train.loop import fit
from litlora.train.metrics import Metrics, collective_stopwatch
from litlora.train.out_of_memory import OutOfMemory, out_of_memory_cause
from litlora.train.result import Ending, Result
from litlora.train.rollouts import Rollouts
from litlora.train.setup import set_up
from litlora.train.trainer import Trainer
from litlora.train.validation import Samples, Validator

_MAX_RESTARTS = 3
_TO_CONTINUE = "To continue, run it again with --resume true (in Python, resume=True)."
# A resumed run may change these and `eval.*`, but ranks that differ in them would wait for each other for good.
_SHAPE_THE_COLLECTIVES = (
    *("precision", "wrap_policy", "optimize", "grad_checkpoint", "compile", "cuda_graphs"),
    *("train.micro_batch_size", "train.max_time", "train.save_interval"),
)

Work = Callable[[Job, Ranks, Report], Result]  # What the ranks do once they agree: one run, or a sweep


def _train(job: Job, ranks: Ranks, report: Report) -> Result:
    report(describe_optimizer(job.options, is_auto=bool(job.identity.chosen)))
    with contextlib.ExitStack() as stack:
        return Run(job, set_up(job, ranks, report), stack, report).train()


def run_job(job: Job, report: Report, work: Work = _train) -> Result:
    """Runs in the caller's process. Unless a launcher owns the ranks, running out of memory restarts them."""
    if job.early_outcome is not None and not job.devices.launcher:
        return job.return_early()
    try:
        return _launch(job, report, work) if job.devices.launcher else _launch_with_restarts(job, report, work)
    except TrainingError as error:
        if not isinstance(error, Diverged) and (state := newest_state(job.out_dir)[0]):
            gap = "\n\n" if "\n" in str(error) else " "
            error.args = (f"{error}{gap}To continue from {state.folder}, run it again with --resume true.",)
        raise


def _launch_with_restarts(job: Job, report: Report, work: Work) -> Result:
    failure = None
    while True:
        try:
            return _launch(job, report, work)
        except OptionError:
            if failure is None:
                raise
            raise failure from None  # No tighter plan exists. The real problem is memory, not an option.
        except OutOfMemory as error:
            if job.restarts == _MAX_RESTARTS:
                raise
            failure = OutOfMemory(*error.args)  # Without the traceback, which holds the model.
        job = replace(job, state=newest_state(job.out_dir)[0], restarts=job.restarts + 1)
        start = job.state.folder if job.state else "the first step"
        report(f"{str(failure).partition('.')[0]}, so the run starts again from {start} with a tighter plan.")


def _launch(job: Job, report: Report, work: Work) -> Result:
    if job.devices.count > 1 and not job.devices.launcher:
        release_memory()
        return launch(functools.partial(run, work=work), job, job.devices.count, job.devices.type, report)
    try:
        return run(job, report, work)
    finally:
        release_memory()


def run(job: Job, report: Report, work: Work = _train) -> Result:
    """What each rank runs: set-up, then the loop."""
    ranks = Ranks(job.devices)
    job = _agree_on_job(job, ranks)
    if job.early_outcome is not None:
        return job.return_early()
    if job.state is not None:
        identity, options = job.identity.continuing(job.state.identity, job.options)
        job = replace(job, identity=identity, options=options)
    say = report if ranks.index == 0 else lambda event: None
    try:
        with (
            Watchdog(ranks.count, job.options.train.hang_timeout, report),
            memory.configure_allocator(job.options.memory_limit, ranks.device, say),
        ):
            return work(job, ranks, say)
    except (RuntimeError, MemoryError) as error:
        if not (cause := out_of_memory_cause(error)):
            raise
    # Raised out here, so that no traceback keeps the model's memory in a notebook.
    raise OutOfMemory.of(ranks.index, cause)


def _agree_on_job(job: Job, ranks: Ranks) -> Job:
    """Under a launcher each rank has read its own machine's files, and only rank 0 has looked into out_dir."""
    outside = ranks.gather(job.identity.outside)[0]
    if job.prepare_again and outside and outside != job.identity.outside:  # Rank 0 has another date or template.
        job = job.prepare_again(outside)
    first, *others = ranks.gather(job.identity)
    for rank, identity in enumerate(others, start=1):
        differences = identity.differences(first) or [
            f"{name} is {value} there and {first.options[name]} on rank 0"
            for name, value in identity.options.items()
            if (name in _SHAPE_THE_COLLECTIVES or name.startswith("eval.")) and value != first.options[name]
        ]
        if differences:
            raise OptionError(
                f"Rank {rank} was given a different run from rank 0's: {'; '.join(differences)}. "
                "Give every machine the same command, model and data."
            )
    out_dir, state, early_outcome = ranks.gather((job.out_dir, job.state, job.early_outcome))[0]
    return replace(job, out_dir=out_dir, state=state, early_outcome=early_outcome)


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
        self._report(
            f"Stopping early {where}: no better loss in {job.options.eval.patience} validations (--eval.patience).\n"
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
