"""What each rank does in a sweep: successive halving over ordinary runs that share one loaded model.

A trial trains up to a round's step on the schedule of its whole run, saves a checkpoint, and resumes from it if it
survives. So it equals the same run made alone, and a sweep that is stopped resumes as its trials do.
"""

import contextlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from litlora.data.batches import count_steps
from litlora.options.run import FinetuneOptions, LogOptions
from litlora.parallel.fabric import Ranks
from litlora.parallel.launch import Report
from litlora.report.console import Position
from litlora.report.sweep import describe_settings
from litlora.runs import atomic
from litlora.runs.folder import LOGS, SAMPLES_FILE, STEP_GLOB, SWEEP_FILE, trial_folder
from litlora.runs.state import newest_state
from litlora.runs.sweep import Trial, read_trials, write_trials
from litlora.train.divergence import Diverged
from litlora.train.job import Job
from litlora.train.result import Result
from litlora.train.run import Run
from litlora.train.setup import LoadedModel, set_up

# Early rounds read this share of the rows that a run trains on, so that they cost little beside the training.
_VALIDATED_SHARE, _FEWEST_VALIDATED_ROWS = 0.03, 32


class Candidate(NamedTuple):
    settings: dict[str, object]  # What the table shows of it
    options: FinetuneOptions


def rounds(trials: int) -> list[tuple[int, int]]:
    """Each round's percentage of the steps, and how many trials survive it. Eight trials cost 2.75 runs.

    Two go to the end, because a high rate shows its worth only once the schedule has brought it down.
    """
    after_first = max(3, math.ceil(trials / 3))
    return [*[(10, after_first)] * (trials > after_first), *[(25, 2)] * (trials > 2), (100, 1)]


def run_trials(candidates: Sequence[Candidate], job: Job, ranks: Ranks, report: Report) -> Result:
    return _Sweep(candidates, job, ranks, report).run()


class _Sweep:
    """Every rank makes the same calls. Only rank 0 sees the folder, and it tells the others what is there."""

    def __init__(self, candidates: Sequence[Candidate], job: Job, ranks: Ranks, report: Report) -> None:
        self._job, self._ranks, self._report = job, ranks, report
        trials, precision = [Trial(candidate.settings) for candidate in candidates], job.options.precision
        if ranks.index == 0 and (job.out_dir / SWEEP_FILE).exists():
            trials = read_trials(job.out_dir)
            states = (newest_state(trial_folder(job.out_dir, index))[0] for index in range(len(trials)))
            precision = next((state.identity.options["precision"] for state in states if state), precision)
        self._trials, precision, candidates = ranks.gather((trials, precision, candidates))[0]
        self._options = [  # A resumed sweep keeps the rates that it began with.
            replace(options, optimizer=replace(options.optimizer, lr=trial.settings["optimizer.lr"]))
            for (_, options), trial in zip(candidates, self._trials, strict=True)
        ]
        # One plan serves all trials, so it is made for the one that needs the most memory.
        largest = replace(max(self._options, key=_demands), precision=precision)
        self._model = LoadedModel(set_up(replace(job, options=largest), ranks, report))

    def run(self) -> Result:
        for percent, survivors in rounds(len(self._trials)):
            running = [index for index, trial in enumerate(self._trials) if trial.outcome == "running"]
            for index in running:
                if percent not in self._trials[index].losses:
                    self._advance(index, percent)
            self._keep_best(running, percent, survivors)
        best = next((index for index, trial in enumerate(self._trials) if trial.outcome == "best"), None)
        if best is None:
            raise Diverged("Every trial that was left in the sweep diverged. Try lower learning rates.")
        self._report(f"The best is trial {best + 1}: {describe_settings(self._trials[best].settings)}")
        # With no steps left, this run only writes what any run leaves, into the sweep's own folder.
        job = replace(self._trial_job(best), options=self._options[best], out_dir=self._job.out_dir)
        with contextlib.ExitStack() as stack:
            return Run(job, self._model.trainer(job), stack, self._quietly).train()

    def _advance(self, index: int, percent: int) -> None:
        trial, job = self._trials[index], self._trial_job(index)
        assert job.val is not None
        steps, first = count_steps(job.train, job.options.train), self._options[0].train
        step, rows = max(1, steps * percent // 100), job.val.row_count
        evaluation = replace(job.options.eval, initial_validation=False)
        if percent < 100:
            trained_rows = count_steps(job.train, first) * first.global_batch_size
            rows = min(rows, max(_FEWEST_VALIDATED_ROWS, round(_VALIDATED_SHARE * trained_rows)))
            evaluation = replace(evaluation, interval=steps)
        evaluation = replace(evaluation, samples=0 if index else evaluation.samples)  # The base model's, once
        job = replace(job, options=replace(job.options, eval=evaluation, logger_name="csv", log=LogOptions()))
        name = f"Trial {index + 1} of {len(self._trials)}"
        self._report(f"{name}, up to step {step} of {steps}: {describe_settings(trial.settings)}")
        with contextlib.ExitStack() as stack:
            loss = Run(job, self._model.trainer(job), stack, self._quietly).train_until(step, rows)
            trial.losses[percent], trial.steps = self._ranks.gather(loss)[0], step
            if self._ranks.index == 0:
                if (job.out_dir / SAMPLES_FILE).exists():
                    shutil.copyfile(job.out_dir / SAMPLES_FILE, self._job.out_dir / SAMPLES_FILE)
                write_trials(self._job.out_dir, self._trials)
        figure = f"reward {-loss:.4f}" if job.inputs.generations else f"loss {loss:.4f}"
        self._report(f"{name} | val {figure} on {rows:,} rows" if math.isfinite(loss) else f"{name} diverged.")

    def _keep_best(self, running: list[int], percent: int, survivors: int) -> None:
        ordered = sorted(running, key=lambda index: self._trials[index].losses[percent])
        for place, trial in enumerate(self._trials[index] for index in ordered):
            if not math.isfinite(trial.losses[percent]):
                trial.outcome = "diverged"
            elif percent == 100:
                trial.outcome = "finished" if place else "best"
            elif place >= survivors:
                trial.outcome = "dropped"
        if self._ranks.index == 0:
            write_trials(self._job.out_dir, self._trials)
            for index in running:
                if self._trials[index].outcome in ("dropped", "diverged"):
                    for checkpoint in trial_folder(self._job.out_dir, index).glob(STEP_GLOB):
                        atomic.remove(checkpoint)

    def _trial_job(self, index: int) -> Job:
        folder, state = trial_folder(self._job.out_dir, index), None
        if self._ranks.index == 0:
            (folder / LOGS).mkdir(parents=True, exist_ok=True)
            atomic.remove_leftovers(folder, STEP_GLOB, f"{STEP_GLOB}/*")
            state = newest_state(folder)[0]
        return replace(self._job, options=self._options[index], out_dir=folder, state=self._ranks.gather(state)[0])

    def _quietly(self, event: object) -> object:
        """Without what would be said anew for every trial, and without a progress bar that would keep going back."""
        repeats = isinstance(event, str) and event.startswith(("Saved ", "Validations during"))
        return None if repeats or isinstance(event, Position) else self._report(event)


def _demands(options: FinetuneOptions) -> tuple[float, ...]:
    """In a grid, one trial has the most of each of these."""
    return options.lora_r, options.train.global_batch_size, options.lora_dropout, options.optimizer_name == "adamw"
