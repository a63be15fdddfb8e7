"""Running out of memory in spite of the plan."""

import contextlib
import re
from collections.abc import Callable

from litlora.errors import TrainingError
from litlora.parallel.devices import release_memory
from litlora.parallel.launch import Report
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


def out_of_memory_cause(error: Exception) -> str | None:
    """The error's first line if it is an out-of-memory error, or else None."""
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    about_memory = re.search("^(OutOf)?MemoryError|can't allocate|out of memory|bad_alloc|_ALLOC_FAILED", text)
    return text if about_memory and not isinstance(error, TrainingError) else None


def retry_if_out_of_memory(
    accumulate: Callable[[], int],
    trainer: Trainer,
    step: int,
    waiting: contextlib.AbstractContextManager,
    report: Report,
) -> int:
    """If any rank runs out of memory in `accumulate`, all drop their gradients and repeat it with a tighter plan."""
    if trainer.plan.wrap_policy != "none":  # The other ranks would be left inside an all-gather or a receive.
        return accumulate()
    while True:
        cause = None
        try:
            micro_batches = accumulate()
        except (RuntimeError, MemoryError) as error:
            if not (cause := out_of_memory_cause(error)):
                raise
        with waiting:
            failures = [(rank, text) for rank, text in enumerate(trainer.ranks.gather(cause)) if text]
        if not failures:
            return micro_batches
        trainer.optimizer.zero_grad()
        release_memory()
        if not trainer.tighten():
            raise OutOfMemory.of(*failures[0])
        report(
            f"Rank {failures[0][0]} ran out of memory in step {step}, which is retried with a tighter plan.\n"
            f"A micro-batch now has up to {trainer.plan.micro_batch_tokens:,} tokens. The result stays the same."
        )
