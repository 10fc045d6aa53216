"""HTTP/1.1 to an engine, over httptools' parser.

The general clients wake a task for each read, which for a stream is each token. Here the read calls a `Listener`.
A `Client` keeps the connections to one server, and a `Transfer` is one request with its response.
"""

import asyncio
import ssl
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Final, Protocol, cast, final
from urllib.parse import quote, unquote, urlsplit

import httptools
from mypy_extensions import mypyc_attr

from unspool.engines.errors import logger
from unspool.errors import BackendError, InputError
from unspool.outbox import current_outbox

Part = bytes | memoryview

_DEFAULT_PORTS = {"http": 80, "https": 443}
# Engines close idle connections after 5 s. Ours go first, so that a request seldom meets one as it closes.
_IDLE_SECONDS: Final = 2.0
# Such a body is quicker to copy than to write as a part of its own.
_SHORT_BODY: Final = 2**14


class Listener(Protocol):
    """Takes one response. `end` or `fail` is the last call."""

    def read(self, data: bytes) -> None:
        """Take the next part of a body whose status is 200."""

    def end(self, status: int, body: bytes) -> None:
        """Take the response's end. With any other status than 200, `body` is the whole of it."""

    def fail(self, error: Exception) -> None:
        """Take the error that ended the connection."""


@mypyc_attr(native_class=False)
class Unreachable(BackendError):
    """No connection could be made."""


class Client:
    """The connections to one server. `timeout` is how long one may take to open, and a `fetch` to be answered."""

    def __init__(self, url: str, api_key: str | None, timeout: float, reuses_connections: bool) -> None:
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme])
            host = parts.netloc.rpartition("@")[2].encode("idna")
        except (ValueError, KeyError):
            host = b""
        if not host or not url.startswith(("http://", "https://")):
            raise InputError(f"The engine's URL must be like http://127.0.0.1:8080, but is {url!r}.")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@").encode()
        self._query = b"?" + quote(parts.query, safe="/%:@=&+,;?").encode() if parts.query else b""
        self._headers = b"Host: %b\r\nContent-Type: application/json\r\nAccept-Encoding: identity\r\n" % host
        if api_key:
            if not api_key.strip().isprintable():
                raise InputError("The engine's API key has a line break or another control character in it.")
            self._headers += b"Authorization: Bearer %b\r\n" % api_key.strip().encode()
        elif parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers += b"Authorization: Basic %b\r\n" % b64encode(login.encode())
        if not reuses_connections:
            self._headers += b"Connection: close\r\n"
        self._timeout = timeout
        self.reuses_connections = reuses_connections
        self.open: set[Connection] = set()
        self.idle: dict[Connection, None] = {}

    async def send(
        self, path: str, body: Sequence[Part], listener: Listener, headers: Mapping[str, str] | None = None
    ) -> "Transfer":
        """Send a POST whose body is these parts, or with none a GET."""
        method = b"POST" if body else b"GET"
        query = self._query.replace(b"?", b"&", 1) if "?" in path else self._query
        head = [b"%b %b%b%b HTTP/1.1\r\n" % (method, self._prefix, path.encode(), query), self._headers]
        for name, value in (headers or {}).items():
            if value.isascii() and value.isprintable():  # anything else could end the header
                head.append(f"{name}: {value}\r\n".encode())
        length = sum(map(len, body))
        if body:
            head.append(b"Content-Length: %d\r\n" % length)
        request: list[Part] = [b"".join([*head, b"\r\n"]), *body]
        if length <= _SHORT_BODY:
            request = [b"".join(request)]

        transfer = Transfer(self, listener)
        if self.idle:
            connection, _ = self.idle.popitem()
            transfer.begin(connection, request, may_retry=True)
        else:
            transfer.begin(await self.connect(), request, may_retry=False)
        return transfer

    async def fetch(self, path: str, *body: Part) -> tuple[int, bytes]:
        """Send a request, and return the status and the whole body of its response."""
        response = _WholeResponse()
        transfer = await self.send(path, body, response)
        try:
            async with asyncio.timeout(self._timeout):
                return await response.result
        except TimeoutError:
            raise self._stalled() from None
        finally:
            transfer.cancel()

    async def connect(self) -> "Connection":
        loop, connection = asyncio.get_running_loop(), Connection(self)
        try:
            # A busy engine's backlog of connections is part of its queue, so this may take as long as a token.
            async with asyncio.timeout(self._timeout):
                await loop.create_connection(lambda: cast(Any, connection), *self._address, ssl=self._tls)
        except TimeoutError:
            raise self._stalled() from None
        except OSError as error:
            # The engine's address goes to the log only.
            logger.warning("Cannot connect to %s, port %d: %s", *self._address, error)
            raise Unreachable("The engine cannot be reached.", 503) from error
        return connection

    async def aclose(self) -> None:
        for connection in list(self.open):
            connection.abort(BackendError("The connection to the engine was closed."))
        await asyncio.sleep(0)  # the sockets close in the loop's next turn

    def _stalled(self) -> BackendError:
        return BackendError(f"The engine made no progress for {self._timeout:g} seconds.", 504)


@final
class Transfer:
    """One request and its response.

    The engine may close a kept connection just as a request goes out on it. If not a byte has come back by then, the
    request is sent once more, on a new connection.
    """

    def __init__(self, client: Client, listener: Listener) -> None:
        self.listener = listener
        # The request, for as long as it may have to be sent again.
        self.unanswered: list[Part] | None = None
        self._client = client
        self._connection: Connection | None = None
        self._retry: asyncio.Task[None] | None = None

    def begin(self, connection: "Connection", request: list[Part], *, may_retry: bool) -> None:
        self.unanswered = request if may_retry else None
        self._connection = connection
        connection.send(request, self)

    def pause(self) -> None:
        if self._connection:
            self._connection.transport.pause_reading()

    def resume(self) -> None:
        if self._connection:
            self._connection.transport.resume_reading()

    def cancel(self) -> None:
        """Hang up, which is how an engine is told to stop. The listener hears no more."""
        if self._retry:
            self._retry.cancel()
        if connection := self._connection:
            self._connection = None
            connection.hang_up()

    def release(self) -> None:
        """Let the rest of the response go unheard, so that the connection can be used again."""
        if connection := self._connection:
            self._connection = None
            connection.drain()

    def end(self, status: int, body: bytes) -> None:
        self._connection = None
        self.listener.end(status, body)

    def fail(self, error: Exception) -> None:
        self._connection = None
        if self.unanswered and isinstance(error, _Broken):
            self._retry = asyncio.create_task(self._send_again(self.unanswered))
        else:
            self.listener.fail(error)

    async def _send_again(self, request: list[Part]) -> None:
        try:
            self.begin(await self._client.connect(), request, may_retry=False)
        except BackendError as error:
            self.listener.fail(error)


@final
class Connection:
    """One socket, which carries a `Transfer` at a time. The methods that begin with `on_` are the parser's.

    It is an `asyncio.Protocol` in all but its base, which compiled code could not have.
    """

    transport: asyncio.Transport

    def __init__(self, client: Client) -> None:
        self._client = client
        self._transfer: Transfer | None = None
        self._outbox = current_outbox()
        self._timer: asyncio.TimerHandle | None = None
        self._idle_since: float | None = None
        self._status = 0
        self._is_complete = False
        self._is_reusable = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        # None once the connection is aborted.
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def send(self, request: list[Part], transfer: Transfer) -> None:
        self._idle_since = None
        self._transfer = transfer
        self._status = 0
        self._outbox.add(partial(self._write, request))

    def hang_up(self) -> None:
        """Forget the transfer, and close the connection unless all of the response is here."""
        self._transfer = None
        if not self._is_complete:
            self.abort(_Broken())

    def drain(self) -> None:
        """Forget the transfer, and read what is left of the response."""
        self._transfer = None
        self.transport.resume_reading()
        self._expire_when_idle()

    def abort(self, error: Exception) -> None:
        """Close the connection at once. A transfer that is under way fails with `error`."""
        if self._timer:
            self._timer.cancel()
        self._client.open.discard(self)
        self._client.idle.pop(self, None)
        self.transport.abort()
        self._parser = None
        if transfer := self._transfer:
            self._transfer = None
            transfer.fail(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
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
            if self._transfer:
                self._transfer.listener.read(data)
        if self._is_complete:
            self._end_response()

    def eof_received(self) -> None:
        """End a body that has no stated length. One that is cut short does not pass for JSON or a whole stream."""
        self._is_reusable = False
        if self._status:
            self._end_response()
        self.abort(_Broken())

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(_Broken())

    def pause_writing(self) -> None:
        """A request is written whole, so there is nothing to hold back."""

    def resume_writing(self) -> None:
        """Nor to go on with."""

    def on_message_begin(self) -> None:
        if self._transfer:
            self._transfer.unanswered = None

    def on_headers_complete(self) -> None:
        assert self._parser
        self._status = self._parser.get_status_code()
        self._is_reusable = self._client.reuses_connections and self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = self._status >= 200

    def _write(self, request: list[Part]) -> None:
        if self.transport.is_closing():
            self._outbox.loop.call_soon(self.abort, _Broken())
        else:
            self.transport.writelines(request)

    def _end_response(self) -> None:
        transfer, body = self._transfer, b"".join(self._parts)
        self._transfer = None
        self._is_complete = False
        self._parts.clear()
        # An engine may refuse a request before all of it has gone out.
        if self._is_reusable and self._parser and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._client.idle[self] = None
            self._expire_when_idle()
        else:
            self.abort(_Broken())
        if transfer:
            transfer.end(self._status, body)

    def _expire_when_idle(self) -> None:
        """Have the connection closed once it has been idle too long.

        One timer serves all the requests that come before it is due.
        """
        if self._idle_since is None:
            self._idle_since = time.monotonic()
        if self._timer is None:
            self._timer = self._outbox.loop.call_later(_IDLE_SECONDS, self._check_idleness)

    def _check_idleness(self) -> None:
        self._timer = None
        if self._idle_since is None:
            return
        left = self._idle_since + _IDLE_SECONDS - time.monotonic()
        if left > 0:
            self._timer = self._outbox.loop.call_later(left, self._check_idleness)
        else:
            self.hang_up()


class _WholeResponse:
    """A listener that gathers the response into a future."""

    def __init__(self) -> None:
        self.result: asyncio.Future[tuple[int, bytes]] = asyncio.get_running_loop().create_future()
        self._parts: list[bytes] = []

    def read(self, data: bytes) -> None:
        self._parts.append(data)

    def end(self, status: int, body: bytes) -> None:
        if not self.result.done():
            self.result.set_result((status, body or b"".join(self._parts)))

    def fail(self, error: Exception) -> None:
        if not self.result.done():
            self.result.set_exception(error)


@mypyc_attr(native_class=False)
class _Broken(BackendError):
    """The connection ended before the response did."""

    def __init__(self) -> None:
        super().__init__("The connection to the engine broke.")
