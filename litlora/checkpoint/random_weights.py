"""Weights drawn as Transformers draws a new model's, which load like stored ones."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from litlora.checkpoint.folder import Checkpoint, WeightedCheckpoint
from litlora.errors import OptionError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.layers import Norm

_ROWS_PER_DRAW = 64  # Each group has its own generator, so that a rank draws little more than its own rows.


@dataclass(frozen=True)
class _RandomTensor:
    """Normally distributed. The values depend on the seed and the name alone."""

    name: str
    shape: tuple[int, ...]
    seed: int
    mean: float
    deviation: float
    zero_row: int | None = None
    is_float = True

    def rows(self, start: int, stop: int) -> Tensor:
        stop, first = min(stop, self.shape[0]), start // _ROWS_PER_DRAW * _ROWS_PER_DRAW
        values = torch.cat([self._draw(row) for row in range(first, stop, _ROWS_PER_DRAW)])[
            start - first : stop - first
        ]
        if self.zero_row is not None and start <= self.zero_row < stop:
            values[self.zero_row - start] = 0
        return values

    def _draw(self, row: int) -> Tensor:
        digest = hashlib.blake2b(f"{self.seed} {self.name} {row}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
        return torch.empty(_ROWS_PER_DRAW, *self.shape[1:]).normal_(self.mean, self.deviation, generator=generator)


def with_random_weights(checkpoint: Checkpoint, seed: int) -> WeightedCheckpoint:
    """Reads no weight file, and downloads none."""
    if checkpoint.family.section is not None:
        raise OptionError(
            f"{checkpoint.source.name} is multimodal, and random_weights makes text models only. "
            f"Name a folder whose config.json is this one's {checkpoint.family.section}."
        )
    config, model = checkpoint.config, checkpoint.empty_model(LoRAConfig(), Dtypes())
    embedding = checkpoint.stored_module("embedding") + ".weight"
    tensors: dict[str, Any] = {}
    for parameter, shapes in checkpoint.stored_shapes(model):
        path, _, kind = parameter.rpartition(".")
        module, mean, deviation = model.get_submodule(path), 0.0, config.initial_deviation
        if kind in (means := getattr(module, "INITIAL_MEANS", {})):
            mean, deviation = means[kind], 0.0
        elif parameter.endswith(".bias"):
            deviation = 0.0
        elif isinstance(module, Norm):
            mean, deviation = float(module.kind != "offset_rms"), 0.0
        elif checkpoint.family.scales_residual_init and parameter.endswith((".projection.weight", ".down.weight")):
            deviation /= math.sqrt(2 * config.layers)
        for name, shape in shapes.items():
            zero_row = config.padding_token if name == embedding else None
            tensors[name] = _RandomTensor(name, shape, seed, mean, deviation, zero_row)
    return WeightedCheckpoint(checkpoint.source, checkpoint.model_type, config, None, tensors)
