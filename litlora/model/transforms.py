"""Recomputation and compilation, applied to a finished model. Neither changes its parameters or their names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litlora.model.gpt import GPT, Block, RMSNorm, SwiGLU
from litlora.model.rope import Rotation

# Torch's limit of 8 counts every model of the process, each in up to four variants: adapted or not, training or not.
_RECOMPILE_LIMIT = 256


def recompute_blocks(model: GPT) -> None:
    for block in model.blocks[model.lora.first_layer :]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def compile_blocks(model: GPT) -> None:
    for block in model.blocks:
        assert isinstance(block, Block)
        block.before_attention = _compile(block.before_attention)  # type: ignore[method-assign]
        block.after_attention = _compile(block.after_attention)  # type: ignore[method-assign]
    model.norm.forward = _compile(model.norm.forward)  # type: ignore[method-assign]


def compile_glue(model: GPT) -> None:
    """Compile only what lies between the linear layers, for when those carry hooks that a graph can't hold."""
    for module in model.modules():
        if isinstance(module, RMSNorm | Rotation | SwiGLU):
            module.forward = _compile(module.forward)  # type: ignore[method-assign]


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for any number of tokens, which is the first dimension of every tensor argument."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: Tensor | None) -> Any:
        for tensor in arguments:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            return compiled(*arguments)

    return call
