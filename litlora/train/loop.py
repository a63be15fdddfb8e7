"""The training loop."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from lightning.fabric import Fabric
from torch import Tensor

from litlora.batch import Batch
from litlora.data.batches import GlobalBatch, count_steps, global_batches
from litlora.objectives import Objective
from litlora.parallel.fsdp import kept_unsharded
from litlora.parallel.launch import Report, StopRequest
from litlora.parallel.watchdog import heartbeat
from litlora.train.batch_source import BatchSource
from litlora.train.callbacks import Callbacks
from litlora.train.checkpointer import Checkpointer
from litlora.train.metrics import Metrics
from litlora.train.optimizer import AdapterOptimizer, learning_rate
from litlora.train.out_of_memory import retry_if_out_of_memory
from litlora.train.pipeline_trainer import PipelineTrainer
from litlora.train.result import Ending
from litlora.train.slowdown import SlowdownDetector
from litlora.train.trainer import Trainer
from litlora.train.validation import Validator


def fit(
    trainer: Trainer,
    source: BatchSource,
    metrics: Metrics,
    validator: Validator,
    checkpointer: Checkpointer,
    callbacks: Callbacks,
    stop: StopRequest,
    report: Report,
    until: int | None = None,  # The last step to make for now, in a sweep
) -> Ending:
    """Run the optimizer steps that remain, with the validations and checkpoints between them. Returns why it ended."""
    options, data, ranks = trainer.inputs.options, trainer.inputs.train, trainer.ranks
    steps, slowdowns = count_steps(data, options.train), SlowdownDetector(data.lengths, ranks, metrics, report)

    for rows in itertools.islice(global_batches(data, options.train, options.data_seed), metrics.step, until):
        if validator.is_due():
            validator.run()
        with metrics.waiting:
            statuses = ranks.gather(RankStatus(metrics.seconds, stop.signal, metrics.divergence.found is not None))
        if ending := _reason_to_stop(statuses, validator, callbacks, metrics, options.train.max_time):
            return ending
        checkpointer.save_if_due(statuses[0].seconds)
        if not trainer.inputs.generations:  # The speed of sampling changes with what the model writes.
            slowdowns.check(statuses[0].seconds, trainer.plan)

        global_batch = source.complete(rows)  # With the reference model's log-probabilities, or samples and rewards
        accumulate = functools.partial(accumulate_gradients, trainer, global_batch, metrics)
        micro_batches = retry_if_out_of_memory(accumulate, trainer, global_batch.step, metrics.waiting, report)
        lr = learning_rate(global_batch.step, steps, options)
        with metrics.waiting:  # Mostly for the all-reduce of the gradients
            norm_and_sums = trainer.optimizer.step(trainer.objective.count(global_batch), lr)
        metrics.log_step(global_batch, micro_batches, lr, norm_and_sums)
        slowdowns.record(global_batch)
        callbacks.notify("step")
    return "complete"


def accumulate_gradients(trainer: Trainer, global_batch: GlobalBatch, metrics: Metrics) -> int:
    """Gradient accumulation over this rank's micro-batches of one step. Returns their number."""
    with metrics.preparing:
        micro_batches = trainer.micro_batches(global_batch)
    if not micro_batches:  # No sample had an advantage.
        return 0
    if isinstance(trainer, PipelineTrainer):  # Its stages work on several micro-batches at once.
        trainer.accumulate_together(micro_batches, metrics.waiting)  # The last stage calls `forward_backward`.
    else:
        with kept_unsharded(trainer.model, trainer.plan.sharding):  # What FSDP all-gathers only once a step
            for micro_batch in micro_batches:
                trainer.accumulate(micro_batch)  # Calls `forward_backward`, or replays its CUDA graph.
                heartbeat()
    return len(micro_batches)


def forward_backward(
    fabric: Fabric, optimizer: AdapterOptimizer, objective: Objective, model: Callable[[Batch], Tensor], batch: Batch
) -> None:
    """Add one micro-batch's gradients and loss to the optimizer's sums, which it divides by the objective's count.

    A CUDA graph may record this function, so it must not read a tensor on the host.
    """
    sums = objective.summed(model(batch), batch)  # The loss, then its metrics
    with optimizer.accumulating():
        fabric.backward(sums[0] * optimizer.loss_scale)
    optimizer.figures.add_(sums.detach())


class RankStatus(NamedTuple):
    """Ranks share this between steps, so that all stop at the same step although their clocks and signals differ."""

    seconds: float
    signal: int
    diverged: bool


def _reason_to_stop(
    statuses: list[RankStatus], validator: Validator, callbacks: Callbacks, metrics: Metrics, max_time: float | None
) -> Ending | None:
    if any(status.diverged for status in statuses):
        return "diverged"
    if any(status.signal for status in statuses):
        return "signal"
    if validator.is_out_of_patience():
        return "early"
    if callbacks.stopped:
        return "callback"
    if max_time and metrics.step > metrics.resumed_step and statuses[0].seconds - metrics.resumed_seconds >= max_time:
        return "max_time"
    return None
