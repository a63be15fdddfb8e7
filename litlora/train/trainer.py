"""One rank's model and optimizer, set up as the plan says, and how a micro-batch is run through them."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.data.batches import GlobalBatch, Packing
from litlora.data.examples import Examples
from litlora.generation.engine import Engine, generate
from litlora.model.adapted import AdaptedModel
from litlora.model.gpt import GPT
from litlora.model.graphs import CudaGraphs
from litlora.model.transforms import (
    ActivationCheckpointing,
    compile_between_linears,
    compile_blocks,
    keep_compiled_code,
)
from litlora.parallel.fabric import Ranks
from litlora.parallel.fsdp import offload, reshard, shard
from litlora.parallel.launch import Report
from litlora.parallel.watchdog import heartbeat
from litlora.planner.hardware import GIB
from litlora.planner.inputs import PlanInputs
from litlora.planner.plan import Plan
from litlora.planner.planner import Planner
from litlora.planner.workload import micro_batch_sizes
from litlora.train.loss import summed_loss
from litlora.train.memory import HeapTrimmer
from litlora.train.optimizer import AdapterOptimizer

# Caching the adapters for generation needs this many times their float32 bytes. The cached B is padded with zeros, and
# generation itself needs room too.
_CAST_COPIES = 3


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    # In tokens, on the rank where it is largest. Sharded ranks must checkpoint the same blocks, or their all-gathers
    # would come in different orders.
    size: int


class Trainer:
    """Holds the model and the optimizer. The loop itself is `fit` in loop.py. A pipeline has a subclass."""

    def __init__(
        self,
        inputs: PlanInputs,
        planner: Planner,
        plan: Plan,
        ranks: Ranks,
        load_weights: Callable[[GPT], None],
        forward_backward: Callable[[Fabric, AdapterOptimizer, Callable[[Batch], Tensor], Batch], None],
    ) -> None:
        self.inputs, self.plan, self.ranks, self.planner = inputs, plan, ranks, planner
        self.model = inputs.empty_model(plan.precision)
        self._module, self.optimizer = self._set_up(functools.partial(self._parallelize, load_weights))
        self._forward_backward = functools.partial(forward_backward, ranks.fabric, self.optimizer)
        self._heap = HeapTrimmer(self.model) if ranks.device.type == "cpu" else None
        self._apply_plan(plan)

    def _set_up(self, parallelize: Callable[[GPT], GPT]) -> tuple[nn.Module, AdapterOptimizer]:
        module = self.ranks.setup_module(self.model, parallelize)
        return module, AdapterOptimizer(self.model, self.inputs.options, self.ranks)

    def _parallelize(self, load_weights: Callable[[GPT], None], model: GPT) -> GPT:
        """Fabric's `parallelize_fn`. The model is on the meta device until each rank loads its own shard."""
        sharding, device = self.plan.sharding, self.ranks.device
        if self.plan.compile:
            keep_compiled_code()
            (compile_between_linears if sharding.hooks_linear_layers else compile_blocks)(model)
        first_block = sharding.blocks_of(sharding.stage_of(self.ranks.index)).start
        self._checkpointing = ActivationCheckpointing(model, device, first_block=first_block)
        if sharding.uses_fsdp:
            shard(model, self.ranks.mesh(sharding.shard_ranks), sharding)  # FSDP2
        offload(model, sharding, device, self.ranks.index)
        load_weights(model)
        return model

    def _apply_plan(self, plan: Plan) -> None:
        self.plan, self.packing = plan, self.planner.packing(plan)
        self._own_plan = plan.of_rank(self.ranks.index)
        self.optimizer.keep_cast_adapters(plan.casts_adapters_once and not self.model.lora.every_weight)
        if self._heap is not None:
            block_bytes = self.planner.memory.without_gradients(plan.micro_batch_tokens)
            self._heap.set_limits(self._own_plan.predicted_peak_gib, block_bytes)

    def drop_graphs(self) -> None:
        self._release_graphs()
        self._apply_plan(replace(self.plan, cuda_graphs=False))

    def tighten(self) -> bool:
        """Switch to a plan that needs less memory. Returns whether there was one."""
        plan = self.planner.tighter(self.plan)
        if plan is not None:
            self._release_graphs()  # A tighter plan has none.
            self._apply_plan(plan)
        return plan is not None

    def micro_batches(self, global_batch: GlobalBatch) -> list[MicroBatch]:
        """This rank's share of one step."""
        seed = self._dropout_seed(global_batch.step)
        return list(self._pack(self.packing, self.inputs.train, global_batch.examples, seed))

    def empty_micro_batch(self, shape_index: int) -> MicroBatch:
        """Only padding, in one of the shapes that CUDA graphs are captured for: 0 is the smallest, -1 the largest."""
        packing = replace(self.packing, shapes=(self.packing.shapes[shape_index],))
        return MicroBatch(packing.pack(self.inputs.train, [], self._dropout_seed(0)), self.plan.micro_batch_tokens)

    def _dropout_seed(self, step: int) -> tuple[int, int] | None:
        return (self.inputs.options.seed, step) if self.inputs.options.lora_dropout else None

    def _pack(
        self, packing: Packing, examples: Examples, chosen: Sequence[int], seed: Sequence[int] | None = None
    ) -> Iterator[MicroBatch]:
        replicas = self.plan.sharding.data_parallel_size(self.ranks.count)
        by_rank = packing.assign_to_ranks(examples, chosen, replicas)
        own = by_rank[self.ranks.index * replicas // self.ranks.count]  # The stages of a pipeline get the same ones.
        for entries, size in zip(own, micro_batch_sizes(by_rank), strict=True):
            yield MicroBatch(packing.pack(examples, entries, seed), size)

    def accumulate(self, micro_batch: MicroBatch) -> None:
        """Run the forward and backward pass, by a CUDA graph if the micro-batch fits one."""
        if self.plan.cuda_graphs and micro_batch.size <= self.plan.micro_batch_tokens:
            self._set_checkpointing(micro_batch)
            self._graphs(micro_batch.batch)
        else:
            self.accumulate_eagerly(micro_batch)

    def accumulate_eagerly(self, micro_batch: MicroBatch) -> None:
        self._forward_backward(self._module, self._to_device(micro_batch))

    def capture(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Capture the CUDA graphs that these need, ahead of their use. It waits for no other rank."""
        for micro_batch in micro_batches:
            self._set_checkpointing(micro_batch)
            self._graphs.capture(micro_batch.batch)

    @functools.cached_property
    def _graphs(self) -> CudaGraphs:
        run_batch = functools.partial(self._forward_backward, self._module)
        return CudaGraphs(run_batch, self.ranks.device, self.empty_micro_batch(-1).batch)

    def _release_graphs(self) -> None:
        if self.plan.cuda_graphs:
            self._graphs.release()

    def _to_device(self, micro_batch: MicroBatch) -> Batch:
        if micro_batch.size > self.plan.micro_batch_tokens:  # A longer example needs the graphs' memory.
            self._release_graphs()
        self._set_checkpointing(micro_batch)
        return micro_batch.batch.to(self.ranks.device)

    def _set_checkpointing(self, micro_batch: MicroBatch) -> None:
        self._checkpointing.policy = self._own_plan.activation_policy(micro_batch.size)

    @torch.no_grad()
    def log_probs(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Tensor]:
        """Each target's log-probability, with no gradient. Every rank must iterate to the end."""
        for micro_batch in micro_batches:
            yield self._module(self._to_device(micro_batch))
        reshard(self.model)

    def mean_loss(self, examples: Examples, chosen: Sequence[int]) -> float:
        """The validation loss of these examples: a mean over their trained tokens, across all ranks."""
        total = torch.zeros((), device=self.ranks.device)
        packing = replace(self.packing, shapes=()) if self.plan.cuda_graphs else self.packing  # No graph, no padding
        for log_probs in self.log_probs(self._pack(packing, examples, chosen)):
            total += summed_loss(log_probs)
        targets = sum(np.count_nonzero(examples.trained[examples.span(example)]) for example in chosen)
        return self.ranks.all_reduce_(total).item() / targets

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: Collection[int], report: Report
    ) -> list[list[int]]:
        """Greedy answers. A sharded model needs every rank, so all generate, and all take rank 0's tokens."""

        def agree(tokens: list[int]) -> list[int]:
            heartbeat()
            # A model that has diverged still gets its report.
            return [max(token, 0) for token in self.ranks.gather(tokens)[0]]

        # Even if the plan trains without CUDA graphs, since decoding is always bound by kernel launches.
        may_graph = self.inputs.options.cuda_graphs is not False and self.plan.sharding.holds_all_weights
        model = AdaptedModel.between_steps(self.model, cast=self._has_room_for_casts())
        engine = Engine(model, may_graph=may_graph, say=report, agree=agree, device=self.ranks.device)
        # Compiling for new shapes would take longer than generating these few tokens.
        with torch.compiler.set_stance("force_eager"):
            answers = generate(engine, prompts, max_new_tokens, stop_ids)
        reshard(self.model)
        return answers

    def _has_room_for_casts(self) -> bool:
        """Whether the adapters can be cast once for all generated tokens: the plan has not counted this memory."""
        device = self.ranks.device
        if device.type != "cuda" or self.plan.sharding.shards_adapters:
            return False
        torch.cuda.empty_cache()  # What then stays reserved includes the training graphs' pool.
        layers = [layer for layer in self.model.adapted_layers().values() if not layer.lora_a.is_meta]
        casts = sum(layer.lora_a.nbytes + layer.lora_b.nbytes for layer in layers if not layer.cast)
        return torch.cuda.memory_reserved(device) + _CAST_COPIES * casts <= self.plan.memory_limit_gib * GIB
