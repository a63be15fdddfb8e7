"""A digest of each prompt that a run trains on, by which `evaluate` knows such rows even once the data has moved."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from litlora.runs import atomic
from litlora.runs.folder import RECORD_FILE, TRAINED_PROMPTS_FILE, identity_files

_DTYPE = np.dtype("<i8")


def write_trained_prompts(run_folder: Path, digests: NDArray[np.int64]) -> None:
    path = run_folder / TRAINED_PROMPTS_FILE
    np.unique(digests).astype(_DTYPE).tofile(atomic.partial_of(path))
    atomic.publish(path)


def read_trained_prompts(model_folder: Path) -> NDArray[np.int64] | None:
    """None for weights that have left their run's folder, and for a run of an earlier release."""
    path = model_folder.parent / TRAINED_PROMPTS_FILE
    is_known = model_folder.parent / RECORD_FILE in identity_files(model_folder) and path.exists()
    return np.fromfile(path, _DTYPE) if is_known else None
