"""What the readers of quantised checkpoints have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.checkpoint.tensors import StoredTensor
from litlora.errors import CheckpointError
from litlora.families.family import Settings, Unsupported
from litlora.ops.dequantise import dequantise
from litlora.quant.format import QuantFormat

SCALE_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
_SHARD = re.compile(r"(?P<table>.*)\.shard_\d+\.weight")
# What a quantised checkpoint holds that we don't read. Activations and the KV cache stay in the run's precision.
UNREAD_PIECES = re.compile(r".*\.(?:(?:input|output|activation|input_global|[kvq]|kv)_scale|\w+_zero_point)")


@dataclass(frozen=True)
class PackedTensor(ABC):
    """A quantised module's weight. It can be read like a stored tensor of floats, of shape (out, in)."""

    name: str
    outputs: int
    quant: QuantFormat
    pieces: Mapping[str, StoredTensor]  # The file's tensors, by their names within the module

    dtype, is_float = "F32", True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs, self.quant.inputs

    def rows(self, start: int, stop: int) -> Tensor:
        packed = self.packed_rows(start, min(stop, self.outputs), 0, torch.device("cpu"))
        return dequantise(packed, self.quant.name, self.table()[None] if self.quant.tabled else None, torch.float32)

    @abstractmethod
    def packed_rows(self, start: int, stop: int, table: int, device: torch.device) -> Tensor:
        """`table` is the index of this module's table among those of its layer."""

    def table(self) -> Tensor:
        raise TypeError(f"{self.name} has no table.")


class Module:
    """The tensors of one module, which are checked as they are asked for."""

    def __init__(self, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.name, self._tensors = name, tensors
        self.used: dict[str, StoredTensor] = {}

    def __contains__(self, piece: str) -> bool:
        return f"{self.name}.{piece}" in self._tensors

    def shape(self, piece: str) -> tuple[int, ...]:
        return self._tensors[f"{self.name}.{piece}"].shape if piece in self else ()

    def dtype(self, piece: str) -> str | None:
        return self._tensors[f"{self.name}.{piece}"].dtype if piece in self else None

    def require_scalar(self, piece: str, dtypes: Collection[str]) -> StoredTensor:
        return self.require(piece, dtypes, *(1 for _ in self.shape(piece)))

    def require(self, piece: str, dtypes: Collection[str], *shape: int | None) -> StoredTensor:
        """A size of None may be any."""
        stored = self._tensors.get(f"{self.name}.{piece}")
        if stored is None:
            raise self.damaged(f"it has no {piece}")
        sizes = zip(shape, stored.shape, strict=False)
        fits = len(shape) == len(stored.shape) and all(size and wanted in (None, size) for wanted, size in sizes)
        if stored.dtype not in dtypes or not fits:
            raise self.damaged(f"its {piece} is {stored.dtype} {list(stored.shape)}")
        self.used[piece] = stored
        return stored

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is not quantised as the model's quantization_config says: {cause}. "
            "Check that config.json and the weights are from the same model."
        )


class Scheme(ABC):
    """A checkpoint's `quantization_config`. Making one raises `Unsupported` for a variant that we can't read."""

    label: str
    markers: tuple[str, ...]  # A module that is quantised has one of these tensors

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        names = [name for key in _SKIP_LISTS for name in settings.get(key) or ()]
        # A name stands for whole components of a module's path, and may be a regular expression.
        any_name = "|".join(f"(?:{name})" for name in names) or "(?!)"
        self._skipped = re.compile(rf"(?:^|\.)(?:{any_name})(?:\.|$)")

    def expected_format(self, module: str, inputs: int) -> QuantFormat | None:
        """From the config alone, for a linear module within a block."""
        return None if self._skipped.search(module) else self.quant_format(module, inputs)

    @abstractmethod
    def quant_format(self, module: str, inputs: int) -> QuantFormat | None: ...

    @abstractmethod
    def read(self, module: Module) -> PackedTensor: ...

    def weights(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor | PackedTensor]:
        """With each quantised module's tensors replaced by one `weight`."""
        tensors, suffixes = _with_scale_in_each_shard(tensors), [f".{marker}" for marker in self.markers]
        modules = [name.removesuffix(suffix) for suffix in suffixes for name in tensors if name.endswith(suffix)]
        found = [self.read(Module(name, tensors)) for name in modules]
        used = {piece.name for weight in found for piece in weight.pieces.values()}
        return {name: t for name, t in tensors.items() if name not in used} | {w.name: w for w in found}

    def choice(self, keys: tuple[str, ...], allowed: tuple[object, ...]) -> object:
        """The value of the first of `keys` that is set. The first of `allowed` is the default."""
        key = next((key for key in keys if self.settings.get(key) is not None), None)
        value = allowed[0] if key is None else self.settings[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise Unsupported(f"{self.label} of {key} '{value}'")
        return value


def _with_scale_in_each_shard(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The shards of an FP8 table, such as Qwen4's n-gram embeddings, have one scale for all."""
    found = dict(tensors)
    for shard in filter(None, map(_SHARD.fullmatch, tensors)):
        if scale := tensors.get(shared := f"{shard['table']}.weight_scale"):
            found.pop(shared, None)
            found[f"{shard[0]}_scale"] = scale.part(f"{shard[0]}_scale", scale.shape, 0)
    return found


def tags(table: int, earlier: Tensor) -> Tensor:  # (n,) -> (n, 2)
    return torch.stack([torch.full_like(earlier, table), earlier], 1)
