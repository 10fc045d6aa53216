"""Where the machine's results go as they become known."""

from mypy_extensions import mypyc_attr

from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning


@mypyc_attr(allow_interpreted_subclasses=True)
class Sink:
    """Receives a stream's results. This base class ignores them.

    It has a method for each event, so that a writer of bytes need not make the objects.
    """

    def content(self, text: str) -> None:
        pass

    def reasoning(self, text: str) -> None:
        pass

    def text_end(self) -> None:
        """End the part of content or reasoning that was last added to. There is no event for this."""

    def call_start(self, index: int, id: str, name: str) -> None:
        pass

    def call_arguments(self, index: int, text: str) -> None:
        pass

    def call_end(self, index: int, complete: bool) -> None:
        pass


@mypyc_attr(allow_interpreted_subclasses=True)
class EventSink(Sink):
    """Collects the results as `Event` objects."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def drain(self) -> list[Event]:
        """Return the events that have come since the last call."""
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
