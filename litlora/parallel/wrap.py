"""The wrap policies: which modules FSDP2 gathers as one unit, and whether it shards the adapters."""

import itertools

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear
from litlora.options.run import WrapPolicy


def block_units(model: GPT, policy: WrapPolicy) -> list[nn.Module]:
    if policy == "frozen_linear":
        return [module for module in model.blocks.modules() if isinstance(module, LoRALinear)]
    return list(model.blocks)


def shard(model: GPT, mesh: DeviceMesh, policy: WrapPolicy) -> None:
    whole = set() if policy == "block" else {p for p in model.parameters() if p.requires_grad}
    units = [fully_shard(unit, mesh=mesh, ignored_params=whole) for unit in block_units(model, policy)]
    for unit, following in itertools.pairwise(units):  # Unasked, FSDP gathers ahead only in the backward pass.
        unit.set_modules_to_forward_prefetch([following])
    if model.lora.first_layer < len(model.blocks):
        # The backward pass ends here, but would gather what ran before, such as the embedding, all the same.
        last = units[model.lora.first_layer * len(units) // len(model.blocks)]
        last.set_modules_to_backward_prefetch([last])
    if model.embedding is not None:  # A tied head serves both ends of the pass, so it belongs to the root.
        fully_shard(model.embedding, mesh=mesh, ignored_params=whole)
        fully_shard(model.head, mesh=mesh, ignored_params=whole, reshard_after_forward=False)  # Its backward is next.
    fully_shard(model, mesh=mesh, ignored_params=whole)


def release_gathered(model: GPT) -> None:
    """After a forward pass that no backward pass follows, the root and the head are still whole."""
    for module in (model, model.head):
        if isinstance(module, FSDPModule):
            module.reshard()
