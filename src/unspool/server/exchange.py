"""One request and its reply, at the level of ASGI."""

import asyncio
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from unspool.server.errors import HttpError, explain, for_route
from unspool.server.limits import Limits
from unspool.serving.choices import Choices
from unspool.serving.sse import compact

# nginx's name for a request whose client left. It is never sent, only counted.
CLIENT_LEFT = 499

Keep = Callable[[dict[str, Any]], Awaitable[None]]

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange:
    """A stream's headers wait for its first bytes, so that a failure until then can have its own status.

    `status` is how the exchange ended, which for a stream that broke off is not the status that it began with.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.arrived = time.monotonic()
        self.status = CLIENT_LEFT
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self._scope = scope
        self._receive = receive
        self._send = send
        self._choices: Choices | None = None  # set if the reply is a stream
        self._started = False
        self._is_sending = False
        self._latest = b""  # written since the last keep-alive was due

    async def read(self, limits: Limits) -> bytes | None:
        """The body, or None if the client left."""
        declared = Headers(scope=self._scope).get("content-length", "")
        body = bytearray()
        try:
            async with asyncio.timeout(limits.body_seconds):
                while max(len(body), int(declared) if declared.isdecimal() else 0) <= limits.body_bytes:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limits.body_bytes:
                        return bytes(body)
        except TimeoutError:
            raise HttpError(f"The body did not arrive within {limits.body_seconds:g} seconds.", status=408) from None
        raise HttpError(f"The body is over this server's limit of {limits.body_bytes} bytes.", status=413)

    async def run(self, work: Coroutine[Any, Any, dict[str, Any] | None], keep_alive: float, patience: float) -> None:
        """Runs `work`, which either returns the reply or calls `stream`.

        It is cancelled if the client leaves, or reads nothing for `patience` seconds.
        """
        working = asyncio.create_task(work)
        # `send` does not fail once the client has gone; only `receive` tells.
        leaving = asyncio.ensure_future(self._receive())
        stalled = 0.0
        try:
            while (
                stalled < patience
                and not (await asyncio.wait([working, leaving], timeout=keep_alive, return_when="FIRST_COMPLETED"))[0]
            ):
                stalled = stalled + keep_alive if self._is_sending and not self._latest else 0.0
                if self._choices and not (self._latest or self._is_sending):
                    await self._start()
                    sign = self._choices.keep_alive()
                    await self._send({"type": "http.response.body", "body": sign, "more_body": True})
                self._latest = b""
        finally:
            leaving.cancel()
            if working.cancel():
                await asyncio.wait([working])
        if working.cancelled():
            # Clients may hang up as soon as they have the last frame.
            self.status = 200 if self._choices and not self._choices.left else CLIENT_LEFT
            return
        if (reply := working.result()) is not None:
            await self._reply(200, reply)
        else:
            self.status = 200
            await self._send({"type": "http.response.body"})

    async def stream(self, chunks: AsyncIterable[bytes], choices: Choices, keep: Keep | None = None) -> None:
        """Each write waits until the client has room for it, and nothing is read from the engine meanwhile."""
        self._choices = choices
        send = self._send
        async for chunk in chunks:
            self._latest = chunk
            if keep and not choices.left:
                await keep(choices.response())
            if not self._started:
                await self._start()
            self._is_sending = True
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._is_sending = False

    async def fail(self, error: BaseException) -> None:
        """A stream that has begun ends with its protocol's error frame."""
        self.status, body = explain(error)
        if self._started and self._choices:
            await self._send({"type": "http.response.body", "body": self._choices.error(self.status, body)})
        else:
            await self._reply(self.status, for_route(self._scope["path"], self.status, body))

    async def _start(self) -> None:
        if not self._started:
            self._started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def _reply(self, status: int, reply: dict[str, Any]) -> None:
        body = compact(reply)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if status in (429, 503):
            headers.append((b"retry-after", b"1"))
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})
