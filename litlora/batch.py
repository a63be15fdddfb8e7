"""The input of one forward pass, such as a micro-batch: tokens end to end, with no padding and no batch dimension.

The letters of the shapes, here and everywhere: T packed tokens, S segments, K keys of all segments, N picked tokens,
D width, V vocabulary, H query heads, G key-value heads, E head size, R the summed LoRA rank of a layer's adapters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

NO_TARGET = -100


class Piece(NamedTuple):
    """Consecutive tokens of a sequence that is being continued."""

    tokens: Sequence[int]
    past: int  # The tokens before them, which are in the KV cache
    length: int  # Of the full sequence


@dataclass(frozen=True)
class Batch:
    """A segment is a run of tokens that attend to its keys, causally and aligned at the end.

    It has more keys than tokens where its example's beginning was computed by another segment, or is in the KV cache.
    A shared prefix is a beginning of the previous segment's keys, so `segments` alone says where the examples fork.
    """

    tokens: Tensor  # (T,)
    positions: Tensor  # (T,), within the example
    lengths: Tensor  # (T,), of the example: some RoPE scalings depend on it
    segments: tuple[tuple[int, int], ...]  # Tokens and keys of each, on the host so that reading them never waits
    token_bounds: Tensor  # (S + 1,), int32
    key_bounds: Tensor  # (S + 1,), int32
    longest: int  # No segment has more keys
    picked: Tensor  # (N,), the tokens that reach the head
    targets: Tensor | None = None  # (N,), or NO_TARGET. Without targets the model returns logits
    key_index: Tensor | None = None  # (K,), the token behind each key, or T past the last. None: the keys are in order
    dropout_keys: Tensor | None = None  # (T,), random 31-bit integers. None: no dropout
    # For an objective other than supervised training, which sees the targets as a `grid` of answers by tokens
    places: Tensor | None = None  # (N,), of each in the flattened grid
    columns: Tensor | None = None  # (N, columns), such as the reference model's log-probabilities
    grid: tuple[int, int] = (0, 0)
    fixed_shape: bool = False  # Padded to one of a run's few shapes. A CUDA graph may then keep stale `segments`
    # Attention masks by shape. Every layer saves its mask for the backward pass, so the layers share one.
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)

    @classmethod
    def of_pieces(cls, pieces: Sequence[Piece]) -> "Batch":
        """A batch that asks for the logits after each piece."""
        segments = tuple((len(piece.tokens), piece.past + len(piece.tokens)) for piece in pieces)
        token_bounds, key_bounds = ([0, *accumulate(counts)] for counts in zip(*segments, strict=True))
        return cls(
            tokens=torch.tensor([token for piece in pieces for token in piece.tokens]),
            positions=torch.tensor([piece.past + i for piece in pieces for i in range(len(piece.tokens))]),
            lengths=torch.tensor([piece.length for piece in pieces for _ in piece.tokens]),
            segments=segments,
            token_bounds=torch.tensor(token_bounds, dtype=torch.int32),
            key_bounds=torch.tensor(key_bounds, dtype=torch.int32),
            longest=max(keys for _, keys in segments),
            picked=torch.tensor([end - 1 for end in token_bounds[1:]]),
        )

    def picked_dropout_keys(self) -> Tensor | None:
        return None if self.dropout_keys is None else self.dropout_keys[self.picked]

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        empty = {name: torch.empty_like(tensor, device=device) for name, tensor in self.tensors().items()}
        moved = replace(self, masks={}, **empty)  # type: ignore[arg-type]
        moved.refill(self)
        return moved

    def refill(self, source: "Batch") -> None:
        """Copy in a batch of the same shapes from the host."""
        for mine, theirs in zip(self.tensors().values(), source.tensors().values(), strict=True):
            # From pageable memory, the host would wait for the GPU.
            mine.copy_(theirs.pin_memory() if mine.is_cuda else theirs, non_blocking=mine.is_cuda)
