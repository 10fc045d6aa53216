"""The reasoning and the content: text with its padding dropped and, in content, its stop strings applied."""

from typing import Final, final

from mypy_extensions import i64

from unspool.message import SpanField
from unspool.parsing.characters import SPACES, is_space
from unspool.parsing.sink import Sink
from unspool.parsing.stops import StopStrings


@final
class Segment:
    """The characters from `start` to `end` went to `field`."""

    def __init__(self, field: SpanField, start: i64, end: i64, index: int | None = None) -> None:
        self.field: SpanField = field
        self.start: i64 = start
        self.end: i64 = end
        self.index = index


_NOWHERE: Final = Segment("marker", 0, -1)


@final
class TextField:
    def __init__(
        self, name: SpanField, sink: Sink, order: list[tuple[SpanField, int]], stops: StopStrings | None
    ) -> None:
        self.started = False  # it has more than whitespace
        self.after_marker = False  # nothing but whitespace has come since a marker
        self.stopped = False
        # Whether a marker could still come before the first text, and after it, and so make padding of whitespace.
        self.pads_start = True
        self.pads_end = True
        self._name: SpanField = name
        self._is_content = name == "content"
        self._sink: Final = sink
        self._stops: Final = stops
        self._order: Final = order  # the message's; see `Message.parts`
        self._in_part = False
        self._segments: list[Segment] = []
        self._segment = _NOWHERE
        self._written: i64 = 0
        self._sent: i64 = 0  # less, if stop strings have kept back the end of the segments
        # Whitespace that is padding unless more text follows, each piece with its offset. "" marks a call.
        self._space: Final[list[tuple[str, int]]] = []

    def write(self, text: str, start: i64) -> None:
        if start < 0:
            # The prompt is never sent again, but its text does part the output from a marker.
            if text[:-start].strip(SPACES):
                self.after_marker = False
            text, start = text[-start:], 0
        length: i64 = len(text)
        solid = length
        while solid and is_space(ord(text[solid - 1])):
            solid -= 1
        if solid:
            if not self.started and self.after_marker:
                text = text.lstrip(SPACES)
                start += length - len(text)
                solid -= length - len(text)
                length = len(text)
            self.started = True
            self.after_marker = False
            if self._space:
                self._release_space()
        elif not length or (self.after_marker and not self.started):
            return
        if solid == length or not (self.pads_end if self.started else self.pads_start):
            self._send(text, start)
            return
        if solid:
            self._send(text[:solid], start)
        self._space.append((text[solid:], start + solid))

    def marker(self) -> None:
        self.after_marker = True
        if not self.started:
            self._space.clear()
        if self._in_part:
            self._in_part = False
            self._sink.text_end()

    def call(self) -> None:
        """A call stands here. Stop strings do not match across it."""
        self._release_stops()
        self.marker()
        if self._space:
            self._space.append(("", 0))

    def finish(self) -> None:
        if not self.after_marker:
            self._release_space()
        self._space.clear()
        self._release_stops()
        self.marker()

    def start(self) -> int:
        """The offset of the first text, once it has `started`."""
        return self._segments[0].start

    def unsent(self, otherwise: int) -> int:
        """The offset of the first text that is held back, as part of a stop string or as possible padding."""
        held, index = self._written - self._sent, len(self._segments)
        while held:
            index -= 1
            held -= self._segments[index].end - self._segments[index].start
            if held <= 0:
                return self._segments[index].start - held
        return self._space[0][1] if self._space else otherwise

    def segments(self) -> list[Segment]:
        """Where the text that was sent stood in the output."""
        left = self._sent
        sent: list[Segment] = []
        for segment in self._segments:
            length = min(left, segment.end - segment.start)
            if length:
                sent.append(Segment(self._name, segment.start, segment.start + length))
            left -= length
        return sent

    def text(self, output: str) -> str:
        return "".join([output[segment.start : segment.end] for segment in self.segments()])

    def _release_space(self) -> None:
        for text, start in self._space:
            if text:
                self._send(text, start)
            else:
                self._release_stops()
        self._space.clear()

    def _release_stops(self) -> None:
        if self._stops is not None:
            self._emit(self._stops.release())

    def _send(self, text: str, start: i64) -> None:
        if self.stopped:
            return
        if self._segment.end != start:
            self._segment = Segment(self._name, start, start)
            self._segments.append(self._segment)
        self._segment.end += len(text)
        self._written += len(text)
        stops = self._stops
        if stops is not None:
            text = stops.filter(text)
            self.stopped = stops.match is not None
        self._emit(text)

    def _emit(self, text: str) -> None:
        if not text:
            return
        if not self._in_part:
            self._in_part = True
            self._order.append((self._name, self._sent))
        self._sent += len(text)
        if self._is_content:
            self._sink.content(text)
        else:
            self._sink.reasoning(text)
