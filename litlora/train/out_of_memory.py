"""Running out of memory in spite of the plan."""

import re

from litlora.data.updates import Update
from litlora.errors import TrainingError
from litlora.parallel.devices import release_memory
from litlora.parallel.launch import Report
from litlora.parallel.watchdog import beat
from litlora.train.progress import Progress
from litlora.train.trainer import Trainer


class OutOfMemory(TrainingError):
    """The ranks could not recover in place. New ones with a tighter plan may get through."""

    @classmethod
    def of(cls, rank: int, cause: str) -> "OutOfMemory":
        return cls(
            f"Rank {rank} ran out of memory. Lower --memory_limit or --train.micro_batch_size, set --grad_checkpoint "
            "true, or add --devices. A new run can also use --quantize nf4 or a lower --train.max_seq_length. "
            f"Torch said: {cause.rstrip('.')}."
        )


def lack_of_memory(error: Exception) -> str | None:
    """The error's first line, if that is what it is about."""
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    about_memory = re.search("^(OutOf)?MemoryError|can't allocate|out of memory|bad_alloc|_ALLOC_FAILED", text)
    return text if about_memory and not isinstance(error, TrainingError) else None


def accumulate_update(trainer: Trainer, update: Update, progress: Progress, report: Report) -> int:
    """Run all passes of an update, again with a tighter plan if memory runs out. Returns their number."""
    if trainer.plan.wrap_policy != "none":  # The other ranks would be left inside a gather of this pass.
        return _run_passes(trainer, update, progress)
    while True:
        cause = None
        try:
            passes = _run_passes(trainer, update, progress)
        except (RuntimeError, MemoryError) as error:
            if not (cause := lack_of_memory(error)):
                raise
        with progress.waiting:
            failures = [(rank, text) for rank, text in enumerate(trainer.ranks.gather(cause)) if text]
        if not failures:
            return passes
        trainer.optimizer.clear()
        release_memory()
        if not trainer.tighten():
            raise OutOfMemory.of(*failures[0])
        report(
            f"Rank {failures[0][0]} ran out of memory in step {update.step}, which is done again with a tighter plan "
            f"(up to {trainer.plan.micro_batch_tokens:,} tokens a pass). The result stays the same."
        )


def _run_passes(trainer: Trainer, update: Update, progress: Progress) -> int:
    with progress.preparing:
        batches = trainer.micro_batches(update)
    for batch in batches:
        trainer.accumulate(batch)
        beat()
    return len(batches)
