"""Noticing special tokens that a base model has in its vocabulary but never learned."""

from collections.abc import Callable, Sequence

import numpy as np

from litlora.checkpoint.tokenizer import Tokenizer

ReadEmbedding = Callable[[Sequence[int]], np.ndarray]

# Rows that no gradient reached are near zero (Llama 3), or drift together and end up all but equal (SmolLM2).
NEAR_ZERO = 0.01
SAME_DIRECTION = 0.999


def find_untrained(ids: set[int], tokenizer: Tokenizer, read_embedding: ReadEmbedding) -> set[int]:
    added = sorted(tokenizer.backend.get_added_tokens_decoder())
    compared = sorted(ids.union(added[:256]))
    ordinary = sorted(set(tokenizer.encode("It is one of the things that we have to do, and so they will.")))
    rows = read_embedding(compared + ordinary)
    norms = np.linalg.norm(rows, axis=1)
    directions = (rows / np.maximum(norms, 1e-30)[:, None])[: len(compared)]
    has_twin = (directions @ directions.T > SAME_DIRECTION).sum(axis=1) > 1
    is_tiny = norms[: len(compared)] < NEAR_ZERO * np.median(norms[len(compared) :])
    return {token for token, untrained in zip(compared, has_twin | is_tiny, strict=True) if untrained} & ids


def repair_for_untrained(
    template_ids: set[int], tokenizer: Tokenizer, read_embedding: ReadEmbedding
) -> tuple[set[int], Tokenizer]:
    """The template's untrained tokens and, if there are any, the tokenizer with an EOS that the model can write."""
    named = {name: tokenizer.backend.token_to_id(token) for name, token in tokenizer.special_tokens.items()}
    # Every style writes BOS and EOS. The padding token's input row stays zero even if the model learns to write it.
    suspects = template_ids - {named.get(name) for name in ("pad_token", "bos_token", "eos_token")}
    if not template_ids:
        return set(), tokenizer
    endings = [named["eos_token"], *sorted(tokenizer.stop_ids), *filter(lambda i: i is not None, named.values())]
    untrained = find_untrained(template_ids | set(endings), tokenizer, read_embedding)
    # One blank row can be padding. Several, among the template's own tokens, can't.
    if not untrained & suspects and len(untrained & template_ids) < 2:
        return set(), tokenizer
    eos = next((token for token in endings if token not in untrained), endings[0])
    return untrained & template_ids, tokenizer.with_eos(eos)
