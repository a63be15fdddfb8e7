"""The HTTP server, its routes, and how an answer is sent: whole, or as server-sent events."""

import asyncio
import contextlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from litlora.errors import LitLoRAError
from litlora.inference.llm import LLM
from litlora.server.endpoints import Chat, Completion, Endpoint, Json, find_model
from litlora.server.protocol import APIError, json_response
from litlora.server.worker import Update, Worker

_FAILED = "The server failed on this request. Its log says why."
_SHUTDOWN_SECONDS = 5  # For clients that are slow to send or to read


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, worker: Worker) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="warning",  # An access log would hold whatever a client puts in a URL.
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop_answering()  # Or uvicorn would cut each answer off, and print a traceback for it.
        await super().shutdown(sockets)


class _Places:
    """Counts the answers that are being prepared, waiting, running or being sent."""

    def __init__(self, count: int) -> None:
        self.count = self._free = count

    @contextlib.contextmanager
    def taken(self, count: int) -> Iterator[None]:
        if count > self._free:
            raise APIError(429, "The server's queue is full. Try again later.", "rate_limit_exceeded")
        self._free -= count
        try:
            yield
        finally:
            self._free += count


def make_app(models: Mapping[str, LLM], worker: Worker, context: int, max_answers: int) -> FastAPI:
    """It must be wrapped in a `Guard`."""
    app, places, started = FastAPI(openapi_url=None), _Places(max_answers), int(time.time())

    def describe(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "litlora", "max_model_len": context}

    async def answer(kind: type[Chat | Completion], request: Request) -> Response:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise APIError(415, "Send the request with the header Content-Type: application/json.")
        keep = request.state.cleanup.enter_context
        keep(places.taken(1))
        endpoint = await run_in_threadpool(kind, request.state.body, models, context)
        if len(endpoint.requests) > places.count:
            raise APIError(400, f"This server takes {places.count} answers at a time at most.", "invalid_value", "n")
        keep(places.taken(len(endpoint.requests) - 1))
        updates = _until_finished(keep(worker.generating(endpoint.requests)), len(endpoint.requests))
        if endpoint.body.stream:
            events = _events(endpoint, updates)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        return await run_in_threadpool(_whole, endpoint, [update async for update in updates])

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(describe, models))})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        find_model(models, name)
        return json_response(describe(name))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(Chat, request)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(Completion, request)

    async def explain(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
            error = APIError(error.status_code, f"{error.detail}. This server has {routes}.")
        return (error if isinstance(error, APIError) else APIError(500, _FAILED)).response()

    for kind in (APIError, HTTPException, Exception):
        app.add_exception_handler(kind, explain)
    return app


async def _until_finished(updates: asyncio.Queue[Update], unfinished: int) -> AsyncIterator[Update]:
    while unfinished:
        update = await updates.get()
        if isinstance(update.error, APIError):
            raise update.error
        if update.error is not None:
            raise APIError(500, str(update.error) if isinstance(update.error, LitLoRAError) else _FAILED)
        unfinished -= update.finish_reason is not None
        yield update


def _whole(endpoint: Endpoint, updates: list[Update]) -> Response:
    by_choice: list[list[Update]] = [[] for _ in endpoint.requests]
    for update in updates:
        by_choice[update.choice].append(update)
    joined = [
        own[-1]._replace(
            text="".join(update.text for update in own),
            tokens=[token for update in own for token in update.tokens],
            log_probs=[each for update in own for each in update.log_probs],
        )
        for own in by_choice
    ]
    usage = _usage(endpoint, sum(len(update.tokens) for update in joined))
    choices = list(map(endpoint.whole, joined))
    return json_response(_envelope(endpoint, endpoint.whole_object) | {"choices": choices, "usage": usage})


async def _events(endpoint: Endpoint, updates: AsyncIterator[Update]) -> AsyncIterator[str]:
    wants_usage, tokens = endpoint.body.stream_options and endpoint.body.stream_options.include_usage, 0
    envelope = _envelope(endpoint, endpoint.chunk_object) | ({"usage": None} if wants_usage else {})
    try:
        for choice in endpoint.opening():
            yield _event(envelope | {"choices": [choice]})
        async for update in updates:
            tokens += len(update.tokens)
            for choice in endpoint.chunks(update):
                yield _event(envelope | {"choices": [choice]})
        if wants_usage:
            yield _event(envelope | {"choices": [], "usage": _usage(endpoint, tokens)})
    except APIError as error:  # The status has been sent already.
        yield _event(error.body)
    yield "data: [DONE]\n\n"


def _event(data: Any) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _envelope(endpoint: Endpoint, kind: str) -> Json:
    name = f"{endpoint.id_prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": endpoint.body.model}


def _usage(endpoint: Endpoint, tokens: int) -> Json:
    prompt = endpoint.prompt_tokens
    return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
