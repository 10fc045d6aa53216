"""The frame of a call: all that stands around its arguments, with the tool's name in it.

What the tools share is written once, outside the choice between them. llguidance follows only 2,000 ways at a time.
"""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from unspool.formats import Channels, Format, HeaderJson, JsonObject
from unspool.formats.call_ids import ID_HOLE
from unspool.grammars.forms import Form
from unspool.grammars.literals import COLON, COMMA
from unspool.grammars.markers import BLANK, GAP, NAME, WORD, Speller
from unspool.grammars.nodes import (
    DIGIT,
    EMPTY,
    NEVER,
    Lexeme,
    Node,
    Regular,
    Text,
    choice,
    items_of,
    optional,
    repeat,
    rule,
    sequence,
)
from unspool.parsing.scanner import MAX_NAME_LENGTH

INDEX = Lexeme(repeat(DIGIT, 1, 6))
# These stand in a frame for what differs between tools.
_NAME, _QUOTED_NAME, _ARGUMENTS = Text("{name}"), Text('"{name}"'), Text("{arguments}")
_NAME_IN_JSON = re.compile(r'[^{]*\{(?!name\}).*"\{name\}"[^{]*', re.DOTALL)
_UNFINISHED = re.compile(r"(<[^>]*|\w)\Z")
_CONTENT_TYPES = choice("json", "code")


def can_name(form: Form, name: str) -> bool:
    """Whether a form can write a tool's name."""
    if len(name) > MAX_NAME_LENGTH:
        return False
    is_in_json = isinstance(form.arguments, HeaderJson) and _NAME_IN_JSON.fullmatch(form.head)
    is_object = isinstance(form.arguments, JsonObject) and "{name}" not in form.head
    return bool(is_in_json or is_object or NAME.fullmatch(name))


def gap_after(pattern: str) -> Node:
    """Whitespace, unless the pattern stops in the middle of a word or a tag."""
    return EMPTY if not pattern or _UNFINISHED.search(pattern) else GAP


class Frames:
    """Writes one model's frames. With `arguments_first`, a JSON object may also name its tool after the arguments."""

    def __init__(self, format: Format, speller: Speller, arguments_first: bool) -> None:
        self._channels = format.channels
        self._speller = speller
        self._arguments_first = arguments_first
        self._id: Node = WORD
        if "{name}" in format.call_id:
            pattern = ID_HOLE.sub(lambda hole: "{id}" if hole[2] else hole[0], format.call_id)
            self._id = speller.marker(pattern, name=_NAME, index=INDEX)

    def call(self, form: Form, arguments: dict[str, Node]) -> Node:
        """A call in this form of any of the tools, given the arguments of each by its name."""
        frames: Iterator[Node]
        if form.any_header and self._channels:
            frames = self._headers(self._channels)
        elif isinstance(form.arguments, JsonObject):
            frames = self._objects(form, form.arguments)
        else:
            frames = iter([sequence(self._marker(form, form.head), _ARGUMENTS, self._marker(form, form.tail))])
        calls = choice(*(_filled(frame, arguments) for frame in frames))
        return sequence(calls, gap_after(form.tail) if form.tail else GAP)

    def _marker(self, form: Form, pattern: str) -> Node:
        word = _NAME if form.is_written else WORD
        return self._speller.marker(pattern, name=_NAME, quoted_name=_QUOTED_NAME, index=INDEX, id=self._id, _=word)

    def _objects(self, form: Form, keys: JsonObject) -> Iterator[Node]:
        """The frames of a call that is one JSON object, which may also have an id and a type."""
        head = sequence(self._marker(form, form.head.rstrip()), gap_after(form.head))
        tail = sequence(GAP if form.tail else EMPTY, self._marker(form, form.tail.lstrip()))
        if not keys.name_key:
            yield sequence(head, "{", _QUOTED_NAME, COLON, _ARGUMENTS, "}", tail)
            return
        call_id = sequence(_quoted(keys.id_key), COLON, '"', WORD, '"') if keys.id_key else NEVER
        extra = rule("extra", choice(call_id, sequence('"type"', COLON, '"function"')))
        before, after = repeat(sequence(extra, COMMA), 0, 2), repeat(sequence(COMMA, extra), 0, 2)
        name = (sequence(_quoted(keys.name_key), COLON), _QUOTED_NAME)
        arguments = (sequence(choice(*map(_quoted, keys.arguments_keys)), COLON), _ARGUMENTS)
        orders = [(name, arguments), (arguments, name)] if self._arguments_first else [(name, arguments)]
        for (first_key, first_value), second in orders:
            start = Regular("start", sequence("{", before, first_key))
            yield sequence(head, start, first_value, after, COMMA, *second, after, "}", tail)

    def _headers(self, channels: Channels) -> Iterator[Node]:
        """The frames of a message to a tool. Its channel, its recipient and the type of its body come in any order."""
        marker = self._speller.marker
        channel: Node = NEVER
        if channels.channel:
            names = [name for name in (channels.calls, *channels.reasoning) if name]
            channel = choice(*(marker(channels.channel + name) for name in names))
        constraint: Node = NEVER
        if channels.constraint:
            constraint = rule("constraint", sequence(BLANK, marker(channels.constraint), BLANK, _CONTENT_TYPES))
        bare_type = sequence(" ", _CONTENT_TYPES)
        types = rule(
            "types", choice(sequence(optional(bare_type), optional(constraint)), sequence(constraint, bare_type))
        )
        recipient = sequence(marker(channels.recipient + channels.namespace), _NAME)
        body = sequence(marker(channels.body), _ARGUMENTS)

        yield sequence(channel, optional(constraint), " ", recipient, types, body)
        then_channel = choice(
            sequence(optional(constraint), BLANK, channel, types),
            sequence(bare_type, BLANK, channel, optional(constraint)),
        )
        yield sequence(optional(" "), recipient, choice(types, then_channel), body)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _filled(frame: Node, arguments: dict[str, Node]) -> Node:
    """A frame with the name and the arguments of each tool in it."""
    if frame is NEVER:
        return NEVER
    items = items_of(frame)
    holes = (_NAME, _QUOTED_NAME, _ARGUMENTS)
    places = [index for index, item in enumerate(items) if item in holes]
    start, end = places[0], places[-1] + 1
    varying: list[Node] = []
    for is_hole, group in groupby(items[start:end], lambda item: item in holes):
        part = sequence(*group)
        varying += items_of(part) if is_hole else [rule("frame", part)]

    tools = []
    for name, node in arguments.items():
        values: dict[Node, Node | str] = {_NAME: name, _QUOTED_NAME: _quoted(name), _ARGUMENTS: node}
        tools.append(sequence(*(values.get(item, item) for item in varying)))
    return sequence(*items[:start], choice(*tools), *items[end:])
