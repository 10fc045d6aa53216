"""One request and its reply, at the level of ASGI."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from starlette.types import Receive, Scope, Send

from unspool.errors import RequestError
from unspool.protocols.sse import compact
from unspool.server.errors import HttpError, explain, for_route
from unspool.server.fanout import Fanout
from unspool.server.limits import Limits
from unspool.server.pieces import response_pieces

# nginx's name for a request whose client left. It is never sent, only counted.
CLIENT_LEFT = 499
# The ASGI extension by which our own server lends the connection of an HTTP/1.1 request.
TRANSPORT = "unspool.transport"

Keep = Callable[[dict[str, Any]], Awaitable[None]]


class Job(NamedTuple):
    """All that stays of a request while the engine works on it.

    `keep` has the whole reply before the client has its end, since the next request may refer to it.
    """

    fanout: Fanout
    streams: bool
    keep: Keep | None = None


# It gives a job, or JSON in pieces.
Handler = Callable[[bytes, "Exchange"], Awaitable[Job | Iterable[bytes]]]

_JSON = (b"content-type", b"application/json")
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PIECE_BYTES = 2**20


class Exchange:
    """A stream's headers wait for its first bytes, so that a failure until then can have its own status.

    `status` is how the exchange ended, which for a stream that broke off is not the status that it began with.
    `params` has the client's names for the fields that its protocol does not call as Chat Completions does.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits, keep_alive: float) -> None:
        self.arrived = time.monotonic()
        self.status = CLIENT_LEFT
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.params: Mapping[str, str] = {}
        self._scope, self._receive, self._send = scope, receive, send
        self._limits, self._keep_alive = limits, keep_alive
        self._transport: asyncio.Transport | None = (scope.get("extensions") or {}).get(TRANSPORT)
        self._work: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stream: Fanout | None = None
        self._started = self._is_sending = False
        self._has_written = False  # since the last tick
        self._stalled = 0.0

    async def run(self, handler: Handler) -> None:
        """The work is cancelled if the client leaves or stops reading."""
        leaving = None
        try:
            async with asyncio.timeout(self._limits.body_seconds) as work:
                if (body := await self._read()) is None:
                    return
                work.reschedule(None)
                self._work = work
                # `send` does not fail once the client has gone; only `receive` tells.
                leaving = asyncio.ensure_future(self._receive())
                leaving.add_done_callback(self._cancel)
                self._wind()
                reply = await handler(body, self)
                del body
                await (self._generate(reply) if isinstance(reply, Job) else self._reply(200, reply))
        except TimeoutError:
            if not work.expired():
                raise
            if leaving is None:
                message = f"The body did not arrive within {self._limits.body_seconds:g} seconds."
                raise HttpError(message, status=408) from None
        finally:
            self._work = None
            if leaving and self._timer:
                leaving.cancel()
                self._timer.cancel()

    async def fail(self, error: BaseException) -> None:
        """A stream that has begun ends with its protocol's error frame."""
        if isinstance(error, RequestError) and (param := self.params.get(error.param or "")):
            error.args, error.param = (re.sub(rf"\b{error.param}\b", param, str(error), count=1),), param
        self.status, body = explain(error)
        if not self._started:
            await self._reply(self.status, [compact(for_route(self._scope["path"], self.status, body))])
        elif self._stream and not self._is_sending:
            await self._write(self._stream.choices.error(self.status, body), more=False)

    async def _read(self) -> bytes | None:
        """The body, or None if the client left."""
        declared, limit = dict(self._scope["headers"]).get(b"content-length", b""), self._limits.body_bytes
        parts: list[bytes] = []
        size = 0
        while max(size, int(declared) if declared.isdigit() else 0) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return None
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if not message.get("more_body") and size <= limit:
                return b"".join(parts)
        raise HttpError(f"The body is over this server's limit of {limit} bytes.", status=413)

    async def _generate(self, job: Job) -> None:
        fanout, choices = job.fanout, job.fanout.choices
        self._stream = fanout if job.streams else None
        async with fanout:
            while True:
                frames = await fanout.frames(self._shortcut if job.streams else _discard)
                if fanout.is_over:
                    break
                if job.streams and frames:
                    await self._start(200, _EVENT_HEADERS)
                    await self._write(frames)
        if job.keep:
            await job.keep(choices.response())
        if job.streams:
            self.status = 200
            await self._start(200, _EVENT_HEADERS)
            await self._write(frames, more=False)
        else:
            await self._reply(200, response_pieces(choices))

    def _shortcut(self, frames: bytes) -> bool:
        """Writes a chunk as the ASGI server would, but with no task to wake."""
        transport = self._transport
        if not (transport and self._started) or transport.get_write_buffer_size() or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(frames), frames))
        self._has_written = True
        return True

    async def _reply(self, status: int, pieces: Iterable[bytes]) -> None:
        """A long reply is sent as it is encoded, and the other requests have a turn between its parts."""
        headers = [_JSON, (b"retry-after", b"1")] if status in (429, 503) else [_JSON]
        body = bytearray()
        for piece in pieces:
            if len(body) > _PIECE_BYTES:
                await self._start(status, headers)
                await self._write(bytes(body))
                await asyncio.sleep(0)
                body.clear()
            body += piece
        self.status = status
        await self._start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self._write(bytes(body), more=False)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._started:
            self._started = True
            await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, body: bytes, more: bool = True) -> None:
        """Waits until the client has room."""
        self._is_sending = self._has_written = True
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        self._is_sending = False
        if self._transport and not more:
            _drop_if_unread(self._transport, self._limits.send_seconds)

    def _wind(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._keep_alive, self._tick)

    def _tick(self) -> None:
        self._stalled = self._stalled + self._keep_alive if self._is_sending and not self._has_written else 0.0
        if self._stalled >= self._limits.send_seconds:
            if self._transport:
                self._transport.abort()  # to close it would wait for the client
            self._cancel()
            return
        if self._stream and self._stream.choices.left and not (self._has_written or self._is_sending):
            self._stream.add(self._stream.choices.keep_alive())
        self._has_written = False
        self._wind()

    def _cancel(self, _: object = None) -> None:
        if work := self._work:
            self._work = None
            work.reschedule(0)


def _drop_if_unread(transport: asyncio.Transport, seconds: float, before: int = 0) -> None:
    """A reply's end may wait in the connection after the exchange is over."""
    if before and transport.get_write_buffer_size() == before:
        transport.abort()
    elif size := transport.get_write_buffer_size():
        asyncio.get_running_loop().call_later(seconds, _drop_if_unread, transport, seconds, size)


def _discard(frames: bytes) -> bool:
    return True
