"""What describes a decoder and its adapters."""

from dataclasses import dataclass

import torch

from litlora.model.rope import RopeConfig


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    windows: tuple[int | None, ...]  # One per block: the keys that a query sees, or None for all
    rope: RopeConfig
    norm_eps: float
    tied_head: bool
    qkv_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)


@dataclass(frozen=True)
class LoRAConfig:
    """The default adapts nothing."""

    parts: frozenset[str] = frozenset()  # Of query, key, value, projection, gate, up, down and head
    rank: int = 1
    alpha: float = 1
    dropout: float = 0.0
    first_layer: int = 0


@dataclass(frozen=True)
class Dtypes:
    """Adapters are always float32."""

    weights: torch.dtype = torch.float32  # Of the frozen weights, and of what goes into a matmul
    residual: torch.dtype = torch.float32  # Of the stream between the blocks, where large values build up
    matmul: str = "exact"  # Or int8 or fp8, in which the blocks' linear layers are then stored and multiplied

    @classmethod
    def of(cls, precision: str, matmul: str = "exact") -> "Dtypes":
        # Autocast would round float32 weights before each matmul. Stored rounded, they take half the bytes.
        size, _, mode = precision.partition("-")
        weights = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}[size]
        return cls(weights, torch.float32 if mode == "mixed" else weights, matmul)
