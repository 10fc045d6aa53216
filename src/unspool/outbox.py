"""Writes that wait for the end of the event loop's turn, and then go out together.

What one turn writes to one place then takes one system call, and the work on tokens is not broken up by them. Nothing
waits for more to come: with one stream, the turn ends at once.
"""

import asyncio
import threading
from collections.abc import Callable
from typing import Any, Final, final

# Past so many writers, or bytes of one, a long turn would delay them by more than there is to gain.
_MOST_WRITERS: Final = 64
_MOST_BYTES: Final = 2**14

_of_thread: Final = threading.local()


@final
class Outbox:
    """Those who have something to write on one event loop. Get it from `current_outbox`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop: Final = loop
        self._writers: list[Callable[[], None]] = []

    def add(self, write: Callable[[], None]) -> None:
        """Have `write` called soon, after those added before."""
        if len(self._writers) >= _MOST_WRITERS:
            self.flush()
        if not self._writers:
            self.loop.call_soon(self.flush)
        self._writers.append(write)

    def flush(self) -> None:
        """Write all now. Whatever is about to keep the loop for long calls this first."""
        writers, self._writers = self._writers, []
        for write in writers:
            try:
                write()
            except Exception as error:  # the others must still go out
                self.loop.call_exception_handler({"message": "A write failed.", "exception": error})


def current_outbox() -> Outbox:
    loop = asyncio.get_running_loop()
    outbox: Outbox | None = getattr(_of_thread, "outbox", None)
    if outbox is None or outbox.loop is not loop:
        _of_thread.outbox = outbox = Outbox(loop)
    return outbox


@final
class BatchedTransport:
    """A transport whose short writes go by way of the outbox, joined into one. They are not in its buffer till then."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.outbox: Final = current_outbox()
        self._transport: Final = transport
        self._waiting = b""
        self._may_have_buffer = False  # to ask the transport at every token would fetch it into the CPU's cache twice

    def write(self, data: bytes) -> None:
        is_due = bool(self._waiting)
        self._waiting += data
        if len(self._waiting) > _MOST_BYTES:
            self.flush()
        elif not is_due:
            self.outbox.add(self.flush)

    def flush(self) -> None:
        data, self._waiting = self._waiting, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)
            self._may_have_buffer = bool(self._transport.get_write_buffer_size())

    def get_write_buffer_size(self) -> int:
        if not self._may_have_buffer:
            return 0
        return self._transport.get_write_buffer_size()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def write_eof(self) -> None:
        self.flush()
        self._transport.write_eof()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
