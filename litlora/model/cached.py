"""A model with a cache: it reads prompts, then takes one token for each at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from litlora.batch import Batch, Piece
from litlora.model.cache import KVCache, Layout
from litlora.model.config import GPTConfig
from litlora.model.gpt import GPT
from litlora.model.rope import RopeConfig

PASS_TOKENS = 2048  # Longer prompts are read in several passes, which bounds the activations.
_CAPACITY_STEP = 256


def reach(config: GPTConfig) -> int:
    """The most tokens in a sequence. Dynamic RoPE exists to go past the length that was trained."""
    return int(config.context * max([1, *(rope.factor for rope in _ropes(config) if rope.kind == "dynamic")]))


def _ropes(config: GPTConfig) -> set[RopeConfig]:
    return {rope for rope in config.ropes if rope is not None}


class CachedModel:
    def __init__(self, model: GPT) -> None:
        self.model, self.device = model, model.norm.weight.device
        self._varying_ropes = [rope for rope in _ropes(model.config) if rope.kind in ("dynamic", "longrope")]
        self.clear()

    def clear(self, rows: int = 0) -> None:
        self._layout = Layout(rows)
        self._caches = [KVCache(self._layout) for _ in self.model.blocks]
        self._held: list[list[int]] = [[] for _ in range(rows)]  # The tokens whose keys are in each row

    @torch.no_grad()
    def read(self, prompts: Sequence[Sequence[int]], room: int = 0) -> Tensor:
        """The (B, V) logits after the prompts. A beginning that a row holds already is not computed again.

        The cache is made large enough for `room` more tokens.
        """
        if len(prompts) != self._layout.rows:
            self.clear(len(prompts))
        self._reserve(max(map(len, prompts)) + room)
        passes: list[list[tuple[int, Piece]]] = []
        space = 0
        for row, prompt in enumerate(prompts):
            del self._held[row][self._reusable(self._held[row], prompt) :]
            for past in range(len(self._held[row]), len(prompt), PASS_TOKENS):
                piece = Piece(prompt[past : past + PASS_TOKENS], past, len(prompt))
                if len(piece.tokens) > space:
                    passes.append([])
                    space = PASS_TOKENS
                passes[-1].append((row, piece))
                space -= len(piece.tokens)
        logits: dict[int, Tensor] = {}
        for rows, pieces in (zip(*pairs, strict=True) for pairs in passes):
            logits.update(zip(rows, self._run(Batch.of_pieces(pieces).to(self.device), rows[0]), strict=True))
        self._held = [list(prompt) for prompt in prompts]
        return torch.stack(list(logits.values()))

    @torch.no_grad()
    def step(self, tokens: Sequence[int | None]) -> Tensor:
        """The (B, V) logits after one more token in each row. None empties a row, whose logits then mean nothing."""
        self._held = [[] if token is None else held for token, held in zip(tokens, self._held, strict=True)]
        pieces = [Piece([token or 0], len(held), len(held) + 1) for token, held in zip(tokens, self._held, strict=True)]
        switches = {rope.original_max_position_embeddings for rope in self._varying_ropes if rope.kind == "longrope"}
        if any(
            piece.past in switches for piece in pieces
        ):  # From here on, the earlier keys are turned differently too.
            return self.read([[*held, *piece.tokens] for held, piece in zip(self._held, pieces, strict=True)])
        batch = Batch.of_pieces(pieces)
        if batch.longest > self._layout.capacity:
            self._reserve(2 * self._layout.capacity)
        if self.device.type != "cpu":  # A GPU's kernels and graphs are made anew for each shape.
            batch = replace(batch, longest=self._layout.capacity)
        logits = self._step(batch)
        for held, piece in zip(self._held, pieces, strict=True):
            held += piece.tokens
        return logits

    def _step(self, batch: Batch) -> Tensor:
        return self._run(batch.to(self.device))

    def _run(self, batch: Batch, first_row: int | None = None) -> Tensor:
        self._layout.batch, self._layout.first_row = batch, first_row
        return self.model(batch, self._caches)

    def _reserve(self, tokens: int) -> None:
        wanted = math.ceil(min(tokens, reach(self.model.config)) / _CAPACITY_STEP) * _CAPACITY_STEP
        self._layout.capacity = max(self._layout.capacity, wanted)

    def _reusable(self, held: list[int], prompt: Sequence[int]) -> int:
        """Keys depend on their sequence's length once that is past the length that a RoPE was trained with."""
        for rope in self._varying_ropes:
            are_long = [len(tokens) > rope.original_max_position_embeddings for tokens in (held, prompt)]
            if any(are_long) and not (all(are_long) and rope.kind == "longrope"):
                return 0
        most = min(len(held), len(prompt) - 1)  # The last token is always computed, for its logits.
        return next((index for index in range(most) if held[index] != prompt[index]), most)
