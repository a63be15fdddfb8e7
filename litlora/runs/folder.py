"""The layout of a run's folder, the runs that an `out_dir` holds, and which model a path means.

No other module spells the names in a run's folder.

The first run lies in `out_dir` itself, and later ones in `run-2`, `run-3` and so on inside it. litlora 0.2 put those
beside it, as `lora-2`. The folder as a whole means the latest run: the one that was last started or resumed.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from litlora.errors import CheckpointError
from litlora.files import read_json
from litlora.output import unfailing_output

FINAL = "final"  # The trained adapter or model
INITIAL = "initial"  # A copy of the adapter that the run started from
STEP_GLOB = "step-*"  # Checkpoints: each is like `final/`, plus a STATE_FOLDER
SUMMARY_FILE, REPORT_FILE = "summary.json", "report.html"
ROW_FILES = {"path": "data.jsonl", "val_path": "val_data.jsonl"}  # Rows that came from Python, by `data.*` option
LOGS = "logs"
RECORD_FILE, SAMPLES_FILE, LOCK_FILE = f"{LOGS}/run.json", f"{LOGS}/samples.json", f"{LOGS}/.lock"
SWEEP_FILE, SWEEP_REPORT_FILE = f"{LOGS}/sweep.json", "sweep.html"
TRAINED_PROMPTS_FILE, COMPLETIONS_FILE = f"{LOGS}/trained_prompts.bin", f"{LOGS}/completions.jsonl"

# Inside `final/` and each checkpoint
RECIPE_FILE = "hyperparameters.yaml"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
STATE_FOLDER = "resume"
STATE_FILE = f"{STATE_FOLDER}/state.json"

_STEP_NAME = re.compile(r"step-(\d{6,})")
_PART_OF_A_RUN = re.compile(r"final|merged|gguf|((merged|gguf)-)?step-\d+")
_DEMO, _LISTED = "the demo set", 5


@dataclass(frozen=True)
class Run:
    folder: Path
    record: dict[str, Any]  # Its RECORD_FILE. Empty if the weights were copied without it.

    @classmethod
    def at(cls, folder: Path) -> "Run":
        with contextlib.suppress(CheckpointError):
            if (record := read_json(folder / RECORD_FILE)).keys() >= {"format", "number", "started"}:
                return cls(folder, record)
        return cls(folder, {})

    @property
    def number(self) -> int:
        return self.record.get("number", 1)

    @property
    def last_started(self) -> float:
        return self.record.get("resumed", self.record.get("started", 0.0))

    @property
    def final(self) -> Path | None:
        return self.folder / FINAL if _is_model(self.folder / FINAL) else None

    @property
    def saved(self) -> Path | None:
        """Its newest weights."""
        steps = (path for path in self.folder.glob(STEP_GLOB) if step_of(path) is not None and _is_model(path))
        return self.final or max(steps, key=lambda path: step_of(path) or 0, default=None)

    def describe(self) -> str:
        """Its model, data and start time, so that users can tell whether it is the run that they mean."""
        when = time.strftime(", %Y-%m-%d %H:%M", time.localtime(self.last_started)) if self.record else ""
        with contextlib.suppress(OSError, yaml.YAMLError, LookupError, TypeError):
            recipe = yaml.safe_load(((self.saved or self.folder) / RECIPE_FILE).read_bytes())
            paths = recipe["data"]["path"] or _DEMO
            data = ", ".join(Path(path).name for path in ([paths] if isinstance(paths, str) else paths))
            return f"{Path(recipe['checkpoint_dir']).name} on {data:.80}{when}"
        return f"run {self.number}{when}"


@dataclass(frozen=True)
class Choice:
    folder: Path
    note: str | None = None  # For the user, wherever they may have meant another run


def step_folder(run_folder: Path, step: int) -> Path:
    return run_folder / f"step-{step:06d}"


def step_of(folder: Path) -> int | None:
    """The step of a checkpoint's folder, or None for any other name."""
    return int(name[1]) if (name := _STEP_NAME.fullmatch(folder.name)) else None


def saved_steps(run_folder: Path) -> list[int]:
    """The steps of the checkpoints that can be resumed, oldest first."""
    steps = (step_of(state.parent) for state in run_folder.glob(f"{STEP_GLOB}/{STATE_FOLDER}"))
    return sorted(step for step in steps if step is not None)


def numbered_folder(out_dir: Path, number: int) -> Path:
    return out_dir / f"run-{number}"


def trial_folder(sweep_folder: Path, index: int) -> Path:
    return sweep_folder / LOGS / f"trial-{index + 1}"


def export_folder(adapter: Path, kind: str) -> Path:
    """Where an export goes by default: `merged` beside `final`, and `merged-step-000100` beside that checkpoint."""
    return adapter.with_name(kind if adapter.name == FINAL else f"{kind}-{adapter.name}")


def identity_files(adapter: Path) -> list[Path]:
    """The files that record the identity of the run which saved this adapter, as far as they exist."""
    in_a_run = adapter.name == FINAL or step_of(adapter) is not None
    return [path for path in (adapter / STATE_FILE, *[adapter.parent / RECORD_FILE] * in_a_run) if path.exists()]


def is_adapter(folder: Path) -> bool:
    return os.path.exists(folder / ADAPTER_FILES[0])


def runs_of(out_dir: Path) -> list[Run]:
    """The latest first. A folder that the user happened to name `run-7` is left out, as its record has number 1."""
    first = Run.at(out_dir)
    runs = [first] if first.record or first.saved else []
    runs += [run for run in _numbered(out_dir, "run") if run.record.get("inside")]
    real = out_dir.resolve()
    runs += [run for run in _numbered(real.parent, real.name) if not run.record.get("inside")]
    return sorted(runs, key=lambda run: (run.last_started, run.number), reverse=True)


def choose_model(path: str | os.PathLike[str], *, publishing: bool = False, to_train_on: bool = False) -> Choice:
    """An `out_dir` means its latest run's `final/`. Any other path means itself.

    Args:
        publishing: Refuse to choose among several runs, since an upload can't be undone.
        to_train_on: Skip runs that have saved nothing. Another rank may have just begun ours in this folder.
    """
    folder = Path(path).expanduser()
    runs = runs_of(folder)
    if _is_model(folder) and not any(run.final for run in runs):
        runs = []
    with_weights = [run for run in runs if run.saved]
    if not (runs := with_weights if to_train_on else runs):
        return Choice(folder, note_if_outdated(folder))
    latest = runs[0]
    if latest.final is None:
        instead = f", or name one of these:{_listed(with_weights)}" if with_weights else "."
        which = "latest run" if len(runs) > 1 else "run"
        raise CheckpointError(f"The {which} in {path} has no final/ yet. Finish it with --resume true{instead}")
    if publishing and len(with_weights) > 1:
        raise CheckpointError(f"{path} holds several runs, so nothing was sent. Name one:{_listed(with_weights)}")
    note = f"Using {latest.final} ({latest.describe()})."
    if len(runs) > 1:
        return Choice(latest.final, f"{note}\nIt is the latest of {len(runs)} runs in {path}.")
    return Choice(latest.final, note if _DEMO in note else None)


def trained_folder(path: str | os.PathLike[str], *, publishing: bool = False) -> Path:
    """The folder that `choose_model` chooses. Its note goes to standard error, as a pipe may be reading answers."""
    choice = choose_model(path, publishing=publishing)
    if choice.note:
        with unfailing_output():
            print(choice.note, file=sys.stderr)
    return choice.folder


def note_if_outdated(folder: Path) -> str | None:
    """`out_dir/final` always belongs to the first run, but is easily mistaken for the latest run's."""
    runs = runs_of(folder.parent) if _PART_OF_A_RUN.fullmatch(folder.name) else []
    if not (first := next((run for run in runs[1:] if run.folder == folder.parent), None)):
        return None
    return (
        f"Using {folder}, in the folder of an earlier run ({first.describe()}).\n"
        f"The latest is {runs[0].folder} ({runs[0].describe()})."
    )


def _is_model(folder: Path) -> bool:
    return is_adapter(folder) or os.path.exists(folder / "config.json")


def _numbered(parent: Path, stem: str) -> list[Run]:
    with contextlib.suppress(OSError):
        names = (re.fullmatch(rf"{re.escape(stem)}-(\d+)", name) for name in os.listdir(parent))
        return [run for name in names if name and (run := Run.at(parent / name[0])).number == int(name[1]) > 1]
    return []


def _listed(runs: Sequence[Run]) -> str:
    more = f"; and {len(runs) - _LISTED} older" if len(runs) > _LISTED else ""
    return " " + "; ".join(f"{run.saved} ({run.describe()})" for run in runs[:_LISTED]) + f"{more}."
