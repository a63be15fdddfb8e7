"""A run's own copy of its initial adapter, so that it resumes after the original has moved or gone."""

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path

from litlora.checkpoint.adapter import CONFIG_FILE, WEIGHTS_FILE
from litlora.resume import atomic

_FOLDER = "initial"
_ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def keep_copy(adapter: Path, run_folder: Path) -> None:
    copy = run_folder / _FOLDER
    if copy.exists():
        return
    atomic.partial_of(copy).mkdir(exist_ok=True)
    for name in (*_ADAPTER_FILES, *_TOKENIZER_FILES):
        if (adapter / name).exists():
            shutil.copyfile(adapter / name, atomic.partial_of(copy) / name)
    atomic.publish(copy)


def find_again(named: Path, began_with: Iterable[tuple[Path, str | None]]) -> tuple[str, str] | None:
    """Among runs and the initial adapter that each began with: where this one can be read, and its name then."""
    places = (named, named / "final")
    present = next((place for place in places if (place / CONFIG_FILE).exists()), None)
    copies = [(run / _FOLDER, name) for run, name in began_with if name and (run / _FOLDER / CONFIG_FILE).exists()]
    if present is None:
        return next(((str(copy), name) for copy, name in copies if Path(name) in places), None)
    return next(((str(present), name) for copy, name in copies if _is_same(present, copy)), None)


def _is_same(adapter: Path, copy: Path) -> bool:
    return len(filecmp.cmpfiles(adapter, copy, _ADAPTER_FILES, shallow=False)[0]) == len(_ADAPTER_FILES)
