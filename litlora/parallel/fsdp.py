"""Where FSDP2 is applied: `shard` calls `fully_shard` on a model, from Fabric's `parallelize_fn` in train/trainer.py.

    wrap_policy      FSDP unit            Frozen weights    Trained parameters and their optimizer state
    none             FSDP is not used     replicated        replicated
    block            a block              sharded           sharded
    ignored_states   a block              sharded           replicated
    frozen_linear    a linear layer       sharded           replicated, or sharded if prefetch is off
    pipeline         FSDP is not used     with their stage  with their stage

FSDP reduce-scatters the gradients of sharded parameters in every micro-batch. Those of replicated ones are all-reduced
once a step, by train/optimizer.py.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from litlora.model.gpt import GPT
from litlora.model.lora import LoRALinear, linear_layers
from litlora.options.run import WrapPolicy


@dataclass(frozen=True)
class Sharding:
    """Where a model's parameters are kept, and which of them are all-gathered together."""

    wrap_policy: WrapPolicy = "none"
    shard_ranks: int = 1  # The ranks that one replica is sharded over. Further ranks hold further replicas.
    replicated_blocks: int = 0  # The last blocks, whose frozen weights every rank holds
    cpu_offloaded_blocks: int = 0  # The first blocks, whose linear layers' frozen weights are offloaded to the CPU
    prefetch: bool = True  # If off, a unit is all-gathered just before each use, and no buffer is kept for later.
    stages: tuple[int, ...] = ()  # The number of blocks in each stage of a pipeline, which has `shard_ranks` stages

    @property
    def uses_fsdp(self) -> bool:
        return self.wrap_policy not in ("none", "pipeline")

    @property
    def shards_adapters(self) -> bool:
        return self.wrap_policy == "block" or (self.wrap_policy == "frozen_linear" and not self.prefetch)

    @property
    def holds_all_weights(self) -> bool:
        return self.wrap_policy == "none" and not self.cpu_offloaded_blocks

    @property
    def hooks_linear_layers(self) -> bool:
        """Then a block can't be compiled as one graph."""
        return self.wrap_policy == "frozen_linear" or self.cpu_offloaded_blocks > 0

    def stage_of(self, rank: int) -> int:
        """Neighbouring ranks form a pipeline, so that it stays in a machine. Its replica is `rank // shard_ranks`."""
        return rank % self.shard_ranks if self.stages else 0

    def data_parallel_size(self, ranks: int) -> int:
        """Among how many a step's examples are divided. All stages of a pipeline work on the same ones."""
        return ranks // len(self.stages) if self.stages else ranks

    def blocks_of(self, stage: int) -> range:
        """A pipeline's first stage also embeds the tokens, and its last also has the final norm and the head."""
        return range(sum(self.stages[:stage]), sum(self.stages[: stage + 1]))

    def units(self, block: nn.Module) -> list[nn.Module]:
        """A block's FSDP units, each of which is one all-gather, in the order of use."""
        return list(linear_layers(block)) if self.wrap_policy == "frozen_linear" else [block]

    def offloaded_layers(self, model: GPT) -> list[LoRALinear]:
        return linear_layers(model.blocks[: self.cpu_offloaded_blocks])

    def ignored_parameters(self, model: GPT) -> set[nn.Parameter]:
        """Those that FSDP does not shard."""
        replicated_blocks = model.blocks[len(model.blocks) - self.replicated_blocks :]
        frozen = {p for p in replicated_blocks.parameters() if not p.requires_grad}
        trained = set() if self.shards_adapters else {p for p in model.parameters() if p.requires_grad}
        return frozen | trained | {layer.weight for layer in self.offloaded_layers(model)}


def shard(model: GPT, mesh: DeviceMesh, sharding: Sharding) -> None:
    """Apply `fully_shard` to the blocks' units, to an untied embedding and head, and to the root."""
    ignored = sharding.ignored_parameters(model)

    def wrap(module: nn.Module, **settings: Any) -> Any:
        return fully_shard(module, mesh=mesh, ignored_params=ignored, **settings)

    bfloat16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mp_policy = bfloat16 if all_gathers_in_bfloat16(model) else MixedPrecisionPolicy()
    by_block = [
        [wrap(unit, mp_policy=mp_policy) for unit in sharding.units(block) if set(unit.parameters()) - ignored]
        for block in model.blocks
    ]
    units = list(itertools.chain(*by_block))
    # A tied head is also the embedding, so it belongs to the root. An untied head's backward pass comes right away.
    ends = [] if model.embedding is None else [wrap(model.embedding), wrap(model.head, reshard_after_forward=False)]
    wrap(model)
    if not sharding.prefetch:
        for unit in units + ends:
            unit.register_forward_pre_hook(_unshard_now, prepend=True)
            unit.set_modules_to_backward_prefetch([unit])  # Naming itself turns off the default prefetch.
        for layer in units if sharding.wrap_policy == "frozen_linear" else ():
            layer.register_forward_hook(_reshard_now)
        return
    for unit, following in itertools.pairwise(units):  # By default, FSDP prefetches only in the backward pass.
        unit.set_modules_to_forward_prefetch([following])
    # The backward pass ends at this unit, but would still prefetch what ran before it, such as the embedding.
    for last in itertools.islice(itertools.chain(*by_block[model.lora.backward_from :]), 1):
        last.set_modules_to_backward_prefetch([last])


def reshard(model: GPT) -> None:
    """After a forward pass that no backward pass follows, the root and the head are still unsharded."""
    for module in (model, model.head):
        if isinstance(module, FSDPModule):
            module.reshard()


def all_gathers_in_bfloat16(model: GPT) -> bool:
    """For full fine-tuning. Gradients are then made in that dtype too, so float16 could overflow."""
    return model.lora.every_weight and model.dtypes.weights == torch.bfloat16


def _unshard_now(unit: Any, _: object) -> None:
    """FSDP's own hook would keep the all-gather's buffer until the next unit's."""
    unit.unshard(async_op=True).wait()


def _reshard_now(layer: Any, _: object, y: Tensor) -> Tensor:
    """FSDP would keep every layer unsharded that activation checkpointing has run again."""
    layer.reshard()
    return _RecomputeFirst.apply(y)


class _RecomputeFirst(torch.autograd.Function):
    """Asks for a saved tensor, so that the block is recomputed before the layer's all-gather for its backward pass."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y.new_empty(0))
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return gradient
