"""Starting a run on its ranks, and starting it again with a tighter plan if it runs out of memory."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from litlora.errors import OptionError, TrainingError
from litlora.parallel.devices import release_memory
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report, launch
from litlora.parallel.watchdog import Watchdog
from litlora.runs.state import newest_state
from litlora.train import memory
from litlora.train.auto_rate import describe_optimizer
from litlora.train.divergence import Diverged
from litlora.train.job import Job
from litlora.train.out_of_memory import OutOfMemory, out_of_memory_cause
from litlora.train.result import Result
from litlora.train.run import Run
from litlora.train.setup import set_up

_MAX_RESTARTS = 3
# A resumed run may change these and `eval.*`, but ranks that differ in them would wait for each other for good.
_SHAPE_THE_COLLECTIVES = (
    *("precision", "wrap_policy", "optimize", "grad_checkpoint", "compile", "cuda_graphs"),
    *("train.micro_batch_size", "train.max_time", "train.save_interval"),
)

Work = Callable[[Job, Ranks, Report], Result]  # What the ranks do once they agree: one run, or a sweep


def _train(job: Job, ranks: Ranks, report: Report) -> Result:
    report(describe_optimizer(job.options, is_auto=bool(job.identity.chosen)))
    with contextlib.ExitStack() as stack:
        return Run(job, set_up(job, ranks, report), stack, report).train()


def run_job(job: Job, report: Report, work: Work = _train) -> Result:
    """Runs in the caller's process. Unless a launcher owns the ranks, running out of memory restarts them."""
    if job.early_outcome is not None and not job.devices.launcher:
        return job.return_early()
    try:
        return _launch(job, report, work) if job.devices.launcher else _launch_with_restarts(job, report, work)
    except TrainingError as error:
        if not isinstance(error, Diverged) and (state := newest_state(job.out_dir)[0]):
            gap = "\n\n" if "\n" in str(error) else " "
            error.args = (f"{error}{gap}To continue from {state.folder}, run it again with --resume true.",)
        raise


def _launch_with_restarts(job: Job, report: Report, work: Work) -> Result:
    failure = None
    while True:
        try:
            return _launch(job, report, work)
        except OptionError:
            if failure is None:
                raise
            raise failure from None  # No tighter plan exists. The real problem is memory, not an option.
        except OutOfMemory as error:
            if job.restarts == _MAX_RESTARTS:
                raise
            failure = OutOfMemory(*error.args)  # Without the traceback, which holds the model.
        job = replace(job, state=newest_state(job.out_dir)[0], restarts=job.restarts + 1)
        start = job.state.folder if job.state else "the first step"
        report(f"{str(failure).partition('.')[0]}, so the run starts again from {start} with a tighter plan.")


def _launch(job: Job, report: Report, work: Work) -> Result:
    if job.devices.count > 1 and not job.devices.launcher:
        release_memory()
        return launch(functools.partial(run, work=work), job, job.devices.count, job.devices.type, report)
    try:
        return run(job, report, work)
    finally:
        release_memory()


def run(job: Job, report: Report, work: Work = _train) -> Result:
    """What each rank runs: set-up, then the loop."""
    ranks = Ranks(job.devices)
    job = _agree_on_job(job, ranks)
    if job.early_outcome is not None:
        return job.return_early()
    if job.state is not None:
        identity, options = job.identity.continuing(job.state.identity, job.options)
        job = replace(job, identity=identity, options=options)
    say = report if ranks.index == 0 else lambda event: None
    try:
        with (
            Watchdog(ranks.count, job.options.train.hang_timeout, report),
            memory.configure_allocator(job.options.memory_limit, ranks.device, say),
        ):
            return work(job, ranks, say)
    except (RuntimeError, MemoryError) as error:
        if not (cause := out_of_memory_cause(error)):
            raise
    # Raised out here, so that no traceback keeps the model's memory in a notebook.
    raise OutOfMemory.of(ranks.index, cause)


def _agree_on_job(job: Job, ranks: Ranks) -> Job:
    """Under a launcher each rank has read its own machine's files, and only rank 0 has looked into out_dir."""
    outside = ranks.gather(job.identity.outside)[0]
    if job.prepare_again and outside and outside != job.identity.outside:  # Rank 0 has another date or template.
        job = job.prepare_again(outside)
    first, *others = ranks.gather(job.identity)
    for rank, identity in enumerate(others, start=1):
        differences = identity.differences(first) or [
            f"{name} is {value} there and {first.options[name]} on rank 0"
            for name, value in identity.options.items()
            if (name in _SHAPE_THE_COLLECTIVES or name.startswith("eval.")) and value != first.options[name]
        ]
        if differences:
            raise OptionError(
                f"Rank {rank} was given a different run from rank 0's: {'; '.join(differences)}. "
                "Give every machine the same command, model and data."
            )
    out_dir, state, early_outcome = ranks.gather((job.out_dir, job.state, job.early_outcome))[0]
    return replace(job, out_dir=out_dir, state=state, early_outcome=early_outcome)
