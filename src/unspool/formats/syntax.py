"""The parts of a format. Their markers are written in the notation of `patterns`."""

from dataclasses import dataclass

from unspool.formats.arguments import Arguments, JsonObject, NestedXml, Tagged
from unspool.formats.checks import check_pattern, check_patterns, check_types, format_error


@dataclass(frozen=True)
class Spelling:
    """How calls are written, to the character: `open (head ARGUMENTS tail separator)+ close`, less the last separator.

    `head` and `tail` may hold the call's `{name}`, `{id}` and `{index}`, which counts from `first_index`. In a call
    that is one JSON object they are the text around its arguments.
    """

    arguments: Arguments
    head: str = ""
    tail: str = ""
    open: str = ""
    separator: str = ""
    close: str = ""
    first_index: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        if isinstance(self.arguments, JsonObject):
            raise format_error(self, "arguments", "must be HeaderJson, inside `head` and `tail`")


@dataclass(frozen=True)
class ReasoningSyntax:
    """Reasoning stands between `open` and `close`. `also_open` and `also_close` are further spellings, tried after.

    With `starts_open`, an output with no prompt starts in reasoning. With `may_start_open` it does so only if a
    closer comes before any opener.
    """

    open: str
    close: str
    starts_open: bool = False
    may_start_open: bool = False
    also_open: tuple[str, ...] = ()
    also_close: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_types(self)
        check_patterns(self, "open", "close", "also_open", "also_close", marker=True)


@dataclass(frozen=True)
class CallSyntax:
    """One way to write calls: each between `head` and `tail`, and a section of them between `open` and `close`.

    Any of the markers may be empty. `head` holds the `{name}`, unless the arguments are a `JsonObject`, and
    may hold the `{id}`. Syntaxes with the same `open` and `close` can be mixed within one section.
    The first that has a `written` form is the one in which calls are written.
    """

    arguments: Arguments
    head: str = ""
    tail: str = ""
    open: str = ""
    separator: str = ""
    close: str = ""
    written: Spelling | None = None

    def __post_init__(self) -> None:
        check_types(self)
        check_patterns(self, "open", "separator", "close")
        check_pattern(self, "tail", allows=["name", "id"])
        named_inside = isinstance(self.arguments, JsonObject)
        check_pattern(self, "head", needs=[] if named_inside else ["name"], allows=["id"])
        for field in ("open", "tail", "separator", "close"):
            check_pattern(self, field, marker=bool(getattr(self, field).strip()), allows=["name", "id"])
        if isinstance(self.arguments, Tagged | NestedXml) and not (self.tail + self.close).strip():
            raise format_error(self, "tail", "is needed, or `close`, to show where tagged arguments end")


@dataclass(frozen=True)
class Channels:
    """A turn made of messages, each with a header that says what it is for.

        header = [start] ( channel WORD | recipient WORD | constraint WORD | WORD )* body

    A message is reasoning if its channel or recipient is in `reasoning`, and runs to one of `ends`; reasoning
    ends only at the first of them. With a `namespace`, a message to a recipient in it is a call whose body is
    JSON. Without one, calls are looked for in the body, like anywhere else. Any other message is content;
    `content` and `calls` name the channels that the model normally uses, and `written` spells a call.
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
    written: Spelling | None = None

    def __post_init__(self) -> None:
        check_types(self)
        check_patterns(self, "start", "body", "recipient", marker=True)
        for field in ("channel", "constraint"):
            check_patterns(self, field, marker=bool(getattr(self, field)))
        check_pattern(self, "ends", marker=True)
        if not self.ends:
            raise format_error(self, "ends", "needs at least one marker")
