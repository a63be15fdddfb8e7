"""Trading time for activation memory. The trade can differ from pass to pass, and never changes the result."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litlora.model.block import Block
from litlora.model.gpt import GPT
from litlora.model.offload import ParkedInputs
from litlora.ops.adapted_matmul import Recomputing


@dataclass(frozen=True)
class Savers:
    """Blocks count from the first adapted one."""

    recomputed_blocks: int = 0  # These keep only their input, and run again in the backward pass
    offloaded_blocks: int = 0  # Of those, these keep even their input on the host
    mlp_tile: int | None = None  # The most tokens that go through an MLP at once


class Saving:
    """Makes a model's blocks follow `savers`. Apply it after compiling, and before sharding."""

    def __init__(self, model: GPT, device: torch.device, savers: Savers = Savers()) -> None:
        self.savers, self._device = savers, device
        for index, block in enumerate(model.blocks, start=-model.lora.backward_from):
            assert isinstance(block, Block)
            block.after_attention = functools.partial(self._tiled, block.after_attention)  # type: ignore[method-assign]
            if index >= 0:
                block.forward = functools.partial(self._recomputed, block.forward, index)  # type: ignore[method-assign]

    @functools.cached_property
    def _parked(self) -> ParkedInputs:
        return ParkedInputs(self._device)

    def _recomputed(self, forward: Callable[..., Tensor], index: int, x: Tensor, *others: Any) -> Tensor:
        if index >= self.savers.recomputed_blocks or not torch.is_grad_enabled():
            return forward(x, *others)
        with (
            self._parked.saving(first=index == 0) if index < self.savers.offloaded_blocks else contextlib.nullcontext()
        ):
            return checkpoint(
                lambda x: forward(x, *others),
                x,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (contextlib.nullcontext(), Recomputing()),
            )

    def _tiled(self, finish: Callable[..., Tensor], x: Tensor, *per_token: Tensor | None) -> Tensor:
        count = math.ceil(len(x) / (self.savers.mlp_tile or len(x)))
        if count == 1:
            return finish(x, *per_token)
        edges = [len(x) * index // count for index in range(count + 1)]  # Even, since a tiny last tile would recompile.
        return _Tiled.apply(finish, list(itertools.starmap(slice, itertools.pairwise(edges))), x, *per_token)


class _Tiled(torch.autograd.Function):
    """The token-wise end of a block, a tile at a time. The backward pass makes each tile's activations again."""

    @staticmethod
    def forward(ctx: Any, finish: Callable[..., Tensor], tiles: list[slice], *inputs: Any) -> Tensor:
        ctx.finish, ctx.tiles = finish, tiles
        ctx.save_for_backward(*inputs)
        y = torch.empty_like(inputs[0])
        if not Recomputing.active():
            for tile in tiles:
                y[tile] = finish(*(None if whole is None else whole[tile].detach() for whole in inputs))
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        gradients = [torch.empty_like(whole) if needs else None for whole, needs in zip(inputs, needed, strict=True)]
        for tile in ctx.tiles:
            pieces: list[Any] = [
                None if whole is None else whole[tile].detach().requires_grad_(needs)
                for whole, needs in zip(inputs, needed, strict=True)
            ]
            with torch.enable_grad(), Recomputing():
                y = ctx.finish(*pieces)
            y.backward(d_y[tile])
            for gradient, piece in zip(gradients, pieces, strict=True):
                if gradient is not None:
                    gradient[tile] = piece.grad
        return None, None, *gradients
