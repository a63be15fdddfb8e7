"""What a block holds and does during a micro-batch, found by running it on the meta device, whatever its kind."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litlora.batch import Batch, Piece
from litlora.model.gpt import GPT
from litlora.model.kinds import block_kinds
from litlora.model.lora import linear_layers

_TRACED_TOKENS = 4096  # And twice as many. Every size is linear in the tokens.


@dataclass(frozen=True)
class Timeline:
    """The live bytes after each of several ops, each linear in the tokens."""

    fixed: NDArray[np.float64]
    per_token: NDArray[np.float64]

    def at(self, tokens: int) -> float:
        """The highest of them, for so many tokens."""
        return float((self.fixed + self.per_token * tokens).max())


class Work(NamedTuple):
    """Of one pass."""

    ops: float  # That the host dispatches
    bytes_per_token: float  # That ops other than matmuls read and write


@dataclass(frozen=True, eq=False)
class BlockTrace:
    """Its bytes are with the block's input, and without its parameters. The first half ends with the mixer."""

    saved: Timeline  # By the forward pass for the backward pass
    saved_compiled: Timeline
    forward: Timeline
    first_half: Timeline  # In the forward and the backward pass
    second_half: Timeline  # In the forward and the backward pass
    between_halves: Timeline  # In the forward pass
    mixer_backward: Timeline
    forward_work: Work
    backward_work: Work


_traced: dict[Hashable, BlockTrace] = {}


def trace_blocks(model: GPT, device_type: str) -> list[BlockTrace]:
    """One for each block. Those of a kind share theirs."""
    kinds, traces = block_kinds(model), {}
    for index in set(kinds):
        shapes = (parameter.shape for parameter in model.block(index).parameters())
        if (key := (model.config, model.lora, model.dtypes, index, *shapes, device_type)) not in _traced:
            _traced[key] = _fit(model, index, device_type)
        traces[index] = _traced[key]
    return [traces[kind] for kind in kinds]


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that ops have made and that are still alive, after each op."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # By storage
        self.live = 0
        self.timeline: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs, outputs = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_sparse]
            for tree in ((args, kwargs), result)
        )
        self.count(op, inputs, outputs)
        self.timeline.append(self.live)
        return result

    def count(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        read = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if id(storage) not in read and id(storage) not in self.sizes:
                weakref.finalize(storage, self._forget, id(storage))
                self.resize(id(storage), storage.nbytes())

    def resize(self, storage: int, size: int) -> None:
        self.live += size - self.sizes.get(storage, 0)
        self.sizes[storage] = size

    def _forget(self, storage: int) -> None:
        self.live -= self.sizes.pop(storage)


class _FusedNorms(TorchFunctionMode):
    """CUDA's norm saves only its input, where other devices save a float32 copy."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return FusedNorm.apply(args[0]) if function is F.rms_norm else function(*args, **kwargs or {})


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.new_empty(ctx.saved_tensors[0].shape)


class _BlockCounter(LiveBytes):
    """Also notes the bytes that ops move, and what compiled code would save: masks and the results of matmuls."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # All that ops have made
        self.moved: list[int] = []  # By each op

    def count(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        super().count(op, inputs, outputs)
        is_matmul = op.namespace == "litlora" or op.name() == "aten::mm"
        self.saved.update(tensor.untyped_storage() for tensor in outputs if is_matmul or tensor.dtype == torch.bool)
        self.storages.update(
            tensor.untyped_storage() for tensor in outputs if id(tensor.untyped_storage()) in self.sizes
        )
        moves = not (is_matmul or op.is_view or "empty" in op.name() or "view" in op.name())
        self.moved.append(moves * sum(tensor.nbytes for tensor in inputs + outputs))


def _fit(model: GPT, index: int, device_type: str) -> BlockTrace:
    with torch.enable_grad(), _FusedNorms() if device_type == "cuda" else contextlib.nullcontext():
        once, twice = (_trace(model, index, n * _TRACED_TOKENS) for n in (1, 2))
    fitted: dict[str, Any] = {}
    for name in once:
        small, large = (np.array(trace[name], float) for trace in (once, twice))
        line = Timeline(2 * small - large, (large - small) / _TRACED_TOKENS)
        fitted[name] = Work(len(small), float(line.per_token.sum())) if name.endswith("_work") else line
    return BlockTrace(**fitted)


def _trace(model: GPT, index: int, tokens: int) -> dict[str, list[int]]:
    block, counter, marks, dtypes = model.block(index), _BlockCounter(), [], model.dtypes
    positions = torch.empty(tokens, dtype=torch.int64, device="meta")
    batch = replace(Batch.of_pieces([Piece(range(tokens), 0, tokens)]), positions=positions)
    angles = model.angles_of(index)
    cos, sin = (None, None) if angles is None else copy.deepcopy(angles).to("meta")(positions, positions)
    dropout_keys = positions if model.lora.dropout else None
    empty = functools.partial(torch.empty, tokens, device="meta", requires_grad=True)
    carried = [empty(*shape, dtype=dtypes.weights) for shape in block.reads.values()]  # Counted with the carry
    with counter:
        x = empty(model.config.residual_width, dtype=dtypes.residual)
        projected = block.before_mixer(x, cos, sin, dropout_keys)
        counter.storages.clear()
        mixed, passed, _ = block.mix(projected, carried, batch, None)
        counter.saved.update(counter.storages)  # The mixer is never compiled.
        counter.saved.update(tensor.untyped_storage() for tensor in (x, mixed, *projected))
        projected_gradients = sum(tensor.nbytes for tensor in projected)
        del projected, _
        marks.append(len(counter.timeline))
        mixed.register_hook(lambda _: marks.append(len(counter.timeline)))
        y = block.after_mixer(x, mixed, dropout_keys, *passed)
        del passed
        forward, saved = counter.timeline[:], counter.live - y.nbytes
        saved_compiled = sum(storage.nbytes() for storage in counter.saved) + x.nbytes  # And the residual halfway
        layers = [layer for layer in linear_layers(block) if layer.adapted and layer.reads_cast]
        saved_compiled += sum(len(one.lora_a) * (one.inputs + len(one.weight)) * one.dtype.itemsize for one in layers)
        edge, gradient = torch.autograd.graph.get_gradient_edge(y), torch.empty_like(y)
        del y, mixed
        trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
        torch.autograd.grad([edge], [x, *trained], [gradient], allow_unused=True)
    enters, leaves = marks  # The second half
    return {
        "saved": [saved],
        "saved_compiled": [saved_compiled],
        "forward": forward,
        "first_half": counter.timeline[:enters] + counter.timeline[leaves:],
        "second_half": counter.timeline[enters:leaves],
        "between_halves": [counter.timeline[enters - 1]],
        "mixer_backward": [counter.timeline[leaves] + projected_gradients],
        "forward_work": counter.moved[: len(forward)],
        "backward_work": counter.moved[len(forward) :],
    }
