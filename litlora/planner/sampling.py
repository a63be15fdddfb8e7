"""Memory for sampling an objective's answers. That happens between steps, and so has the activations' memory."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from litlora.generation.engine import CAPACITY_STEP, FORWARD_TOKENS
from litlora.model.gpt import GPT
from litlora.model.transforms import ActivationPolicy
from litlora.parallel.fsdp import Sharding
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.memory import Breakdown, MemoryModel
from litlora.planner.workload import Workload

MOST_AT_ONCE = 256  # Answers on one rank
_USABLE_SHARE = 0.85  # Of the budget. Copying and resizing the KV cache take some more.
_LOGIT_BYTES = 20  # Sampling holds five copies of the logits in float32.


class SamplingCache(NamedTuple):
    """All 0 if nothing is sampled."""

    answers: int = 0  # That a replica samples at once, if all are of the longest kind
    tokens: int = 0
    state_tokens: int = 0  # What each answer's recurrent state takes of those


class SamplingMemory:
    def __init__(self, model: GPT, memory: MemoryModel, workload: Workload, hardware: Hardware) -> None:
        self._model, self._memory, self._workload, self._hardware = model, memory, workload, hardware
        self.cache = functools.cache(self._cache)
        self._bytes = functools.cache(self._token_and_state_bytes)

    def peak(self, sharding: Sharding, stage: int, cached_tokens: int) -> Breakdown:
        answers = self._wanted(sharding)
        working = self._memory.without_gradients(min(FORWARD_TOKENS, answers * self._workload.longest))
        working += _LOGIT_BYTES * answers * self._model.vocab_size + cached_tokens * self._bytes(sharding, stage)[0]
        return replace(self._memory.peak(sharding, ActivationPolicy(), 2, stage=stage), activations_gib=working / GIB)

    def _cache(self, sharding: Sharding, budget: float) -> SamplingCache:
        """As much as fits. Under a lower budget than the device's, one prompt's answers, as fewer are very slow."""
        if not self._workload.new_tokens:
            return SamplingCache()
        sizes = [self._bytes(sharding, stage) for stage in range(sharding.stage_count)]
        state = max(math.ceil(state / token) for token, state in sizes)
        slot = math.ceil(self._workload.longest / CAPACITY_STEP) * CAPACITY_STEP + state
        spare = bool(state)  # The engine keeps a common prefix's state in a slot of its own.

        def fitting(gib: float) -> int:
            free = (_USABLE_SHARE * gib - self.peak(sharding, stage, 0).total_gib for stage in range(len(sizes)))
            return min(int(left * GIB / token) for left, (token, _) in zip(free, sizes, strict=True)) // slot - spare

        group = min(int(self._workload.train.row_bounds[1]), fitting(self._hardware.limit_bytes / GIB))
        answers = min(max(fitting(budget), group, 1), self._wanted(sharding))
        return SamplingCache(answers, slot * (answers + spare), state)

    def _wanted(self, sharding: Sharding) -> int:
        replicas = sharding.data_parallel_size(self._hardware.ranks)
        return min(math.ceil(self._workload.most_examples / replicas), MOST_AT_ONCE)

    def _token_and_state_bytes(self, sharding: Sharding, stage: int) -> tuple[int, int]:
        token, state = self._model.cache_bytes(self._memory.own_blocks(sharding, stage))
        if self._hardware.device_type == "cuda" and sharding.holds_all_weights:
            state *= 2  # The check of a decoding graph keeps a copy.
        return max(token, math.ceil(state / self._workload.longest), 1), state
