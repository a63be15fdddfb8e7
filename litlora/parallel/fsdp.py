"""Where FSDP2 is applied: `shard` calls `fully_shard` on a model, from Fabric's `parallelize_fn` in train/trainer.py.

    wrap_policy      FSDP unit            Frozen weights    Trained parameters and their optimizer state
    none             FSDP is not used     replicated        replicated
    block            a block              sharded           sharded
    ignored_states   a block              sharded           replicated
    frozen_linear    a linear layer       sharded           replicated, or sharded if prefetch is off
    pipeline         FSDP is not used     with their stage  with their stage

FSDP reduce-scatters the gradients of sharded parameters in every micro-batch. Those of replicated ones are all-reduced
once a step, by train/optimizer.py. Where the host's time bounds a step, the planner makes one unit of several blocks.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from litlora.model.gpt import GPT
from litlora.model.layers import Embedding
from litlora.model.lora import linear_layers
from litlora.model.transforms import offload_table, offload_weights
from litlora.options.run import WrapPolicy


@dataclass(frozen=True)
class Sharding:
    """Where a model's parameters are kept, and which of them are all-gathered together."""

    wrap_policy: WrapPolicy = "none"
    shard_ranks: int = 1  # The ranks that one replica is sharded over. Further ranks hold further replicas.
    replicated_blocks: int = 0  # The last blocks, whose frozen weights every rank holds
    cpu_offloaded_blocks: int = 0  # Evenly spread blocks, whose linear layers' frozen weights are offloaded to the CPU
    prefetch: bool = True  # If off, a unit is all-gathered just before each use, and no buffer is kept for later.
    stages: tuple[int, ...] = ()  # The number of blocks in each stage of a pipeline, which has `shard_ranks` stages
    unsharded_blocks: int = 0  # The last blocks, which are all-gathered once a step and then stay unsharded
    blocks_per_unit: int = 1
    offloads_table: bool = False  # Whether the per-layer embeddings stay on the CPU, and are looked up there

    @property
    def uses_fsdp(self) -> bool:
        return self.wrap_policy not in ("none", "pipeline")

    @property
    def shards_adapters(self) -> bool:
        return self.wrap_policy == "block" or (self.wrap_policy == "frozen_linear" and not self.prefetch)

    @property
    def fetches_weights(self) -> bool:
        """From other ranks or from the CPU, for the blocks."""
        return self.uses_fsdp or self.cpu_offloaded_blocks > 0

    @property
    def may_graph(self) -> bool:
        """Whether a CUDA graph can capture a rank's forward and backward pass."""
        return not self.fetches_weights and not self.offloads_table

    @property
    def holds_all_weights(self) -> bool:
        return self.may_graph and not self.stages

    @property
    def stage_count(self) -> int:
        return len(self.stages) or 1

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

    def units(self, model: GPT) -> dict[tuple[nn.Module, ...], range]:
        """The modules of each FSDP unit in the blocks, in the order of use, with the blocks that it lies in."""
        if self.wrap_policy == "frozen_linear":
            blocks = enumerate(model.blocks)
            return {(layer,): range(index, index + 1) for index, block in blocks for layer in linear_layers(block)}
        ends = reversed(range(len(model.blocks), 0, -self.blocks_per_unit))
        spans = (range(max(0, end - self.blocks_per_unit), end) for end in ends)
        return {tuple(model.block(index) for index in span): span for span in spans}

    def stays_unsharded(self, blocks: range, layers: int) -> bool:
        return blocks.start >= layers - self.unsharded_blocks

    def never_reshards_root(self, model: GPT) -> bool:
        """Between steps. The root is unsharded at every peak anyway, and a frozen one has nothing new to all-gather."""
        ends = (*model.embed_parameters(), *model.finish_parameters())
        return self.unsharded_blocks > 0 and not any(parameter.requires_grad for parameter in ends)

    def offloaded_blocks(self, model: GPT) -> list[nn.Module]:
        """Spread out, so that the blocks between them hide their copies too."""
        count = self.cpu_offloaded_blocks
        return [model.block(index * len(model.blocks) // count) for index in range(count)]

    def prefetches_offloaded(self, layers: int) -> bool:
        """That takes room for one more block, which offloading another makes, for as long as there is one."""
        return self.prefetch or self.cpu_offloaded_blocks < layers

    def offloaded_parameters(self, model: GPT) -> set[nn.Parameter]:
        weights = {layer.weight for block in self.offloaded_blocks(model) for layer in linear_layers(block)}
        return weights | {table.weight for table in layer_tables(model) if self.offloads_table}

    def ignored_parameters(self, model: GPT) -> set[nn.Parameter]:
        """Those that FSDP does not shard."""
        replicated_blocks = model.blocks[len(model.blocks) - self.replicated_blocks :]
        frozen = {p for p in replicated_blocks.parameters() if not p.requires_grad}
        trained = set() if self.shards_adapters else {p for p in model.parameters() if p.requires_grad}
        return frozen | trained | self.offloaded_parameters(model)


def layer_tables(model: GPT) -> list[Embedding]:
    """The table of per-layer embeddings, if the model has one."""
    return [] if model.layer_inputs is None else [model.layer_inputs.layer_embedding]


def shard(model: GPT, mesh: DeviceMesh, sharding: Sharding) -> None:
    """Apply `fully_shard` to the blocks' units, to the embeddings and an untied head, and to the root."""
    ignored = sharding.ignored_parameters(model)
    # Of the keys that a block shares with later ones. The risk is in changing them in place, which nothing does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")

    def wrap(*modules: nn.Module, **settings: Any) -> Any:
        """Returns the first, which stands for the unit."""
        fully_shard(list(modules) if len(modules) > 1 else modules[0], mesh=mesh, ignored_params=ignored, **settings)
        return modules[0]

    bfloat16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mp_policy = bfloat16 if all_gathers_in_bfloat16(model) else MixedPrecisionPolicy()
    units = {}
    for modules, blocks in sharding.units(model).items():
        if any(set(module.parameters()) - ignored for module in modules):
            stays = sharding.stays_unsharded(blocks, len(model.blocks))
            units[wrap(*modules, mp_policy=mp_policy, reshard_after_forward=not stays)] = blocks
    # A tied head is also the embedding, so it belongs to the root. An untied head's backward pass comes right away.
    ends = [] if model.embedding is None else [wrap(model.embedding), wrap(model.head, reshard_after_forward=False)]
    ends += [wrap(table) for table in layer_tables(model) if table.weight not in ignored]
    wrap(model)
    if not sharding.prefetch:
        for unit in [*units, *ends]:
            unit.register_forward_pre_hook(_unshard_now, prepend=True)
            unit.set_modules_to_backward_prefetch([unit])  # Naming itself turns off the default prefetch.
        for layer in units if sharding.wrap_policy == "frozen_linear" else ():
            layer.register_forward_hook(_reshard_now)
        return
    for unit, following in itertools.pairwise(units):  # By default, FSDP prefetches only in the backward pass.
        unit.set_modules_to_forward_prefetch([following])
    # The backward pass ends at this unit, but would still prefetch what ran before it, such as the embedding.
    for last in itertools.islice((unit for unit in units if units[unit].stop > model.lora.backward_from), 1):
        last.set_modules_to_backward_prefetch([last])


def offload(model: GPT, sharding: Sharding, device: torch.device, rank: int) -> None:
    """Give the frozen weights that stay on the CPU their memory there. It follows `shard`, and precedes loading."""
    if blocks := sharding.offloaded_blocks(model):
        offload_weights(blocks, device, sharding.prefetches_offloaded(len(model.blocks)))
    for table in layer_tables(model) if sharding.offloads_table and sharding.stage_of(rank) == 0 else ():
        offload_table(table)


@contextlib.contextmanager
def kept_unsharded(model: GPT, sharding: Sharding) -> Iterator[None]:
    """Around a step's micro-batches, during which no weight changes: all-gather the root and unsharded blocks once."""
    kept: list[Any] = []
    if sharding.uses_fsdp:
        units = sharding.units(model).items() if sharding.unsharded_blocks else ()
        firsts = (modules[0] for modules, blocks in units if sharding.stays_unsharded(blocks, len(model.blocks)))
        kept = [module for module in (model, *firsts) if isinstance(module, FSDPModule)]
    for unit in kept:
        unit.set_reshard_after_backward(False, recurse=False)
    yield  # After an error in a sharded step, the model is loaded anew.
    for unit in kept:
        unit.set_reshard_after_backward(True, recurse=False)
        if unit is not model or not sharding.never_reshards_root(model):
            unit.reshard()


def reshard(model: GPT) -> None:
    """Free what is still unsharded, as after a forward pass that no backward pass follows."""
    for module in model.modules() if isinstance(model, FSDPModule) else ():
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
