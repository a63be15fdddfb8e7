"""Rotary position embeddings (RoPE), with the scalings that Transformers' configs can name."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from litlora.ops.rotate import rotate


@dataclass(frozen=True)
class RopeConfig:
    """The fields after `kind` carry the names that they have in `config.json`."""

    kind: str
    rope_theta: float
    original_max_position_embeddings: int
    factor: float = 1.0
    partial_rotary_factor: float = 1.0
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    llama_4_scaling_beta: float = 0.0  # Queries grow with the logarithm of their position, past the original context


def _blend(plain: Tensor, rope: RopeConfig, stretched_share: Tensor) -> Tensor:
    return torch.lerp(plain, plain / rope.factor, stretched_share.clamp(0, 1))


def _llama3(plain: Tensor, rope: RopeConfig) -> Tensor:
    rotations = plain * rope.original_max_position_embeddings / math.tau
    return _blend(plain, rope, (rope.high_freq_factor - rotations) / (rope.high_freq_factor - rope.low_freq_factor))


def _yarn(plain: Tensor, rope: RopeConfig) -> Tensor:
    def pair_that_makes(rotations: float) -> float:
        return len(plain) * math.log(rope.original_max_position_embeddings / (rotations * math.tau), rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return _blend(plain, rope, (torch.arange(len(plain)) - first) / (last - first or 0.001))


def _proportional(plain: Tensor, rope: RopeConfig) -> Tensor:
    return plain / rope.factor * (torch.arange(len(plain)) < int(rope.partial_rotary_factor * len(plain)))


SCALINGS: dict[str, Callable[[Tensor, RopeConfig], Tensor]] = {
    "default": lambda plain, rope: plain,
    "linear": lambda plain, rope: plain / rope.factor,
    "dynamic": lambda plain, rope: plain,
    "longrope": lambda plain, rope: plain / torch.tensor(rope.short_factor),
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}


def _amplitude(rope: RopeConfig) -> float:
    if rope.kind not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = math.log(max(rope.factor, 1))
    if rope.kind == "longrope":
        return math.sqrt(1 + growth / math.log(rope.original_max_position_embeddings))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + 0.1 * rope.mscale * growth) / (1 + 0.1 * rope.mscale_all_dim * growth)
    return 1 + 0.1 * growth


def query_growth(rope: RopeConfig, positions: Tensor) -> Tensor:  # (T,) -> (T, 1, 1)
    contexts = positions // rope.original_max_position_embeddings
    return (1 + rope.llama_4_scaling_beta * contexts.log1p())[:, None, None]


class RotaryAngles(nn.Module):
    frequencies: Tensor
    long_frequencies: Tensor

    def __init__(self, rope: RopeConfig, head_size: int) -> None:
        super().__init__()
        self.rope, self.head_size, self.amplitude = rope, head_size, _amplitude(rope)
        self.rotary_dim = head_size if rope.kind == "proportional" else int(head_size * rope.partial_rotary_factor)
        with torch.device("cpu"):  # No file holds these, so they need real values even in a model on the meta device.
            plain = 1.0 / rope.rope_theta ** (torch.arange(0, self.rotary_dim, 2) / self.rotary_dim)
            self.register_buffer("frequencies", SCALINGS[rope.kind](plain, rope), persistent=False)
            if rope.kind == "longrope":
                self.register_buffer("long_frequencies", plain / torch.tensor(rope.long_factor), persistent=False)

    def forward(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:  # 2 x (T,) -> 2 x (T, 1, pairs)
        frequencies, trained_length = self.frequencies, self.rope.original_max_position_embeddings
        if self.rope.kind == "longrope":
            frequencies = torch.where(lengths[:, None] > trained_length, self.long_frequencies, frequencies)
        elif self.rope.kind == "dynamic":
            stretch = 1 + self.rope.factor * (lengths[:, None] / trained_length - 1).clamp(min=0)
            pairs = torch.arange(0, self.rotary_dim, 2, device=lengths.device)
            frequencies = frequencies / stretch ** (pairs / (self.rotary_dim - 2))
        angles = (positions[:, None] * frequencies)[:, None]
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


class Rotation(nn.Module):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # (T, heads, E)
        return rotate(x, cos, sin)
