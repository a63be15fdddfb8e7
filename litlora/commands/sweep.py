"""`litlora sweep`."""

import contextlib
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import Unpack

from litlora.adapters.inherit import parse_run_options
from litlora.commands.finetune_lora import prepared_job
from litlora.options.keywords import FinetuneKeywords
from litlora.options.parser import PathLike, flat_settings, flatten, parse_options
from litlora.options.run import FinetuneOptions
from litlora.options.sweep import SweepOptions, checked_grid, combinations
from litlora.output import unfailing_output
from litlora.report.console import Console
from litlora.report.sweep import render_sweep, table_text
from litlora.runs import atomic
from litlora.runs.folder import SWEEP_REPORT_FILE
from litlora.runs.foreign import publish_beside
from litlora.runs.sweep import Trial, read_trials
from litlora.train.auto_rate import with_chosen_optimizer
from litlora.train.callbacks import UserFunctions
from litlora.train.job import Job
from litlora.train.result import Result
from litlora.train.start import run_job
from litlora.train.sweep import Candidate, run_trials

_RATE_FACTORS = (0.2, 0.35, 0.6, 1, 1.5, 2.3, 3.5, 5.5)  # More lie above, since `auto` errs low.


@dataclass(frozen=True)
class SweepResult(Result):
    """The best trial's result."""

    trials: list[Trial] = field(repr=False)  # Empty on a launcher's other ranks, which may not see the folder


@unfailing_output()
def sweep(
    checkpoint_dir: PathLike | None = None,
    *,
    grid: Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    **options: Unpack[FinetuneKeywords],
) -> SweepResult:
    """Try settings, drop the losers early by their held-out loss, and leave the best in `out_dir` as an ordinary run.

    Args:
        grid: A list of values for each option that varies. Every combination is tried. Default: eight learning rates
            around the run's own.
        **options: Those of `finetune_lora`.
    """
    named = flatten(FinetuneOptions, options)
    grid = checked_grid(grid, named)
    trials = [parse_options(checkpoint_dir, config, named | changes, "lora")[0] for changes in combinations(grid)]
    first, rows = parse_run_options(checkpoint_dir, config, named | combinations(grid)[0], method="lora")
    checked = [flat_settings(trial) for trial in trials]  # Here 1e-3 and "0.001" have become the same.
    grid = {name: list({json.dumps(one[name]): one[name] for one in checked}.values()) for name in grid}
    settings = SweepOptions(**vars(first), grid=grid)
    functions = UserFunctions()
    with contextlib.closing(Console()) as console, prepared_job(settings, rows, console, functions=functions) as job:
        result = run_job(job, functions.serving(console), functools.partial(run_trials, _candidates(job, trials)))
        done = read_trials(result.out_dir) if job.devices.is_rank_zero else []
        by_reward = job.inputs.objective.data == "prompts"
        if done:
            page = result.out_dir / SWEEP_REPORT_FILE
            with contextlib.suppress(OSError):  # A finished sweep may be read-only.
                atomic.partial_of(page).write_text(render_sweep(done, by_reward), encoding="utf-8")
                console(f"The sweep's table and plots are in {publish_beside(page)}")
            console(table_text(done, by_reward))
    return SweepResult(**vars(result), trials=done)


def _candidates(job: Job, parsed: list[FinetuneOptions]) -> list[Candidate]:
    shared = job.options
    assert isinstance(shared, SweepOptions)
    trials = [with_chosen_optimizer(shared.of_trial(trial), job.checkpoint, job.train) for trial in parsed]
    if not shared.grid:
        (own,), rate = trials, float(trials[0].optimizer.lr)
        rates = [rate if factor == 1 else float(f"{rate * factor:.2g}") for factor in _RATE_FACTORS]
        trials = [replace(own, optimizer=replace(own.optimizer, lr=lr)) for lr in rates if lr >= own.train.min_lr]
    shown = dict.fromkeys(["optimizer.name", "optimizer.lr", *shared.grid])
    different = [trial for index, trial in enumerate(trials) if trial not in trials[:index]]
    return [Candidate({name: flat_settings(trial)[name] for name in shown}, trial) for trial in different]
