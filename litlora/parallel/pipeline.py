"""Training through a pipeline: torch's 1F1B schedule runs a step's micro-batches through this rank's `Stage`.

Torch's own `PipelineStage` has one shape, and keeps receive buffers for a fixed number of micro-batches. Ours differ in
both from step to step. So `_ScheduledStage` gives the schedule its sends and receives, of each one's real tokens.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from litlora.batch import Batch
from litlora.model.gpt import Carry
from litlora.model.graphs import CudaGraphs
from litlora.parallel.stage import CarrySpec, Stage
from litlora.parallel.watchdog import heartbeat

ForwardBackward = Callable[[Callable[[Batch], Tensor], Batch], None]  # Given the model, and a micro-batch

# Torch 2.16 advises another NCCL backend for every stage, which is not for users to choose.
logging.getLogger("torch.distributed.pipelining._p2p").setLevel(logging.ERROR)


def _with_gradients(spec: CarrySpec) -> CarrySpec:
    return {name: tensor for name, tensor in spec.items() if tensor.requires_grad}


class _Slot:
    """Holds one micro-batch at a time, from its forward pass to its backward pass."""

    def __init__(
        self, stage: Stage, forward_backward: ForwardBackward, accumulating: Callable[[], AbstractContextManager]
    ) -> None:
        self._stage, self._forward_backward, self._accumulating = stage, forward_backward, accumulating
        self._inputs: Carry = {}
        self._outputs: Carry = {}

    def forward(self, inputs: Carry, batch: Batch) -> Carry:
        stage, self._inputs = self._stage, self._stage.as_leaves(inputs)
        if stage.is_last:  # Its backward pass comes next in any case.
            self._forward_backward(functools.partial(stage.to_head, self._inputs), batch)
        else:
            self._outputs = stage.to_next(self._inputs, batch)
        return {name: tensor.detach() for name, tensor in self._outputs.items()}

    def backward(self, gradients: Carry) -> Carry:
        """From the outputs' gradients to the inputs'."""
        inputs, outputs, self._inputs, self._outputs = self._inputs, self._outputs, {}, {}
        if gradients:
            with self._accumulating():
                torch.autograd.backward([outputs[name] for name in gradients], list(gradients.values()))
        leaves = {name: inputs[name] for name in _with_gradients(self._stage.inputs)}
        return {name: torch.zeros_like(x) if x.grad is None else x.grad.contiguous() for name, x in leaves.items()}


class _GraphedSlot:
    """A `_Slot` as two CUDA graphs for each shape, between which the stage sends and receives.

    The activations lie in the graphs' pool from one replay to the other, so each slot has a pool of its own.
    """

    def __init__(self, slot: _Slot, stage: Stage, largest: Batch) -> None:
        # Outside the pool. A gradient takes the place of its tensor, which nothing reads any more by then.
        inputs, outputs = (stage.empty(spec, len(largest.tokens)) for spec in (stage.inputs, stage.outputs))
        self._inputs, self._outputs, self._owed, self._tokens = inputs, outputs, _with_gradients(stage.inputs), 0

        def forward(batch: Batch) -> None:
            _copy_into(outputs, slot.forward({name: x[: len(batch.tokens)] for name, x in inputs.items()}, batch))

        def backward(batch: Batch) -> None:
            gradients = {name: outputs[name][: len(batch.tokens)] for name in _with_gradients(stage.outputs)}
            _copy_into(inputs, slot.backward(gradients))

        has_backward = self._owed or _with_gradients(stage.outputs)
        self.graphs = CudaGraphs(forward, stage.device, largest, backward if has_backward else None)

    def forward(self, inputs: Carry, batch: Batch) -> Carry:
        self._tokens = len(batch.tokens)
        _copy_into(self._inputs, inputs)
        self.graphs(batch)
        return {name: buffer[: self._tokens].clone() for name, buffer in self._outputs.items()}

    def backward(self, gradients: Carry) -> Carry:
        _copy_into(self._outputs, gradients)
        self.graphs.resume()
        return {name: self._inputs[name][: self._tokens].clone() for name in self._owed}


def _copy_into(buffers: Carry, carry: Carry) -> None:
    for name, tensor in carry.items():
        buffers[name][: len(tensor)].copy_(tensor)


class Pipeline:
    """Every rank calls `run` with its pipeline's micro-batches.

    The last stage calls `forward_backward` for each. The others' backward passes run inside `accumulating`.
    """

    def __init__(
        self, stage: Stage, forward_backward: ForwardBackward, accumulating: Callable[[], AbstractContextManager]
    ) -> None:
        self._stage, self._new_slot = stage, functools.partial(_Slot, stage, forward_backward, accumulating)
        self._scheduled = _ScheduledStage(stage)
        self._in_flight = stage.count - stage.index  # The most micro-batches that 1F1B gives this stage at once
        self._graphed: list[_GraphedSlot] = []

    def run(
        self,
        tokens: Sequence[int],
        prepare: Callable[[int], Batch],
        waiting: AbstractContextManager,
        graphed: bool = False,
    ) -> None:
        """`tokens` has each micro-batch's length. `waiting` is entered whenever the stage is not computing.

        `prepare` gives one by its index, right before its forward pass: on the device, or if `graphed` on the host.
        """
        slots = self._graphed if graphed else [self._new_slot() for _ in range(self._in_flight)]
        self._scheduled.begin(tokens, prepare, slots, waiting)
        # The schedule refuses fewer micro-batches than stages. Those that make up the number do nothing.
        schedule = _Schedule(self._scheduled, max(len(tokens), self._stage.count), scale_grads=False)
        with waiting:
            schedule.step(return_outputs=False)

    def capture(self, batches: Sequence[Batch], largest: Batch) -> None:
        """Capture the CUDA graphs that a `graphed` run of these needs. It waits for no other rank."""
        self._graphed = self._graphed or [
            _GraphedSlot(self._new_slot(), self._stage, largest) for _ in range(self._in_flight)
        ]
        for index, batch in enumerate(batches):
            self._graphed[index % self._in_flight].graphs.capture(batch)

    def release_graphs(self) -> None:
        for slot in self._graphed:
            slot.graphs.release()
        self._graphed = []


class _Schedule(Schedule1F1B):
    def _initialize_stage(self, *_: Any, **__: Any) -> None:
        """Torch would infer shapes and allocate buffers here. `Stage.connect` has found all that is needed."""


class _ScheduledStage(PipelineStage):
    """The methods that a schedule calls. A "chunk" is a micro-batch's index."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(nn.Identity(), stage.index, stage.count, stage.device, group=stage.group)
        self._own = stage
        self._received: Carry = {}  # For the pass that comes next
        self._to_send: Carry = {}  # From the latest pass

    def begin(
        self,
        tokens: Sequence[int],
        prepare: Callable[[int], Batch],
        slots: Sequence[_Slot | _GraphedSlot],
        waiting: AbstractContextManager,
    ) -> None:
        self._tokens, self._prepare, self._slots, self._waiting = tokens, prepare, slots, waiting

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._receives(self._own.inputs, chunk, self._own.previous_rank)

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if chunk < len(self._tokens):
            with self._computing() as inputs:
                self._to_send = self._slots[chunk % len(self._slots)].forward(inputs, self._prepare(chunk))

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._sends(self._own.next_rank)

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._receives(_with_gradients(self._own.outputs), chunk, self._own.next_rank)

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if chunk < len(self._tokens):
            with self._computing() as gradients:
                self._to_send = self._slots[chunk % len(self._slots)].backward(gradients)

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._sends(self._own.previous_rank)

    def _receives(self, spec: CarrySpec, chunk: int, rank: int) -> list[dist.P2POp]:
        self._received = self._own.empty(spec, self._tokens[chunk]) if chunk < len(self._tokens) else {}
        return [dist.P2POp(dist.irecv, tensor, rank, self.group) for tensor in self._received.values()]

    def _sends(self, rank: int) -> list[dist.P2POp]:
        carry, self._to_send = self._to_send, {}
        return [dist.P2POp(dist.isend, tensor, rank, self.group) for tensor in carry.values()]

    @contextlib.contextmanager
    def _computing(self) -> Iterator[Carry]:
        received, self._received = self._received, {}
        self._waiting.__exit__(None, None, None)
        try:
            yield received
        finally:
            self._waiting.__enter__()
        heartbeat()
