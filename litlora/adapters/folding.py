"""What a PEFT adapter changes besides the decoder's linear layers, applied to the checkpoint instead of the model.

That is full tensors (`modules_to_save`, trained biases, a resized embedding), and LoRA on the embedding or on a vision
tower. The decoder then needs no case for any of them.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from litlora.adapters.peft import StoredAdapter
from litlora.adapters.peft_import import AdapterTensor
from litlora.adapters.peft_names import PREFIX
from litlora.adapters.targets import adaptable_paths
from litlora.checkpoint.folder import READ_ELEMENTS, Checkpoint, WeightedCheckpoint, begins_with
from litlora.checkpoint.storage import Weight
from litlora.model.config import Dtypes, LoRAConfig

_FULL_TENSOR = re.compile(
    rf"{re.escape(PREFIX)}(?P<module>.+?)"
    r"(?P<wrappers>(?:\.(?:base_layer|token_adapter|original_module|modules_to_save|default))*)"
    r"(?P<kind>\.bias|[._]weight)"
)
_FACTORS = {".lora_A.weight": ".lora_B.weight", ".lora_embedding_A": ".lora_embedding_B"}
_C = TypeVar("_C", bound=Checkpoint)


@dataclass(frozen=True)
class _AdaptedWeight:
    """A weight with its adapter added, in float32."""

    base: Weight
    a: AdapterTensor  # (r, in)
    b: AdapterTensor  # (out, r)
    magnitude: AdapterTensor | None  # (out,), of DoRA
    scale: float
    is_embedding: bool  # Its rows are the inputs

    dtype, is_float = "F32", True

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def fits(self) -> bool:
        shape, rank = self.shape[::-1] if self.is_embedding else self.shape, self.a.shape[:1]
        dora_fits = self.magnitude is None or self.magnitude.shape == shape[:1]
        return (self.a.shape, self.b.shape) == (rank + shape[1:], shape[:1] + rank) and len(shape) == 2 and dora_fits

    def rows(self, start: int, stop: int) -> Tensor:
        rows = self._sum(start, stop)
        if self.magnitude is None:
            return rows
        if self.is_embedding:
            return rows * (self.magnitude.read().float() / self._column_norms)
        return rows * (self.magnitude.rows(start, stop).float() / rows.norm(dim=1))[:, None]

    def _sum(self, start: int, stop: int) -> Tensor:
        a, b = self.a.read(), self.b.read()
        left, right = (a.T, b.T) if self.is_embedding else (b, a)
        return torch.addmm(
            self.base.rows(start, stop).float(), left[start:stop].float(), right.float(), alpha=self.scale
        )

    @functools.cached_property
    def _column_norms(self) -> Tensor:
        step = max(1, READ_ELEMENTS // self.shape[1])
        squares = [self._sum(row, row + step).square().sum(0) for row in range(0, self.shape[0], step)]
        return torch.stack(squares).sum(0).sqrt()


def fold(adapter: StoredAdapter, checkpoint: _C) -> tuple[StoredAdapter, _C]:
    """The adapter without those tensors, and the checkpoint with them. Any that has no place stays in the adapter.

    Before the weights are downloaded, only the config changes.
    """
    folding = _Folding(adapter, checkpoint)
    folding.take_full_tensors()
    folding.take_low_rank_tensors()
    return replace(adapter, tensors=folding.remaining, is_folded=True), folding.result()


@dataclass(frozen=True)
class _ShapeOnly:
    name: str
    shape: tuple[int, ...]


class _Folding:
    def __init__(self, adapter: StoredAdapter, checkpoint: Checkpoint) -> None:
        self._adapter, self._checkpoint, self.remaining = adapter, checkpoint, dict(adapter.tensors)
        self._embedding, self._head = (checkpoint.stored_module(name) + ".weight" for name in ("embedding", "head"))
        self._base: dict[str, Any] = _tensors_of(checkpoint)
        if checkpoint.config.tied_head:
            self._base[self._head] = self._base[self._embedding]
        self._tensors = dict(self._base)
        family = checkpoint.family
        self._unloaded = {plain: name for name in self._base if (plain := family.unloaded_name(name))}

    def take_full_tensors(self) -> None:
        """Of two tied weights, a copy in `modules_to_save` changes only one. Any other tensor changes both."""
        originals: dict[str, Any] = {}
        copies: dict[str, Any] = {}
        for key, tensor in list(self.remaining.items()):
            match = _FULL_TENSOR.fullmatch(key)
            if match and ".lora_" not in key and (name := self._claim(match["module"] + match["kind"], key)):
                is_copy = "modules_to_save" in match["wrappers"] or not match["wrappers"]
                is_copy = is_copy and match["module"].endswith(self._adapter.saved_modules)
                (copies if is_copy else originals)[name] = self._checked(key, tensor, name)
        if self._checkpoint.config.tied_head:
            for tensors in (originals, copies) if self._adapter.keeps_tie else (originals,):
                if shared := tensors.get(self._embedding) or tensors.get(self._head):
                    tensors.setdefault(self._embedding, shared)
                    tensors.setdefault(self._head, shared)
        self._tensors |= originals | copies

    def take_low_rank_tensors(self) -> None:
        own = adaptable_paths(self._checkpoint)
        for key, (first, second) in [(key, pair) for key in self.remaining for pair in _FACTORS.items()]:
            module, is_embedding = key.removesuffix(first), "embedding" in first
            path = module.removeprefix(PREFIX) + ".weight"
            if module == key or module + second not in self.remaining:
                continue
            if module.removeprefix(PREFIX) in own:
                continue  # The decoder runs these itself.
            a, b, magnitude = map(self.remaining.get, keys := (key, module + second, f"{module}.lora_magnitude_vector"))
            if a and b and (name := self._claim(path, *keys)):
                weight = _AdaptedWeight(self._tensors[name], a, b, magnitude, self._adapter.scale, is_embedding)
                if not weight.fits:
                    raise self._adapter.misfit(self._checkpoint, f"{key} is of another shape")
                self._tensors[name] = weight

    def result(self) -> Any:
        checkpoint, tensors = self._checkpoint, self._tensors
        embedding, head = tensors[self._embedding], tensors[self._head]
        if embedding.shape != head.shape:
            cause = f"it gives the embedding {embedding.shape[0]} rows and the head {head.shape[0]}"
            raise self._adapter.misfit(checkpoint, cause)
        tied = checkpoint.config.tied_head and self._are_equal(head, embedding)
        config = replace(checkpoint.config, tied_head=tied, vocab_size=embedding.shape[0])
        if not isinstance(checkpoint, WeightedCheckpoint):
            return replace(checkpoint, config=config)
        if tied:
            del tensors[self._head]
        changed = frozenset(name for name in tensors if tensors[name] is not checkpoint.tensors.get(name))
        return replace(checkpoint, config=config, tensors=tensors, changed=changed)

    def _claim(self, path: str, *keys: str) -> str | None:
        """The checkpoint's name of a tensor that PEFT calls `path`. If it has one, the keys are accounted for."""
        family = self._checkpoint.family
        unloaded = family.unloaded_name(path)
        name = self._unloaded.get(unloaded) if unloaded else self._checkpoint.stored_name(path)
        if name in self._base or (unloaded and not isinstance(self._checkpoint, WeightedCheckpoint)):
            for key in keys:
                self.remaining.pop(key, None)
        return name if name in self._base else None

    def _checked(self, key: str, tensor: Any, name: str) -> Any:
        """The model's own tensor where this only repeats it, so that the two share their memory."""
        base, may_grow = self._base[name], name.startswith(tuple(self._token_modules))
        fits = len(tensor.shape) == len(base.shape) and tensor.shape[may_grow:] == base.shape[may_grow:]
        if not (tensor.is_float and fits):
            raise self._adapter.misfit(self._checkpoint, f"{key} is of another shape or type")
        return base if self._are_equal(tensor, base) else tensor

    @property
    def _token_modules(self) -> list[str]:
        """The modules that have a row for each token."""
        return [name.removesuffix("weight") for name in (self._embedding, self._head)]

    def _are_equal(self, first: Any, second: Any) -> bool:
        can_read = isinstance(self._checkpoint, WeightedCheckpoint) and first.shape == second.shape
        return first is second or (can_read and begins_with(first, second))


def _tensors_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(checkpoint, WeightedCheckpoint):
        return dict(checkpoint.tensors)
    model = checkpoint.empty_model(LoRAConfig(), Dtypes())
    shapes: Mapping[str, tuple[int, ...]] = {
        name: shape[::-1] if checkpoint.is_transposed(model, parameter) else shape
        for parameter, stack in checkpoint.stored_shapes(model)
        for name, shape in stack.items()
    }
    return {name: _ShapeOnly(name, shape) for name, shape in shapes.items()}
