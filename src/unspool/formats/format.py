"""A format: the markers with which a model sets reasoning and calls apart from its answer.

    turn = [reasoning] ( content | noise | open (head ARGUMENTS tail separator?)+ close )*

Markers are written in the notation of `patterns`.
"""

import os
import re
from dataclasses import dataclass
from typing import get_args

from unspool.formats import patterns
from unspool.formats.arguments import Arguments, Brace, JsonObject, NestedXml, Tagged
from unspool.formats.checks import check_pattern, check_patterns, check_type, freeze_list, refuse

ID_HOLE = re.compile(r"\{(name|index|random:([1-9][0-9]?))\}")


@dataclass(frozen=True)
class ReasoningSyntax:
    """Reasoning stands between `open` and `close`. With `starts_open`, an output with no prompt starts in it."""

    open: str
    close: str
    starts_open: bool = False

    def __post_init__(self) -> None:
        check_patterns(self, "open", "close", marker=True)
        check_type(self, "starts_open", bool)


@dataclass(frozen=True)
class CallSyntax:
    """One way to write calls: each between `head` and `tail`, and a run of them between `open` and `close`.

    Any of the markers may be empty. `head` holds the `{name}`, unless the arguments are a `JsonObject`, and
    may hold the `{id}`. Syntaxes with the same `open` and `close` can be mixed within one run.
    """

    arguments: Arguments
    head: str = ""
    tail: str = ""
    open: str = ""
    separator: str = ""
    close: str = ""

    def __post_init__(self) -> None:
        check_type(self, "arguments", *get_args(Arguments))
        check_type(self, "head", str)
        check_type(self, "tail", str)
        check_patterns(self, "open", "separator", "close")
        check_pattern(self, "tail", allows=["name", "id"])
        named_inside = isinstance(self.arguments, JsonObject)
        check_pattern(self, "head", needs=[] if named_inside else ["name"], allows=["id"])
        for field in ("open", "tail", "separator", "close"):
            check_pattern(self, field, marker=bool(getattr(self, field).strip()), allows=["name", "id"])
        if isinstance(self.arguments, Tagged | NestedXml) and not (self.tail + self.close).strip():
            raise refuse(self, "tail", "is needed, or `close`, to show where tagged arguments end")


@dataclass(frozen=True)
class Channels:
    """A turn made of messages, each with a header that says what it is for.

        header = [start] ( channel WORD | recipient WORD | constraint WORD | WORD )* body

    A message is reasoning if its channel or recipient is in `reasoning`, and runs to one of `ends`; reasoning
    ends only at the first of them. With a `namespace`, a message to a recipient in it is a call whose body is
    JSON. Without one, calls are looked for in the body, like anywhere else. Any other message is content;
    `content` and `calls` name the channels that the model normally uses, for writing a turn.
    """

    start: str
    body: str
    ends: tuple[str, ...]
    reasoning: tuple[str, ...]
    recipient: str = "to="
    channel: str = ""
    constraint: str = ""
    namespace: str = ""
    content: str = ""
    calls: str = ""

    def __post_init__(self) -> None:
        check_patterns(self, "start", "body", "recipient", marker=True)
        for field in ("channel", "constraint"):
            check_patterns(self, field, marker=bool(getattr(self, field)))
        for field in ("namespace", "content", "calls"):
            check_type(self, field, str)
        freeze_list(self, "reasoning", str)
        freeze_list(self, "ends", str)
        check_pattern(self, "ends", marker=True)
        if not self.ends:
            raise refuse(self, "ends", "needs at least one marker")


@dataclass(frozen=True)
class Format:
    """How a model writes a turn. `Format()` is plain text.

    - `calls` are tried in order.
    - `content_open` markers close reasoning, and are dropped where a stretch of content starts.
    - `noise` markers are dropped anywhere in the content.
    - `end` markers end the turn.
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

    def __post_init__(self) -> None:
        check_type(self, "reasoning", ReasoningSyntax, type(None))
        check_type(self, "channels", Channels, type(None))
        check_type(self, "call_id", str)
        freeze_list(self, "calls", CallSyntax)
        for field in ("content_open", "noise", "end"):
            freeze_list(self, field, str)
            check_pattern(self, field, marker=True)
        if all(hole == "name" for hole, _ in ID_HOLE.findall(self.call_id)):
            raise refuse(self, "call_id", f"needs {{random:N}} or {{index}} to be unique, but is {self.call_id!r}")

    @property
    def reads_calls(self) -> bool:
        return bool(self.calls or (self.channels and self.channels.namespace))

    @property
    def markers(self) -> tuple[str, ...]:
        """Every pattern that can stand inside a turn; that is, all but `end`."""
        found = [*self.content_open, *self.noise]
        if self.reasoning:
            found += [self.reasoning.open, self.reasoning.close]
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
        from unspool.formats import files

        return files.to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Format":
        from unspool.formats import files

        return files.from_json(text)

    def save(self, path: str | os.PathLike[str]) -> None:
        from unspool.formats import files

        files.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Format":
        from unspool.formats import files

        return files.load(path)
