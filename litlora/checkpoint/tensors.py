"""Reading rows of a checkpoint's safetensors or `.bin` files."""

import json
import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from litlora.errors import CheckpointError
from litlora.files import read_json, read_optional_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference. Each may be cut into shards.
GPTQ_CONFIG_FILE = "quantize_config.json"
_FLOAT_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
DTYPE_NAMES = _FLOAT_DTYPES | {  # As safetensors spells them
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Can't read {path}: {error}. Download or copy it again.") from None


def _map_pickle(path: Path) -> dict[str, Tensor]:
    """The tensors of a `.bin` file, mapped and not read. `weights_only` builds nothing but tensors and containers."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:  # Torch's own text goes on to explain how to run the file's code.
        raise CheckpointError(
            f"{path} holds objects other than tensors, and loading those could run code. Use the model's safetensors."
        ) from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise CheckpointError(
            f"Can't read {path} ({type(error).__name__}): it is damaged, or in the format of torch before 1.6. "
            "Download it again, or write it as safetensors with Transformers' `save_pretrained`."
        ) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold named tensors. Download it again.")
    return {name: tensor.detach() for name, tensor in content.items() if isinstance(tensor, Tensor)}


def weight_formats(folder: Path) -> list[list[str]]:
    """Each set of files that could hold the folder's weights, in order of preference."""
    gptq = read_optional_json(folder / GPTQ_CONFIG_FILE)
    own_name = [f"{Path(str(stem)).name}.safetensors"] if (stem := gptq.get("model_file_base_name")) else []
    return [_shard_names(folder, file_name) for file_name in (*WEIGHT_FILES, *own_name)]


def _shard_names(folder: Path, file_name: str) -> list[str]:
    """`file_name`, or the files that its index names: a folder may hold a second copy under other names."""
    index = folder / f"{file_name}.index.json"
    if (folder / file_name).exists() or not index.exists():
        return [file_name]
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
    start: int = 0  # Its first byte in a safetensors file. In a `.bin` file, within the tensor that it is part of
    whole: str | None = None  # The name of the file's tensor, if this is only a part of it

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_DTYPES.values()

    def rows(self, start: int, stop: int) -> Tensor:
        return self.read(slice(start, stop))

    def part(self, name: str, shape: tuple[int, ...], index: int) -> "StoredTensor":
        """One of the equal runs of values that it consists of."""
        start = self.start + index * math.prod(shape) * DTYPES.get(self.dtype, torch.uint8).itemsize
        return replace(self, name=name, shape=shape, start=start, whole=self.name)

    def read(self, *index: slice) -> Tensor:
        # The file is mapped anew for each read. One long-lived handle would keep every page it touched resident.
        if self.path.suffix == ".bin":
            values = _map_pickle(self.path)[self.whole or self.name]
            if self.whole:
                values = values.flatten().narrow(0, self.start // values.itemsize, math.prod(self.shape))
            return values.view(self.shape)[index].clone(memory_format=torch.contiguous_format)
        # Not with `safe_open`, which parses the header each time. That of a mixture of experts runs to megabytes.
        dtype = DTYPES[self.dtype]
        try:
            mapped = np.memmap(self.path, np.uint8, "c", self.start, (math.prod(self.shape) * dtype.itemsize,))
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Can't read {self.path}: {error}. Download or copy it again.") from None
        wanted = torch.from_numpy(mapped).view(*self.shape, dtype.itemsize)[index]
        return (wanted.clone() if self.start % dtype.itemsize else wanted).view(dtype)[..., 0]


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Reads only the file's header."""
    if path.suffix == ".bin":
        return {
            name: StoredTensor(path, name, tuple(tensor.shape), DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in _map_pickle(path).items()
        }
    with open_safetensors(path), path.open("rb") as file:  # The library checks the header against the file.
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, name, tuple(entry["shape"]), entry["dtype"], 8 + size + entry["data_offsets"][0])
        for name, entry in header.items()
    }


@dataclass(frozen=True)
class Transposed:
    """A weight that is stored as (in, out), read as (out, in)."""

    stored: StoredTensor

    @property
    def dtype(self) -> str:
        return self.stored.dtype

    @property
    def is_float(self) -> bool:
        return self.stored.is_float

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    def rows(self, start: int, stop: int) -> Tensor:
        return self.stored.read(slice(None), slice(start, stop)).T.contiguous()

    def read(self) -> Tensor:
        return self.stored.read().t().contiguous()
