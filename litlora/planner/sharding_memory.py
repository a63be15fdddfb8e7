"""The part of a rank's memory and traffic that follows from the sharding alone, whatever the micro-batch."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from litlora.model.gpt import GPT
from litlora.model.lora import linear_layers
from litlora.model.transforms import ActivationPolicy
from litlora.parallel.fsdp import Sharding, all_gathers_in_bfloat16, layer_tables

TRAINED_COPIES = 4  # The parameter, its gradient and AdamW's two moments
Parameters = set[nn.Parameter]


class AllGathers(NamedTuple):
    number: float = 0
    size: float = 0  # Of their results
    received: float = 0  # From other ranks


_NONE = AllGathers()


@dataclass(frozen=True)
class ShardingBytes:
    frozen: float  # This rank's share of the frozen weights
    trained: float  # Its share of the trained ones, with their gradients and optimizer state
    trained_alone: float
    all_reduced: float  # What it receives once a step
    on_host: float  # The weights that are offloaded to the CPU
    copied_per_micro_batch: float  # From there
    resident: float  # Weights that are held throughout a step: copies of offloaded ones, and blocks kept unsharded
    root: float = 0  # The root FSDP unit, which stays unsharded too
    # Unsharded weights and gradients beside those, in each phase of a micro-batch:
    in_forward: float = 0
    in_backward: float = 0
    in_recomputation: float = 0
    in_collective: float = 0  # While an all-gather is copied out, or a reduce-scatter copied in, and no block computes
    in_head: float = 0
    # FSDP's work, for each micro-batch unless it says otherwise:
    hooks: int = 0  # Passes through a unit
    all_gathers: AllGathers = _NONE
    all_gathers_per_step: AllGathers = _NONE
    all_gathers_to_recompute: AllGathers = _NONE  # A block
    reduce_scatters: int = 0
    reduce_scattered: float = 0  # What the rank receives
    between_replicas: float = 0  # And under HSDP, from the other machines

    def gathered(self, policy: ActivationPolicy, first: bool) -> AllGathers:
        """In one micro-batch, which may be its step's first."""
        each = zip(self.all_gathers, self.all_gathers_per_step, self.all_gathers_to_recompute, strict=True)
        return AllGathers(*(always + first * once + policy.recomputed_blocks * again for always, once, again in each))


class ShardingCounter:
    """`model` is unsharded. Walking its modules is slow, so each one's parameters are remembered."""

    def __init__(self, model: GPT, world_size: int, device_type: str, spectral: bool) -> None:
        self._model, self._world_size, self._on_cpu = model, world_size, device_type == "cpu"
        self._parameters_of = functools.cache(lambda module: set(module.parameters()))
        self._trained = {p for p in self._parameters_of(model) if p.requires_grad}
        # The spectral optimizer has one moment for these, and a vector for each that no rank shards.
        layers = model.adapted_layers().values() if spectral else ()
        self._with_one_moment = {matrix for layer in layers for matrix in (layer.lora_a, layer.lora_b)}
        self._buffers = [sum(buffer.nbytes for buffer in block.buffers()) for block in model.blocks]
        self._other_buffers = sum(buffer.nbytes for buffer in model.buffers()) - sum(self._buffers)

    def of(self, sharding: Sharding, stage: int) -> ShardingBytes:
        model, held = self._model, self._held(sharding, stage)
        sharded = held - sharding.ignored_parameters(model) if sharding.uses_fsdp else set()
        trained = held & self._trained
        offloaded = set() if self._on_cpu else held & sharding.offloaded_parameters(model)

        def local(group: Parameters) -> float:
            ranks = sharding.shard_ranks
            return sum(p.nbytes * (math.ceil(len(p) / ranks) / len(p) if p in sharded else 1) for p in group)

        blocks = sharding.blocks_of(stage) if sharding.stages else range(len(model.blocks))
        buffers = self._other_buffers + sum(self._buffers[blocks.start : blocks.stop])
        one_moment = trained & self._with_one_moment
        state = TRAINED_COPIES * local(trained) - local(one_moment) + _total(one_moment) / model.lora.rank
        pinned = [[layer.weight.nbytes for layer in linear_layers(one)] for one in sharding.offloaded_blocks(model)]
        copies = 1 + sharding.prefetches_offloaded(len(model.blocks))
        tables = {table.weight for table in layer_tables(model)}
        replicas = sharding.data_parallel_size(self._world_size)
        # Both copies of a tied parameter that trains get the sum of their gradients.
        tied = trained.intersection(model.embed_parameters(), model.finish_parameters()) if sharding.stages else ()
        whole = ShardingBytes(
            frozen=local(held - trained - offloaded),
            trained=state + buffers,
            trained_alone=local(trained),
            all_reduced=0 if trained & sharded else 2 * _total(trained) * (1 - 1 / replicas) + _total(tied),
            on_host=sum(pinned_bytes(size) for sizes in pinned for size in sizes) + _total(tables & offloaded),
            # Those that are on the device where a pass turns round are not copied again.
            copied_per_micro_batch=2 * sum(map(sum, pinned[copies:])),
            resident=sum(sorted(map(sum, pinned))[-copies:]),
            in_collective=_total(tables & trained),  # A GPU makes its gradient anew in each micro-batch.
        )
        return self._with_fsdp(whole, sharding, sharded) if sharded else whole

    def _held(self, sharding: Sharding, stage: int) -> Parameters:
        model = self._model
        if not sharding.stages:
            return self._parameters_of(model)
        held = set().union(*(self._parameters_of(model.block(index)) for index in sharding.blocks_of(stage)))
        held.update(model.embed_parameters() if stage == 0 else ())
        held.update(model.finish_parameters() if stage == len(sharding.stages) - 1 else ())
        return held

    def _with_fsdp(self, whole: ShardingBytes, sharding: Sharding, sharded: Parameters) -> ShardingBytes:
        model, ranks, layers = self._model, sharding.shard_ranks, len(self._model.blocks)
        trained, halved = self._trained & sharded, all_gathers_in_bfloat16(model)

        def size(modules: Iterable[nn.Module], among: Parameters = sharded) -> float:
            return sum(_total(self._parameters_of(module) & among) for module in modules)

        def all_gathers(sizes: list[float], share: float = 1) -> AllGathers:
            return AllGathers(share * len(sizes), share * sum(sizes), share * sum(sizes) * (1 - 1 / ranks))

        # All-gathered weights. A tied head belongs to the root, and an untied head and embeddings are units too.
        spans = {modules: span for modules, span in sharding.units(model).items() if size(modules)}
        units = {modules: size(modules) / (2 if halved else 1) for modules in spans}
        embedding, head = (0, 0) if model.embedding is None else (size([model.embedding]), size([model.head]))
        table = size(layer_tables(model))
        root = _total(sharded) - sum(map(size, spans)) - embedding - head - table
        unit = max(units.values(), default=0)
        prefetched = unit if sharding.prefetch else 0
        if sharding.prefetch:
            recomputed = max(unit, *(size([block]) / (2 if halved else 1) for block in model.blocks)) + unit
        else:
            recomputed = 2 * unit if sharding.wrap_policy == "frozen_linear" else unit
        kept = {modules for modules, span in spans.items() if sharding.stays_unsharded(span, layers)}
        if len(kept) == len(units):  # Only the all-gathers' own buffers come on top.
            own, recomputed = 0.0, 0.0
        else:
            own = unit

        # Unsharded gradients. A tied head's waits for the embedding's, and an untied one's is reduce-scattered at once.
        head_gradient = model.head.weight.nbytes if model.head.weight in trained else 0
        head_waiting, head_scattering = (head_gradient, 0) if model.embedding is None else (0, head_gradient)
        embedding_gradient = head_gradient + max(head_scattering, head_gradient / ranks)  # With its input or its shard
        scattered = [size(modules, trained) for modules in spans]
        block_scattering = max(*scattered, *(size([block], trained) for block in model.blocks))
        # A unit's own gradient and the last reduce-scatter's input, less the float32 gradient that the trace counts
        gradients = block_scattering / (2 if halved else 1) + max(0, head_scattering - block_scattering)
        gradients += block_scattering * (1 - 1 / sharding.blocks_per_unit)

        # Traffic. Units that were resharded are all-gathered again for their backward pass.
        forward = [units[modules] for modules in spans if modules not in kept]
        trains = [modules for modules, span in spans.items() if span.stop > model.lora.backward_from]
        backward = [units[modules] for modules in trains if modules not in kept]
        again_to_recompute = sharding.wrap_policy == "frozen_linear" and not sharding.prefetch
        roots = [] if sharding.never_reshards_root(model) else [root]
        replicas = self._world_size // ranks  # Under HSDP, each shard is then all-reduced among these.
        return replace(
            whole,
            resident=whole.resident + sum(units[modules] for modules in kept),
            root=root + head_waiting,
            in_forward=own + 2 * prefetched,
            in_backward=(unit + prefetched) * bool(own) + gradients,
            in_recomputation=recomputed + gradients,
            in_collective=max(
                own + unit + block_scattering,  # A unit and its all-gather's buffer
                2 * head,
                2 * table + size(layer_tables(model), trained),
                root - head_waiting,  # The root's buffer, before a tied head's gradient exists
                prefetched + gradients + block_scattering * (1 + 1 / ranks),  # A reduce-scatter's input and output
                embedding_gradient + block_scattering,
            ),
            in_head=max(head + max(head, unit) if sharding.prefetch else head, head + prefetched + head_scattering),
            # That optimizer joins the shards of each adapter, its gradient and its moment.
            all_reduced=whole.all_reduced + 2 * 3 * _total(trained & self._with_one_moment) * (1 - 1 / ranks),
            hooks=len(units) + len(trains),
            all_gathers=all_gathers([*forward, *backward, *filter(None, (embedding, head, table))]),
            all_gathers_per_step=all_gathers([units[modules] for modules in spans if modules in kept] + roots),
            all_gathers_to_recompute=all_gathers(forward, again_to_recompute / layers),
            reduce_scatters=sum(map(bool, scattered)),
            reduce_scattered=_total(trained) * (1 - 1 / ranks),
            between_replicas=2 * _total(trained) / ranks * (1 - 1 / replicas),
        )


def pinned_bytes(size: int) -> int:
    """Torch rounds each piece of pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length()


def _total(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.nbytes for parameter in parameters)
