"""The value of every `auto`. A plan changes what a run costs, never its result.

`summary.json` stores these fields under these names. Some say "pass" for a micro-batch, and "update" for a step.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from litlora.model.transforms import ActivationPolicy
from litlora.options.run import Precision, WrapPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.memory import Breakdown
from litlora.planner.stages import Cut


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

    # The first five, and the four from `stages` on, store a `Sharding`. Read them through `sharding`.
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
    host_gib: float  # What a rank offloads to the CPU
    exchanged_gib_per_update: float  # The most that a rank receives from the others in one step
    stages: list[StagePlan] = field(default_factory=list)  # Of a pipeline
    unsharded_blocks: int = 0
    blocks_per_unit: int = 1
    offloads_table: bool = False
    pipeline_micro_batches: int = 0  # This and the next store a `Cut`.
    pipeline_taper: int = 1
    steps: int = 0
    tokens: int = 0  # Of the whole run
    estimated_seconds: float = 0.0  # Of all steps, without loading, compiling, validating and saving
    # What `auto` would take in place of a named policy, if that is several times as fast, and its estimated seconds
    faster_policy: WrapPolicy | None = None
    faster_seconds: float | None = None
    sampled_at_once: int = 0  # This and the next two store a `SamplingCache`.
    cached_tokens: int = 0
    state_tokens: int = 0

    @staticmethod
    def fields_of(sharding: Sharding) -> dict[str, Any]:
        """The inverse of `sharding`, but for the stages."""
        return {
            "wrap_policy": sharding.wrap_policy,
            "shard_ranks": sharding.shard_ranks,
            "whole_blocks": sharding.replicated_blocks,
            "streamed_blocks": sharding.cpu_offloaded_blocks,
            "frugal": not sharding.prefetch,
            "unsharded_blocks": sharding.unsharded_blocks,
            "blocks_per_unit": sharding.blocks_per_unit,
            "offloads_table": sharding.offloads_table,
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
            unsharded_blocks=self.unsharded_blocks,
            blocks_per_unit=self.blocks_per_unit,
            offloads_table=self.offloads_table,
        )

    def of_rank(self, rank: int) -> "Plan":
        """With that rank's own activation checkpointing and memory, which differ only in a pipeline."""
        if not self.stages:
            return self
        stage = self.stages[self.sharding.stage_of(rank)]
        return replace(self, passes=stage.passes, memory=stage.memory, predicted_peak_gib=stage.memory.total_gib)

    @property
    def cut(self) -> Cut | None:
        return Cut(self.pipeline_micro_batches, self.pipeline_taper) if self.stages else None

    @property
    def casts_adapters_once(self) -> bool:
        """For each step. With no activation checkpointing, the backward pass would keep such copies anyway."""
        return not self.grad_checkpoint and not self.sharding.shards_adapters

    def activation_policy(self, tokens: int) -> ActivationPolicy:
        return policy_for(self.passes, tokens)


def policy_for(passes: list[MicroBatchPlan], tokens: int) -> ActivationPolicy:
    return next((size for size in passes if tokens <= size.tokens), passes[-1]).savers
