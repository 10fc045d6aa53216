"""The header of a channel format's message. Templates show one order of its parts; models use several."""

from typing import Final, final

from unspool.formats import Channels
from unspool.parsing.characters import END
from unspool.parsing.markers import Marker, MarkerStarts
from unspool.parsing.scanner import MalformedCall, Reading, Scanner

_MAX_PARTS: Final = 8
_WORD: Final = Marker("{name}")
_CONTENT_TYPES: Final = ("json", "code")
_SPEAKERS: Final = ("user", "assistant")  # a message to one of these is not for a tool


@final
class Header:
    """What a message's header says about its body."""

    def __init__(self, *, is_reasoning: bool = False, recipient: str = "", tool: str = "") -> None:
        self.is_reasoning = is_reasoning
        self.recipient = recipient  # set only where the format has a namespace for tools
        self.tool = tool  # set only if the recipient is in it


@final
class HeaderReader:
    """Reads the headers of a format's `Channels`."""

    def __init__(self, channels: Channels, tokens: tuple[str, ...]) -> None:
        self.start = Marker(channels.start, tokens)
        # Of `<|start|>assistant`, the prompt may have one half and the model write the other.
        self.start_halves: list[Marker] = []
        if len(self.start.words()) == 2:
            self.start_halves = [Marker(word.text, tokens) for word in self.start.words()]
        self.body = Marker(channels.body, tokens)
        self.recipient = _named(channels.recipient, tokens)
        self.channel = _named(channels.channel, tokens)
        self.ends = [Marker(pattern, tokens) for pattern in channels.ends]
        self._end_starts = MarkerStarts([marker.lead for marker in self.ends])
        self._constraint = _named(channels.constraint, tokens)
        self._reasoning = channels.reasoning
        self._namespace = channels.namespace
        self._answer_channel = channels.content if channels.channel else ""
        self._channels = (*channels.reasoning, channels.content, channels.calls)

    def read(self, scanner: Scanner) -> Reading[Header | None]:
        """Take the header at the cursor, which is past `start`. Return None if the text is no attempt at one."""
        bookmark = scanner.bookmark()
        channel = recipient = ""
        has_content_type = False
        yield from scanner.match_any(self.start_halves)
        for _ in range(_MAX_PARTS):
            if (yield from scanner.match(self.body)):
                return self._header(scanner, bookmark.offset, channel, recipient)
            if not self.channel.empty and (yield from scanner.match(self.channel)):
                if channel and channel != scanner.name:
                    scanner.stray(bookmark.offset, "the header names two channels")
                channel = scanner.name
                if self._answer_channel and channel not in self._channels:
                    _note_word(scanner)
            elif (yield from scanner.match(self.recipient)):
                recipient = recipient or scanner.name
                if recipient != scanner.name:
                    _note_word(scanner)
            elif not channel and not recipient:
                break
            elif not self._constraint.empty and (yield from scanner.match(self._constraint)):
                if scanner.name.lower() not in _CONTENT_TYPES:
                    _note_word(scanner)
            elif not has_content_type and (yield from scanner.match(_WORD)):
                has_content_type = True
                if not recipient or scanner.name.lower() not in _CONTENT_TYPES:
                    _note_word(scanner)
            else:
                break
        if channel or (recipient and scanner.hit_end):
            raise MalformedCall("a message's header does not end")
        scanner.restore(bookmark)
        return None

    def read_next(self, scanner: Scanner) -> Reading[Header | None]:
        """Take a whole header, with any end and start before it; or else leave the cursor where it was."""
        bookmark = scanner.bookmark()
        header: Header | None = None
        yield from scanner.match_any(self.ends)
        yield from scanner.match(self.start)
        if not (yield from scanner.at_marker(self.body)):
            try:
                header = yield from self.read(scanner)
            except MalformedCall:
                header = None
        if header is None:
            scanner.restore(bookmark)
        return header

    def skip_body(self, scanner: Scanner) -> Reading[None]:
        """Pass over a message's body and its end."""
        while True:
            scanner.take_until(self._end_starts)
            if scanner.waiting():
                yield
            elif scanner.peek() == END or (yield from scanner.match_any(self.ends)):
                return
            else:
                scanner.skip()

    def _header(self, scanner: Scanner, start: int, channel: str, recipient: str) -> Header:
        """Work out what a message is for, from its channel and recipient."""
        if not recipient or not self._namespace or recipient in _SPEAKERS:
            return Header(is_reasoning=channel in self._reasoning or recipient in self._reasoning)
        if recipient.startswith(self._namespace):
            return Header(recipient=recipient, tool=recipient[len(self._namespace) :])
        if channel and channel == self._answer_channel:
            scanner.stray(start, f"the answer is addressed to {recipient!r}")
            return Header()
        return Header(recipient=recipient)


def _note_word(scanner: Scanner) -> None:
    """Note that the name which was just read has no place in a header."""
    scanner.stray(scanner.offset() - len(scanner.name), "the header has a word of no meaning")


def _named(pattern: str, tokens: tuple[str, ...]) -> Marker:
    """Make the marker that is a pattern with a name after it, or an empty one."""
    return Marker(pattern + "{name}" if pattern else "", tokens)
