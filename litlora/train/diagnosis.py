"""The message of a run that stops on bad numbers: the likely cause, the rows involved, and what is left."""

import itertools
import math

from litlora.data.updates import Update, updates
from litlora.errors import TrainingError
from litlora.resume.state import saved_steps, step_folder
from litlora.train.health import Fault
from litlora.train.trainer import Trainer

_TRIED_EXAMPLES = 32


class BadNumbers(TrainingError):
    """Resuming would only arrive here again."""


def diagnose(trainer: Trainer, fault: Fault) -> BadNumbers:
    """Every rank must call this."""
    job = trainer.job
    story = _not_finite(trainer, fault) if fault.kind == "not finite" else _at_chance(trainer, fault)
    # The first bad loss was measured on what the update before it had left.
    good = [step for step in saved_steps(job.out_dir) if step < fault.since - 1]
    kept = f"The last good checkpoint is {step_folder(job.out_dir, good[-1])}" if good else "No checkpoint precedes it"
    return BadNumbers(trainer.ranks.gather(f"{story} No final adapter was saved. {kept}.")[0])


def _not_finite(trainer: Trainer, fault: Fault) -> str:
    job, first, last, precision = trainer.job, fault.steps[0], fault.steps[-1], trainer.plan.precision
    examples = _update(trainer, last).examples[:_TRIED_EXAMPLES]
    bad = [example for example in examples if not math.isfinite(trainer.mean_loss(job.train, [example]))]
    never = first == 1 and last == len(fault.steps)
    if never:
        symptom = f"No update had a finite gradient in precision {precision}."
    else:
        symptom = f"The gradient was not finite in {len(fault.steps)} updates from step {first} to step {last}."
    if 0 < len(bad) < len(examples):
        cause = (
            f"Of step {last}, only some rows have a loss that is not finite: {job.name_rows(bad)}. They likely hold a "
            "token whose weights are broken, or overflow this precision. Remove such rows, or try --precision 32-true."
        )
        return f"{symptom} {cause}"
    if precision.startswith("16-"):
        cause = "The model likely overflows float16. Try --precision bf16-true or 32-true."
    elif never:
        cause = "The model's own weights are likely not finite. Download it again, or try --precision 32-true."
    else:
        cause = _rate_too_high(trainer)
    return f"{symptom} {cause} Step {first} had {job.name_rows(_update(trainer, first).examples)}."


def _at_chance(trainer: Trainer, fault: Fault) -> str:
    job, first = trainer.job, fault.steps[0]
    before = max(1, first - 1)
    rows = job.name_rows(_update(trainer, before).examples)
    return (
        f"The loss climbed from {fault.level:.2f} to the level of guessing at step {first}, and stayed there for "
        f"{len(fault.steps)} updates (chance is {math.log(job.checkpoint.config.vocab_size):.2f}). "
        f"{_rate_too_high(trainer)} Step {before}, which led there, had {rows}."
    )


def _rate_too_high(trainer: Trainer) -> str:
    options = trainer.job.options
    clipping = ", and set --train.max_norm 1" if options.train.max_norm is None else ""
    remedy = f"start again with --optimizer.lr below {options.optimizer.lr:g}{clipping}"
    return f"The learning rate is likely too high: {remedy}."


def _update(trainer: Trainer, step: int) -> Update:
    job = trainer.job
    return next(itertools.islice(updates(job.train, job.options.train, job.options.data_seed), step - 1, None))
