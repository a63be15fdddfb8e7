"""What every request passes first: who may ask, how much it may send, and whether it is still there."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from litlora.server.protocol import APIError

_UPLOAD_SECONDS = 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Reads the body into `request.state.body`, and cancels the handler if the client leaves.

    A handler puts what must happen at its end, however that comes, on `request.state.cleanup`.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, max_bytes: int, host: str) -> None:
        self._app, self._max_bytes, self._host = app, max_bytes, host.lower()
        self._key_digest = api_key and hashlib.sha256(api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._authorise(request.headers)
            request.state.body = await asyncio.wait_for(self._read(request), _UPLOAD_SECONDS)
        except APIError as error:
            return await error.response()(scope, receive, send)
        except asyncio.TimeoutError:
            return await APIError(408, "The request took too long to arrive.").response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def nothing_more() -> Message:
            return await asyncio.Future()

        with contextlib.ExitStack() as cleanup:
            request.state.cleanup = cleanup
            handler = asyncio.ensure_future(self._app(scope, nothing_more, send))
            left = asyncio.ensure_future(receive())  # After the body, the only message is a disconnect.
            try:
                await asyncio.wait([handler, left], return_when=asyncio.FIRST_COMPLETED)
            finally:
                left.cancel()
                handler.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await handler
        return None

    def _authorise(self, headers: Headers) -> None:
        if self._key_digest:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Digests have one length, so the time of the comparison does not show the key's.
            matches = hmac.compare_digest(hashlib.sha256(key.strip().encode("latin-1")).digest(), self._key_digest)
            if not matches or scheme.lower() != "bearer":
                raise APIError(401, "The API key is missing or wrong.", "invalid_api_key")
            return
        # A web page can reach loopback through its user's browser, directly or under a name that it points there.
        host = re.sub(r":\d+\Z", "", headers.get("host", "")).strip("[]").lower()
        if "origin" in headers or not (is_loopback(host) or host == self._host):
            raise APIError(403, "Without an API key, this server answers no web page and no other host name.")

    async def _read(self, request: Request) -> bytes:
        too_large = APIError(413, f"The request is larger than {self._max_bytes:,} bytes.", "request_too_large")
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_bytes:
                raise too_large
        return bytes(body)
