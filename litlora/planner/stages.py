"""A pipeline's stages, and how a step is cut into micro-batches for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from litlora.data.batches import Entries, Packing
from litlora.data.examples import Examples

_WIRE_ALIGNMENT = 64  # As that of the shapes for CUDA graphs


@dataclass(frozen=True)
class PipelinePacking(Packing):
    """For `assign_to_ranks`, each replica of the pipeline counts as one rank."""

    stages: int = 1

    def assign_to_ranks(self, examples: Examples, chosen: Sequence[int], ranks: int) -> list[list[Entries]]:
        """Torch's 1F1B schedule needs as many micro-batches as stages, so a small step gets empty ones."""
        by_replica = super().assign_to_ranks(examples, chosen, ranks)
        return [own + [[] for _ in range(self.stages - len(own))] for own in by_replica]

    @classmethod
    def of(cls, packing: Packing, stages: int) -> "PipelinePacking":
        return replace(cls(**vars(packing)), stages=stages)


def wire_tokens(most_rows: int, micro_batch_tokens: int, longest: int) -> int:
    """The usual micro-batch's size, doubled until the rows fit. So a rare long example slows only its own step."""
    tokens, most = (math.ceil(size / _WIRE_ALIGNMENT) * _WIRE_ALIGNMENT for size in (micro_batch_tokens, longest))
    while tokens < most_rows:
        tokens *= 2
    return max(most_rows, min(tokens, most))
