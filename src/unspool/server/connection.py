"""A client's connection under `unspool serve`: uvicorn's HTTP/1.1, with what that lacks.

- A request gets a `Link`, by which a stream writes its frames straight to the transport.
- Short writes are batched with those of other connections.
- A request's head is limited in size and in time, since it is read before the key is checked.
- An `Upgrade` is declined, and the request is served as it stands.
- HTTP/1.0 gets no chunks: a stream ends by closing.
- Pipelined requests all learn that their client has left.
"""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from unspool.outbox import BatchedTransport
from unspool.protocols.sse import compact
from unspool.server.errors import error_body
from unspool.server.link import LINK, Link
from unspool.server.log import logger, new_request_id

# Past this many requests or bytes that wait on one connection, it is not read until their turn comes.
_MOST_PIPELINED = 256
_MOST_PIPELINED_BYTES = 2 * 2**20
# To close while the client is still sending would reset the connection, and it might never see the refusal.
_LINGER_SECONDS = 2


class DirectWriteProtocol(HttpToolsProtocol):
    """One connection. The `on_*` methods are the parser's callbacks, which run inside `data_received`."""

    # For a request's line and headers together.
    head_bytes = 128 * 2**10
    head_seconds = 20.0

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._open_links: list[Link] = []
        self._deadline: asyncio.TimerHandle | None = None
        # Received since the parser last gave out a head or a part of a body, and so perhaps buffered in it.
        self._unparsed_bytes = 0
        self._pipelined_bytes = 0
        self._is_in_body = False
        self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._batched = BatchedTransport(transport)
        self.transport = self._batched  # type: ignore[assignment]
        self._start_idle_timer()

    def eof_received(self) -> None:
        self._batched.flush()  # the transport now closes itself

    def connection_lost(self, exc: Exception | None) -> None:
        """Tell every open request. uvicorn tells only the last one that it has read."""
        self._cancel_deadline()
        self._unset_keepalive_if_required()
        self._disconnect_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        self._unparsed_bytes += len(data)
        self._parse(data)
        if self._is_refused:
            return
        if self._unparsed_bytes > self.head_bytes:
            self._refuse_long_head()
        elif self.pipeline:
            self._read_ahead(len(data))
        elif not self._open_links:
            self._await_request()

    def on_headers_complete(self) -> None:
        if self._is_refused or self.parser.should_upgrade():
            return
        # Each header also has a colon, a space and a line's end.
        size = len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers])
        if size > self.head_bytes:
            self._refuse_long_head()
            return
        self._cancel_deadline()
        self._unparsed_bytes = 0
        super().on_headers_complete()
        self._is_in_body = True
        self._open_links.append(link := Link(self.cycle, self._batched))
        if self.parser.get_http_version() == "1.1":
            self.scope["extensions"] = {LINK: link}  # type: ignore[dict-item]
        else:
            _send_without_chunks(self.cycle)

    def on_body(self, body: bytes) -> None:
        if self._is_in_body:
            self._unparsed_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:
            self._is_in_body = False
            self._unparsed_bytes = 0
            self._cancel_deadline()
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._open_links:
            link = self._open_links.pop(0)
            # The scope and the link refer to each other, which would keep both until the collector runs.
            link.cycle.scope.pop("extensions", None)
        super().on_response_complete()
        if not self.pipeline:
            self._pipelined_bytes = 0

    def _parse(self, data: bytes) -> None:
        while data and not self._is_refused:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = "Invalid URL" if isinstance(error, httptools.HttpParserCallbackError) else error
                speaks = "This server speaks HTTP/1.1 and 1.0, without TLS"
                self._refuse(400, f"The request is not valid HTTP ({cause}). {speaks}, and not HTTP/2.")

    def _decline_upgrade(self) -> bytes:
        """Start a new parser, and return the head without its offer. The old one takes a body for another protocol."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):
            self._refuse(400, "This server is not a proxy, and takes no CONNECT.")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(headers))

    def _read_ahead(self, size: int) -> None:
        """Go on reading while requests wait for their turn. Only a connection that is being read is seen to close."""
        self._pipelined_bytes += size
        if len(self.pipeline) < _MOST_PIPELINED and self._pipelined_bytes < _MOST_PIPELINED_BYTES:
            self.flow.resume_reading()

    def _await_request(self) -> None:
        """Start the timer for what the client owes: a next request, the rest of a head, or a body that was refused."""
        if not (self._is_in_body or self._unparsed_bytes):
            self._start_idle_timer()
        elif self._deadline is None:
            message = f"The request's head did not arrive within {self.head_seconds:g} seconds."
            self._deadline = self.loop.call_later(self.head_seconds, self._refuse, 408, message)

    def _start_idle_timer(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _disconnect_requests(self) -> None:
        for link in self._open_links:
            link.cycle.disconnected = True
            link.cycle.message_event.set()
            if link.on_leave:
                link.on_leave()

    def _refuse_long_head(self) -> None:
        self._refuse(431, f"The request's headers are over this server's limit of {self.head_bytes} bytes.")

    def _refuse(self, status: int, message: str) -> None:
        """Give up on the connection, with an error as its last reply where that would not break into another."""
        if self._is_refused:
            return
        is_in_body, self._is_in_body, self._is_refused = self._is_in_body, False, True
        self._cancel_deadline()
        request_id = new_request_id()
        if is_in_body and self.cycle.response_complete:
            self.transport.close()
            return
        logger.info('request=%s status=%d reason="%s"', request_id, status, message)
        earlier = self._open_links[:-1] if is_in_body else self._open_links
        if earlier:
            earlier[-1].cycle.keep_alive = False
            return
        self._disconnect_requests()
        if not (is_in_body and self.cycle.response_started):
            self.transport.write(_error_reply(status, message, request_id))
        self._deadline = self.loop.call_later(_LINGER_SECONDS, self.transport.close)
        if self.transport.can_write_eof():
            self.transport.write_eof()


def _error_reply(status: int, message: str, request_id: str) -> bytes:
    body = compact(error_body(message, status))
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        f"x-request-id: {request_id}\r\nconnection: close\r\n\r\n"
    )
    return head.encode() + body


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """Make uvicorn write a body as it is. It would send chunks wherever there is no Content-Length."""
    send = cycle.send
    is_sized = True

    async def send_plainly(message: Any) -> None:
        nonlocal is_sized
        if message["type"] == "http.response.start":
            is_sized = any(name.lower() == b"content-length" for name, _ in message.get("headers", ()))
            if not is_sized:
                cycle.chunked_encoding = cycle.keep_alive = False
        elif not is_sized:
            cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_plainly  # type: ignore[method-assign]
