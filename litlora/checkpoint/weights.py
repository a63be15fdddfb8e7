"""Reading rows of a checkpoint's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from litlora.checkpoint.files import read_json
from litlora.errors import CheckpointError

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Can't read {path}: {error}. Download or copy it again.") from None


def weight_file_names(folder: Path) -> list[str]:
    """Only the files that the index names: some folders hold the weights twice, under other tensor names."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map of files in its own folder. Download it again.")
    return sorted(set(weight_map.values()))


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_DTYPES

    def rows(self, start: int, stop: int) -> Tensor:
        # The file is mapped anew for each read. One long-lived handle would keep every page it touched resident.
        with open_safetensors(self.path) as file:
            return file.get_slice(self.name)[start:stop]


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads only the file's header."""
    with open_safetensors(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: StoredTensor(path, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
