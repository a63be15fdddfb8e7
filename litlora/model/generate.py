"""Continuing a sequence of tokens."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from litlora.batch import Batch
from litlora.model.cache import KVCache
from litlora.model.gpt import GPT


def greedy(logits: Tensor) -> int:  # (V,)
    return int(logits.argmax())


def sample(logits: Tensor, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator) -> int:
    best, tokens = (logits.float() / temperature).topk(min(top_k or len(logits), len(logits)))
    shares = best.softmax(-1).cpu()
    shares[shares.cumsum(-1) - shares >= top_p] = 0
    return int(tokens[int(torch.multinomial(shares, 1, generator=generator))])


@torch.no_grad()
def generate(
    model: GPT,
    prompt: Sequence[int],
    max_new_tokens: int,
    stop_ids: Collection[int],
    choose: Callable[[Tensor], int] = greedy,
) -> list[int]:
    """The tokens that follow `prompt`, up to but without a stop token."""
    device, caches = model.norm.weight.device, [KVCache() for _ in model.blocks]
    answer: list[int] = []
    batch = Batch.continuing(prompt)
    while len(answer) < max_new_tokens and (token := choose(model(batch.to(device), caches)[0])) not in stop_ids:
        batch = Batch.continuing([token], past=len(prompt) + len(answer))
        answer.append(token)
    return answer
