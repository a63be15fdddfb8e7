"""From logits to text: sampling each row's next token, and decoding an answer's tokens as they come."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from litlora.chat_format.tokenizer import Tokenizer
from litlora.errors import OptionError
from litlora.options.inference import SamplingOptions

_USUAL_NUCLEUS = 256  # Tokens
_BROKEN = "\ufffd"  # What the bytes of an unfinished character decode to.


class LogProbs(NamedTuple):
    """The model's own, before temperature, penalty and truncation."""

    chosen: float
    likeliest: list[tuple[int, float]]


class Sampler:
    """Of one answer. It has its own random generator, so that the others in its batch can't change it."""

    def __init__(self, options: SamplingOptions, prompt: Sequence[int], number: int) -> None:
        self.options, self._prompt, self._number = options, prompt, number
        self._seen: Tensor | None = None  # (V,), for the repetition penalty

    @functools.cached_property
    def generator(self) -> np.random.Generator:
        return np.random.default_rng(None if self.options.seed is None else [self.options.seed, self._number])

    def penalised(self, logits: Tensor) -> Tensor:  # (V,)
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            self._seen[list(self._prompt)] = True
        penalty = self.options.repetition_penalty
        return torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)

    def accept(self, token: int) -> None:
        if self._seen is not None:
            self._seen[token] = True

    def release(self) -> None:
        self._seen = None


def sample(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:  # (B, V)
    """A token for each row, or -1 where the logits are not finite."""
    if penalised := [row for row, sampler in enumerate(samplers) if sampler.options.repetition_penalty != 1]:
        logits = logits.to(torch.float32, copy=True)
        for row in penalised:
            logits[row] = samplers[row].penalised(logits[row])
    highest, tokens = logits.max(-1)
    alike = defaultdict(list)
    for row, options in enumerate(sampler.options for sampler in samplers):
        if options.temperature:
            alike[options.temperature, options.top_k, options.top_p, options.min_p].append(row)
    for rows in alike.values():
        chosen = slice(None) if len(rows) == len(logits) else rows
        draws = [1 - samplers[row].generator.random() for row in rows]
        tokens[chosen] = _draw(logits[chosen].float(), samplers[rows[0]].options, draws)
    return [token if math.isfinite(top) else -1 for token, top in zip(tokens.tolist(), highest.tolist(), strict=True)]


def _draw(logits: Tensor, options: SamplingOptions, draws: Sequence[float]) -> Tensor:  # (B, V) -> (B,)
    tokens = None
    if options.top_k:
        logits, tokens = logits.topk(min(options.top_k, logits.shape[1]))
    weights = ((logits - logits.amax(-1, keepdim=True)) / max(options.temperature, 1e-30)).exp()
    if options.top_p < 1:
        mass = options.top_p * weights.sum(-1, keepdim=True)
        if tokens is None:
            weights, tokens = _likeliest(weights, mass)
        weights[weights.cumsum(-1) - weights >= mass] = 0
    totals = weights.masked_fill_(weights < options.min_p, 0).cumsum(-1)
    bounds = torch.tensor(draws, device=logits.device)[:, None] * totals[:, -1:]
    places = torch.searchsorted(totals, bounds).clamp(max=totals.shape[1] - 1)
    return (places if tokens is None else tokens.gather(1, places))[:, 0]


def _likeliest(weights: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:  # (B, V), (B, 1)
    """Each row's highest weights in order, up to at least its `mass`, and their tokens. Sorting all is slow."""
    values, tokens = weights.topk(min(_USUAL_NUCLEUS, weights.shape[1]))
    if len(wider := (values.sum(-1) < mass[:, 0]).nonzero()[:, 0]):
        values, tokens = (F.pad(each, (0, weights.shape[1] - each.shape[1])) for each in (values, tokens))
        values[wider], tokens[wider] = weights[wider].sort(descending=True)
    return values, tokens


def log_probs_of(logits: Tensor, tokens: Sequence[int], counts: Sequence[int | None]) -> dict[int, LogProbs]:
    """By row, for those with a count of likeliest tokens that is not None."""
    wanted = {row: count for row, count in enumerate(counts) if count is not None}
    if not wanted:
        return {}
    table = logits[list(wanted)].float().log_softmax(-1)
    chosen = table[range(len(wanted)), [tokens[row] for row in wanted]].tolist()
    values, ids = (each.tolist() for each in table.topk(min(max(wanted.values()), table.shape[1])))
    return {
        row: LogProbs(chosen[index], list(zip(ids[index], values[index], strict=True))[:count])
        for index, (row, count) in enumerate(wanted.items())
    }


def not_finite() -> OptionError:
    return OptionError(
        "The model's predictions are not finite, as happens when it overflows float16. "
        "Use --precision 32-true, and if that doesn't help, check its weights."
    )


def require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise not_finite()


class AnswerText:
    """Gives text out only once it is final: complete characters, and nothing that may turn out to begin a stop text."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Collection[str], before: Sequence[int] = (), skip: str = ""
    ) -> None:
        """The answer continues the tokens `before`, and `skip` is dropped if it begins with that."""
        self.text, self.tokens, self.stopped = "", 0, False
        self._tokenizer, self._stops, self._skip = tokenizer, stops, skip
        # Alone, a token may decode differently: SentencePiece drops a first space.
        self._decoded, self._waiting = list(before), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        if token in self._tokenizer.stop_ids:
            self.stopped = True
            return self.finish()
        self.tokens += 1
        self._waiting.append(token)
        return self._release(final=False)

    def finish(self) -> str:
        return self._release(final=True)

    def _release(self, final: bool) -> str:
        known, text = (self._tokenizer.decode(ids) for ids in (self._decoded, self._decoded + self._waiting))
        if final or (len(text) > len(known) and not text.endswith(_BROKEN)):
            self._held += text[len(known) :] if text.startswith(known) else self._tokenizer.decode(self._waiting)
            self._decoded, self._waiting = self._waiting, []
        if self._held:
            self._held, self._skip = self._held.removeprefix(self._skip), ""
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self._held, self.stopped, final = self._held[: min(found)], True, True
        beginnings = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
        end = len(self._held) - (0 if final else max(map(len, filter(self._held.endswith, beginnings)), default=0))
        released, self._held = self._held[:end], self._held[end:]
        self.text += released
        return released
