"""Writing in a format: examples for people, and the start of a call for a prompt that must lead to one."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from unspool.errors import FormatError
from unspool.formats.arguments import Arguments, Brace, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged
from unspool.formats.call_ids import CallIds
from unspool.formats.format import Format
from unspool.formats.patterns import fill
from unspool.formats.syntax import CallSyntax, Channels, Spelling

Call = tuple[str, Mapping[str, Any]]

_HOLE = re.compile(r"\{(name|id|index|_)\}")
_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object", type(None): "null"}


def write_turn(format: Format, reasoning: str = "", content: str = "", calls: Sequence[Call] = ()) -> str:
    """Write a turn as the model would, without its end token."""
    written = write_calls(spelling(format), format.call_id, calls) if calls else ""
    if channels := format.channels:
        texts = [("".join(channels.reasoning[:1]), reasoning), (channels.content, content)]
        messages = [text_header(channels, name) + text for name, text in texts if text]
        return (channels.ends[0] + channels.start).join(filter(None, [*messages, written]))
    text = ""
    if reasoning and format.reasoning:
        text += fill(format.reasoning.open) + reasoning + fill(format.reasoning.close)
    if content:
        opener = format.content_open[0] if format.content_open else ""
        closer = format.content_close
        if not closer and opener and format.noise:
            closer = format.noise[0]
        text += opener + content + closer
    return text + written


def call_opener(format: Format, name: str | None = None, index: int = 0) -> str:
    """Write the text that starts a call, up to the tool's name or, given one, up to the arguments."""
    form = spelling(format)
    opener = _fill(form, form.open + form.head, format.call_id, name or "\0", index)
    if name is None:
        return re.split(r"\0|\\u0000", opener)[0]
    # A space belongs to the next token, which the model should choose.
    return opener.rstrip(" ") + ("(" if isinstance(form.arguments, Pythonic) else "")


def write_calls(form: Spelling, call_id: str, calls: Sequence[Call]) -> str:
    """Write a section of calls, whose ids have the form `call_id`."""
    written = []
    for index, (name, arguments) in enumerate(calls):
        # They are filled together, so that both get the same id.
        head, _, tail = _fill(form, f"{form.head}\x01{form.tail}", call_id, name, index).partition("\x01")
        written.append(head + _arguments(form.arguments, arguments) + tail)
    first_name, last_name = calls[0][0], calls[-1][0]
    opener = _fill(form, form.open, call_id, first_name, index=0)
    closer = fill(form.close, name=last_name)
    return opener + form.separator.join(written) + closer


def spelling(format: Format) -> Spelling:
    """How the format writes calls: as it says, or else with its markers as they stand."""
    channels = format.channels
    if channels and channels.written:
        return channels.written
    if channels and channels.namespace:
        channel = channels.channel + channels.calls if channels.calls else ""
        constraint = f" {channels.constraint}json" if channels.constraint else ""
        head = f"{channel} {channels.recipient}{channels.namespace}{{name}}{constraint}{channels.body}"
        return Spelling(HeaderJson(), head, separator=channels.ends[-1] + channels.start)
    syntax = usual_syntax(format)
    if syntax.written:
        return syntax.written
    arguments, head, tail = syntax.arguments, syntax.head, syntax.tail
    if not format.call_id.startswith("{random"):  # the model cannot write such an id, and counts instead
        head, tail = head.replace("{id}", "{index}"), tail.replace("{id}", "{index}")
    if isinstance(arguments, JsonObject):
        if arguments.name_key:
            head += f'{{"{arguments.name_key}": "{{name}}", "{arguments.arguments_keys[0]}": '
        else:
            head += '{"{name}": '
        arguments, tail = HeaderJson(), "}" + tail
    if not channels:
        return Spelling(arguments, head, tail, syntax.open, syntax.separator, syntax.close)
    head = _header(channels, "{name}", addressed=True) + syntax.open + head
    return Spelling(arguments, head, tail + syntax.close, separator=channels.ends[-1] + channels.start)


def usual_syntax(format: Format) -> CallSyntax:
    """Choose the syntax that calls are written in.

    That is the one with a written form, or else the first that is not a special case of a later one's head.
    """
    if not format.calls:
        raise FormatError("This format has no calls. Name one, as in get_format(calls='hermes').")
    for syntax in format.calls:
        if syntax.written:
            return syntax
    first = format.calls[0]
    tagged = [syntax for syntax in format.calls if isinstance(syntax.arguments, Tagged)]
    if isinstance(first.arguments, HeaderJson) and tagged and first.head.startswith(tagged[0].head):
        return tagged[0]
    return first


def text_header(channels: Channels, name: str) -> str:
    """What starts a message of reasoning or content."""
    return _header(channels, name, addressed=not channels.channel)


def _fill(form: Spelling, pattern: str, call_id: str, name: str, index: int) -> str:
    """Fill the holes of a call's head or tail."""
    values = {"id": CallIds(call_id, index, None).next(name, ""), "index": str(form.first_index + index)}
    if isinstance(form.arguments, HeaderJson) and '"{name}"' in pattern:
        name = _json(name)[1:-1]
    return _HOLE.sub(lambda hole: values.get(hole[1], name), pattern)


def _header(channels: Channels, name: str, addressed: bool) -> str:
    if addressed:
        return f" {channels.recipient}{name}{channels.body}"
    return channels.channel + name + channels.body


def _arguments(syntax: Arguments, arguments: Mapping[str, Any]) -> str:
    match syntax:
        case HeaderJson():
            return _json(arguments)
        case Pythonic():
            return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
        case Brace():
            return _brace(syntax, arguments, syntax.quotes_all)
        case Tagged():
            return syntax.separator.join(_tagged(syntax, key, value) for key, value in arguments.items())
        case NestedXml():
            return _elements(syntax, arguments)
    return ""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _raw(value: object) -> str:
    """Write a value as raw text: a string as it is, and all else as JSON."""
    return value if isinstance(value, str) else _json(value)


def _tagged(syntax: Tagged, key: str, value: object) -> str:
    """Write one argument between its tags."""
    text = _json(value) if syntax.quoted_strings else _raw(value)
    if syntax.cdata and isinstance(value, str) and any(char in value for char in "<&\n"):
        text = "<![CDATA[" + text.replace("]]>", "]]]]><![CDATA[>") + "]]>"
    if syntax.escaped_keys:
        key = key.replace("&", "&amp;").replace('"', "&quot;")
    if isinstance(value, str):
        type_name = syntax.string_type
    elif syntax.string_type == "true":
        type_name = "false"
    else:
        type_name = _TYPE_NAMES.get(type(value), "object")
    opener = fill(syntax.open, key=key, type=type_name)
    return opener.rstrip() + syntax.padding + text + syntax.padding + fill(syntax.close, key=key).lstrip()


def _brace(syntax: Brace, value: object, quote_members: bool = False) -> str:
    if isinstance(value, Mapping):
        members = (f"{key}:{_brace(syntax, _raw(item) if quote_members else item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_brace(syntax, item) for item in value) + "]"
    if isinstance(value, str):
        return syntax.quote + value + syntax.quote
    return _json(value)


def _elements(syntax: NestedXml, value: object) -> str:
    """Write the text or the elements inside a tag."""
    if not isinstance(value, Mapping | list):
        return _raw(value)
    members = value.items() if isinstance(value, Mapping) else [(syntax.item, item) for item in value]
    return "".join(
        fill(syntax.open, key=key) + _elements(syntax, item) + fill(syntax.close, key=key) for key, item in members
    )
