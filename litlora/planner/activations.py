"""Choosing how a rank trades time for activation memory: checkpointing, then offloading, then tiling the MLP."""

import bisect
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from litlora.model.transforms import ActivationPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.memory import MemoryModel

_MLP_TILES = (8192, 4096, 2048, 1024, 512)


class ActivationChooser:
    """Budgets and needs are in GiB. Without a pipeline, every rank is stage 0."""

    def __init__(self, memory: MemoryModel, asked: Literal["auto"] | bool, device_type: str, longest: int) -> None:
        self._memory, self._asked, self._device_type, self._longest = memory, asked, device_type, longest
        self._smallest = functools.cache(self._find_smallest)

    def least_need(self, sharding: Sharding, stage: int | None = None) -> float:
        """For the longest example: of that stage, or of the one that needs the most."""
        if stage is None:
            return max(self.least_need(sharding, stage) for stage in range(sharding.stage_count))
        policy = self._smallest(sharding, stage, self._longest)
        return self._memory.needed_gib(sharding, policy, self._longest, stage=stage)

    def fastest(self, sharding: Sharding, stage: int, sizes: Iterable[int], budget: float) -> list[ActivationPolicy]:
        """For micro-batches of each size, or where none fits the policy that comes closest.

        In a pipeline, one of any size may run while others of any size wait for their backward pass.
        """

        def needs(policy: ActivationPolicy, tokens: int) -> tuple[float, float]:
            return self._memory.running_and_waiting_gib(sharding, policy, tokens, stage=stage)

        def fits(policy: ActivationPolicy, tokens: int) -> bool:
            running, waiting = needs(policy, tokens)
            if waiting > most_waiting and most_running + waiting > budget:
                return False
            return running + max(waiting, most_waiting) <= budget

        most_running, most_waiting = needs(self._smallest(sharding, stage, self._longest), self._longest)
        chosen = []
        for tokens in sizes:
            policy = self._smallest(sharding, stage, tokens)
            if fits(policy, tokens):
                policy = next(faster for faster in self._policies(sharding, stage, tokens) if fits(faster, tokens))
            most_running, most_waiting = map(max, needs(policy, tokens), (most_running, most_waiting))
            chosen.append(policy)
        return chosen

    def most_tokens(self, sharding: Sharding, checkpointing: bool, budget: float, enough: int) -> int:
        """The largest micro-batch that fits every stage, with activation checkpointing on all blocks or on none."""
        if self._asked != "auto":
            checkpointing = self._asked is True
        for stage in range(sharding.stage_count):
            blocks = len(self._memory.trained_blocks(sharding, stage))
            policy = ActivationPolicy(blocks if checkpointing or sharding.cpu_offloaded_blocks else 0)
            need = functools.partial(self._memory.needed_gib, sharding, policy, stage=stage)
            enough = bisect.bisect(range(1, enough + 1), budget, key=need)
        return enough

    def _find_smallest(self, sharding: Sharding, stage: int, tokens: int) -> ActivationPolicy:
        policies = self._policies(sharding, stage, tokens, only_extremes=True)
        return min(policies, key=lambda policy: self._memory.needed_gib(sharding, policy, tokens, stage=stage))

    def _policies(
        self, sharding: Sharding, stage: int, tokens: int, only_extremes: bool = False
    ) -> Iterator[ActivationPolicy]:
        """All that the options and the host's memory allow, from the fastest."""
        if self._asked is False:
            yield ActivationPolicy()
            return
        blocks = len(self._memory.trained_blocks(sharding, stage))
        fewest = blocks if self._asked is True or sharding.cpu_offloaded_blocks else 0

        def overfills_host(count: int) -> bool:
            return not self._memory.host_holds(sharding, ActivationPolicy(blocks, count), tokens, stage)

        # Other devices share the CPU's memory, so offloading would save nothing.
        offloads: Sequence[int] = range(1, blocks + 1) if self._device_type == "cuda" else ()
        offloads = offloads[: bisect.bisect(offloads, False, key=overfills_host)]
        offloads = offloads[-1:] if only_extremes else offloads
        yield from map(ActivationPolicy, (fewest, blocks) if only_extremes else range(fewest, blocks + 1))
        yield from (ActivationPolicy(blocks, count) for count in offloads)
        tiles = [] if sharding.wrap_policy == "frozen_linear" else [tile for tile in _MLP_TILES if tile < tokens]
        yield from (ActivationPolicy(blocks, count, tile) for tile in tiles for count in (0, *offloads))
