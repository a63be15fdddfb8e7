"""One rank of a pipeline: which parameters it holds, its forward pass, and what it exchanges with the other stages.

Every rank has the whole `GPT`, so names and shapes are the same everywhere. What other stages hold stays on the meta
device. All stages pack the same micro-batches, so each knows the size of what it will receive.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from litlora.batch import Batch
from litlora.model.gpt import GPT, Carry
from litlora.model.transforms import wrap_forward
from litlora.parallel.fabric import Ranks
from litlora.parallel.fsdp import Sharding
from litlora.parallel.shards import leave_on_meta
from litlora.parallel.watchdog import heartbeat

_EXCHANGED_ELEMENTS = 2**22  # Of a tied gradient at once, which bounds the buffer that receives them


class TensorSpec(NamedTuple):
    token_shape: torch.Size  # Without the first dimension, which is the tokens
    dtype: torch.dtype
    requires_grad: bool


CarrySpec = dict[str, TensorSpec]
Read = Callable[[str], Tensor]


class Stage:
    """Every rank makes one for its model on the meta device, then loads the weights, then calls `connect`."""

    inputs: CarrySpec  # From the stage before. Empty on the first
    outputs: CarrySpec  # To the stage after. Empty on the last

    def __init__(self, model: GPT, sharding: Sharding, ranks: Ranks) -> None:
        self._model, self._ranks, self.device = model, ranks, ranks.device
        self.index, self.count = sharding.stage_of(ranks.index), len(sharding.stages)
        self.is_first, self.is_last = self.index == 0, self.index == self.count - 1
        self.blocks, self.replicas = sharding.blocks_of(self.index), sharding.data_parallel_size(ranks.count)
        self.previous_rank, self.next_rank = ranks.index - 1, ranks.index + 1

        first, last = set(model.embed_parameters()), set(model.finish_parameters())
        # Such as a tied head. The first and the last stage each keep a copy, and both make the same update to it.
        self._tied = [name for name, p in model.named_parameters() if p.requires_grad and p in first & last]
        held: set[Tensor] = set(model.blocks[self.blocks.start : self.blocks.stop].parameters())
        held |= (first if self.is_first else set()) | (last if self.is_last else set())
        other_blocks = (block for index, block in enumerate(model.blocks) if index not in self.blocks)
        leave_on_meta(itertools.chain(set(model.parameters()) - held, *(block.buffers() for block in other_blocks)))

        pipelines = [range(start, start + self.count) for start in range(0, ranks.count, self.count)]
        self.group = ranks.subgroup(pipelines)
        self._replica_group = ranks.subgroup(zip(*pipelines, strict=True)) if self.replicas > 1 else None
        wrap_forward(model, self._through_all_stages)

    def connect(self, batch: Batch) -> None:
        """Learn what passes between the stages, by running a small batch through one after the other."""
        spec: CarrySpec = {}
        for index in range(self.count):
            if index == self.index:
                self.inputs, self.outputs = spec, {}
                if not self.is_last:
                    inputs = {name: tensor.zero_() for name, tensor in self.empty(spec, len(batch.tokens)).items()}
                    with torch.compiler.set_stance("force_eager"):
                        carry = self._run_blocks(self.as_leaves(inputs), batch)
                    self.outputs = {n: TensorSpec(t.shape[1:], t.dtype, t.requires_grad) for n, t in carry.items()}
            spec = self._ranks.gather(self.outputs if index == self.index else {})[index]

    def empty(self, spec: CarrySpec, tokens: int) -> Carry:
        return {
            name: torch.empty(tokens, *tensor.token_shape, dtype=tensor.dtype, device=self.device)
            for name, tensor in spec.items()
        }

    def as_leaves(self, inputs: Carry) -> Carry:
        """Ready to take the gradients that the stage before is owed."""
        return {
            name: tensor.detach().requires_grad_(self.inputs[name].requires_grad) for name, tensor in inputs.items()
        }

    def to_next(self, inputs: Carry, batch: Batch, caches: Sequence[Any] | None = None) -> Carry:
        """The forward pass of any stage but the last."""
        carry = self._run_blocks(inputs, batch, caches)
        found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in carry.items()}
        expected = {name: ((len(batch.tokens), *spec.token_shape), spec.dtype) for name, spec in self.outputs.items()}
        if found != expected:  # NCCL would hang, or deliver other bytes.
            raise RuntimeError(f"Stage {self.index} made {found}, but the next stage expects {expected}.")
        return {name: carry[name].contiguous() for name in self.outputs}

    def to_head(self, inputs: Carry, batch: Batch, caches: Sequence[Any] | None = None) -> Tensor:
        """The forward pass of the last stage, with the result of `GPT.forward`."""
        return self._model.finish(self._run_blocks(inputs, batch, caches), batch)

    def _run_blocks(self, inputs: Carry, batch: Batch, caches: Sequence[Any] | None = None) -> Carry:
        carry = self._model.embed(batch, caches) if self.is_first else dict(inputs)
        return self._model.run_blocks(carry, batch, self.blocks, caches)

    @torch.no_grad()
    def forward_only(self, batch: Batch, caches: Sequence[Any] | None = None) -> Tensor | None:
        """The model's result, on the last stage. The others return once they have sent, so that batches overlap."""
        inputs = self.empty(self.inputs, len(batch.tokens))
        for tensor in inputs.values():
            dist.recv(tensor, self.previous_rank, self.group)
        if self.is_last:
            return self.to_head(inputs, batch, caches)
        for tensor in self.to_next(inputs, batch, caches).values():
            dist.send(tensor, self.next_rank, self.group)
        return None

    def _through_all_stages(self, _: object, batch: Batch, caches: Sequence[Any] | None = None) -> Tensor:
        """What `model(batch, caches)` now does. All ranks of the pipeline get the result, in float32 and detached."""
        result = self.forward_only(batch, caches)
        if result is None:
            logits = (self._model.vocab_size,) if batch.targets is None else ()
            result = torch.empty(len(batch.picked), *logits, device=self.device)
        result = result.float().contiguous()
        dist.broadcast(result, group=self.group, group_src=self.count - 1)
        return result

    def agree(self, tokens: list[int]) -> list[int]:
        """The last stage's. Equal logits need not give equal samples on different devices."""
        sampled = torch.tensor(tokens, dtype=torch.int64, device=self.device)
        dist.broadcast(sampled, group=self.group, group_src=self.count - 1)
        return sampled.tolist()

    def all_reduce_gradients_(self, buffer: Tensor, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """Sum over the replicas, and a tied parameter's over its two copies. `gradients` are views of `buffer`.

        Returns those that this stage counts in the gradient norm.
        """
        if self._replica_group is not None:
            dist.all_reduce(buffer, group=self._replica_group)
        for name in self._tied if self.is_first or self.is_last else ():
            self._add_other_ends_(gradients[name])
        return [gradient for name, gradient in gradients.items() if self.is_first or name not in self._tied]

    def _add_other_ends_(self, gradient: Tensor) -> None:
        """An all-reduce between the first and the last stage, without the memory of another group."""
        other_end = self._ranks.index + (self.count - 1) * (1 if self.is_first else -1)
        for piece in gradient.view(-1).split(_EXCHANGED_ELEMENTS):
            theirs = torch.empty_like(piece)
            operations = [(dist.isend, piece), (dist.irecv, theirs)]
            for work in dist.batch_isend_irecv([dist.P2POp(*each, other_end, self.group) for each in operations]):
                work.wait()
            piece += theirs

    def gather_state(self, own: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """On rank 0, every stage's named CPU tensors, one at a time and each name once. Every rank must iterate."""
        if self._ranks.index == 0:
            seen = set()
            for name, tensor in itertools.chain(own, *map(self._ranks.receive_tensors, range(1, self.count))):
                heartbeat()
                if name not in seen:
                    seen.add(name)
                    yield name, tensor
        elif self._ranks.index < self.count:  # The other replicas hold the same.
            self._ranks.send_tensors(own, 0)

    def scatter_state(self, read: Read, load: Callable[[Read], None]) -> None:
        """The inverse: every rank calls `load`, which asks for its own tensors by name. Only rank 0 calls `read`."""
        ranks = self._ranks

        def ask(name: str | None) -> bool:
            """Rank 0 answers one name of each other rank. Returns whether any rank, this one included, had one."""
            heartbeat()
            asked = ranks.gather(name)
            for rank, theirs in enumerate(asked) if ranks.index == 0 else ():
                if rank and theirs:
                    ranks.send_tensors([(theirs, read(theirs))], rank)
            return any(asked)

        def fetch(name: str) -> Tensor:
            ask(name)
            return (dict(ranks.receive_tensors(0))[name] if ranks.index else read(name)).to(self.device)

        load(fetch)
        while ask(None):  # Other stages may have more.
            pass
