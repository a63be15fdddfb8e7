"""The thread that runs the engine, and how the event loop hands it requests."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from litlora.generation.engine import Engine, Generation, Request
from litlora.generation.sampling import LogProbs
from litlora.server.protocol import APIError

_log = logging.getLogger(__name__)


class Update(NamedTuple):
    """What one answer has gained."""

    choice: int
    text: str
    tokens: list[int]
    log_probs: list[LogProbs]
    finish_reason: str | None
    error: Exception | None


@dataclass
class _Watched:
    choice: int
    generation: Generation
    report: Callable[[Update], object]
    tokens: int = 0  # Those reported so far
    characters: int = 0

    def report_news(self) -> None:
        generation = self.generation
        assert generation.request.text is not None
        if len(generation.tokens) > self.tokens or generation.finish_reason:
            text, new = generation.request.text.text, slice(self.tokens, None)
            news = text[self.characters :], generation.tokens[new], generation.log_probs[new]
            self.tokens, self.characters = len(generation.tokens), len(text)
            self.report(Update(self.choice, *news, generation.finish_reason, generation.error))


class Worker:
    """Only its thread touches the engine. It runs while the worker is open as a context manager."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._thread = engine, threading.Thread(target=self._run, name="litlora-engine", daemon=True)
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._watched: list[_Watched] = []
        self._open: set[asyncio.Queue[Update]] = set()  # This and the next belong to the event loop.
        self._stopping = False

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._orders.put(None)
        self._thread.join()

    @contextlib.contextmanager
    def generating(self, requests: Sequence[Request]) -> Iterator[asyncio.Queue[Update]]:
        """For the event loop. Leaving cancels what has not finished."""
        if self._stopping:
            raise _stopping()
        loop, updates, own = asyncio.get_running_loop(), asyncio.Queue[Update](), list[Generation]()

        def report(update: Update) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(updates.put_nowait, update)

        def add() -> None:
            try:
                for choice, request in enumerate(requests):
                    own.append(self._engine.add(request))
                    self._watched.append(_Watched(choice, own[-1], report))
            except Exception as error:
                report(_failure(error))

        def cancel() -> None:
            for generation in own:
                self._engine.cancel(generation)

        self._orders.put(add)
        self._open.add(updates)
        try:
            yield updates
        finally:
            self._open.remove(updates)
            self._orders.put(cancel)

    def stop_answering(self) -> None:
        """For the event loop. Every request ends with an error, without waiting for the engine's step."""
        self._stopping = True
        for updates in self._open:
            updates.put_nowait(_failure(_stopping()))

    def _run(self) -> None:
        if self._engine.device.type == "cuda":  # Each thread has its own current device.
            torch.cuda.set_device(self._engine.device)
        while True:
            while not (self._watched and self._orders.empty()):
                if (order := self._orders.get()) is None:
                    return
                order()
            try:
                self._engine.step()
            except Exception:
                _log.exception("A step failed. Its requests are tried again one by one.")
            for watched in self._watched:
                watched.report_news()
            self._watched = [watched for watched in self._watched if watched.generation.finish_reason is None]


def _failure(error: Exception) -> Update:
    return Update(0, "", [], [], "error", error)


def _stopping() -> APIError:
    return APIError(503, "The server is shutting down.")
