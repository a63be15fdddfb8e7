"""One rank's run, from its plan to the result."""

import math
from dataclasses import replace

from litlora.errors import OptionError
from litlora.model.gpt import GPT
from litlora.ops.triton_support import triton_works
from litlora.options.run import Precision
from litlora.parallel.devices import release_memory
from litlora.parallel.launch import Report
from litlora.parallel.ranks import Ranks
from litlora.parallel.watchdog import Watchdog, beat
from litlora.planner.abilities import TRITON_NEEDS, native_precision, require_abilities
from litlora.planner.hardware import Hardware
from litlora.planner.plan import Plan
from litlora.planner.wording import plan_line
from litlora.train import memory
from litlora.train.checks import check_backward_changes_nothing, overflows, warm_up_graphs
from litlora.train.console import Working
from litlora.train.course import train
from litlora.train.job import Job
from litlora.train.out_of_memory import OutOfMemory, lack_of_memory
from litlora.train.result import Result
from litlora.train.trainer import Trainer

_SHARE_AFTER_A_RESTART = 0.85  # Of the memory that the plan before had


def run(job: Job, report: Report) -> Result:
    ranks = Ranks(job.devices)
    _require_same_job(job, ranks)
    # Under a launcher, only rank 0 has looked into out_dir.
    out_dir, state, foregone = ranks.gather((job.out_dir, job.state, job.foregone))[0]
    job = replace(job, out_dir=out_dir, state=state, foregone=foregone)
    if job.foregone is not None:
        return job.foregone_result()
    if job.state is not None:  # Left unset, it could come out differently on this machine.
        job = replace(job, options=replace(job.options, precision=job.state.identity.options["precision"]))
    say = report if ranks.index == 0 else _say_nothing
    try:
        with (
            Watchdog(ranks.count, job.options.train.hang_timeout, report),
            memory.allocator_within(job.options.memory_limit, ranks.device),
        ):
            return train(start(job, ranks, say), say)
    except (RuntimeError, MemoryError) as error:
        if not (cause := lack_of_memory(error)):
            raise
    # Raised out here, so that no traceback keeps the model's memory in a notebook.
    raise OutOfMemory.of(ranks.index, cause)


def _require_same_job(job: Job, ranks: Ranks) -> None:
    """Under a launcher each rank has read its own machine's files."""
    first, *others = ranks.gather(job.identity)
    for rank, identity in enumerate(others, start=1):
        if differences := identity.differences(first):
            raise OptionError(
                f"Rank {rank} was given another run than rank 0: from one to the other, {'; '.join(differences)}. "
                "Give every machine the same command, model and data."
            )


def start(job: Job, ranks: Ranks, report: Report) -> Trainer:
    ranks.connect()
    memory.reset_peak(ranks.device)
    memory.limit_kernel_caches()
    precision = job.options.precision or ranks.gather(native_precision(ranks.device))[0]
    if ranks.device.type == "cuda" and not triton_works():
        report(f"This run is slower than it could be, because it lacks {TRITON_NEEDS}.")
    trainer = _load(job, precision, ranks, report)
    if job.options.precision is None and precision == "16-mixed" and overflows(trainer):
        report("This model overflows float16, so it trains in float32.")
        del trainer
        trainer = _load(job, "32-true", ranks, report)
    if trainer.plan.wrap_policy != "none":
        check_backward_changes_nothing(trainer)
    if trainer.plan.cuda_graphs:
        warm_up_graphs(trainer)
    return trainer


def _load(job: Job, precision: Precision, ranks: Ranks, report: Report) -> Trainer:
    release_memory()
    model = job.request.empty_model(precision)
    require_abilities(job.options, precision, ranks.device)
    hardware = min(ranks.gather(Hardware.present(ranks.device, job.devices, model, job.options.memory_limit)))
    planner = job.request.fitting_planner(precision, hardware)
    plan = planner.plan(_SHARE_AFTER_A_RESTART**job.restarts)
    for _ in range(job.restarts):  # A smaller budget changes nothing for a plan that was well within it.
        plan = planner.tighter(plan) or plan
    report(_opening_lines(job, model, plan))

    def show_loading(done: int, total: int) -> None:
        beat()
        report(Working("Loading", done, total, "B"))

    return Trainer(job, planner, plan, ranks, show_loading)


def _opening_lines(job: Job, model: GPT, plan: Plan) -> str:
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen = sum(math.prod(shape) for _, shapes in job.checkpoint.stored_shapes(model) for shape in shapes.values())
    frozen -= trainable if model.lora.every_weight else 0
    summary = plan_line(plan, job.request, job.devices)
    return f"Parameters: {trainable:,} trainable, {frozen:,} frozen\n{summary}"


def _say_nothing(event: object) -> None:
    pass
