"""The training loop."""

import math
import time

import numpy as np

from litlora.data.updates import updates
from litlora.parallel.launch import Report
from litlora.train.progress import Progress
from litlora.train.saving import save_adapter
from litlora.train.schedule import learning_rate
from litlora.train.trainer import Trainer

_SAVE_SECONDS = 600
_VALIDATIONS = 10


def fit(trainer: Trainer, progress: Progress, report: Report) -> None:
    """All updates, with the validations and saves between them."""
    job, options = trainer.job, trainer.job.options
    validation_interval = options.eval.interval or math.ceil(progress.steps / _VALIDATIONS)
    saved_at = 0.0
    for update in updates(job.train, options.train, options.seed):
        batches = trainer.micro_batches(update)
        for batch in batches:
            trainer.accumulate(batch)
        rate = learning_rate(update.step, progress.steps, options)
        progress.record(update, len(batches), rate, trainer.optimizer.step(update.trained_tokens, rate))

        seconds = trainer.ranks.gather(progress.seconds)[0]  # One clock decides, or ranks would part ways.
        if update.step == progress.steps:
            break
        if options.train.max_time and seconds >= options.train.max_time:
            report(f"Stopping after step {update.step}: train.max_time ({options.train.max_time:g} s) is reached.")
            break
        if update.step % validation_interval == 0:
            validate(trainer, progress, report, options.eval.max_iters * options.train.global_batch_size)
        interval = options.train.save_interval
        if update.step % interval == 0 if interval else seconds - saved_at >= _SAVE_SECONDS:
            with progress.paused():
                report(f"Saved {save_adapter(trainer, f'step-{update.step:06d}')}")
            saved_at = seconds
    progress.read_losses()


def validate(trainer: Trainer, progress: Progress, report: Report, max_rows: int | None = None) -> float | None:
    examples = trainer.job.val
    if examples is None:
        return None
    with progress.paused():
        began = time.perf_counter()
        # A file is often sorted by topic or length, so a part of it should not be its beginning.
        rows = np.random.default_rng(trainer.job.options.seed).permutation(examples.row_count)[:max_rows]
        loss = trainer.mean_loss(examples, examples.of_rows(rows))
        progress.record_validation(loss, time.perf_counter() - began)
        if trainer.job.options.eval.max_new_tokens:
            report(_sample(trainer, progress.step))
    return loss


def _sample(trainer: Trainer, step: int) -> str:
    job, examples = trainer.job, trainer.job.val
    assert examples is not None
    choice = job.options.eval.evaluate_example
    drawn = int(np.random.default_rng([job.options.seed, step]).integers(len(examples.lengths)))
    span = examples.span(choice if isinstance(choice, int) else 0 if choice == "first" else drawn)
    prompt = examples.tokens[span][: examples.trained[span].argmax()].tolist()
    answer = trainer.answer(prompt, job.options.eval.max_new_tokens)
    # As literals, so that control characters in the data reach the terminal as text.
    return f"Prompt: {job.tokenizer.decode(prompt)!r}\nAnswer: {job.tokenizer.decode(answer)!r}"
