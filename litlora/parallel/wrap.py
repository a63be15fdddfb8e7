"""Handing a model to FSDP2, as a placement says."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from litlora.model.gpt import GPT
from litlora.parallel.placement import Placement, gathers_rounded


def shard(model: GPT, mesh: DeviceMesh, placement: Placement) -> None:
    whole = placement.unsharded(model)

    def wrap(module: nn.Module, **settings: Any) -> Any:
        return fully_shard(module, mesh=mesh, ignored_params=whole, **settings)

    rounded = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    policy = rounded if gathers_rounded(model) else MixedPrecisionPolicy()
    by_block = [
        [wrap(unit, mp_policy=policy) for unit in placement.units(block) if set(unit.parameters()) - whole]
        for block in model.blocks
    ]
    units = list(itertools.chain(*by_block))
    # A tied head serves both ends of the pass, so it belongs to the root. An untied one's backward pass comes next.
    ends = [] if model.embedding is None else [wrap(model.embedding), wrap(model.head, reshard_after_forward=False)]
    wrap(model)
    if placement.frugal:
        for unit in units + ends:
            _gather_sparingly(unit, free_after_use=unit is not model.head)
        return
    for unit, following in itertools.pairwise(units):  # Unasked, FSDP gathers ahead only in the backward pass.
        unit.set_modules_to_forward_prefetch([following])
    # The backward pass ends here, but would gather what ran before, such as the embedding, all the same.
    for last in itertools.islice(itertools.chain(*by_block[model.lora.backward_from :]), 1):
        last.set_modules_to_backward_prefetch([last])


def _gather_sparingly(unit: Any, free_after_use: bool) -> None:
    """Left to itself, FSDP keeps the buffer that a unit came through, and every unit that a recomputation has used."""
    gathered_here = False

    def gather(*_: object) -> None:
        nonlocal gathered_here
        gathered_here = any(isinstance(parameter, DTensor) for parameter in unit.parameters())
        unit.unshard(async_op=True).wait()

    def free(*_: object) -> None:
        if gathered_here and free_after_use:  # Otherwise its own backward pass has begun, and needs it.
            unit.reshard()

    unit.register_forward_pre_hook(gather, prepend=True)
    unit.register_forward_hook(free)
    unit.set_modules_to_backward_prefetch([unit])


def release_gathered(model: GPT) -> None:
    """After a forward pass that no backward pass follows, the root and the head are still whole."""
    for module in (model, model.head):
        if isinstance(module, FSDPModule):
            module.reshard()
