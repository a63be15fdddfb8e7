"""Which folder a run gets: a fresh one, or with `resume` that of the run which it continues."""

import contextlib
import fcntl
import itertools
import json
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from litlora.checkpoint.adapter import CONFIG_FILE
from litlora.checkpoint.files import read_json
from litlora.errors import CheckpointError, OptionError
from litlora.resume import atomic
from litlora.resume.identity import Identity
from litlora.resume.state import FORMAT, STATE_FOLDER, State, newest_state, read_record, saved_steps

_RECORD, _LOCK = "logs/run.json", "logs/.lock"
_START_ANEW = "leave out --resume to start a new run beside it"
_NO_STATE = "none of its folders holds the optimizer's state, which litlora 0.1 did not save"


@dataclass(frozen=True)
class Claim:
    folder: Path
    state: State | None = None
    finished: bool = False
    notes: tuple[str, ...] = ()


@contextlib.contextmanager
def claim_out_dir(wanted: Path, identity: Identity, resume: bool) -> Iterator[Claim]:
    """No other run can take the folder until this ends, or until this process dies."""
    if (wanted / CONFIG_FILE).exists() or (wanted / STATE_FOLDER / "state.json").exists():
        raise OptionError(
            f"The out_dir {wanted} is an adapter or a checkpoint. To resume a run, name the folder that holds its "
            "checkpoints. To train on from an adapter, give it as --initial_adapter, with another out_dir."
        )
    with contextlib.ExitStack() as locks:
        try:
            claim = (_continued(wanted, identity, locks) if resume else None) or _fresh(wanted, identity, locks)
        except OSError as error:
            raise OptionError(f"Can't write to the out_dir {wanted}: {error.strerror}. Choose another.") from None
        yield claim


def initial_adapters(wanted: Path) -> list[tuple[Path, str | None]]:
    """The runs of this out_dir, newest first, each with the adapter that it began with."""
    with contextlib.suppress(OSError):  # Claiming the folder says what is wrong with it.
        runs = [folder for folder in _runs_newest_first(wanted) if (folder / _RECORD).exists()]
        return [(run, read_record(run / _RECORD)["identity"].options.get("initial_adapter")) for run in runs]
    return []


def _fresh(wanted: Path, identity: Identity, locks: contextlib.ExitStack) -> Claim:
    """`wanted`, or its first numbered sibling that holds no run. Making `logs` takes it, even against a race."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        if not _has_results(folder) and _made_logs(folder) and _lock(folder, locks):
            break
    _write_record(folder, number, identity)
    return Claim(folder, notes=() if number == 1 else (f"{wanted} holds a run already, so this one goes to {folder}",))


def _continued(wanted: Path, identity: Identity, locks: contextlib.ExitStack) -> Claim | None:
    """The newest run that is this one. One that saved nothing starts again, unless an older one can go on."""
    runs = {folder: _differences(folder, identity) for folder in _runs_newest_first(wanted)}
    same = [folder for folder, differences in runs.items() if not differences]
    unfinished = list(itertools.takewhile(lambda folder: not _is_finished(folder), same))
    if unfinished:
        return _take_over(
            next((folder for folder in unfinished if saved_steps(folder)), unfinished[0]), identity, locks
        )
    if same:
        return Claim(same[0], finished=True, notes=(f"The run in {same[0]} is finished, so nothing is left to train.",))
    if runs and _has_results(newest := next(iter(runs))):
        raise _refusal(newest, runs[newest])
    return None


def _take_over(folder: Path, identity: Identity, locks: contextlib.ExitStack) -> Claim:
    (folder / "logs").mkdir(exist_ok=True)
    if not _lock(folder, locks):
        raise OptionError(f"The run in {folder} is still going. Stop it first, or {_START_ANEW}.")
    tempfile.TemporaryFile(dir=folder).close()  # Raises if we could not save here.
    state, faults = newest_state(folder)
    if state is None and faults:
        raise CheckpointError(f"{faults[0]} No earlier one is whole. Copy the folder again, or {_START_ANEW}.")
    if state is None and any(folder.glob("step-*")):
        raise _refusal(folder, [_NO_STATE])
    atomic.remove_leftovers(folder)
    if not (folder / _RECORD).exists():
        _write_record(folder, 1, identity)
    note = f"Resuming from {state.folder}" if state else f"The run in {folder} has no checkpoint, so it starts again."
    return Claim(folder, state, notes=(*faults, note))


def _runs_newest_first(wanted: Path) -> list[Path]:
    """A folder that the user named like a sibling is no sibling, and its record says so."""
    started = {wanted: 0.0} if _has_results(wanted) or _was_just_claimed(wanted) else {}
    for folder in wanted.parent.iterdir() if wanted.parent.is_dir() else ():
        name = re.fullmatch(rf"{re.escape(wanted.name)}(?:-(\d+))?", folder.name)
        if name and (folder / _RECORD).exists():
            record = read_record(folder / _RECORD)
            if name[1] is None or int(name[1]) == record["number"] > 1:
                started[folder] = record["started"]
    return sorted(started, key=started.__getitem__, reverse=True)


def _differences(folder: Path, identity: Identity) -> list[str]:
    if state := newest_state(folder)[0]:  # Unlike the run's record, it knows which precision was chosen.
        return identity.differences(state.identity)
    if (folder / _RECORD).exists():
        return identity.differences(read_record(folder / _RECORD)["identity"])
    if _has_results(folder) and not saved_steps(folder):
        return [_NO_STATE]
    return []


def _refusal(folder: Path, reasons: list[str]) -> OptionError:
    remedy = "Its adapters still load. To train," if _NO_STATE in reasons else "Undo what has changed, or"
    return OptionError(f"Can't resume the run in {folder}, because {'; '.join(reasons)}. {remedy} {_START_ANEW}.")


def _has_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("final", "summary.json")) or any(folder.glob("step-*"))


def _was_just_claimed(folder: Path) -> bool:
    """By a process that died before it wrote its record."""
    return (folder / "logs").is_dir() and all(path.name.startswith(".") for path in (folder / "logs").iterdir())


def _is_finished(folder: Path) -> bool:
    summary = folder / "summary.json"
    return (folder / "final").exists() and summary.exists() and read_json(summary).get("ending") != "max_time"


def _made_logs(folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / "logs").mkdir()
    except FileExistsError:
        return False
    return True


def _lock(folder: Path, locks: contextlib.ExitStack) -> bool:
    file = locks.enter_context((folder / _LOCK).open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks. New runs still keep apart there.
        pass
    return True


def _write_record(folder: Path, number: int, identity: Identity) -> None:
    record = {"format": FORMAT, "number": number, "started": time.time(), "identity": asdict(identity)}
    atomic.write_text(folder / _RECORD, json.dumps(record, indent=2) + "\n")
