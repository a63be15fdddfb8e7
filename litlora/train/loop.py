"""The training loop."""

import itertools
from typing import NamedTuple

from litlora.data.updates import updates
from litlora.parallel.launch import Report
from litlora.parallel.signals import StopRequest
from litlora.train.out_of_memory import accumulate_update
from litlora.train.pace import Pace
from litlora.train.progress import Progress
from litlora.train.result import Ending
from litlora.train.saving import Saver
from litlora.train.schedule import learning_rate
from litlora.train.trainer import Trainer
from litlora.train.validation import Validator


class Pulse(NamedTuple):
    """What ranks tell each other between updates. Deciding on their own clocks and signals, they would part ways."""

    seconds: float
    signal: int
    failing: bool


def fit(
    trainer: Trainer, progress: Progress, validator: Validator, saver: Saver, stop: StopRequest, report: Report
) -> Ending:
    """The updates that remain, with the validations and saves between them. Returns why it ended."""
    job, options, first_step = trainer.job, trainer.job.options, progress.step
    pace = Pace(trainer, progress, report)
    for update in itertools.islice(updates(job.train, options.train, options.data_seed), first_step, None):
        if validator.is_due():
            validator.run()
        with progress.waiting:
            pulses = trainer.ranks.gather(Pulse(progress.seconds, stop.signal, progress.health.fault is not None))
        seconds, max_time = pulses[0].seconds, options.train.max_time
        if any(pulse.failing for pulse in pulses):
            return "fault"
        if any(pulse.signal for pulse in pulses):
            return "signal"
        if validator.is_out_of_patience():
            return "early"
        if max_time and progress.step > first_step and seconds - progress.earlier_seconds >= max_time:
            return "max_time"
        saver.save_if_due(seconds)
        pace.review(seconds)

        passes = accumulate_update(trainer, update, progress, report)
        rate = learning_rate(update.step, progress.steps, options)
        with progress.waiting:  # Mostly for the others' gradients.
            outcome = trainer.optimizer.step(update.trained_tokens, rate)
        progress.record(update, passes, rate, outcome)
        pace.count(update)
    return "complete"
