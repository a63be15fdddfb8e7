"""A digest of each prompt that a run trains on, by which `evaluate` knows such rows even once the data has moved."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from litlora.runs import atomic
from litlora.runs.folder import LOGS, RECORD_FILE, identity_files

_FILE = f"{LOGS}/trained_prompts.bin"
_DTYPE = np.dtype("<i8")


def write_trained_prompts(run_folder: Path, digests: NDArray[np.int64]) -> None:
    np.unique(digests).astype(_DTYPE).tofile(atomic.partial_of(run_folder / _FILE))
    atomic.publish(run_folder / _FILE)


def read_trained_prompts(model_folder: Path) -> NDArray[np.int64] | None:
    """None for weights that have left their run's folder, and for a run of an earlier release."""
    run_folder = model_folder.parent
    is_known = run_folder / RECORD_FILE in identity_files(model_folder) and (run_folder / _FILE).exists()
    return np.fromfile(run_folder / _FILE, _DTYPE) if is_known else None
