"""The reasoning and the content: text with its padding dropped and, in content, its stop strings applied."""

from typing import Final, final

from mypy_extensions import i64

from unspool.message import SpanField
from unspool.parsing.characters import SPACES, is_space
from unspool.parsing.sink import Sink
from unspool.parsing.stops import StopStrings


@final
class Segment:
    """A stretch of the output, from `start` to `end`, that went to `field`; for a call, the one at `index`."""

    def __init__(self, field: SpanField, start: i64, end: i64, index: int | None = None) -> None:
        self.field: SpanField = field
        self.start: i64 = start
        self.end: i64 = end
        self.index = index


_NOWHERE: Final = Segment("marker", 0, -1)


@final
class TextField:
    """The reasoning or the content as it is written. It sends its text on, and remembers where that stood."""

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
        """Add text that stands at offset `start`. Whitespace at its end is buffered while it may be padding."""
        if start < 0:
            # The prompt is never sent again, but its text does part the output from a marker.
            if text[:-start].strip(SPACES):
                self.after_marker = False
            text, start = text[-start:], 0
        length: i64 = len(text)
        trimmed = length  # without the whitespace at the end
        while trimmed and is_space(ord(text[trimmed - 1])):
            trimmed -= 1
        if trimmed:
            if not self.started and self.after_marker:
                text = text.lstrip(SPACES)
                padding: i64 = length - len(text)
                start += padding
                trimmed -= padding
                length -= padding
            self.started = True
            self.after_marker = False
            if self._space:
                self._release_space()
        elif not length or (self.after_marker and not self.started):
            return
        if trimmed == length or not self._may_be_padding():
            self._send(text, start)
            return
        if trimmed:
            self._send(text[:trimmed], start)
        self._space.append((text[trimmed:], start + trimmed))

    def marker(self) -> None:
        """Take note of a marker, which ends the current part and makes padding of whitespace beside it."""
        self.after_marker = True
        if not self.started:
            self._space.clear()
        if self._in_part:
            self._in_part = False
            self._sink.text_end()

    def call(self) -> None:
        """Take note of a call. Stop strings do not match across it."""
        self._release_stops()
        self.marker()
        if self._space:
            self._space.append(("", 0))

    def finish(self) -> None:
        """Send what is still buffered, unless it is padding."""
        if not self.after_marker:
            self._release_space()
        self._space.clear()
        self._release_stops()
        self.marker()

    def start(self) -> int:
        """The offset of the first text, once it has `started`."""
        return self._segments[0].start

    def unsent(self, otherwise: int) -> int:
        """The offset of the first text that is buffered, as part of a stop string or as possible padding."""
        buffered = self._written - self._sent
        index = len(self._segments)
        while buffered:
            index -= 1
            segment = self._segments[index]
            if buffered <= segment.end - segment.start:
                return segment.end - buffered
            buffered -= segment.end - segment.start
        if self._space:
            return self._space[0][1]
        return otherwise

    def segments(self) -> list[Segment]:
        """List where the text that was sent stood in the output."""
        left = self._sent
        sent: list[Segment] = []
        for segment in self._segments:
            length = min(left, segment.end - segment.start)
            if length:
                sent.append(Segment(self._name, segment.start, segment.start + length))
            left -= length
        return sent

    def text(self, output: str) -> str:
        """Cut the field's text out of the output."""
        return "".join([output[segment.start : segment.end] for segment in self.segments()])

    def _may_be_padding(self) -> bool:
        if self.started:
            return self.pads_end
        return self.pads_start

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
        """Record where text stood, and pass it through the stop strings to the sink."""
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
        """Hand text to the sink."""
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
