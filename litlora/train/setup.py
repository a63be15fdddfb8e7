"""From a job to a loaded model: checking the fast paths, planning, loading, and checking the loaded model."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from litlora.adapters.setup import starting_values
from litlora.data.batches import GlobalBatch, global_batches
from litlora.errors import TrainingError
from litlora.model.fast_paths import Case, FastPaths, failure_reason
from litlora.model.gpt import GPT
from litlora.options.run import Precision
from litlora.parallel.devices import release_memory
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report
from litlora.parallel.shards import OnLoaded, assign, frozen_tensors, initialise_adapters, load_frozen
from litlora.parallel.watchdog import heartbeat
from litlora.planner.describe import describe_plan
from litlora.planner.hardware import Hardware, named_fast_paths, native_precision, require_precision
from litlora.planner.plan import Plan
from litlora.planner.planner import Planner
from litlora.report.console import Working
from litlora.train import memory
from litlora.train.job import Job
from litlora.train.loop import forward_backward
from litlora.train.pipeline_trainer import trainer_class
from litlora.train.trainer import MicroBatch, Trainer

_RESTART_BUDGET_FACTOR = 0.85  # Each restart after running out of memory multiplies the budget by this.
_LOSS_TOLERANCE = 1e-3  # The same kernels run on the same input both times.
_GRADIENT_TOLERANCE = 0.1  # Atomic adds come in another order each time, and 16-bit rounding spreads that.
_SAMPLED_GRADIENTS = 2**20


def set_up(job: Job, ranks: Ranks, report: Report) -> Trainer:
    ranks.connect()
    memory.limit_kernel_caches()
    precision = job.options.precision or ranks.gather(native_precision(ranks.device))[0]
    first_batch = _first_batch(job)
    trainer = _load(job, precision, ranks, first_batch, report)
    may_overflow = job.options.precision is None and precision == "16-mixed"
    if may_overflow and not math.isfinite(trainer.cross_entropy(job.train, first_batch.examples)):
        report("This model overflows float16, so it trains in float32.")
        del trainer
        trainer = _load(job, "32-true", ranks, first_batch, report)
    if trainer.plan.sharding.uses_fsdp:
        _check_backward_keeps_weights(trainer, first_batch)
    return trainer


def _first_batch(job: Job) -> GlobalBatch:
    """For the checks. Constants stand in for the objective's columns, which would need the model."""
    batch = next(global_batches(job.train, job.options.train, job.options.data_seed))
    values = {name: {"in_prompt": 0, "reference": -3}.get(name, 1) for name in job.inputs.objective.columns}
    return replace(batch, columns={name: dict.fromkeys(batch.examples, value) for name, value in values.items()})


def _load(job: Job, precision: Precision, ranks: Ranks, first_batch: GlobalBatch, report: Report) -> Trainer:
    release_memory()
    model = job.inputs.empty_model(precision)
    require_precision(precision, ranks.device)
    fast_paths = FastPaths(Case.on(ranks.device, model), report, ranks.gather)
    fast_paths.require(named_fast_paths(job.options))
    planner, plan = _checked_plan(job, precision, ranks, fast_paths)
    release_memory()
    memory.reset_peak(ranks.device)
    report(f"{_count_parameters(job, model)}\n{describe_plan(plan, job.inputs, job.devices)}")

    def show_loading(done: int, total: int) -> None:
        heartbeat()
        report(Working("Loading", done, total, "B"))

    load_weights = functools.partial(_load_weights, job, ranks, show_loading, {})
    trainer = trainer_class(plan)(job.inputs, planner, plan, ranks, load_weights, forward_backward)
    if plan.cuda_graphs and not fast_paths.record_check("cuda_graphs", _warm_up_graphs(trainer, first_batch)):
        trainer.drop_graphs()
        release_memory()
    return trainer


def _load_weights(job: Job, ranks: Ranks, on_loaded: OnLoaded, loaded: Mapping[str, Tensor], model: GPT) -> None:
    load_frozen(model, job.checkpoint, ranks.device, on_loaded, loaded)
    initialise_adapters(model, job.options.seed)
    assign(model, starting_values(job.options, job.checkpoint, job.tokenizer, model))


class LoadedModel:
    """A trainer's frozen weights and plan, for later jobs that differ only in their adapters and how they train."""

    def __init__(self, trainer: Trainer) -> None:
        self._ranks, self._planner, self._plan = trainer.ranks, trainer.planner, trainer.plan
        self._frozen = frozen_tensors(trainer.model, trainer.ranks.device)

    def trainer(self, job: Job) -> Trainer:
        """Nothing may refer to the last one any more, or both would hold memory."""
        release_memory()
        load_weights = functools.partial(_load_weights, job, self._ranks, lambda *_: heartbeat(), self._frozen)
        plan = self._plan
        trainer = trainer_class(plan)(job.inputs, self._planner, plan, self._ranks, load_weights, forward_backward)
        first_batch = _first_batch(job)
        # All ranks or none, since graphs pad the micro-batches, and a stage must know the size of what it receives.
        if plan.cuda_graphs and any(self._ranks.gather(_warm_up_graphs(trainer, first_batch))):
            trainer.drop_graphs()
        return trainer


def _checked_plan(job: Job, precision: Precision, ranks: Ranks, fast_paths: FastPaths) -> tuple[Planner, Plan]:
    """A plan that compiles or uses CUDA graphs only if they work here."""
    release_memory()
    hardware = min(ranks.gather(Hardware.present(ranks.device, job.devices, fast_paths, job.options.memory_limit)))
    hardware = job.inputs.measured(hardware, precision, ranks)
    while True:
        planner = job.inputs.fitting_planner(precision, replace(hardware, fast_paths=fast_paths.used))
        plan = planner.plan(_RESTART_BUDGET_FACTOR**job.restarts)
        for _ in range(job.restarts):  # A smaller budget changes nothing for a plan that was well within it.
            plan = planner.tighter(plan) or plan
        plan = ranks.gather(plan)[0]  # Machines may differ in their rounding, or in what their torch traces.
        case_fields: dict[str, int] = {
            "compiled": plan.compile,
            "between_linears": plan.sharding.hooks_linear_layers,
            "cast_adapters": plan.casts_adapters_once,
            "tokens": plan.micro_batch_tokens,
        }
        wanted = [name for name in ("compile", "cuda_graphs") if getattr(plan, name)]
        if all(fast_paths.check_on_demand(name, **case_fields) for name in wanted):
            return planner, plan


def _count_parameters(job: Job, model: GPT) -> str:
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen = sum(math.prod(shape) for _, shapes in job.checkpoint.stored_shapes(model) for shape in shapes.values())
    frozen -= trainable if model.lora.every_weight else 0
    return f"Parameters: {trainable:,} trainable, {frozen:,} frozen"


def _check_backward_keeps_weights(trainer: Trainer, first_batch: GlobalBatch) -> None:
    """FSDP frees and all-gathers the weights during a backward pass. They must come back as they were."""
    micro_batch = trainer.micro_batches(first_batch)[0]
    losses = [_dry_run(trainer, trainer.accumulate_eagerly, micro_batch)[0] for _ in range(2)]
    for rank, (before, after) in enumerate(trainer.ranks.gather(losses)):
        if math.isfinite(before) and not _same_loss(before, after):
            raise TrainingError(
                f"On rank {rank}, one batch had a summed loss of {before:.6g} before a backward pass and {after:.6g} "
                f"after it, with no optimizer step in between. Sharding with wrap_policy {trainer.plan.wrap_policy} "
                "corrupts the model on this system, so nothing was trained. Try another wrap_policy, and please "
                "report this."
            )


def _warm_up_graphs(trainer: Trainer, first_batch: GlobalBatch) -> str | None:
    """Compile outside any capture, and compare a replay with the eager run.

    Returns why the graphs can't be used, if so.
    """
    largest, smallest = trainer.empty_micro_batch(-1), trainer.empty_micro_batch(0)
    real = next(filter(trainer.fits_a_graph, trainer.micro_batches(first_batch)), smallest)
    for extreme in (largest, smallest):  # Some kernels differ with the size.
        _dry_run(trainer, trainer.accumulate_eagerly, extreme)
    loss, gradients = _dry_run(trainer, trainer.accumulate_eagerly, real)
    if failure := _capture_failure(trainer, real):
        return failure
    try:
        replayed_loss, replayed = _dry_run(trainer, trainer.accumulate, real)
    except RuntimeError as error:
        trainer.optimizer.zero_grad()
        return failure_reason(error)
    same = (replayed - gradients).norm() <= _GRADIENT_TOLERANCE * gradients.norm() and _same_loss(loss, replayed_loss)
    if same or not (math.isfinite(loss) and gradients.isfinite().all()):  # The loop handles an overflow.
        return None
    return f"a replay gave other results than the eager run (summed loss {replayed_loss:.6g} against {loss:.6g})"


def _capture_failure(trainer: Trainer, micro_batch: MicroBatch) -> str | None:
    """Of any rank. They must agree before a replay, in which a pipeline's other stages would wait for that one."""
    failure = None
    try:
        trainer.capture([micro_batch])
    except RuntimeError as error:
        failure = failure_reason(error)
    return next(filter(None, trainer.ranks.gather(failure)), None)


def _dry_run(trainer: Trainer, run: Callable[[MicroBatch], None], micro_batch: MicroBatch) -> tuple[float, Tensor]:
    """The summed loss and a sample of the gradients of one micro-batch. It zeroes the gradients afterwards.

    The metrics are added to the loss, since GRPO's alone does not depend on the weights.
    """
    run(micro_batch)
    gradients = trainer.optimizer.gradients
    outcome = (
        trainer.optimizer.figures.abs().sum().item(),
        gradients[:: 1 + len(gradients) // _SAMPLED_GRADIENTS].clone(),
    )
    trainer.optimizer.zero_grad()
    return outcome


def _same_loss(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_LOSS_TOLERANCE, abs_tol=_LOSS_TOLERANCE)
