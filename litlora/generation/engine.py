"""Generating with a KV cache: prefill the prompts, then decode one token for each of them at a time.

On a GPU, a decoding step is replayed as a CUDA graph. Run eagerly, it mostly waits for Python to launch its kernels.
"""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from litlora.batch import Batch, Piece
from litlora.model.cache import CacheLayout, KVCache
from litlora.model.config import GPTConfig
from litlora.model.fast_paths import failure_reason
from litlora.model.gpt import GPT
from litlora.model.graphs import CudaGraphs
from litlora.model.rope import RopeConfig
from litlora.ops.kernels import uses

FORWARD_TOKENS = 2048  # In one forward pass. Longer prompts are prefilled in chunks, which bounds the activations.
_CAPACITY_STEP = 256  # The KV cache's length is a multiple of it.
_USUAL_ANSWER = 512  # The KV cache starts with room for at most this many new tokens, and grows when needed.
_CHECKED_STEPS = 2  # The second has other inputs than the capture had, so it shows a value that was frozen into it.
_TOLERANCE = 0.02  # Of a replay's logits, relative to the norm of the eager ones

_failed: weakref.WeakSet[GPT] = weakref.WeakSet()  # Models whose graph failed. None is tried or reported again

Choose = Callable[[Tensor], list[int]]  # From (B, V) logits to a token for each row
Wanted = Callable[[int], bool]  # Is more of this row's answer wanted?


def max_length(config: GPTConfig) -> int:
    """The most tokens in a sequence. Dynamic RoPE exists to go past the length that was trained."""
    return int(config.context * max([1, *(rope.factor for rope in _ropes(config) if rope.kind == "dynamic")]))


class CachedModel:
    """A model and its KV cache, which has one row for each sequence."""

    def __init__(self, model: GPT) -> None:
        self.model, self.device = model, model.norm.weight.device
        self._varying_ropes = [rope for rope in _ropes(model.config) if rope.kind in ("dynamic", "longrope")]
        self.clear()

    def clear(self, rows: int = 0) -> None:
        self._cache_layout = CacheLayout(rows)
        self._caches = [KVCache(self._cache_layout) for _ in self.model.blocks]
        self._held: list[list[int]] = [[] for _ in range(rows)]  # The tokens whose keys are in each row

    @torch.no_grad()
    def prefill(self, prompts: Sequence[Sequence[int]], new_tokens: int = 0) -> Tensor:
        """The (B, V) logits after the prompts. A prefix that a row holds already is not computed again.

        The KV cache is made large enough for `new_tokens` more.
        """
        if len(prompts) != self._cache_layout.slots:
            self.clear(len(prompts))
        self._reserve(max(map(len, prompts)) + new_tokens)
        micro_batches: list[list[tuple[int, Piece]]] = []
        free = 0
        for row, prompt in enumerate(prompts):
            del self._held[row][self._reusable(self._held[row], prompt) :]
            for past in range(len(self._held[row]), len(prompt), FORWARD_TOKENS):
                piece = Piece(prompt[past : past + FORWARD_TOKENS], past, len(prompt))
                if len(piece.tokens) > free:
                    micro_batches.append([])
                    free = FORWARD_TOKENS
                micro_batches[-1].append((row, piece))
                free -= len(piece.tokens)
        logits: dict[int, Tensor] = {}
        for rows, pieces in (zip(*pairs, strict=True) for pairs in micro_batches):
            logits.update(zip(rows, self._run(Batch.of_pieces(pieces).to(self.device), rows), strict=True))
        self._held = [list(prompt) for prompt in prompts]
        return torch.stack(list(logits.values()))

    @torch.no_grad()
    def decode(self, tokens: Sequence[int | None]) -> Tensor:
        """The (B, V) logits after one more token in each row. None empties a row, whose logits then mean nothing."""
        self._held = [[] if token is None else held for token, held in zip(tokens, self._held, strict=True)]
        pieces = [Piece([token or 0], len(held), len(held) + 1) for token, held in zip(tokens, self._held, strict=True)]
        switches = {rope.original_max_position_embeddings for rope in self._varying_ropes if rope.kind == "longrope"}
        # Past its switch, LongRoPE rotates the earlier keys differently too.
        if any(piece.past in switches for piece in pieces):
            return self.prefill([[*held, *piece.tokens] for held, piece in zip(self._held, pieces, strict=True)])
        batch = Batch.of_pieces(pieces)
        if batch.longest > self._cache_layout.capacity:
            self._reserve(2 * self._cache_layout.capacity)
        if self.device.type != "cpu":  # A GPU's kernels and graphs are made anew for each shape.
            batch = replace(batch, longest=self._cache_layout.capacity)
        logits = self._decode(batch)
        for held, piece in zip(self._held, pieces, strict=True):
            held += piece.tokens
        return logits

    def _decode(self, batch: Batch) -> Tensor:
        return self._run(batch.to(self.device))

    def _run(self, batch: Batch, rows: Sequence[int] | None = None) -> Tensor:
        self._cache_layout.batch, self._cache_layout.prefilled = batch, rows
        return self.model(batch, self._caches)

    def _reserve(self, tokens: int) -> None:
        wanted = math.ceil(min(tokens, max_length(self.model.config)) / _CAPACITY_STEP) * _CAPACITY_STEP
        if wanted > self._cache_layout.capacity:
            self._cache_layout.capacity = wanted
            for cache in self._caches:
                cache.resize()

    def _reusable(self, held: list[int], prompt: Sequence[int]) -> int:
        """Keys depend on their sequence's length once that is past the length that a RoPE was trained with."""
        for rope in self._varying_ropes:
            are_long = [len(tokens) > rope.original_max_position_embeddings for tokens in (held, prompt)]
            if any(are_long) and not (all(are_long) and rope.kind == "longrope"):
                return 0
        most = min(len(held), len(prompt) - 1)  # The last token is always computed, for its logits.
        return next((index for index in range(most) if held[index] != prompt[index]), most)


class GraphedModel(CachedModel):
    """Decodes through a CUDA graph. A step can safely be repeated, so the first ones also run eagerly, as a check."""

    _logits: Tensor  # Where a replay leaves its result

    def __init__(self, model: GPT, say: Callable[[str], None]) -> None:
        super().__init__(model)
        self._say = say

    def clear(self, rows: int = 0) -> None:
        super().clear(rows)
        self._graph: CudaGraphs | None = None
        self._capacity = self._checked = 0

    def _decode(self, batch: Batch) -> Tensor:
        if self.model in _failed or self.model.norm.weight.is_meta:  # After `unload`, a replay would read freed memory.
            return super()._decode(batch)
        batch = replace(batch, longest=self._cache_layout.capacity)
        if self._graph is None or self._capacity != batch.longest:  # A KV cache that has grown is in new memory.
            # In a reference cycle, the KV cache and the graph would stay on the GPU until garbage collection.
            record = functools.partial(GraphedModel._record, weakref.proxy(self))
            self._graph, self._capacity, self._checked = CudaGraphs(record, self.device), batch.longest, 0
        if self._checked == _CHECKED_STEPS:
            self._graph(batch)
            return self._logits
        expected = super()._decode(batch)  # Also allocates the KV cache and loads the kernels, which a capture can't.
        failure = self._check(self._graph, batch, expected)
        if failure is None:
            self._checked += 1
            return expected
        self._say(f"Generating without CUDA graphs, because {failure}.")
        _failed.add(self.model)
        self._graph = None
        return super()._decode(batch)  # Again, as the replay may have written wrong keys.

    def _check(self, graph: CudaGraphs, batch: Batch, expected: Tensor) -> str | None:
        if not self._checked:
            self._logits = torch.empty_like(expected)
        self._logits.fill_(torch.nan)
        try:
            graph(batch)
        except RuntimeError as error:  # Among others, from too little memory for the graph's pool
            return failure_reason(error.__context__ or error)  # The end of a broken capture raises an error of its own.
        drift = (self._logits.float() - expected).norm() / expected.float().norm()
        if drift <= _TOLERANCE or not expected.isfinite().all():  # A model that has diverged is not the graph's fault.
            return None
        return f"a replay's logits differed from the eager ones by {float(drift):.1%}"

    def _record(self, batch: Batch) -> None:
        with torch.compiler.set_stance("force_eager"):  # A capture would otherwise take what training has compiled.
            self._logits.copy_(self._run(replace(batch, masks={})))


def cached_model(model: GPT, may_graph: bool, say: Callable[[str], None]) -> CachedModel:
    """`may_graph` requires that all weights stay on one device. If a graph then fails, `say` is told why."""
    device = model.norm.weight.device
    # Without their Triton kernels, the host waits to learn which experts have tokens.
    if may_graph and device.type == "cuda" and (not model.config.experts or uses("experts_triton", device)):
        return GraphedModel(model, say)
    return CachedModel(model)


def greedy(logits: Tensor) -> list[int]:
    return logits.argmax(-1).tolist()


def continue_tokens(
    cached: CachedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: Sequence[int],
    stop_ids: Collection[int],
    choose: Choose = greedy,
    wanted: Wanted = lambda row: True,
) -> Iterator[tuple[int, int]]:
    """Each new token with its prompt's index. An answer ends with a stop token, at its limit or at the context's."""
    context = max_length(cached.model.config)
    left = [min(most, context - len(prompt)) for most, prompt in zip(max_new_tokens, prompts, strict=True)]
    if max(left) <= 0:
        return
    logits = cached.prefill([prompt[:context] for prompt in prompts], new_tokens=min(max(left), _USUAL_ANSWER))
    while True:
        tokens = choose(logits)
        for row, token in enumerate(tokens):
            if left[row] > 0:
                yield row, token
                left[row] = left[row] - 1 if token not in stop_ids and wanted(row) else 0
        if max(left) <= 0:
            return
        logits = cached.decode([token if more > 0 else None for token, more in zip(tokens, left, strict=True)])


def generate(
    cached: CachedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_ids: Collection[int],
    choose: Choose = greedy,
) -> list[list[int]]:
    """The tokens that follow each prompt, up to but without a stop token."""
    answers: list[list[int]] = [[] for _ in prompts]
    for row, token in continue_tokens(cached, prompts, [max_new_tokens] * len(prompts), stop_ids, choose):
        if token not in stop_ids:
            answers[row].append(token)
    return answers


def _ropes(config: GPTConfig) -> set[RopeConfig]:
    return {rope for rope in config.ropes if rope is not None}
