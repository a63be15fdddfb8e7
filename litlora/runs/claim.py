"""Choosing and locking a run's folder: a new one, or with `resume` the folder of the run that it continues."""

import contextlib
import fcntl
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from litlora.errors import CheckpointError, OptionError
from litlora.files import read_json
from litlora.runs import atomic
from litlora.runs.folder import (
    FINAL,
    INITIAL,
    LOCK_FILE,
    LOGS,
    RECORD_FILE,
    STATE_FILE,
    STEP_GLOB,
    SUMMARY_FILE,
    Run,
    is_adapter,
    numbered_folder,
    runs_of,
    saved_steps,
    step_of,
)
from litlora.runs.foreign import fixed_names, is_ours
from litlora.runs.identity import Identity
from litlora.runs.state import FORMAT, State, newest_state, recorded_identity

_START_OVER = "leave out --resume to start a new run, which keeps the old one"
_NO_STATE = "none of its checkpoints holds the optimizer's state"
_LENGTH_OPTIONS = ("train.epochs", "train.max_steps")
_SHAPES_THE_WEIGHTS = ("lora_", "method", "the model's", "the weights")  # How such differences begin


@dataclass(frozen=True)
class Claim:
    folder: Path
    state: State | None = None
    finished: bool = False
    notes: tuple[str, ...] = ()


@contextlib.contextmanager
def claim_out_dir(out_dir: Path, identity: Identity, resume: bool) -> Iterator[Claim]:
    """No other run can take the folder until this ends, or until this process dies."""
    if is_adapter(out_dir) or (out_dir / STATE_FILE).exists():
        raise OptionError(
            f"The out_dir {out_dir} is an adapter or a checkpoint. To resume a run, name the folder that holds its "
            "checkpoints. To train on from an adapter, give it as --initial_adapter, with another out_dir."
        )
    with contextlib.ExitStack() as locks:
        try:
            runs = runs_of(out_dir)
            claim = _resumed(out_dir, runs, identity, locks) if resume else _fresh(out_dir, runs, identity, locks)
        except OSError as error:
            raise OptionError(f"Can't write to the out_dir {out_dir}: {error.strerror}. Choose another.") from None
        yield claim


def _fresh(out_dir: Path, runs: list[Run], identity: Identity, locks: contextlib.ExitStack) -> Claim:
    """`out_dir` itself, or else a numbered folder inside it. `mkdir` is atomic, so two runs never get the same."""
    out_dir.mkdir(parents=True, exist_ok=True)
    in_the_way = fixed_names(out_dir)
    initial, copy = identity.options.get("initial_adapter"), out_dir / INITIAL
    if initial and os.path.lexists(copy) and Path(initial) != copy:
        in_the_way.append(copy)
    if not runs and not in_the_way and _try_mkdir(out_dir / LOGS) and _lock(out_dir, locks):
        _write_record(out_dir, _new_record(1, runs, identity))
        return Claim(out_dir)
    numbers = itertools.count(max((run.number for run in runs), default=1) + 1)
    number = next(number for number in numbers if _try_mkdir(numbered_folder(out_dir, number)))
    folder = numbered_folder(out_dir, number)
    (folder / LOGS).mkdir()
    _lock(folder, locks)
    _write_record(folder, _new_record(number, runs, identity))
    what = "a run" if runs else (in_the_way or [out_dir / LOGS])[0].name
    notes = (
        f"{out_dir} holds {what} already, so this run goes to {folder}.",
        f"From now on, other commands take {out_dir} to mean this run.",
    )
    return Claim(folder, notes=notes)


def _resumed(out_dir: Path, runs: list[Run], identity: Identity, locks: contextlib.ExitStack) -> Claim:
    """The latest run with this identity. If it saved nothing it starts again, unless an older one can resume."""
    if not runs and (saved_steps(out_dir) or _was_just_claimed(out_dir)):
        runs = [Run(out_dir, {})]
    differences = [_differences(run, identity) for run in runs]
    same = [run for run, found in zip(runs, differences, strict=True) if not found]
    if unfinished := list(itertools.takewhile(lambda run: not _is_finished(run.folder), same)):
        run = next((run for run in unfinished if saved_steps(run.folder)), unfinished[0])
        claim = _take_over(run, locks)
        _make_latest(run, runs, identity)
        return claim
    if same:
        with contextlib.suppress(OSError):  # A finished run may be read-only.
            _make_latest(same[0], runs, identity)
        folder = same[0].folder
        return Claim(folder, finished=True, notes=(f"The run in {folder} is finished, so nothing is left to train.",))
    if not runs or not runs[0].saved:
        return _fresh(out_dir, runs, identity, locks)
    if not _may_start_beside(runs[0], runs, identity):
        raise _refusal(runs[0], differences[0])
    claim = _fresh(out_dir, runs, identity, locks)
    note = f"The run in {runs[0].folder} is finished and had another model or other data, so a new one starts."
    return replace(claim, notes=(note, *claim.notes))


def _may_start_beside(latest: Run, runs: list[Run], identity: Identity) -> bool:
    """Whether a new run may start beside it. Not if only options differ: the user may be trying to extend it."""
    if not (latest.record and _is_finished(latest.folder)):
        return False
    initial, saved = identity.options.get("initial_adapter"), recorded_identity(latest)
    # That adapter was chosen because an earlier run began with it, and a new run might begin with a later one.
    if initial and initial in (recorded_identity(run).options.get("initial_adapter") for run in runs if run.record):
        return False
    return (identity.weights, identity.train) != (saved.weights, saved.train)


def _take_over(run: Run, locks: contextlib.ExitStack) -> Claim:
    folder = run.folder
    (folder / LOGS).mkdir(exist_ok=True)
    if not _lock(folder, locks):
        raise OptionError(f"The run in {folder} is still running. Stop it first, or {_START_OVER}.")
    tempfile.TemporaryFile(dir=folder).close()  # Raises if we could not save here.
    state, faults = newest_state(folder)
    if state is None and faults:
        raise CheckpointError(f"{faults[0]} No earlier one is complete. Copy the folder again, or {_START_OVER}.")
    if foreign := next((path for path in fixed_names(folder) if not is_ours(path)), None):
        raise OptionError(f"{foreign} is not this run's, but the run needs that name. Move it, or {_START_OVER}.")
    if state is None and any(step_of(path) is not None for path in fixed_names(folder)):
        raise _refusal(run, [_NO_STATE])
    atomic.remove_leftovers(folder, STEP_GLOB, f"{FINAL}*", f"{STEP_GLOB}/*")
    note = f"Resuming from {state.folder}" if state else f"The run in {folder} has no checkpoint, so it starts again."
    return Claim(folder, state, notes=(*faults, note))


def _make_latest(run: Run, runs: list[Run], identity: Identity) -> None:
    """So that later commands take `out_dir` to mean this run."""
    if not os.path.lexists(run.folder / RECORD_FILE):
        _write_record(run.folder, _new_record(1, runs, identity))
    elif run.record and run is not runs[0]:
        _write_record(run.folder, run.record | {"resumed": _later_than(runs)})


def _differences(run: Run, identity: Identity) -> list[str]:
    if state := newest_state(run.folder)[0]:  # Unlike the run's record, it knows which precision was chosen.
        return identity.differences(state.identity)
    if run.record:
        return identity.differences(recorded_identity(run))
    return [_NO_STATE] if run.saved and not saved_steps(run.folder) else []


def _refusal(run: Run, reasons: list[str]) -> OptionError:
    """The causes, and each way forward that would work."""
    changed = {reason.partition(" was ")[0] for reason in reasons}
    sentences = [f"Can't resume the run in {run.folder}, because {'; '.join(reasons)}."]
    if is_extension := not changed.isdisjoint(_LENGTH_OPTIONS):
        sentences.append("A run's length is fixed when it starts, since the learning rate schedule depends on it.")
    if _is_finished(run.folder):
        sentences.append("That run is finished.")
    elif _NO_STATE not in reasons:
        sentences.append("To finish that run, undo the change.")
    # The saved weights suit the new run only if its model and the shape of its adapters are the same.
    if run.saved and not any(name.startswith(_SHAPES_THE_WEIGHTS) for name in changed - {"lora_dropout"}):
        goal = "train for longer" if is_extension else "train further"
        how = f"add --initial_adapter {run.saved}" if is_adapter(run.saved) else f"name {run.saved} as the model"
        sentences.append(f"To {goal}, start a new run from its weights: leave out --resume, and {how}.")
    sentences.append("To start over, just leave out --resume. The old run is kept.")
    return OptionError(" ".join(sentences))


def _was_just_claimed(folder: Path) -> bool:
    """Whether a process claimed it and died before it wrote its record."""
    logs = folder / LOGS
    return logs.is_dir() and all(name.startswith(".") for name in os.listdir(logs)) and not fixed_names(folder)


def _is_finished(folder: Path) -> bool:
    summary = folder / SUMMARY_FILE
    has_result = (folder / FINAL).exists() and is_ours(summary)
    return has_result and read_json(summary).get("ending") not in ("max_time", "callback")


def _try_mkdir(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _lock(folder: Path, locks: contextlib.ExitStack) -> bool:
    file = locks.enter_context((folder / LOCK_FILE).open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks. New runs still keep apart there.
        pass
    return True


def _new_record(number: int, runs: list[Run], identity: Identity) -> dict[str, Any]:
    place = {"number": number, "inside": number > 1}
    return {"format": FORMAT, **place, "started": _later_than(runs), "identity": asdict(identity)}


def _later_than(runs: list[Run]) -> float:
    """Now, unless another machine's clock was ahead."""
    return max([time.time(), *(run.last_started + 1e-3 for run in runs)])


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    atomic.write_text(folder / RECORD_FILE, json.dumps(record, indent=2) + "\n")
