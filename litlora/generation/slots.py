"""A model with its caches, which have one slot for each sequence: prefill, decoding, and reusing prefixes."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from litlora.batch import Batch, Piece
from litlora.generation.graphs import DecodeGraphs
from litlora.model.adapted import Model
from litlora.model.cache import CacheLayout

_WORTH_COPYING = 8  # Tokens. A shorter prefix is computed again.


@dataclass(eq=False)
class Slot:
    """An idle one keeps its tokens for a later prompt that begins with them.

    A recurrent state can't be rewound to a common prefix, so one slot may be set aside to stop there.
    """

    role: Literal["active", "prefix", "idle"] = "idle"
    tokens: list[int] = field(default_factory=list)
    cached: int = 0  # How many of them are in the caches
    rotation: Hashable = None  # What RoPE made of the sequence's length. Only keys that agree in it can be reused
    last_used: int = 0

    @property
    def needs_prefill(self) -> bool:
        return self.role != "idle" and (not self.cached or len(self.tokens) - self.cached > 1)


class Slots:
    """Slots that decode are kept side by side, so that a step reads one view of each cache and skips the others."""

    def __init__(self, model: Model, device: torch.device, say: Callable[[str], None] | None) -> None:
        """With `say`, decoding steps are CUDA graphs, and it is told if they fail."""
        self.model, self._device, self._layout = model, device, CacheLayout()
        self._caches = model.new_caches(self._layout)
        self._used_caches = [cache for cache in self._caches if cache is not None]
        self.rewinds = all(cache.rewinds for cache in self._used_caches)
        self._ropes = [rope for rope in set(model.config.ropes) if rope and rope.kind in ("dynamic", "longrope")]
        self.is_dynamic = any(rope.kind == "dynamic" for rope in self._ropes)
        self._slots: list[Slot] = []
        self._clock, self._last_prompt = itertools.count(1), list[int]()
        # In a reference cycle, the caches and the graphs would stay on the GPU until garbage collection.
        run = functools.partial(Slots._run, weakref.proxy(self))
        self._graphs = say and DecodeGraphs(model, run, self._used_caches, device, say)

    @property
    def shape(self) -> tuple[int, int]:
        """The slots, and the tokens that each has room for."""
        return self._layout.slots, self._layout.capacity

    def resize(self, count: int, capacity: int) -> None:
        """The active slots must fit."""
        if (count, capacity) == self.shape:
            return
        if count < len(self._slots):
            self._move_to_front([slot for slot in self._slots if slot.role == "active"])
        kept = [slot if len(slot.tokens) <= capacity else Slot() for slot in self._slots[:count]]
        self._slots = kept + [Slot() for _ in range(count - len(kept))]
        self._layout.slots, self._layout.capacity = count, capacity
        if self._graphs:
            self._graphs.clear()  # The caches move to new memory.
        for cache in self._used_caches:
            cache.resize()

    def open(self, prompts: Sequence[list[int]]) -> list[Slot]:
        """A slot for each prompt, with the longest prefix of it that any slot holds."""
        opened = [self._open(prompt, "active") for prompt in prompts]
        if prompts and not self.rewinds:
            self._keep_prefix(prompts if len(prompts) > 1 else [self._last_prompt, *prompts])
            self._last_prompt = prompts[-1]
        return opened

    def push(self, slot: Slot, token: int) -> None:
        """Add the token that the next step is to read."""
        slot.tokens.append(token)
        if (rotation := self._rotation(len(slot.tokens))) == slot.rotation:
            return
        if self.is_dynamic:  # Each key is now rotated for another length.
            slot.rotation = None
        else:  # Past its switch, LongRoPE rotates the earlier keys differently too.
            slot.cached, slot.rotation = 0, rotation

    def close(self, slot: Slot, spoilt: bool = False) -> None:
        """A `spoilt` slot may hold values that are not finite, which no mask would hide from its next sequence."""
        slot.role, slot.last_used = "idle", next(self._clock)
        if spoilt:
            slot.tokens, slot.cached, index = [], 0, self._slots.index(slot)
            for store in (store for cache in self._used_caches for store in cache.stores):
                store[index] = 0

    def prefill(self, most: int) -> tuple[int, list[Slot], Tensor | None]:
        """One forward pass of up to `most` tokens. Returns their number, the slots now complete, and their logits."""
        groups, pieces, room = [], [], most
        for group in self._alike():
            first = group[0]
            end = len(first.tokens) - (first.role == "prefix")
            if len(group) > 1:  # Each then reads its own last token, for its logits.
                end = min(_common([slot.tokens for slot in group]), *(len(slot.tokens) - 1 for slot in group))
            if room and (tokens := first.tokens[first.cached : min(end, first.cached + room)]):
                groups.append(group)
                pieces.append(Piece(tokens, first.cached, len(first.tokens)))
                room -= len(tokens)
        if not pieces:
            return 0, [], None
        logits = self._run(Batch.of_pieces(pieces).to(self._device), [self._slots.index(group[0]) for group in groups])
        for group, piece in zip(groups, pieces, strict=True):
            for slot in group:
                slot.cached += len(piece.tokens)
        self._copy([(group[0], other) for group in groups for other in group[1:]])
        rows = [row for row, group in enumerate(groups) if group[0].cached == len(group[0].tokens)]
        return most - room, [groups[row][0] for row in rows], logits[rows]

    def decode(self) -> tuple[list[Slot], Tensor | None]:
        """One forward pass over the last token of each slot that is ready. Returns those and their (B, V) logits."""
        ready = [slot for slot in self._slots if slot.role == "active" and not slot.needs_prefill]
        if not ready:
            return [], None
        self._move_to_front(ready)
        ready = self._slots[: len(ready)]
        pieces = [Piece(slot.tokens[-1:], slot.cached, len(slot.tokens)) for slot in ready]
        graphs = self._graphs if self._graphs and self._graphs.work else None
        batch = Batch.of_pieces(pieces + self._padding(len(ready), graphs.size_for(len(ready))) if graphs else pieces)
        if graphs or self._device.type != "cpu":  # A GPU's kernels and graphs are made anew for each shape.
            batch = replace(batch, longest=self._layout.capacity)
        logits = graphs(batch) if graphs else self._run(batch.to(self._device))
        for slot in ready:
            slot.cached += 1
        return ready, logits[: len(ready)]

    @torch.no_grad()
    def _run(self, batch: Batch, prefilled: Sequence[int] | None = None) -> Tensor:
        self._layout.batch, self._layout.prefilled = batch, prefilled
        return self.model(batch, self._caches)

    def _padding(self, count: int, size: int) -> list[Piece]:
        """Fills a batch up to one of a few sizes. It writes past the end of what a KV cache holds in those slots."""
        others = self._slots[count:size]
        if not self.rewinds and any(slot.role != "idle" for slot in others):
            return []
        for slot in others:
            slot.cached = min(slot.cached, self._layout.capacity - 1) if self.rewinds else 0
        return [Piece([0], slot.cached, slot.cached + 1) for slot in others]

    def _open(self, prompt: list[int], role: Literal["active", "prefix"]) -> Slot:
        rotation = self._rotation(len(prompt))
        reusable = {slot: self._reusable(slot, prompt) if slot.rotation == rotation else 0 for slot in self._slots}

        def worth(slot: Slot) -> tuple[int, ...]:
            """Lowest for a slot that the prompt continues, then for the one that was used longest ago."""
            return slot.role == "prefix", -reusable[slot] * (2 * reusable[slot] >= slot.cached), slot.last_used

        free = [slot for slot in self._slots if slot.role != "active"]
        slot = min(free if role == "active" else reversed(free), key=worth)
        source = max(self._slots, key=reusable.__getitem__)
        if reusable[source] < reusable[slot] + _WORTH_COPYING:
            source = slot
        slot.role, slot.tokens, slot.cached, slot.rotation = role, list(prompt), reusable[source], rotation
        self._copy([] if source is slot else [(source, slot)])
        return slot

    def _reusable(self, slot: Slot, prompt: list[int]) -> int:
        common = min(_common([slot.tokens, prompt]), slot.cached, len(prompt) - 1)  # The last is read for its logits.
        return common if self.rewinds or common == slot.cached else 0

    def _keep_prefix(self, prompts: Sequence[list[int]]) -> None:
        common = min(_common(prompts), *(len(prompt) - 1 for prompt in prompts))
        wanted = prompts[-1][: common + 1]  # As in any slot, the last token is not in the caches.
        kept = [slot for slot in self._slots if slot.role == "prefix"]
        # A prefix that is only a little longer is likely to suit fewer prompts.
        if common < _WORTH_COPYING or any(common / 2 < len(s.tokens) - 1 <= _common([s.tokens, wanted]) for s in kept):
            return
        for slot in kept:
            self.close(slot)
        if any(slot.role == "idle" for slot in self._slots):
            self._open(wanted, "prefix")

    def _alike(self) -> list[list[Slot]]:
        """The slots that need prefill, in groups that hold the same tokens and go on alike. Short ones are first."""
        groups: dict[Hashable, list[Slot]] = {}
        for slot in sorted((s for s in self._slots if s.needs_prefill), key=lambda s: len(s.tokens) - s.cached):
            start = tuple(slot.tokens[: slot.cached + _WORTH_COPYING]), slot.cached, slot.rotation
            groups.setdefault(start if len(slot.tokens) > 1 else slot, []).append(slot)
        return list(groups.values())

    def _rotation(self, length: int) -> Hashable:
        """Keys depend on their sequence's length once that is past the length that a RoPE was trained with."""
        beyond = [(rope.kind, max(0, length - rope.original_max_position_embeddings)) for rope in self._ropes]
        return tuple(tokens if kind == "dynamic" else tokens > 0 for kind, tokens in beyond)

    def _move_to_front(self, chosen: Sequence[Slot]) -> None:
        count, members = len(chosen), set(chosen)
        behind = [slot for slot in self._slots[count:] if slot in members]
        swaps = list(zip(behind, (slot for slot in self._slots[:count] if slot not in members), strict=True))
        self._copy(swaps + [(other, slot) for slot, other in swaps if other.cached])
        partners = dict(swaps) | {other: slot for slot, other in swaps}
        self._slots = [partners.get(slot, slot) for slot in self._slots]

    def _copy(self, pairs: Sequence[tuple[Slot, Slot]]) -> None:
        """From the place of each pair's first slot to that of its second."""
        if pairs:
            sources, targets = torch.tensor(
                [list(map(self._slots.index, pair)) for pair in pairs], device=self._device
            ).T
            for cache in self._used_caches:
                cache.copy(sources, targets, max(source.cached for source, _ in pairs))


def _common(sequences: Sequence[list[int]]) -> int:
    """The length of their common prefix."""
    first, last = min(sequences), max(sequences)  # No other two differ sooner.
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))
