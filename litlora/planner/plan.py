"""The value of every `auto`. A plan changes what a run costs, never its result.

`summary.json` stores these fields under these names. Some say "pass" for a micro-batch, and "update" for a step.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from litlora.model.transforms import ActivationPolicy
from litlora.options.run import Precision, WrapPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.memory import Breakdown
from litlora.planner.stages import wire_tokens


@dataclass(frozen=True)
class MicroBatchPlan:
    tokens: int  # It applies to micro-batches of up to this size.
    savers: ActivationPolicy  # Their activation checkpointing
    peak_gib: float


@dataclass(frozen=True)
class StagePlan:
    """One rank of a pipeline. Its activation policies count blocks from the stage's own first trained one."""

    blocks: int
    passes: list[MicroBatchPlan]
    memory: Breakdown


@dataclass(frozen=True)
class Plan:
    """For a pipeline, `passes` and the memory are those of the stage that needs the most. See `of_rank`."""

    # The first five and `stages` store a `Sharding`. Read them through `sharding`.
    wrap_policy: WrapPolicy
    shard_ranks: int
    whole_blocks: int
    streamed_blocks: int
    frugal: bool
    precision: Precision
    grad_checkpoint: bool  # Whether any micro-batch uses activation checkpointing
    compile: bool
    cuda_graphs: bool
    micro_batch_tokens: int  # A longer example is a micro-batch of its own.
    passes: list[MicroBatchPlan]  # For the usual micro-batch, then for longer examples
    predicted_peak_gib: float
    memory: Breakdown
    memory_limit_gib: float
    host_gib: float  # Pinned CPU memory, per rank
    exchanged_gib_per_update: float  # What each rank receives from the others in one step
    stages: list[StagePlan] = field(default_factory=list)  # Of a pipeline

    @staticmethod
    def fields_of(sharding: Sharding) -> dict[str, Any]:
        """The inverse of `sharding`, but for the stages."""
        return {
            "wrap_policy": sharding.wrap_policy,
            "shard_ranks": sharding.shard_ranks,
            "whole_blocks": sharding.replicated_blocks,
            "streamed_blocks": sharding.cpu_offloaded_blocks,
            "frugal": not sharding.prefetch,
        }

    @property
    def sharding(self) -> Sharding:
        return Sharding(
            self.wrap_policy,
            self.shard_ranks,
            replicated_blocks=self.whole_blocks,
            cpu_offloaded_blocks=self.streamed_blocks,
            prefetch=not self.frugal,
            stages=tuple(stage.blocks for stage in self.stages),
        )

    def of_rank(self, rank: int) -> "Plan":
        """With that rank's own activation checkpointing and memory, which differ only in a pipeline."""
        if not self.stages:
            return self
        stage = self.stages[self.sharding.stage_of(rank)]
        return replace(self, passes=stage.passes, memory=stage.memory, predicted_peak_gib=stage.memory.total_gib)

    def wire_tokens(self, most_rows: int) -> int:
        """What a pipeline pads activations to between stages, in a step whose largest micro-batch has so many rows."""
        return wire_tokens(most_rows, self.micro_batch_tokens, self.passes[-1].tokens)

    @property
    def casts_adapters_once(self) -> bool:
        """For each step. With no activation checkpointing, the backward pass would keep such copies anyway."""
        return not self.grad_checkpoint and not self.sharding.shards_adapters

    def activation_policy(self, tokens: int) -> ActivationPolicy:
        return next((size for size in self.passes if tokens <= size.tokens), self.passes[-1]).savers
