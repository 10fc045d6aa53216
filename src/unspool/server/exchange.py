"""One request and its response at the level of ASGI: reading, writing, and noticing that the client has left."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from io import BytesIO
from typing import Any, Final, final

from starlette.types import Receive, Scope, Send

from unspool.outbox import BatchedTransport
from unspool.protocols.sse import compact
from unspool.server.attachments import may_have_images
from unspool.server.errors import HttpError, for_route
from unspool.server.limits import Limits
from unspool.server.link import link_of
from unspool.server.observation import CLIENT_LEFT, OBSERVATION, Observation

# A handler prepares a request and gives what answers it, so that the body is freed while the engine works.
Responder = Callable[[], Awaitable[None]]
Handler = Callable[[bytes, "Exchange"], Awaitable[Responder]]
# Makes a stream's last frame of an error's status and body.
ErrorFrame = Callable[[int, dict[str, Any]], bytes]

_JSON: Final = (b"content-type", b"application/json")
_EVENT_HEADERS: Final = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PIECE_BYTES: Final = 2**20
_ROUTES_WITH_IMAGES: Final = ("/chat/completions", "/responses", "/messages", "/count_tokens", "/tokenize")


@final
class Exchange:
    """A stream's headers wait for its first bytes, so that a failure until then can have its own status.

    `status` is how the exchange ended, which for a stream that broke off is not the status that it began with.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.observation: Observation = scope[OBSERVATION]
        self.status = CLIENT_LEFT
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.headers: list[tuple[bytes, bytes]] = list(scope["headers"])
        self.query: bytes = scope.get("query_string") or b""
        self.error_frame: ErrorFrame | None = None
        self._path: str = scope["path"]
        self._receive = receive
        self._send = send
        self._limits = limits
        self._link = link_of(scope)
        self._transport = self._link.transport if self._link else None
        self._task: asyncio.Task[Any] | None = None  # while its work can be cancelled
        self._is_cancelled = False
        self._stall_timer: asyncio.TimerHandle | None = None
        self._started = False
        self._is_sending = False

    @property
    def has_started(self) -> bool:
        """Whether the response's status has been sent."""
        return self._started

    @property
    def is_linked(self) -> bool:
        """Whether frames can be written with no task to send them."""
        return self._link is not None

    async def run(self, handler: Handler) -> None:
        """Read the body, and answer it. The work is cancelled if the client leaves or stops reading."""
        body = await self._read()
        link = self._link
        if body is None or (link and link.has_left):
            return
        self._task = task = asyncio.current_task()
        leaving = None
        if link:
            link.watch(self._cancel)
        else:  # `send` does not fail once the client has gone; only `receive` tells
            leaving = asyncio.ensure_future(self._receive())
            leaving.add_done_callback(self._cancel)
        try:
            respond = await handler(body, self)
            body = None  # it is freed while the engine works
            await respond()
        except asyncio.CancelledError:
            if not (task and self._is_cancelled) or task.uncancel():  # the server is shutting down
                raise
        finally:
            self._task = None
            if link:
                link.on_leave = None
            if leaving:
                leaving.cancel()

    async def fail(self, error: BaseException) -> None:
        """Answer with an error. A stream that has begun ends with its protocol's error frame."""
        self.status, body = self.observation.fail(error)
        if not self._started:
            await self.send_json([compact(for_route(self._path, self.status, body))], self.status)
        elif self.error_frame and not self._is_sending:
            await self._write(self.error_frame(self.status, body), more=False)

    def json(self, value: object) -> Responder:
        """What answers with this value."""
        return partial(self.send_json, [compact(value)])

    async def send_json(self, pieces: Iterable[bytes], status: int = 200) -> None:
        """Send a whole response. A long one goes as it is encoded, and other requests have a turn between its parts."""
        headers = [_JSON]
        if status in (429, 503):
            headers.append((b"retry-after", b"1"))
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

    async def send_frames(self, frames: bytes, *, last: bool = False) -> None:
        """Send a stream's next frames, and wait until the client has room."""
        if last:
            self.status = 200
        await self._start(200, _EVENT_HEADERS)
        await self._write(frames, more=not last)

    def write_directly(self, frames: bytes) -> bool:
        """Write frames as the ASGI server would, but with no task to wake. False means that they have to wait."""
        link = self._link
        if link is None or not link.is_ready():
            return False
        if not self._started:
            self._started = True
            self.observation.status = 200
            link.start_stream(_EVENT_HEADERS + self.observation.reply_headers)
        link.write_chunk(frames)
        return True

    async def _read(self) -> bytes | None:
        """The body, or None if the client left."""
        limit = most = self._limits.body_bytes
        if self._path.endswith(_ROUTES_WITH_IMAGES):
            most += self._limits.images_bytes
        headers = dict(self.headers)
        _refuse_compression(headers)
        declared = headers.get(b"content-length", b"")
        if declared.isdigit():
            if int(declared) > most:
                raise _too_large(most)
            if int(declared) <= limit and self._link and (body := self._link.take_body()) is not None:
                return body
        try:
            async with asyncio.timeout(self._limits.body_seconds):
                return await self._read_parts(limit, most)
        except TimeoutError:
            message = f"The body did not arrive within {self._limits.body_seconds:g} seconds."
            raise HttpError(message, status=408) from None

    async def _read_parts(self, limit: int, most: int) -> bytes | None:
        """A body can have `limit` bytes or, with images, `most`."""
        body = BytesIO()  # it grows in place, where to join the parts at the end would hold up the streams
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return None
            body.write(message.get("body", b""))
            if limit < most and body.tell() > limit and may_have_images(body.getvalue()):
                limit = most
            if body.tell() > limit:
                raise _too_large(limit)
            if not message.get("more_body"):
                return body.getvalue()

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._started:
            self._started = True
            await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, body: bytes, more: bool = True) -> None:
        # A connection with nothing waiting takes a write at once.
        if self._transport is None or self._transport.get_write_buffer_size():
            self._await_progress()
        self._is_sending = True
        try:
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            if self._stall_timer:
                self._stall_timer.cancel()
        self._is_sending = False
        if self._transport and not more:
            self._transport.outbox.add(partial(_drop_if_unread, self._transport, self._limits.send_seconds))

    def _await_progress(self) -> None:
        unsent = self._transport.get_write_buffer_size() if self._transport else 0
        self._stall_timer = asyncio.get_running_loop().call_later(self._limits.send_seconds, self._check_stall, unsent)

    def _check_stall(self, unsent: int) -> None:
        """Drop a client that has read nothing since so many bytes were `unsent`. One that reads slowly may go on."""
        if self._transport is None:
            self._cancel()
        elif self._transport.get_write_buffer_size() < unsent:
            self._await_progress()
        else:
            self._transport.abort()  # to close it would wait for the client
            self._cancel()

    def _cancel(self, _: object = None) -> None:
        if task := self._task:
            self._task, self._is_cancelled = None, True
            task.cancel()


def _refuse_compression(headers: dict[bytes, bytes]) -> None:
    for name, plain in ((b"content-encoding", b"identity"), (b"transfer-encoding", b"chunked")):
        if name in headers and headers[name].lower() not in (plain, b""):
            header = f"{name.decode()}: {headers[name][:40].decode('latin-1')}"
            raise HttpError(f"Send the body uncompressed. This server does not take {header}.", status=415)


def _too_large(limit: int) -> HttpError:
    return HttpError(f"The body is over this server's limit of {limit} bytes.", status=413)


def _drop_if_unread(transport: BatchedTransport, seconds: float, before: int = 0) -> None:
    """Close a connection in which the end of a response has waited this long, with no byte of it read."""
    if before and transport.get_write_buffer_size() == before:
        transport.abort()
    elif size := transport.get_write_buffer_size():
        asyncio.get_running_loop().call_later(seconds, _drop_if_unread, transport, seconds, size)
