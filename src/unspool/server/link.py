"""What a request can know and do on its connection, under `unspool serve`, that ASGI has no cheap way for."""

from collections.abc import Callable, Mapping
from typing import Any, Final, final

from unspool.outbox import BatchedTransport

# The ASGI extension that holds the `Link` of an HTTP/1.1 request.
LINK: Final = "unspool.link"


@final
class Link:
    """One request's direct way to its connection. `cycle` is uvicorn's state of the request.

    To write past uvicorn is safe only while no middleware rewrites bodies.
    """

    def __init__(self, cycle: Any, transport: BatchedTransport) -> None:
        self.cycle: Final = cycle
        self.transport: Final = transport
        self.on_leave: Callable[[], None] | None = None

    @property
    def has_left(self) -> bool:
        return bool(self.cycle.disconnected)

    def take_body(self) -> bytes | None:
        """The request's body, if all of it has arrived."""
        cycle = self.cycle
        if cycle.more_body:
            return None
        body = bytes(cycle.body)
        cycle.body = bytearray()
        return body

    def watch(self, on_leave: Callable[[], None]) -> None:
        """Have `on_leave` called if the client leaves."""
        self.on_leave = on_leave
        self.cycle.flow.resume_reading()  # only a connection that is being read is seen to close

    def is_ready(self) -> bool:
        """Whether the client has taken all that was written."""
        return not self.transport.get_write_buffer_size()

    def start_stream(self, headers: list[tuple[bytes, bytes]]) -> None:
        """Write the head of a 200 in chunks, as uvicorn would. The headers are ours, and need no check."""
        cycle = self.cycle
        cycle.response_started = cycle.chunked_encoding = True
        cycle.waiting_for_100_continue = False
        lines = [b"HTTP/1.1 200 OK"]
        for header in cycle.default_headers + headers:
            lines.append(b": ".join(header))
        if not cycle.keep_alive:
            lines.append(b"connection: close")
        lines.append(b"transfer-encoding: chunked\r\n\r\n")
        self.transport.write(b"\r\n".join(lines))

    def write_chunk(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))


def link_of(scope: Mapping[str, Any]) -> Link | None:
    extensions = scope.get("extensions")
    return extensions.get(LINK) if extensions else None
