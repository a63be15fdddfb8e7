"""Gated DeltaNet behind hashed n-gram embeddings, which a gate and a dilated convolution add to the residual streams.

The tables are too large for a block, so `NGramInputs` looks them up beside the token's embedding.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from litlora.batch import Batch
from litlora.model.block import Mixed
from litlora.model.cache import CacheLayout, StateCache
from litlora.model.config import Dtypes, GPTConfig, LoRAConfig, NGramsConfig
from litlora.model.layer_inputs import layer_input_name
from litlora.model.layers import Embedding, small_linear
from litlora.model.mixers.delta_net import DeltaNetBlock
from litlora.model.mixers.recurrent import Convolution, carried_states, convolve
from litlora.model.streams import NormOfEach

_WORD, _GOLDEN_GAMMA = 2**64, 0x9E3779B97F4A7C15


def _splitmix64(state: int) -> int:
    value = (state + _GOLDEN_GAMMA) % _WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % _WORD
    return value ^ value >> 31


@functools.cache
def _primes(start: int, count: int) -> list[int]:
    found = (n for n in itertools.count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(found, count))


class _Hash:
    """From a token and those before it to one row for each head. Each head has a prime number of rows."""

    def __init__(self, ngrams: NGramsConfig, table: int, vocab_size: int, first_row: int) -> None:
        self._per_order, seed = ngrams.heads // (ngrams.longest - 1), ngrams.seed + 10007 * table
        bound = max(1, (2**63 - 1) // vocab_size // 2)  # So that no product overflows
        seeded = [2 * (_splitmix64(seed + _GOLDEN_GAMMA * (n + 1)) % bound) + 1 for n in range(ngrams.longest)]
        self._factors = ngrams.factors or seeded
        self._sizes = _primes(ngrams.least_rows, (table + 1) * ngrams.heads)[-ngrams.heads :]
        self._starts = list(itertools.accumulate(self._sizes[:-1], initial=first_row))
        self.rows = math.ceil(sum(self._sizes) / ngrams.rows_multiple) * ngrams.rows_multiple

    def __call__(self, history: Sequence[Tensor]) -> Tensor:  # (T,) for each distance -> (T, heads)
        products = (tokens * factor for tokens, factor in zip(history, self._factors, strict=True))
        by_order = list(itertools.accumulate(products, torch.bitwise_xor))[1:]
        heads = enumerate(zip(self._sizes, self._starts, strict=True))
        return torch.stack([by_order[head // self._per_order] % size + start for head, (size, start) in heads], 1)


class NGramInputs(nn.Module):
    """Makes the layer inputs of the blocks that have n-grams. Their tables are the parts of one embedding."""

    def __init__(self, config: GPTConfig, ngrams: NGramsConfig, dtypes: Dtypes) -> None:
        super().__init__()
        self._ngrams, self._dtype, self._hashes, rows = ngrams, dtypes.weights, {}, 0
        by_block = {index: block.ngrams for index, block in enumerate(config.blocks) if block.ngrams}
        for table, (index, own) in enumerate(by_block.items()):
            self._hashes[index] = _Hash(own, table, config.vocab_size, rows)
            rows += self._hashes[index].rows
        parts = {f"ngram_table.{index}": hashed.rows for index, hashed in self._hashes.items()}
        self.layer_embedding = Embedding(rows, ngrams.width // ngrams.heads, dtypes.weights, parts)

    def new_cache(self, layout: CacheLayout) -> StateCache:
        return StateCache(layout, ((self._ngrams.longest - 1,) * 2, torch.float32))

    def forward(self, batch: Batch, embedded: Tensor, cache: StateCache | None) -> dict[str, Tensor]:
        history = [batch.tokens, *self._earlier_tokens(batch, cache).unbind(1)]
        return {
            layer_input_name(index): self.layer_embedding(hashed(history), None).flatten(1).to(self._dtype)
            for index, hashed in self._hashes.items()
        }

    def _earlier_tokens(self, batch: Batch, cache: StateCache | None) -> Tensor:  # (T, longest - 1), nearest first
        """A convolution that only shifts finds them in shared prefixes and the cache too. Float32 holds ids exactly."""
        reach, end, device = self._ngrams.longest - 1, self._ngrams.end_token, batch.tokens.device
        shifts = torch.eye(reach + 1, device=device)[1:].flip(1)
        with carried_states(cache, device, 1) as (tails,):
            earlier = convolve((batch.tokens + 1.0)[:, None].repeat(1, reach), shifts, batch, tails, cache).long() - 1
        # No n-gram reaches past an end token, or past the example's start.
        return earlier.masked_fill(((earlier < 0) | (earlier == end)).cumsum(1) > 0, end)


class NGramBlock(DeltaNetBlock):
    """The n-grams change the block's input, and tokens meet in that step. So DeltaNet's first half is part of `mix`."""

    def _add_mixer(self, config: GPTConfig, index: int, lora: LoRAConfig, dtypes: Dtypes) -> None:
        ngrams, self._width = self.config.ngrams, config.width
        assert ngrams is not None
        self.reads[layer_input_name(index)] = (ngrams.width,)
        parts = {"ngram_key": config.residual_width, "ngram_value": config.width}
        self.ngram_key_value = small_linear(ngrams.width, parts, lora, dtypes)
        self.ngram_query_norm, self.ngram_key_norm, self.ngram_norm = (NormOfEach(config, dtypes) for _ in range(3))
        self.ngram_convolution = Convolution(
            config.residual_width, ngrams.taps, dtypes, silu=True, dilation=ngrams.longest
        )
        super()._add_mixer(config, index, lora, dtypes)
        self._states.append(self.ngram_convolution.tail)

    def before_mixer(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[Tensor, ...]:
        return x, self.ngram_query_norm(x)

    def _continue(
        self, inputs: Sequence[Tensor], batch: Batch, states: Sequence[Tensor | None], cache: StateCache | None
    ) -> Mixed:
        (x, query, embedded), keys = inputs, batch.dropout_keys
        key, value = self.ngram_key_value(embedded, keys).split([x.shape[1], self._width], 1)
        scores = (self.ngram_key_norm(key) * query).unflatten(1, (-1, self._width)).sum(2) * self._width**-0.5
        gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
        gated = (gates[:, :, None] * value[:, None]).flatten(1)
        added = gated + self.ngram_convolution(self.ngram_norm(gated), batch, states[-1], cache)
        projected = super().before_mixer(x + added, None, None, keys)
        output, passed, _ = super()._continue(projected, batch, states[:-1], cache)
        return Mixed(output, (*passed, added))

    def after_mixer(self, x: Tensor, mixed: Tensor, dropout_keys: Tensor | None, *passed: Tensor) -> Tensor:
        return super().after_mixer(x + passed[-1], mixed, dropout_keys, *passed[:-1])
