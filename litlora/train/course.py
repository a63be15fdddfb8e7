"""The course of a run on a loaded model: taking up its state, the loop, and each way in which that can end."""

import contextlib
from typing import NoReturn

from litlora.errors import Interrupted
from litlora.parallel.launch import Report
from litlora.parallel.signals import StopRequest
from litlora.resume.state import State, best_step, step_folder
from litlora.train import memory
from litlora.train.diagnosis import diagnose
from litlora.train.loop import fit
from litlora.train.progress import Progress
from litlora.train.reporting import write_report
from litlora.train.restoring import restore
from litlora.train.result import Ending, Result
from litlora.train.samples import Samples
from litlora.train.saving import Saver
from litlora.train.trainer import Trainer
from litlora.train.validation import Validator
from litlora.train.writer import cannot_write

_TO_CONTINUE = "To continue, run it again with --resume true (in Python, resume=True)."


def train(trainer: Trainer, report: Report) -> Result:
    job = trainer.job
    history = restore(trainer, job.state) if job.state else []
    with (
        StopRequest() as stop,
        contextlib.closing(Progress(trainer, history, report)) as progress,
        contextlib.closing(Saver(trainer, progress, report)) as saver,
    ):
        validator = Validator(trainer, progress, stop, report)
        with progress.paused():
            samples = Samples(trainer, progress.steps, report)
            if progress.step:
                samples.recall_before()
            else:
                samples.answer_before()
        ending = fit(trainer, progress, validator, saver, stop, report)
        with progress.paused():
            if ending == "signal":
                _interrupt(trainer, progress, saver, stop, samples, report)
            health = progress.health
            if fault := health.fault_at_the_end() if ending == "complete" else health.fault:
                saver.wait()
                _report_unfinished(trainer, progress, "fault", samples, report)
                raise diagnose(trainer, fault)
            if ending != "complete":
                saver.checkpoint()
                saver.wait()
            adapter_step = _return_to_best(trainer, progress, report) if ending == "early" else progress.step
            if ending == "max_time":
                report(
                    f"Stopping after step {progress.step} of {progress.steps}: train.max_time "
                    f"({job.options.train.max_time:g} s) is reached. {_TO_CONTINUE}"
                )
            saver.final()  # Before validating, so that a kill there leaves the result.
            val_loss = validator.run(final=True) if job.options.eval.final_validation else None
            if val_loss is None and any(trainer.ranks.gather(stop.signal)):
                _interrupt(trainer, progress, saver, stop, samples, report)
        result = _result(trainer, progress, ending, adapter_step, val_loss)
        if not any(trainer.ranks.gather(stop.signal)):
            samples.answer_after()
        if trainer.ranks.index == 0:
            # First, as the summary marks the run finished.
            write_report(job, result, progress.updates, samples, report)
            try:
                result.save()
            except OSError as error:
                raise cannot_write(job.out_dir / "summary.json", error) from None
        progress.succeeded = True
        report(result.closing_lines())
        trainer.ranks.gather(None)  # A rank that left now with a signal would have rank 0 killed while it writes.
    return result


def _interrupt(
    trainer: Trainer, progress: Progress, saver: Saver, stop: StopRequest, samples: Samples, report: Report
) -> NoReturn:
    saver.checkpoint()
    saver.wait()
    _report_unfinished(trainer, progress, "signal", samples, report)
    folder = step_folder(trainer.job.out_dir, progress.step)
    saved = f"after step {progress.step} of {progress.steps}, which is saved in {folder}. {_TO_CONTINUE}"
    message = f"Interrupted {saved if progress.step else 'before the first update.'}"
    raise Interrupted(message, max(trainer.ranks.gather(stop.signal)))


def _report_unfinished(trainer: Trainer, progress: Progress, ending: Ending, samples: Samples, report: Report) -> None:
    if progress.step:
        result = _result(trainer, progress, ending, progress.step, None)
        if trainer.ranks.index == 0:
            write_report(trainer.job, result, progress.updates, samples, report)
        trainer.ranks.gather(None)  # The first rank to raise ends the others.


def _return_to_best(trainer: Trainer, progress: Progress, report: Report) -> int:
    job, losses, best = trainer.job, progress.comparable_val_losses(), None
    if trainer.ranks.index == 0:
        best = State.open(step_folder(job.out_dir, best_step(job.out_dir, losses) or progress.step))
    best = trainer.ranks.gather(best)[0]
    assert best is not None
    restore(trainer, best)
    report(
        f"Stopping early after step {progress.step} of {progress.steps}: eval.patience ({job.options.eval.patience}) "
        f"validations brought no better loss. The result is that of step {best.step}."
    )
    return best.step


def _result(trainer: Trainer, progress: Progress, ending: Ending, adapter_step: int, val_loss: float | None) -> Result:
    ranks, updates = trainer.ranks, progress.updates
    seconds = updates[-1]["train_seconds"]
    return Result(
        out_dir=trainer.job.out_dir,
        adapter_dir=trainer.job.out_dir / "final",
        steps=progress.step,
        ending=ending,
        adapter_step=adapter_step,
        skipped_steps=progress.skipped_steps,
        train_loss=[row["loss"] for row in updates],
        val_loss=val_loss,
        validations=progress.validations,
        tokens=progress.tokens,
        trained_tokens=progress.trained_tokens,
        train_seconds=seconds,
        tokens_per_second=progress.tokens / seconds,
        seconds=progress.seconds_by_activity(),
        plan=trainer.plan,
        ranks=ranks.gather(memory.measure(trainer.model, ranks.device, ranks.index)),
    )
