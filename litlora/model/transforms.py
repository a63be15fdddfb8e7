"""The only code that replaces a module's methods. No transform changes a parameter's name or the model's results.

Each one wraps what the earlier ones made, so they apply in this order:

1. `compile_blocks` or `compile_between_linears`, innermost, so that the compiler sees none of the other wrappers.
2. `ActivationCheckpointing`, which also offloads the blocks' inputs to the CPU and tiles their MLPs.
3. FSDP2 (`parallel/fsdp.py`), whose hooks run outside a block's `forward`.
4. `offload_weights` and `offload_table`, before the weights are loaded.

Inference on several devices moves each block's inputs through `wrap_forward`.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.utils.checkpoint import checkpoint

from litlora.model import offloading
from litlora.model.block import Block
from litlora.model.gpt import GPT
from litlora.model.layers import Activation, Embedding, Norm
from litlora.model.lora import linear_layers
from litlora.model.rope import Rotation
from litlora.ops.matmul import Recomputation

# Torch's limit of 8 counts every model of the process, each in up to four variants: adapted or not, training or not.
_RECOMPILE_LIMIT = 256

_INDUCTOR_SETTINGS: dict[str, Any] = {
    # Let each part of a concatenation be written in place. SwiGLU's backward pass and its recomputation then share one
    # kernel, where the default reads both halves again for each half of the gradient.
    "max_pointwise_cat_inputs": 0,
    "max_complex_pointwise_cat_inputs": 0,
    # It guards on the token count where a norm's weight trains, so a large micro-batch would compile again, unchecked.
    "triton.mix_order_reduction": False,
}
_FUNCTORCH_SETTINGS = {
    # Recompute norms and activations in the backward pass, inside kernels that read their inputs anyway. Saved for the
    # adapters' gradients, they would take a third of a block's memory.
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "autograd_cache_allow_custom_autograd_functions": True,
}


def wrap_forward(module: nn.Module, wrapper: Callable[..., Tensor], *arguments: Any) -> None:
    """From now on, `module(*inputs)` calls `wrapper(its earlier forward, *arguments, *inputs)`."""
    module.forward = functools.partial(wrapper, module.forward, *arguments)


# torch.compile


def keep_compiled_code() -> None:
    """Move torch's cache out of the temporary folder, which a restart empties, unless the user chose a place."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "litlora", "compiled")
        with contextlib.suppress(OSError):  # A home that can't be written to only costs time.
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def compile_blocks(model: GPT) -> None:
    for block in model.blocks:
        assert isinstance(block, Block)
        compile_block(block)
    model.norm.forward = _compile(model.norm.forward)  # type: ignore[method-assign]


def compile_block(block: Block) -> None:
    block.before_mixer = _compile(block.before_mixer)  # type: ignore[method-assign]
    block.after_mixer = _compile(block.after_mixer)  # type: ignore[method-assign]


def compile_between_linears(model: nn.Module) -> None:
    """Compile only the norms, RoPE and activations, for when the linear layers carry hooks that would break a graph."""
    for module in model.modules():
        if isinstance(module, Norm | Rotation | Activation):
            module.forward = _compile(module.forward)  # type: ignore[method-assign]


@functools.cache
def _inductor_settings() -> dict[str, Any]:
    """Torch 2.11 refuses `max_complex_pointwise_cat_inputs`. There SwiGLU's backward pass takes one more kernel."""
    known = torch._inductor.list_options()
    return {name: value for name, value in _INDUCTOR_SETTINGS.items() if name in known}


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for any number of tokens, which is the first dimension of every tensor argument."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=dict(_inductor_settings()))

    def call(*arguments: Tensor | None) -> Any:
        for tensor in arguments:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT), functorch_config.patch(_FUNCTORCH_SETTINGS):
            return compiled(*arguments)

    return call


# Activation checkpointing


@dataclass(frozen=True)
class ActivationPolicy:
    """How one micro-batch trades time for activation memory. Blocks count from the first one that is trained."""

    recomputed_blocks: int = 0  # With activation checkpointing: they save only their input for the backward pass
    offloaded_blocks: int = 0  # Those of them whose saved input is offloaded to the CPU
    mlp_tile: int | None = None  # The most tokens that go through an MLP at once


class ActivationCheckpointing:
    """Makes a model's blocks follow `policy`, which may be replaced between forward passes.

    A pipeline's stage gives its `first_block`, from which the policy then counts.
    """

    def __init__(
        self, model: GPT, device: torch.device, policy: ActivationPolicy = ActivationPolicy(), first_block: int = 0
    ) -> None:
        self.policy, self._device = policy, device
        for index, block in enumerate(model.blocks, start=-max(model.lora.backward_from, first_block)):
            assert isinstance(block, Block)
            block.after_mixer = functools.partial(self._tiled, block.after_mixer)  # type: ignore[method-assign]
            if index >= 0:
                wrap_forward(block, self._checkpointed, index)

    @functools.cached_property
    def _offloader(self) -> offloading.InputOffloader:
        return offloading.InputOffloader(self._device)

    def _checkpointed(self, forward: Callable[..., Any], index: int, x: Tensor, *others: Any) -> Any:
        """Only the residual stream may be offloaded. What else is carried between blocks stays alive in any case."""
        if index >= self.policy.recomputed_blocks or not torch.is_grad_enabled():
            return forward(x, *others)
        policy = self.policy

        def run(x: Tensor) -> Any:
            """In a pipeline, later micro-batches have set their own policy by the time of the recomputation."""
            latest, self.policy = self.policy, policy
            try:
                return forward(x, *others)
            finally:
                self.policy = latest

        offloads = index < policy.offloaded_blocks
        with self._offloader.saving(first=index == 0) if offloads else contextlib.nullcontext():
            return checkpoint(
                run,
                x,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (contextlib.nullcontext(), Recomputation()),
            )

    def _tiled(self, after_mixer: Callable[..., Tensor], x: Tensor, *per_token: Tensor | None) -> Tensor:
        count = math.ceil(len(x) / (self.policy.mlp_tile or len(x)))
        if count == 1:
            return after_mixer(x, *per_token)
        edges = [len(x) * index // count for index in range(count + 1)]  # Even, since a tiny last tile would recompile.
        return _Tiled.apply(after_mixer, list(itertools.starmap(slice, itertools.pairwise(edges))), x, *per_token)


class _Tiled(torch.autograd.Function):
    """Runs a token-wise function a tile of tokens at a time. The backward pass recomputes each tile's activations."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], tiles: list[slice], *inputs: Any) -> Tensor:
        ctx.function, ctx.tiles = function, tiles
        ctx.save_for_backward(*inputs)
        y = torch.empty_like(inputs[0])
        if not Recomputation.active():
            for tile in tiles:
                y[tile] = function(*(None if x is None else x[tile].detach() for x in inputs))
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        inputs = list(zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True))
        gradients = [torch.empty_like(x) if needed else None for x, needed in inputs]
        for tile in ctx.tiles:
            pieces: list[Any] = [None if x is None else x[tile].detach().requires_grad_(needed) for x, needed in inputs]
            with torch.enable_grad(), Recomputation():
                y = ctx.function(*pieces)
            y.backward(d_y[tile])
            for gradient, piece in zip(gradients, pieces, strict=True):
                if gradient is not None:
                    gradient[tile] = piece.grad
        return None, None, *gradients


# Offloading frozen weights to the CPU


def offload_weights(blocks: Sequence[nn.Module], device: torch.device, prefetch: bool) -> None:
    """Keep the weights of these blocks' linear layers in pinned memory, and on the device only while they run.

    The blocks need activation checkpointing, or every copy would be saved for the backward pass.
    """
    by_block = [linear_layers(block) for block in blocks]
    for layer in itertools.chain(*by_block):
        layer.weight = nn.Parameter(offloading.host_tensor(layer.weight, device), requires_grad=False)
    fetcher = offloading.WeightFetcher([[layer.weight for layer in layers] for layers in by_block], device, prefetch)

    def with_weight_on_device(
        forward: Callable[..., Tensor], block: int, index: int, *inputs: Any, **named: Any
    ) -> Tensor:
        layer = by_block[block][index]
        offloaded, layer.weight = layer.weight, nn.Parameter(fetcher.weights_of(block)[index], requires_grad=False)
        try:
            return forward(*inputs, **named)
        finally:
            layer.weight = offloaded

    for block, layers in enumerate(by_block):
        for index, layer in enumerate(layers):
            wrap_forward(layer, with_weight_on_device, block, index)


def offload_table(table: Embedding) -> None:
    """Keep an embedding on the CPU, and copy only the rows that are looked up. Reading the ids waits for the device."""
    table.weight = nn.Parameter(offloading.host_tensor(table.weight, torch.device("cpu")), requires_grad=False)
    wrap_forward(table, lambda forward, ids, *others: forward(ids.cpu(), *others).to(ids.device))
