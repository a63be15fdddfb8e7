"""Noticing special tokens that a base model has in its vocabulary but never learned."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from litlora.checkpoint.tokenizer import Tokenizer

ReadEmbedding = Callable[[Sequence[int]], np.ndarray]

# Rows that no gradient reached are near zero (Llama 3), or drift together and end up all but equal (SmolLM2).
NEAR_ZERO = 0.01
SAME_DIRECTION = 0.999


class Untrained(NamedTuple):
    ids: set[int]
    fallback: Tokenizer | None  # If the template can't be kept, the tokenizer with an EOS that the model can write.


def check_template(
    template_ids: set[int], exchange_ids: set[int], tokenizer: Tokenizer, read_embedding: ReadEmbedding
) -> Untrained:
    """A template is worth keeping if the model knows the tokens of a plain exchange, whatever it lacks for tools."""
    template_ids = template_ids - tokenizer.trained.keys()
    if not template_ids:
        return Untrained(set(), None)
    names = ("eos_token", "bos_token", "pad_token", "unk_token")
    named = [token for name in names for token in tokenizer.encode(tokenizer.special_tokens.get(name, ""))]
    # Later tokens are left alone: a tokenizer can have a few more than the embedding has rows.
    last = max(template_ids)
    endings = [named[0], *sorted(tokenizer.stop_ids), *(token for token in named if token <= last)]
    others = [token for token in sorted(tokenizer.backend.get_added_tokens_decoder()) if token <= last][-256:]
    untrained = _find_untrained(sorted({*template_ids, *endings, *others}), tokenizer, read_embedding)
    untrained -= tokenizer.trained.keys()
    found = untrained & template_ids
    # A token that doubles as padding keeps a zero input row even in a model that has learned to write it.
    essential = found & exchange_ids
    if len(essential) < 2 and essential <= set(named):
        return Untrained(found - set(named), None)
    eos = next((token for token in endings if token not in untrained), endings[0])
    return Untrained(found, tokenizer.with_eos(eos))


def _find_untrained(ids: list[int], tokenizer: Tokenizer, read_embedding: ReadEmbedding) -> set[int]:
    ordinary = tokenizer.encode("It is one of the things that we have to do, and so they will.")
    rows, ordinary_rows = np.split(read_embedding(ids + ordinary), [len(ids)])
    norms = np.linalg.norm(rows, axis=1)
    directions = rows / np.maximum(norms, 1e-30)[:, None]
    has_twin = (directions @ directions.T > SAME_DIRECTION).sum(axis=1) > 1
    is_tiny = norms < NEAR_ZERO * np.median(np.linalg.norm(ordinary_rows, axis=1))
    return {token for token, untrained in zip(ids, has_twin | is_tiny, strict=True) if untrained}
