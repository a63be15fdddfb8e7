"""Generating with continuous batching: requests join and leave at any token.

Each adapter has its own slots, since keys can't be shared between adapters, and its own forward pass in a step.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from litlora.generation.graphs import can_graph
from litlora.generation.sampling import AnswerText, LogProbs, Sampler, log_probs_of, not_finite, sample
from litlora.generation.slots import Slot, Slots
from litlora.model.adapted import Model
from litlora.model.config import GPTConfig
from litlora.options.inference import SamplingOptions

FORWARD_TOKENS = 2048  # In one forward pass. Longer prompts are prefilled in chunks, which bounds the activations.
_CPU_FORWARD_TOKENS = 512  # Larger activations are fresh pages from the operating system each time, which is slow.
MAX_BATCH_SIZE = 64
CAPACITY_STEP = 256  # A slot's length is a multiple of it.
_USUAL_ANSWER = 512  # A request waits until there is room for this many new tokens. Its slot grows if it needs more.

Shape = tuple[int, int]  # Slots, and the tokens in each


def max_length(config: GPTConfig) -> int:
    """The most tokens in a sequence. Dynamic RoPE exists to go past the length that was trained."""
    return int(config.context * max([1, *(rope.factor for rope in config.ropes if rope and rope.kind == "dynamic")]))


def answer_limit(expected_tokens: int) -> int:
    """Enough new tokens for an answer that may stand in for one of this length."""
    return 2 * expected_tokens + 16


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    options: SamplingOptions
    stop_ids: Collection[int] = ()
    number: int = 0  # With the seed, it gives each request its own random stream
    log_probs: int | None = None  # Keep each token's log-probability, and those of this many likeliest tokens
    model: Model | None = None  # The engine's decoder with another adapter
    text: AnswerText | None = None  # Is given each token, and ends the answer at a stop text


class Generation:
    """A request's answer so far."""

    def __init__(self, request: Request, model: Model) -> None:
        self.request, self.model = request, model
        self.tokens: list[int] = []  # With the stop token, if one ended it
        self.log_probs: list[LogProbs] = []
        self.finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
        self.error: Exception | None = None
        self.limit = min(request.options.max_new_tokens, max_length(model.config) - len(request.prompt))
        self.sampler = Sampler(request.options, request.prompt, request.number)
        self.suspect = False  # It was running when a step failed, and has had no token since

    def room(self, new_tokens: int) -> int:
        """The capacity that its slot needs for this many more tokens."""
        tokens = len(self.request.prompt) + min(len(self.tokens) + new_tokens, self.limit)
        return math.ceil(tokens / CAPACITY_STEP) * CAPACITY_STEP


class Engine:
    """An answer does not depend on the other requests, beyond rounding. One thread at a time may use an engine.

    It reuses what it has cached, so a model that trains needs a new engine after each optimizer step.
    """

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        cached_tokens: float = math.inf,
        state_tokens: int = 0,
        may_graph: bool = False,
        inference_mode: bool = False,
        say: Callable[[str], None] = print,
        agree: Callable[[list[int]], list[int]] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """Nothing is allocated before the first step.

        Args:
            batch_size: The most requests that run at once. The others wait, in order.
            cached_tokens: Bounds all slots together, except for a request that runs alone. If they outgrow it, the
                newest request is preempted, and is prefilled again later.
            state_tokens: What a slot's recurrent state counts for in that.
            may_graph: Use CUDA graphs, which need all weights on one device. If they fail, `say` is told why.
            inference_mode: Makes each op cheaper for the host. It is for a model that never trains or moves.
            agree: Where several ranks run one model, gives each the same tokens in place of those that it sampled.
                All ranks must then make the same calls.
        """
        self.model, self.device = model, device or model.norm.weight.device
        self.batch_size = batch_size or MAX_BATCH_SIZE
        self._cached_tokens, self._state_tokens = cached_tokens, state_tokens
        self._say, self._agree = say if may_graph and can_graph(model, self.device) else None, agree
        self._mode = torch.inference_mode if inference_mode else contextlib.nullcontext
        self._waiting: deque[Generation] = deque()
        self._running: dict[Slot, Generation] = {}  # From the oldest
        self._slots: dict[Model, Slots] = {}

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: Request) -> Generation:
        """Its answer ends with a stop token or text, at its limit or at the context's."""
        generation = Generation(request, request.model or self.model)
        if not len(request.prompt) or not 0 <= min(request.prompt) <= max(request.prompt) < generation.model.vocab_size:
            raise ValueError("A prompt needs at least one token, and only those of the model's vocabulary.")
        if generation.limit > 0:
            self._waiting.append(generation)
        else:
            generation.finish_reason = "length"
        return generation

    def cancel(self, generation: Generation) -> None:
        """Free its slot or its place in the queue, unless it has finished."""
        if generation.finish_reason is None:
            self._finish(generation, "cancelled")

    def step(self) -> None:
        """Admit what fits, prefill about `FORWARD_TOKENS`, and give each request whose prompt is read a token.

        If it raises, the engine can go on: the requests that were running start again one by one, and the one that
        fails again ends with that error.
        """
        try:
            with self._mode():
                self._schedule()
                for slots in list(self._slots.values()):
                    self._prefill(slots)
                    self._advance(slots, *slots.decode())
        except BaseException as error:
            self._recover(error)
            raise

    def run(self, generations: Sequence[Generation]) -> Iterator[Generation]:
        """Step until each has finished, and yield them in order. Leaving early cancels the rest."""
        with self.cancelling(generations):
            for generation in generations:
                while generation.finish_reason is None:
                    self.step()
                if generation.error is not None:
                    raise generation.error
                yield generation

    @contextlib.contextmanager
    def cancelling(self, generations: Iterable[Generation]) -> Iterator[None]:
        try:
            yield
        finally:
            for generation in generations:
                self.cancel(generation)

    def _prefill(self, slots: Slots) -> None:
        chunk = min(FORWARD_TOKENS, _CPU_FORWARD_TOKENS) if self.device.type == "cpu" else FORWARD_TOKENS
        prefilled = 0
        while prefilled < FORWARD_TOKENS:
            count, complete, logits = slots.prefill(chunk)
            self._advance(slots, complete, logits)
            prefilled += count or FORWARD_TOKENS

    def _advance(self, slots: Slots, ready: Sequence[Slot], logits: Tensor | None) -> None:
        if not ready or logits is None:
            return
        rows = []
        for row, slot in enumerate(ready):
            generation = self._running[slot]
            if (read := len(slot.tokens) - len(generation.request.prompt)) < len(generation.tokens):
                slots.push(slot, generation.tokens[read])  # See `_admit`.
            else:
                rows.append(row)
        if len(rows) < len(ready):
            ready, logits = [ready[row] for row in rows], logits[rows]
        generations = [self._running[slot] for slot in ready]
        tokens = sample(logits, [generation.sampler for generation in generations])
        tokens = self._agree(tokens) if self._agree else tokens
        log_probs = log_probs_of(logits, tokens, [generation.request.log_probs for generation in generations])
        for row, (slot, generation, token) in enumerate(zip(ready, generations, tokens, strict=True)):
            if token < 0:
                self._finish(generation, "error", not_finite())
                continue
            request, generation.suspect = generation.request, False
            generation.tokens.append(token)
            generation.sampler.accept(token)
            if row in log_probs:
                generation.log_probs.append(log_probs[row])
            if request.text is not None:
                request.text.add(token)
            if token in request.stop_ids or (request.text is not None and request.text.stopped):
                self._finish(generation, "stop")
            elif len(generation.tokens) == generation.limit:
                self._finish(generation, "length")
            else:
                slots.push(slot, token)

    def _finish(
        self,
        generation: Generation,
        reason: Literal["stop", "length", "cancelled", "error"],
        error: Exception | None = None,
    ) -> None:
        if slot := next((slot for slot, each in self._running.items() if each is generation), None):
            self._slots[self._running.pop(slot).model].close(slot, spoilt=error is not None)
        else:
            self._waiting.remove(generation)
        if (text := generation.request.text) is not None:
            text.finish()
            reason = "stop" if text.stopped and reason == "length" else reason
        generation.sampler.release()
        generation.finish_reason, generation.error = reason, error

    def _recover(self, error: BaseException) -> None:
        """The caches may be half written, so none is kept."""
        running = list(self._running.values())
        self._waiting.extendleft(reversed(running))
        self._running, self._slots = {}, {}
        if isinstance(error, Exception):
            for generation in [each for each in running if each.suspect or len(running) == 1]:
                self._finish(generation, "error", error)
            for generation in running:
                generation.suspect = True

    # Which requests run, and in how much memory

    def _schedule(self) -> None:
        while len(self._running) > 1 and not self._fit(self._shapes(self._running.values(), 2).values()):
            slot, newest = self._running.popitem()
            self._slots[newest.model].close(slot)
            self._waiting.appendleft(newest)
        batch = list(self._running.values())
        while self._waiting and len(batch) < self.batch_size:
            larger = [*batch, self._waiting[0]]
            fits = self._fit(self._shapes(larger, _USUAL_ANSWER).values())
            if batch and (not fits or any(each.suspect for each in batch)):
                break
            batch.append(self._waiting.popleft())
        admitted = batch[len(self._running) :]
        try:
            self._resize(batch)
            self._admit(admitted)
        except BaseException:
            self._running = {Slot(): generation for generation in batch}  # For `_recover`
            raise

    def _admit(self, admitted: Sequence[Generation]) -> None:
        for model, slots in self._slots.items():
            own = [each for each in admitted if each.model is model]
            # Dynamic RoPE rotates each new key for the length at that time, so a preempted answer is decoded again.
            prompts = [[*each.request.prompt, *(() if slots.is_dynamic else each.tokens)] for each in own]
            self._running.update(zip(slots.open(prompts), own, strict=True))

    def _resize(self, batch: Sequence[Generation]) -> None:
        """Resizing copies the caches and ends their graphs, so slots grow in large steps while memory allows it."""
        needed = self._shapes(batch, 2)  # A step may prefill and then decode.
        for model in [model for model in needed if model not in self._slots]:
            self._slots[model] = Slots(model, self.device, self._say)
        shapes = {model: slots.shape for model, slots in self._slots.items()}
        for model, (count, usual) in self._shapes(batch, _USUAL_ANSWER).items():
            held, capacity = shapes[model]
            if count > held or needed[model][1] > capacity:
                more = max(count, min(2 * held, self.batch_size)) + (not self._slots[model].rewinds)
                shapes[model] = more if count > held else held, max(usual, capacity)
        if not self._fit(shapes.values()) and shapes != {model: slots.shape for model, slots in self._slots.items()}:
            shapes, self._slots = needed, {model: self._slots[model] for model in needed}
        for model in sorted(shapes, key=lambda model: math.prod(shapes[model]) - math.prod(self._slots[model].shape)):
            self._slots[model].resize(*shapes[model])

    def _shapes(self, generations: Iterable[Generation], new_tokens: int) -> dict[Model, Shape]:
        shapes: dict[Model, Shape] = {}
        for generation in generations:
            count, capacity = shapes.get(generation.model, (0, 0))
            shapes[generation.model] = count + 1, max(capacity, generation.room(new_tokens))
        return shapes

    def _fit(self, shapes: Iterable[Shape]) -> bool:
        return sum(count * (capacity + self._state_tokens) for count, capacity in shapes) <= self._cached_tokens
