"""One rank's run, from its plan to the result."""

import math
import re
from dataclasses import replace

import torch

from litlora.errors import TrainingError
from litlora.model.gpt import GPT
from litlora.ops.triton_support import triton_works
from litlora.options.run import Precision
from litlora.parallel.devices import release_memory
from litlora.parallel.launch import Report
from litlora.parallel.ranks import Ranks
from litlora.planner.abilities import TRITON_NEEDS, native_precision, require_abilities
from litlora.planner.hardware import Hardware
from litlora.planner.plan import Plan
from litlora.planner.wording import plan_line
from litlora.train import memory
from litlora.train.checks import check_backward_changes_nothing, overflows, warm_up_graphs
from litlora.train.job import Job
from litlora.train.loop import fit, validate
from litlora.train.progress import Progress
from litlora.train.result import Result
from litlora.train.saving import save_adapter
from litlora.train.trainer import Trainer


def run(job: Job, report: Report) -> Result:
    try:
        return _run(job, report)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not re.search("can't allocate|out of memory", str(error)):
            raise
        cause = str(error).partition("\n")[0]
    # Raised out here, so that no traceback keeps the model's memory in a notebook.
    raise TrainingError(
        "The run ran out of memory. Set --grad_checkpoint true, lower --train.micro_batch_size or "
        f"--train.max_seq_length, or shard the model with --devices and --wrap_policy block. Torch said: {cause}"
    )


def _run(job: Job, report: Report) -> Result:
    ranks = Ranks(job.devices)
    job = replace(job, out_dir=ranks.gather(job.out_dir)[0])  # Under torchrun, only rank 0 has claimed one.
    if ranks.index != 0:
        report = _say_nothing
    with memory.allocator_within(job.options.memory_limit, ranks.device):
        return _train(job, ranks, report)


def _train(job: Job, ranks: Ranks, report: Report) -> Result:
    trainer = start(job, ranks, report)

    progress = Progress(job, ranks, report)
    if job.options.eval.initial_validation:
        validate(trainer, progress, report)
    fit(trainer, progress, report)
    seconds = progress.seconds
    if progress.skipped_steps == progress.step:
        raise TrainingError(
            f"No update had a finite gradient in precision {trainer.plan.precision}, so no adapter was saved. "
            "Try --precision 32-true, and check that the model's weights are finite."
        )
    adapter_dir = save_adapter(trainer, "final")  # Before validating, so that an interrupt there loses nothing.
    val_loss = validate(trainer, progress, report) if job.options.eval.final_validation else None
    progress.close()

    result = Result(
        out_dir=job.out_dir,
        adapter_dir=adapter_dir,
        steps=progress.step,
        skipped_steps=progress.skipped_steps,
        train_loss=progress.train_loss,
        val_loss=val_loss,
        validations=progress.validations,
        tokens=progress.tokens,
        trained_tokens=progress.trained_tokens,
        train_seconds=seconds,
        tokens_per_second=progress.tokens / seconds,
        plan=trainer.plan,
        ranks=ranks.gather(memory.measure(trainer.model, ranks.device, ranks.index)),
    )
    if ranks.index == 0:
        result.save()
    report(_closing_lines(result))
    return result


def start(job: Job, ranks: Ranks, report: Report) -> Trainer:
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
    plan = planner.plan(job.memory_share)
    report(_opening_lines(job, model, plan))
    return Trainer(job, planner, plan, ranks)


def _opening_lines(job: Job, model: GPT, plan: Plan) -> str:
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    frozen = sum(math.prod(shape) for _, shapes in job.checkpoint.stored_shapes(model) for shape in shapes.values())
    summary = plan_line(plan, job.request, job.devices)
    return f"Parameters: {trainable:,} trainable, {frozen:,} frozen\n{summary}"


def _closing_lines(result: Result) -> str:
    table = [
        f"Rank {rank.rank} | weights {rank.weights_gib:.2f} GiB | steady {rank.steady_gib:.2f} GiB | "
        f"peak {rank.peak_gib:.2f} GiB | reserved {rank.reserved_gib:.2f} GiB | "
        f"predicted {result.plan.predicted_peak_gib:.1f} GiB"
        for rank in result.ranks
    ]
    speed = f"{result.tokens:,} tokens in {result.train_seconds:.1f} s ({result.tokens_per_second:,.0f} tok/s)"
    return "\n".join([*table, f"Trained on {speed}. The adapter is in {result.adapter_dir}"])


def _say_nothing(event: object) -> None:
    pass
