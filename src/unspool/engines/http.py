"""HTTP/1.1 to an engine, over httptools' parser.

The general clients wake a task for each read, which for a stream is each token. Here the read calls a `Listener`.
"""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import Sequence
from typing import Protocol, cast
from urllib.parse import quote, unquote, urlsplit

import httptools

from unspool.errors import BackendError, InputError
from unspool.server.errors import logger

# Engines close idle connections after 5 s. Ours go first, so that no request meets one as it closes.
_IDLE_SECONDS = 2.0


class Listener(Protocol):
    def read(self, data: bytes) -> None:
        """The next part of a body whose status is 200."""

    def end(self, status: int, body: bytes) -> None:
        """With any other status, `body` is the whole of it."""

    def fail(self, error: Exception) -> None: ...


class Unreachable(BackendError):
    """No connection could be made."""


class Client:
    """The connections to one server. `timeout` is how long one may take to open, or go without `progress`."""

    def __init__(self, url: str, api_key: str | None, timeout: float, reuses_connections: bool) -> None:
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port or {"http": 80, "https": 443}[parts.scheme])
            host = parts.netloc.rpartition("@")[2].encode("idna")
        except (ValueError, KeyError):
            host = b""
        if not host or not url.startswith(("http://", "https://")):
            raise InputError(f"The engine's URL must be like http://127.0.0.1:8080, but is {url!r}.")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = quote(parts.path, safe="/%:@").encode()
        self._headers = b"Host: %b\r\nContent-Type: application/json\r\n" % host
        if api_key:
            if not api_key.strip().isprintable():
                raise InputError("The engine's API key has a line break or another control character in it.")
            self._headers += b"Authorization: Bearer %b\r\n" % api_key.strip().encode()
        elif parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers += b"Authorization: Basic %b\r\n" % b64encode(login.encode())
        if not reuses_connections:
            self._headers += b"Connection: close\r\n"
        self.timeout, self.reuses_connections = timeout, reuses_connections
        self.open: set[Connection] = set()
        self.idle: dict[Connection, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def send(self, path: str, body: Sequence[bytes], listener: Listener) -> "Connection":
        """A POST of these parts, or with none a GET."""
        connection = self.idle.popitem()[0] if self.idle else await self._connect()
        line = b"%b %b%b HTTP/1.1\r\n" % (b"POST" if body else b"GET", self._prefix, path.encode())
        length = b"Content-Length: %d\r\n" % sum(map(len, body)) if body else b""
        connection.ask([line + self._headers + length + b"\r\n", *body], listener)
        if self._timer is None:
            self._watch()
        return connection

    async def fetch(self, path: str, *body: bytes) -> tuple[int, bytes]:
        """The status and the whole body."""
        whole = _Whole()
        connection = await self.send(path, body, whole)
        try:
            return await whole.answer
        finally:
            connection.drop(whole)

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        for connection in list(self.open):
            connection.abort(BackendError("The connection to the engine was closed."))
        await asyncio.sleep(0)  # the sockets close in the loop's next turn

    def stalled(self) -> BackendError:
        return BackendError(f"The engine made no progress for {self.timeout:g} seconds.", 504)

    async def _connect(self) -> "Connection":
        loop = asyncio.get_running_loop()
        try:
            # A busy engine's backlog of connections is part of its queue, so this may take as long as a token.
            async with asyncio.timeout(self.timeout):
                return (await loop.create_connection(lambda: Connection(self), *self._address, ssl=self._tls))[1]
        except TimeoutError:
            raise self.stalled() from None
        except OSError as error:
            # The engine's address goes to the log only.
            logger.warning("Cannot connect to %s, port %d: %s", *self._address, error)
            raise Unreachable("The engine cannot be reached.", 503) from error

    def _watch(self) -> None:
        """One timer for all. To restart one for each token would cost more than parsing it."""
        period = min(self.timeout / 10, 1.0)
        for connection in list(self.open):
            connection.age(period)
        self._timer = asyncio.get_running_loop().call_later(period, self._watch) if self.open else None


class Connection(asyncio.Protocol):
    """Its listener sets `silent` to 0 when the engine makes progress, which a ping is not."""

    _transport: asyncio.Transport

    def __init__(self, client: Client) -> None:
        self.silent = 0.0
        self._client = client
        self._listener: Listener | None = None
        self._status = 0
        self._is_complete = self._is_reusable = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def ask(self, request: list[bytes], listener: Listener) -> None:
        self._listener, self._status, self.silent = listener, 0, 0.0
        if self._transport.is_closing():
            asyncio.get_running_loop().call_soon(self.abort, _broken())
        else:
            self._transport.writelines(request)

    def pause(self, listener: Listener) -> None:
        if listener is self._listener:
            self._transport.pause_reading()

    def resume(self, listener: Listener) -> None:
        if listener is self._listener:
            self._transport.resume_reading()

    def drop(self, listener: Listener, has_all: bool = False) -> None:
        """To hang up cancels a generation. If the listener `has_all`, what is left is worth waiting for."""
        if listener is self._listener:
            self.resume(listener)
            self._listener = None
            if not (has_all or self._is_complete):
                self.abort(_broken())

    def age(self, seconds: float) -> None:
        if self.silent >= (self._client.timeout if self._listener else _IDLE_SECONDS):
            self.abort(self._client.stalled())
        elif self._transport.is_reading():  # time spent on a slow client is not the engine's
            self.silent += seconds

    def abort(self, error: Exception) -> None:
        self._client.open.discard(self)
        self._client.idle.pop(self, None)
        self._transport.abort()
        listener, self._listener, self._parser = self._listener, None, None
        if listener:
            listener.fail(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client.open.add(self)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort(BackendError("The engine does not answer in HTTP. Is --engine-url right?"))
        if self._status == 200 and (parts := self._parts):
            data = b"".join(parts)
            parts.clear()
            if self._listener:
                self._listener.read(data)
        if self._is_complete:
            self._end()

    def eof_received(self) -> None:
        """A body that has no stated length ends so. One that is cut short does not pass for JSON or a whole stream."""
        self._is_reusable = False
        if self._status:
            self._end()
        self.abort(_broken())

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(_broken())

    def on_headers_complete(self) -> None:
        assert self._parser
        self._status = self._parser.get_status_code()
        self._is_reusable = self._client.reuses_connections and self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = self._status >= 200

    def _end(self) -> None:
        listener, body = self._listener, b"".join(self._parts)
        self._listener, self._is_complete, self.silent = None, False, 0.0
        self._parts.clear()
        # An engine may refuse a request before all of it has gone out.
        if self._is_reusable and self._parser and not self._transport.get_write_buffer_size():
            self._transport.resume_reading()
            self._client.idle[self] = None
        else:
            self.abort(_broken())
        if listener:
            listener.end(self._status, body)


class _Whole:
    def __init__(self) -> None:
        self.answer: asyncio.Future[tuple[int, bytes]] = asyncio.get_running_loop().create_future()
        self._parts: list[bytes] = []

    def read(self, data: bytes) -> None:
        self._parts.append(data)

    def end(self, status: int, body: bytes) -> None:
        if not self.answer.done():
            self.answer.set_result((status, body or b"".join(self._parts)))

    def fail(self, error: Exception) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


def _broken() -> BackendError:
    return BackendError("The connection to the engine broke.")
