"""Optimizer steps and CPU seconds to a target held-out loss: the default optimizer beside AdamW.

    python -m benchmarks steps FOLDER
    python -m benchmarks steps FOLDER --cases pythia-instructions --seeds 1337 1 2

FOLDER holds e2e.csv, instructions.json, gsm8k/train.jsonl and wikisql/train.jsonl. Every run is a whole run of
`finetune_lora` with its own schedule, in float32 on a CPU. Each is added to a file when it ends and is never repeated,
so the benchmark can be stopped and started again.
"""

import argparse
import contextlib
import csv
import json
import math
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import litlora
from benchmarks.stepping import first_batches, started
from benchmarks.tables import add_write_option, header, publish, row
from litlora.options.recipes import read_recipe
from litlora.runs.folder import RECIPE_FILE

MARKER, BATCH_ROWS, FEWEST_STEPS = "\nA: ", 8, 2
PYTHIA_70M, PYTHIA_160M, GPT2 = "EleutherAI/pythia-70m", "EleutherAI/pythia-160m", "openai-community/gpt2"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M"
ADAMW_DEFAULTS = {"optimizer.name": "adamw", "optimizer.lr": 2e-4}
TRL = ADAMW_DEFAULTS | {"train.lr_schedule": "linear", "train.lr_warmup_steps": 0}  # With an alpha of twice the rank
_SHARED = {"accelerator": "cpu", "precision": "32-true", "compile": False, "data.response_marker": MARKER}
_SHARED |= {"train.global_batch_size": BATCH_ROWS}
# By name: the most characters in a row, which keeps the runs short, and how many rows are held out.
DATA = {"e2e": (165, 64), "instructions": (250, 96), "gsm8k": (370, 48), "wikisql": (250, 64)}


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    steps: int
    adamw_rate: float | None  # Where the search for AdamW's best rate starts. None leaves it and TRL's settings out.
    rank: int = 16
    rows: int | None = None  # To train on, if not all
    searches_spectral: bool = True
    seeds: tuple[int, ...] = (1337,)


# The rule of `auto` was fitted on E2E, with Pythia-70M, DistilGPT2 and SmolLM2-135M.
CASES = {
    "pythia-instructions": Case(PYTHIA_160M, "instructions", 24, 1e-3, seeds=(1337, 1)),
    "gpt2-instructions": Case(GPT2, "instructions", 16, 2e-3, seeds=(1337, 1)),
    "gpt2-gsm8k": Case(GPT2, "gsm8k", 16, 2e-3),
    "gpt2-e2e": Case(GPT2, "e2e", 32, 2e-3),
    "pythia-wikisql": Case(PYTHIA_160M, "wikisql", 16, 1e-3, seeds=(1337, 1)),
    "smollm2-instructions": Case(SMOLLM2_360M, "instructions", 16, 4e-3, seeds=(1337, 1)),
    "rank-8": Case(PYTHIA_160M, "instructions", 12, None, rank=8),
    "rank-64": Case(PYTHIA_160M, "instructions", 12, None, rank=64),
    "5-epochs": Case(PYTHIA_160M, "instructions", 40, None, rows=64),
    "300-steps": Case(PYTHIA_70M, "instructions", 300, None, searches_spectral=False),
}


class NotRun(Exception):
    """The file lacks a run, and training is not wanted."""


class Outcome(NamedTuple):
    loss: float  # Infinite if the run diverged
    seconds: float
    rate: float


class Gain(NamedTuple):
    """How many times fewer steps and seconds reach a peer's loss."""

    steps: float
    seconds: float
    bound: str  # A word before the figures, if they are only a bound

    def __str__(self) -> str:
        return f"{self.bound}{self.steps:.1f}x ({self.seconds:.1f}x)"


def read_pairs(folder: Path, name: str) -> list[tuple[str, str]]:
    if name == "e2e":  # Only the attributes' values, which halves the prompt
        with (folder / "e2e.csv").open(encoding="utf-8", newline="") as file:
            return [(", ".join(re.findall(r"\[(.*?)]", line["mr"])), line["ref"]) for line in csv.DictReader(file)]
    if name == "instructions":
        lines = json.loads((folder / "instructions.json").read_bytes())
        return [(f"{line['instruction']} {line['input']}".strip(), line["output"]) for line in lines]
    lines = list(map(json.loads, (folder / name / "train.jsonl").read_bytes().splitlines()))
    if name == "gsm8k":
        return [(line["question"], line["answer"]) for line in lines]
    return [line["text"].rpartition(MARKER)[::2] for line in lines]


def split(folder: Path, case: Case) -> dict[str, list[dict[str, str]]]:
    """Rows whose first line is the same, as are those about one table or restaurant, stay on one side."""
    longest, held_out = DATA[case.data]
    pairs = [pair for pair in read_pairs(folder, case.data) if len("".join(pair)) <= longest]
    random.Random(0).shuffle(pairs)
    topics: dict[str, tuple[str, str]] = {}
    for pair in pairs:
        if len(topics) < held_out:
            topics.setdefault(pair[0].partition("\n")[0], pair)
    train = [pair for pair in pairs if pair[0].partition("\n")[0] not in topics][: case.rows]
    sides = {"data.path": train, "data.val_path": topics.values()}
    return {option: [{"text": MARKER.join(pair)} for pair in side] for option, side in sides.items()}


class Runs:
    """The runs of one case and seed."""

    def __init__(self, case: Case, seed: int, folder: Path, results: Path, may_train: bool = True) -> None:
        self.case, self._seed, self._folder, self._results, self._may_train = case, seed, folder, results, may_train

    def outcome(self, options: dict[str, Any], steps: int | None = None) -> Outcome:
        case = self.case
        options = {"checkpoint_dir": case.model, "lora_r": case.rank, "seed": self._seed, **options}
        options["train.max_steps"] = steps or case.steps
        key = {"data": case.data, "rows": case.rows, "options": options}
        for line in map(json.loads, self._results.read_bytes().splitlines() if self._results.exists() else ()):
            if line["run"] == key:
                return Outcome(**line["outcome"])
        if not self._may_train:
            raise NotRun
        outcome = _train(options | split(self._folder, case))
        with self._results.open("a") as file:
            file.write(json.dumps({"run": key, "outcome": outcome._asdict()}) + "\n")
        return outcome

    def at_rate(self, name: str, rate: float) -> Outcome:
        return self.outcome({"optimizer.name": name, "optimizer.lr": rate})

    def auto(self) -> Outcome:
        return self.outcome({})

    def adamw_defaults(self) -> Outcome:
        return self.outcome(ADAMW_DEFAULTS)

    def trl(self) -> Outcome:
        return self.outcome(TRL | {"lora_alpha": 2 * self.case.rank})

    def tuned_adamw(self) -> Outcome:
        assert self.case.adamw_rate is not None
        return self._best_of_grid("adamw", self.at_rate("adamw", self.case.adamw_rate))

    def tuned_spectral(self) -> Outcome:
        return self._best_of_grid("spectral", self.auto())

    def _best_of_grid(self, name: str, first: Outcome) -> Outcome:
        """Of rates a factor of 2 apart. The grid grows until its best is not at an edge."""
        best = first
        for factor in (2, 0.5):
            while (other := self.at_rate(name, best.rate * factor)).loss < best.loss:
                best = other
            if best is not first:
                break
        return best

    def gain(self, peer: Outcome) -> Gain:
        """Runs with the defaults halve until one misses the peer's loss. The last two are interpolated."""
        steps, longer = self.case.steps, self.auto()
        if longer.loss > peer.loss:
            return Gain(1, peer.seconds / longer.seconds, "under ")
        while (half := steps // 2) >= FEWEST_STEPS:
            shorter = self.outcome({}, half)
            if shorter.loss > peer.loss:
                part = (peer.loss - longer.loss) / (shorter.loss - longer.loss)
                seconds = longer.seconds * (shorter.seconds / longer.seconds) ** part
                return Gain(self.case.steps / (steps * (half / steps) ** part), peer.seconds / seconds, "")
            steps, longer = half, shorter
        return Gain(self.case.steps / steps, peer.seconds / longer.seconds, "over ")


def _train(options: dict[str, Any]) -> Outcome:
    times: list[float] = []
    fixed = {"eval.initial_validation": False, "eval.samples": 0}
    fixed |= {"eval.interval": options["train.max_steps"], "callbacks": [lambda _: times.append(time.process_time())]}
    with tempfile.TemporaryDirectory() as out_dir, contextlib.redirect_stdout(sys.stderr):
        try:
            result = litlora.finetune_lora(**_SHARED | options, **fixed, out_dir=out_dir)
        except litlora.TrainingError as error:
            print(error)
            return Outcome(math.inf, math.nan, options.get("optimizer.lr", math.nan))
        rate = read_recipe(result.adapter_dir / RECIPE_FILE)["optimizer"]["lr"]
    seconds = (times[result.steps - 1] - times[0]) * result.steps / (result.steps - 1)  # Without loading and validating
    return Outcome(round(result.val_loss, 4), round(seconds, 1), rate)


def _cell(figure: Callable[[], object] | None) -> object:
    try:
        return figure() if figure else ""
    except NotRun:
        return "not run"


def _loss_row(runs: Runs) -> list[object]:
    def with_rate(outcome: Callable[[], Outcome]) -> Callable[[], str]:
        return lambda: "{0.loss:.3f} at {0.rate:.2g}".format(outcome())

    has_peers, searches = runs.case.adamw_rate is not None, runs.case.searches_spectral
    figures = [
        lambda: f"{runs.adamw_defaults().loss:.3f}",
        (lambda: f"{runs.trl().loss:.3f}") if has_peers else None,
        with_rate(runs.tuned_adamw) if has_peers else None,
        with_rate(runs.auto),
        with_rate(runs.tuned_spectral) if searches else None,
        (lambda: f"{runs.auto().loss / runs.tuned_spectral().loss - 1:.1%}") if searches else None,
    ]
    return list(map(_cell, figures))


def _gain_row(runs: Runs) -> list[object]:
    return [_cell(lambda: runs.gain(runs.trl())), _cell(lambda: runs.gain(runs.tuned_adamw()))]


def _mean_gain(column: Iterable[object]) -> object:
    gains = [gain for gain in column if isinstance(gain, Gain)]
    if not gains:
        return ""
    steps, seconds, bounds = zip(*gains, strict=True)
    bound = "about " if len(words := {*bounds} - {""}) > 1 else "".join(words)
    return Gain(statistics.geometric_mean(steps), statistics.geometric_mean(seconds), bound)


def overhead(parser: argparse.ArgumentParser) -> None:
    """The CPU time of each optimizer's update, beside that of the rest of a step of 16 short instructions."""
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    options = {"checkpoint_dir": args.model, "data.path": args.folder / "instructions.json", "lora_r": args.rank}
    print(header("Optimizer", "Tokens in a step", "Forward and backward", "Update", "Added"))
    for name in ("adamw", "spectral"):
        with started(options | {"optimizer.name": name, "accelerator": "cpu", "compile": False}) as trainer:
            for batch in first_batches(trainer, 2):  # The first warms up.
                began = time.process_time()
                for micro_batch in trainer.micro_batches(batch):
                    trainer.accumulate(micro_batch)
                passes = time.process_time() - began
                trainer.optimizer.step(batch.trained_tokens, 1e-4)
                update = time.process_time() - began - passes
        print(row(name, batch.tokens, f"{passes:.2f} s", f"{update:.3f} s", f"{update / passes:.1%}"))


def sweep_cost(parser: argparse.ArgumentParser) -> None:
    """The CPU time of a sweep of eight rates, beside that of one run with the same options."""
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=PYTHIA_70M)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    options = split(args.folder, Case(args.model, "instructions", args.steps, None)) | _SHARED
    options |= {"checkpoint_dir": args.model, "train.max_steps": args.steps}
    print(header("Command", "CPU seconds", "Held-out loss"))
    for command in (litlora.sweep, litlora.finetune_lora):
        with tempfile.TemporaryDirectory() as out_dir, contextlib.redirect_stdout(sys.stderr):
            began = time.process_time()
            result = command(**options, out_dir=out_dir)
        print(row(command.__name__, f"{time.process_time() - began:.0f}", f"{result.val_loss:.3f}"), flush=True)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, help="In place of each case's own.")
    parser.add_argument("--results", type=Path, default=Path("out/steps.jsonl"), help="The file of finished runs.")
    parser.add_argument("--only_tables", action="store_true", help="Train nothing, and show what the file has.")
    add_write_option(parser)
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    losses, gains = {}, {}
    wanted = [(CASES[name], seed) for name in args.cases for seed in args.seeds or CASES[name].seeds]
    for case, seed in wanted:
        runs = Runs(case, seed, args.folder, args.results, may_train=not args.only_tables)
        notes = [f"{case.steps} steps", *[f"rank {case.rank}"] * (case.rank != 16)]
        notes += [*[f"{case.rows} rows"] * bool(case.rows), *[f"seed {seed}"] * (len(args.seeds or case.seeds) > 1)]
        label = ", ".join([case.model.partition("/")[2], case.data, *notes])
        losses[label] = _loss_row(runs)
        if case.adamw_rate is not None:
            gains[label] = _gain_row(runs)
    gains["Geometric mean"] = [_mean_gain(cells[column] for cells in gains.values()) for column in range(2)]
    peers = "TRL's settings", "AdamW at its best rate"
    headings = header(
        "Held-out loss", "AdamW at 2e-4", *peers, "`auto`", "Spectral at its best rate", "`auto` is above it by"
    )
    publish("losses", [headings, *(row(label, *cells) for label, cells in losses.items())], args.write)
    headings = header("Fewer steps (and CPU seconds) to the loss of", *peers)
    publish("gains", [headings, *(row(label, *cells) for label, cells in gains.items())], args.write)
