"""Checks at the start of a run, against the faults that would otherwise train on in silence."""

import math

from litlora.data.updates import Update, updates
from litlora.errors import TrainingError
from litlora.train.trainer import Pass, Trainer

_LOSS_TOLERANCE = 1e-3  # The same kernels run on the same input both times.
_GRADIENT_TOLERANCE = 0.1  # Atomic adds come in another order each time, and 16-bit rounding spreads that.


def overflows(trainer: Trainer) -> bool:
    return not math.isfinite(trainer.mean_loss(trainer.job.train, _first_update(trainer).examples))


def check_backward_changes_nothing(trainer: Trainer) -> None:
    """A sharded model frees and gathers its weights during a backward pass. They must come back as they were."""
    batch = trainer.micro_batches(_first_update(trainer))[0]
    losses = [trainer.trial(trainer.eager_pass, batch)[0] for _ in range(2)]
    for rank, (before, after) in enumerate(trainer.ranks.gather(losses)):
        if math.isfinite(before) and not _same_loss(before, after):
            raise TrainingError(
                f"On rank {rank}, one batch had a summed loss of {before:.6g} before a backward pass and {after:.6g} "
                f"after it, with no update in between. Sharding with wrap_policy {trainer.plan.wrap_policy} corrupts "
                "the model on this system, so nothing was trained. Try another wrap_policy, and please report this."
            )


def warm_up_graphs(trainer: Trainer) -> None:
    """Compile outside any capture, size the graphs' memory pool, and hold a replay to the eager pass."""
    usual = trainer.plan.micro_batch_tokens
    largest, smallest = (
        Pass(trainer.packing.pack(trainer.job.train, [], trainer.dropout_seed(0), tokens), usual)
        for tokens in (usual, 2)
    )
    batch = next((first for first in trainer.micro_batches(_first_update(trainer)) if first.size <= usual), smallest)
    for extreme in (largest, smallest):  # Some kernels differ with the size.
        trainer.trial(trainer.eager_pass, extreme)
    loss, gradients = trainer.trial(trainer.eager_pass, batch)
    # Later graphs fit into the blocks that this one frees. In rising order, each would need new ones.
    trainer.trial(trainer.accumulate, largest)
    replayed_loss, replayed = trainer.trial(trainer.accumulate, batch)
    drifted = (replayed - gradients).norm() > _GRADIENT_TOLERANCE * gradients.norm()
    if math.isfinite(loss) and (drifted or not _same_loss(loss, replayed_loss)):
        raise TrainingError(
            f"A CUDA graph gave other results than the pass that it recorded (summed loss {replayed_loss:.6g} against "
            f"{loss:.6g}), so nothing was trained. Run with --cuda_graphs false, and please report this."
        )


def _first_update(trainer: Trainer) -> Update:
    return next(updates(trainer.job.train, trainer.job.options.train, trainer.job.options.data_seed))


def _same_loss(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_LOSS_TOLERANCE, abs_tol=_LOSS_TOLERANCE)
