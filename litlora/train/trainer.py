"""One rank's model and optimizer, set up as the plan says, and how a micro-batch is run through them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning.fabric import Fabric
from numpy.typing import NDArray
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.data.batches import Columns, Entries, GlobalBatch, Packing
from litlora.data.examples import Examples
from litlora.generation.engine import Request
from litlora.model.adapted import AdaptedModel
from litlora.model.gpt import GPT
from litlora.model.graphs import CudaGraphs
from litlora.model.transforms import (
    ActivationCheckpointing,
    compile_between_linears,
    compile_blocks,
    keep_compiled_code,
)
from litlora.objectives import Objective
from litlora.parallel.fabric import Ranks
from litlora.parallel.fsdp import offload, reshard, shard
from litlora.parallel.launch import Report
from litlora.parallel.stage import Stage
from litlora.parallel.watchdog import heartbeat
from litlora.planner.inputs import PlanInputs
from litlora.planner.plan import Plan
from litlora.planner.planner import Planner
from litlora.planner.workload import micro_batch_sizes
from litlora.train import generating
from litlora.train.memory import HeapTrimmer
from litlora.train.optimizer import AdapterOptimizer


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    # In tokens, on the rank where it is largest. Sharded ranks must checkpoint the same blocks, or their all-gathers
    # would come in different orders.
    size: int
    entries: Entries


class Trainer:
    """Holds the model and the optimizer. The loop itself is `fit` in loop.py. A pipeline has a subclass."""

    def __init__(
        self,
        inputs: PlanInputs,
        planner: Planner,
        plan: Plan,
        ranks: Ranks,
        load_weights: Callable[[GPT], None],
        forward_backward: Callable[[Fabric, AdapterOptimizer, Objective, Callable[[Batch], Tensor], Batch], None],
    ) -> None:
        self.inputs, self.plan, self.ranks, self.planner = inputs, plan, ranks, planner
        self.model, self.objective = inputs.empty_model(plan.precision), inputs.objective
        self._module, self.optimizer = self._set_up(functools.partial(self._parallelize, load_weights))
        self._forward_backward = functools.partial(forward_backward, ranks.fabric, self.optimizer, self.objective)
        self._reference: AdaptedModel | None = None
        if self.objective.uses_reference:  # Now, before a checkpoint is restored
            began_adapted = inputs.options.initial_adapter is not None
            self._reference = (AdaptedModel.frozen_copy if began_adapted else AdaptedModel.without_adapter)(self.model)
        self._heap = HeapTrimmer(self.model) if ranks.device.type == "cpu" else None
        self._apply_plan(plan)

    def _set_up(self, parallelize: Callable[[GPT], GPT]) -> tuple[nn.Module, AdapterOptimizer]:
        module = self.ranks.setup_module(self.model, parallelize)
        return module, self._new_optimizer()

    def _new_optimizer(self, stage: Stage | None = None) -> AdapterOptimizer:
        return AdapterOptimizer(self.model, self.inputs.options, self.ranks, stage, len(self.objective.metric_names))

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
        seed, (examples, chosen) = self._dropout_seed(global_batch.step), global_batch.to_train(self.inputs.train)
        return list(self._pack(self.packing, examples, chosen, global_batch.columns, seed))

    def empty_micro_batch(self, shape_index: int) -> MicroBatch:
        """Only padding, in one of the shapes that CUDA graphs are captured for: 0 is the smallest, -1 the largest."""
        packing = replace(self.packing, shapes=(self.packing.shapes[shape_index],))
        batch = packing.pack(self.inputs.train, [], self._dropout_seed(0))
        batch = self.objective.lay_out(batch, [], {name: {} for name in self.objective.columns})
        return MicroBatch(batch, self.plan.micro_batch_tokens, [])

    def _dropout_seed(self, step: int) -> tuple[int, int] | None:
        return (self.inputs.options.seed, step) if self.inputs.options.lora_dropout else None

    def _pack(
        self,
        packing: Packing,
        examples: Examples,
        chosen: Sequence[int],
        columns: Columns | None = None,  # Without them, no loss can be taken.
        seed: Sequence[int] | None = None,
    ) -> Iterator[MicroBatch]:
        if not chosen:
            return
        replicas = self.plan.sharding.data_parallel_size(self.ranks.count)
        by_rank = packing.assign_to_ranks(examples, chosen, replicas)
        own = by_rank[self.ranks.index * replicas // self.ranks.count]  # The stages of a pipeline get the same ones.
        for entries, size in zip(own, micro_batch_sizes(by_rank), strict=True):
            batch = packing.pack(examples, entries, seed)
            yield MicroBatch(
                batch if columns is None else self.objective.lay_out(batch, entries, columns), size, entries
            )

    def fits_a_graph(self, micro_batch: MicroBatch) -> bool:
        return (
            self.plan.cuda_graphs and micro_batch.batch.fixed_shape and micro_batch.size <= self.plan.micro_batch_tokens
        )

    def accumulate(self, micro_batch: MicroBatch) -> None:
        """Run the forward and backward pass, by a CUDA graph if the micro-batch fits one."""
        if self.fits_a_graph(micro_batch):
            self._set_checkpointing(micro_batch)
            self._graphs(micro_batch.batch)
        else:
            self._release_graphs()  # It needs their memory.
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
    def _forward(self, micro_batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Batch, Tensor]]:
        """Each with its batch on the device and its targets' log-probabilities. Every rank must iterate to the end."""
        for micro_batch in micro_batches:
            batch = self._to_device(micro_batch)
            if (log_probs := self._forward_only(batch)) is not None:
                yield micro_batch, batch, log_probs
            heartbeat()
        reshard(self.model)

    def _forward_only(self, batch: Batch) -> Tensor | None:
        return self._module(batch)

    @property
    def _eager_packing(self) -> Packing:
        return replace(self.packing, shapes=()) if self.plan.cuda_graphs else self.packing  # No graph, no padding

    def log_probs(self, examples: Examples, chosen: Sequence[int], of_reference: bool = False) -> dict[int, NDArray]:
        """Of each example's targets, with no gradient. The ranks share the work, and each gets the whole result."""
        with self._reference.switched_on() if of_reference and self._reference else contextlib.nullcontext():
            passes = [
                (one.entries, found)
                for one, _, found in self._forward(self._pack(self._eager_packing, examples, chosen))
            ]
        own: dict[int, NDArray] = {}
        for entries, found in passes:  # Only now, since reading makes the host wait.
            pieces = np.split(found.cpu().numpy(), np.cumsum([entry.targets for entry in entries], dtype=int))
            own |= zip((entry.example for entry in entries), pieces, strict=False)
        return {example: found for each in self.ranks.gather(own) for example, found in each.items()}

    def cross_entropy(self, examples: Examples, chosen: Sequence[int]) -> float:
        """The mean over these examples' targets, whatever the objective. It shows whether they overflow."""
        return -float(np.concatenate(list(self.log_probs(examples, chosen).values())).mean())

    def evaluate(self, examples: Examples, global_batch: GlobalBatch) -> NDArray:
        """The objective's sums over a complete global batch, across all ranks."""
        total = torch.zeros_like(self.optimizer.figures)
        micro_batches = self._pack(self._eager_packing, *global_batch.to_train(examples), global_batch.columns)
        for _, batch, log_probs in self._forward(micro_batches):
            total += self.objective.summed(log_probs, batch)
        return self.ranks.all_reduce_(total).cpu().double().numpy()

    def generate(self, requests: Sequence[Request], report: Report) -> list[list[int] | None]:
        if self.plan.cached_tokens:  # Its KV cache is planned in place of the activations.
            self._release_graphs()
        # Even if the plan trains without CUDA graphs, since decoding is always bound by kernel launches.
        may_graph = self.inputs.options.cuda_graphs is not False
        return generating.generate(self.model, self.plan, self.ranks, requests, may_graph, self._agree, report)

    def _agree(self, tokens: list[int]) -> list[int]:
        return tokens
