"""Where the machine's results go as they become known."""

from typing import final

from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning


class Sink:
    """One method for each event, so that a writer of bytes need not make the objects. This one ignores them."""

    def content(self, text: str) -> None:
        pass

    def reasoning(self, text: str) -> None:
        pass

    def call_start(self, index: int, id: str, name: str) -> None:
        pass

    def call_arguments(self, index: int, text: str) -> None:
        pass

    def call_end(self, index: int, complete: bool) -> None:
        pass


@final
class EventSink(Sink):
    def __init__(self) -> None:
        self._events: list[Event] = []

    def drain(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def content(self, text: str) -> None:
        self._events.append(Content(text))

    def reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def call_start(self, index: int, id: str, name: str) -> None:
        self._events.append(CallStart(index, id, name))

    def call_arguments(self, index: int, text: str) -> None:
        self._events.append(CallArguments(index, text))

    def call_end(self, index: int, complete: bool) -> None:
        self._events.append(CallEnd(index, complete))
