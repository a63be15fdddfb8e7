"""A model's predictions for the trained tokens of given examples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from litlora.data.batches import Packing
from litlora.data.examples import Examples, answered, examples_of
from litlora.generation.engine import FORWARD_TOKENS
from litlora.model.adapted import Model


def endings(sequences: Sequence[Sequence[int]], counts: Sequence[int]) -> Examples:
    """Examples in which the last `counts` tokens of each sequence are the ones to predict."""
    starts = (len(sequence) - count for sequence, count in zip(sequences, counts, strict=True))
    return examples_of([answered(each[:start], each[start:])] for each, start in zip(sequences, starts, strict=True))


@torch.no_grad()
def predict(
    model: Model, examples: Examples, chosen: Sequence[int], logits: bool = False, max_tokens: int = FORWARD_TOKENS
) -> Iterator[tuple[int, Tensor]]:
    """Each example, in any order, with its trained tokens' (N,) log-probabilities or the (N, V) logits before them."""
    packing = Packing(max_tokens, share_prefixes=not model.config.depends_on_length)
    for entries in packing.assign_to_ranks(examples, chosen, 1)[0]:
        batch = packing.pack(examples, entries)
        predicted = model((replace(batch, targets=None) if logits else batch).to(model.norm.weight.device))
        counts = [entry.targets for entry in entries]
        yield from zip((entry.example for entry in entries), predicted[: sum(counts)].split(counts), strict=True)
