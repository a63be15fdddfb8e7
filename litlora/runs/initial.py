"""A run's own copy of its initial adapter, so that the run resumes after the original is moved or deleted."""

import contextlib
import filecmp
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litlora.runs import atomic
from litlora.runs.folder import ADAPTER_FILES, FINAL, INITIAL, RECIPE_FILE, is_adapter, runs_of
from litlora.runs.state import recorded_identity

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class EarlierStart:
    """An earlier run that started from the same adapter."""

    adapter: Path  # Where that adapter can be read now
    options: dict[str, Any]  # The run's, by dotted name. `initial_adapter` is where the adapter was then.


def copy_initial_adapter(adapter: Path, run_folder: Path) -> None:
    copy = run_folder / INITIAL
    if copy.exists():
        return
    atomic.partial_of(copy).mkdir(exist_ok=True)
    for name in (*ADAPTER_FILES, *_TOKENIZER_FILES, RECIPE_FILE):
        if (adapter / name).exists():
            shutil.copyfile(adapter / name, atomic.partial_of(copy) / name)
    atomic.publish(copy)


def find_earlier_start(initial_adapter: str, out_dir: str) -> EarlierStart | None:
    """The latest run in `out_dir` that started from this adapter.

    If `initial_adapter` is itself an `out_dir`, it may have gained runs since, so any of its runs can be the one.
    """
    named = Path(initial_adapter).expanduser().resolve()
    places = [*filter(is_adapter, (named, named / FINAL, *(run.folder / FINAL for run in runs_of(named))))]
    with contextlib.suppress(OSError):  # Claiming the folder reports what is wrong with it.
        for run in runs_of(Path(out_dir).expanduser().resolve()):
            options, copy = recorded_identity(run).options if run.record else {}, run.folder / INITIAL
            if not (options.get("initial_adapter") and is_adapter(copy)):
                continue
            if same := next((place for place in places if _is_same(place, copy)), None):
                return EarlierStart(same, options)
            original = Path(options["initial_adapter"])
            was_named = original == named or (original.name == FINAL and named in original.parents[:2])
            if was_named and not is_adapter(original):
                return EarlierStart(copy, options)
    return None


def _is_same(adapter: Path, copy: Path) -> bool:
    return len(filecmp.cmpfiles(adapter, copy, ADAPTER_FILES, shallow=False)[0]) == len(ADAPTER_FILES)
