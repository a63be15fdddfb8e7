"""What a check is given, and how it compares results."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.model.gpt import GPT

# Relative errors. Rounding stays several times below these, and a wrong mask, scale or tile goes far above.
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 5e-2, torch.float16: 2e-2}
TOKENS, DISTINCT_ROWS = 192, 61


class Failure(Exception):
    """Its text continues the sentence "The path is not used, because ..."."""


@dataclass(frozen=True)
class Case:
    """The model and the device that a fast path is checked for."""

    model: GPT  # On the meta device
    device: torch.device
    capability: tuple[int, int]
    device_present: bool = True  # If not, as when planning for another machine, no check runs
    training: bool = True
    used: frozenset[str] = frozenset()  # The paths that are chosen so far
    # How the run will use its blocks. Checking them the same way lets the run reuse the compiled code.
    compiled: bool = False
    between_linears: bool = False
    cast_adapters: bool = False
    tokens: int = TOKENS  # Of a usual micro-batch

    @classmethod
    def on(cls, device: torch.device, model: GPT) -> "Case":
        device = torch.empty(0, device=device).device  # With its index, as the ops will see it
        return cls(model, device, torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0))

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtypes.weights

    def random(self, *shape: int, seed: int = 0, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Drawn on the host, with a generator of its own. Large tensors repeat their rows, which is quicker."""
        rows = shape[0] if shape[0] <= 2 * TOKENS else DISTINCT_ROWS
        values = scale * torch.randn(rows, *shape[1:], generator=torch.Generator().manual_seed(seed))
        return repeated(values.to(dtype or self.dtype).to(self.device), shape[0])


def on_device(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton launches its kernels on the current device, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def require_agreement(results: Sequence[Tensor], references: Sequence[Tensor], tolerance: float) -> None:
    """The first of each is the op's value, and any others are its gradients."""
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        error = (result.float() - reference.float()).norm() / reference.float().norm().clamp(min=1e-30)
        if not error <= tolerance:  # Also if it is NaN
            raise Failure(f"its {'gradients' if index else 'values'} differed from the reference by {float(error):.1%}")


def packed_batch(first: int = 130, second: int = 41, shared: int = 40) -> Batch:
    """Two examples with a shared prefix, padded as for a CUDA graph: with filler, empty segments and unused keys."""
    filler = TOKENS - first - second
    segments = (first, first), (second, shared + second), (filler, filler)
    token_bounds, key_bounds = (
        torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        for counts in zip(*segments, (0, 0), (0, 0), strict=True)
    )
    keys = [*range(first), *range(shared), *range(first, TOKENS)]
    positions = torch.tensor([*range(first), *range(shared, shared + second), *range(filler)])
    return Batch(
        tokens=positions.clone(),
        positions=positions,
        lengths=torch.full((TOKENS,), TOKENS),
        segments=segments,
        token_bounds=token_bounds,
        key_bounds=key_bounds,
        longest=TOKENS,
        picked=torch.arange(TOKENS),
        key_index=torch.tensor(keys + [TOKENS] * (TOKENS + 64 - len(keys))) if shared else None,
        fixed_shape=True,
    )


def repeated(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else rows[torch.arange(count, device=rows.device) % len(rows)]
