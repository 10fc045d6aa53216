"""ZeroMQ's sockets on the event loop. pyzmq's own asyncio layer would make a future for each message."""

import asyncio
import itertools
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

Socket = zmq.Socket[bytes]

# As plain numbers, since arithmetic on pyzmq's enums takes longer than the calls do.
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
# Without a domain, ZeroMQ takes any stray bytes, such as an HTTP probe's, for a peer that speaks its first protocol.
_OPTIONS = {"linger": 0, "zap_domain": b"unspool"}

_monitors = itertools.count()


def bound(context: zmq.Context[Socket], kind: int, host: str, port: int | str = "*", **options: int) -> Socket:
    """A new socket that listens on `host`, an IP address, in brackets if IPv6. By default the system picks a port."""
    socket = context.socket(kind)
    try:
        for name, value in {**_OPTIONS, "ipv6": host.startswith("["), **options}.items():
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
    """Have `handle` called with each message, one in a turn of the loop."""

    def work() -> bool:
        if frames := receive(socket):
            handle(frames)
        return frames is not None

    return Reader(socket, work)


class PeerWatch:
    """Tells `on_change` whether `socket` has gained its peer or lost it. Stray connections do not count."""

    def __init__(self, socket: Socket, on_change: Callable[[bool], None]) -> None:
        self._socket = socket
        self._on_change = on_change
        # File descriptors. The event of a handshake has none, so it counts for the newest connection.
        self._newest = self._peer = -1
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        monitor = socket.get_monitor_socket(events, f"inproc://monitor-{next(_monitors)}")
        self._reader = each_message(monitor, self._on_event)

    def close(self) -> None:
        # Or ZeroMQ's thread would wait for a closed monitor to take an event.
        self._socket.disable_monitor()
        self._reader.close()

    def _on_event(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)
        if event["event"] == zmq.EVENT_ACCEPTED:
            self._newest = event["value"]
        elif event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._peer = self._newest
            self._on_change(True)
        elif event["value"] == self._peer:
            self._peer = -1
            self._on_change(False)
