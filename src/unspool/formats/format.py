"""A format: the markers with which a model sets reasoning and calls apart from its answer.

    turn = [reasoning] ( content | noise | open (head ARGUMENTS tail separator?)+ close )*

Markers are written in the notation of `patterns`.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from unspool.errors import FormatError
from unspool.formats import files, patterns
from unspool.formats.arguments import Brace, NestedXml, Tagged
from unspool.formats.call_ids import ID_HOLE
from unspool.formats.checks import check_patterns, check_types, format_error
from unspool.formats.syntax import CallSyntax, Channels, ReasoningSyntax

# Tags like these part turns in most templates, whatever a format's `turn_start` and `end` say.
USUAL_TURN_MARKERS = (
    r"<[|｜][^<>\s]{1,48}>|<[^<>\s]{1,48}\|>|\[/[A-Z_]{2,24}\]|</s>|</?(?:assistant|role|[a-z_]{1,24}_turn)>"
)


@dataclass(frozen=True)
class Format:
    """How a model writes a turn. `Format()` is plain text.

    - `calls` are tried in order.
    - `content_open` markers close reasoning, and are dropped where a stretch of content starts.
    - `noise` markers are dropped anywhere in the content.
    - `end` markers end the turn, and `turn_start` is what stands before it in a prompt.
    - `content_close` is written after the content. By default it is the first `noise`, if there is a `content_open`.
    - `call_id` is the form of a call's id, with the holes `{random:N}` (N letters and digits), `{name}` and
      `{index}` (counted across the conversation).
    """

    reasoning: ReasoningSyntax | None = None
    calls: tuple[CallSyntax, ...] = ()
    channels: Channels | None = None
    content_open: tuple[str, ...] = ()
    noise: tuple[str, ...] = ()
    end: tuple[str, ...] = ()
    call_id: str = "call_{random:24}"
    turn_start: str = ""
    content_close: str = ""

    def __post_init__(self) -> None:
        check_types(self)
        check_patterns(self, "content_open", "noise", "end", marker=True)
        check_patterns(self, "turn_start", marker=bool(self.turn_start))
        if all(hole == "name" for hole, _ in ID_HOLE.findall(self.call_id)):
            raise format_error(
                self, "call_id", f"needs {{random:N}} or {{index}} to be unique, but is {self.call_id!r}"
            )

    @property
    def reads_calls(self) -> bool:
        """Whether the format has any syntax for calls."""
        return bool(self.calls or (self.channels and self.channels.namespace))

    @property
    def markers(self) -> tuple[str, ...]:
        """Every pattern that can stand inside a turn; that is, all but `end`."""
        found = [*self.content_open, *self.noise]
        if reasoning := self.reasoning:
            found += [reasoning.open, reasoning.close, *reasoning.also_open, *reasoning.also_close]
        if channels := self.channels:
            found += [channels.start, channels.body, channels.recipient, channels.channel, channels.constraint]
            found += channels.ends
        for call in self.calls:
            found += [call.open, call.head, call.tail, call.separator, call.close]
            if isinstance(call.arguments, Tagged | NestedXml):
                found += [call.arguments.open, call.arguments.close]
            if isinstance(call.arguments, Tagged):
                found.append(call.arguments.separator)
            if isinstance(call.arguments, Brace):
                found.append(call.arguments.quote)
        return tuple(dict.fromkeys(pattern for pattern in found if patterns.pieces(pattern)))

    def to_json(self) -> str:
        """The format as versioned JSON, which every later release can read."""
        return files.to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Format":
        """Read what `to_json` has written."""
        return files.from_json(Format, text)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format to a JSON file."""
        try:
            Path(path).write_text(self.to_json(), encoding="utf-8")
        except OSError as error:
            raise FormatError(f"Cannot write the format to {os.fspath(path)}: {error.strerror}") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Format":
        """Read a format from a JSON file."""
        try:
            return Format.from_json(Path(path).read_bytes())
        except OSError as error:
            raise FormatError(f"Cannot read a format from {os.fspath(path)}: {error.strerror}") from None
        except FormatError as error:
            raise FormatError(f"{os.fspath(path)}: {error}") from None
