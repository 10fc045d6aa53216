"""ZeroMQ's sockets on the event loop. pyzmq's own asyncio layer would make a future for each message."""

import asyncio
from collections.abc import Callable

import zmq

Socket = zmq.Socket[bytes]

# As plain numbers, since arithmetic on pyzmq's enums takes longer than the calls do.
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)


def bound(context: zmq.Context[Socket], kind: int, host: str, port: int | str = "*", **options: int) -> Socket:
    """`host` is an IP address, in brackets if it is IPv6. By default the system chooses the port."""
    socket = context.socket(kind)
    try:
        for name, value in {"linger": 0, "ipv6": host.startswith("["), **options}.items():
            setattr(socket, name, value)
        socket.bind(f"tcp://{host}:{port}")
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


def receive(socket: Socket) -> list[bytes] | None:
    """The frames of the next message, if there is one."""
    if not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
        return None
    frames = [socket.recv()]
    while socket.get(_RCVMORE):
        frames.append(socket.recv())
    return frames


class Reader:
    """Calls `work` when `socket` may have messages, and again at each turn of the loop for as long as it returns true.

    The socket's descriptor signals only a change. So `work` returns false only once `receive` has found nothing.
    """

    def __init__(self, socket: Socket, work: Callable[[], bool]) -> None:
        self._socket = socket
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Handle | None = None
        self._loop.add_reader(socket.fileno(), self._on_signal)
        self.wake()

    def wake(self) -> None:
        if self._next is None and not self._socket.closed:
            self._next = self._loop.call_soon(self._run)

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        if self._next:
            self._next.cancel()

    def _on_signal(self) -> None:
        if self._next is None:
            self._run()

    def _run(self) -> None:
        self._next = None
        has_more = True  # a fault in one message must not leave the others unread
        try:
            has_more = self._work()
        finally:
            if has_more:
                self.wake()


def each_message(socket: Socket, handle: Callable[[list[bytes]], None]) -> Reader:
    def work() -> bool:
        if frames := receive(socket):
            handle(frames)
        return frames is not None

    return Reader(socket, work)
