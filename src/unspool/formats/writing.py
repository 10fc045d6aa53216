"""Writing in a format: examples for people, and the start of a call for a prompt that must lead to one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from unspool.errors import FormatError
from unspool.formats.arguments import Brace, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged
from unspool.formats.format import CallSyntax, Channels, Format
from unspool.formats.patterns import HOLE, fill

Call = tuple[str, Mapping[str, Any]]

_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object", type(None): "null"}


def write_turn(format: Format, reasoning: str = "", content: str = "", calls: Sequence[Call] = ()) -> str:
    """A turn as the model would write it, without its end token."""
    if format.channels:
        return _write_messages(format, format.channels, reasoning, content, calls)
    text = ""
    if reasoning and format.reasoning:
        text += fill(format.reasoning.open) + reasoning + fill(format.reasoning.close)
    if content:
        text += "".join(format.content_open[:1]) + content
        text += "".join(format.noise[:1]) if format.content_open else ""
    return text + (write_calls(usual_syntax(format), calls) if calls else "")


def call_opener(format: Format, name: str | None = None) -> str:
    """The text that starts a call, up to the tool's name or, given one, up to the arguments."""
    if format.channels and format.channels.namespace:
        header = _call_header(format.channels, name or "\0")
        return header.partition("\0")[0]
    syntax = usual_syntax(format)
    opener = syntax.open + syntax.head
    if format.channels:
        opener = _header(format.channels, "{name}", addressed=True) + opener
    if isinstance(keys := syntax.arguments, JsonObject):
        opener += f'{{"{keys.name_key}": "{{name}}", "{keys.arguments_keys[0]}":' if keys.name_key else '{"{name}":'
    if name is None:
        return HOLE.split(opener)[0]
    return fill(opener, name=name, id=_written_id(format.call_id, 0)) + ("(" if isinstance(keys, Pythonic) else "")


def usual_syntax(format: Format) -> CallSyntax:
    """The first syntax; but a JSON body in place of tagged arguments is an exception, listed first to be seen."""
    if not format.calls:
        raise FormatError("This format has no calls. Name one, as in get_format(calls='hermes').")
    first = format.calls[0]
    tagged = [syntax for syntax in format.calls if isinstance(syntax.arguments, Tagged)]
    is_exception = isinstance(first.arguments, HeaderJson) and tagged and first.head.startswith(tagged[0].head)
    return tagged[0] if is_exception else first


def write_calls(syntax: CallSyntax, calls: Sequence[Call]) -> str:
    written = []
    for index, (name, arguments) in enumerate(calls):
        holes = {"name": name, "id": str(index)}
        written.append(fill(syntax.head, **holes) + _arguments(syntax, name, arguments) + fill(syntax.tail, **holes))
    return fill(syntax.open, name=calls[0][0]) + syntax.separator.join(written) + fill(syntax.close, name=calls[-1][0])


def _written_id(form: str, index: int) -> str:
    if not form.startswith("{random:9}"):
        return str(index)
    from secrets import token_hex

    return token_hex(5)[:9]


def _write_messages(format: Format, channels: Channels, reasoning: str, content: str, calls: Sequence[Call]) -> str:
    by_recipient = not channels.channel
    messages = []
    if reasoning:
        messages.append((_header(channels, channels.reasoning[0], by_recipient) + reasoning, channels.ends[0]))
    if content:
        messages.append((_header(channels, channels.content, by_recipient) + content, channels.ends[0]))
    for name, arguments in calls:
        if channels.namespace:
            body = _call_header(channels, name) + _json(arguments)
        else:
            body = _header(channels, name, addressed=True) + write_calls(usual_syntax(format), [(name, arguments)])
        messages.append((body, channels.ends[-1]))
    return "".join(body + end + channels.start for body, end in messages[:-1]) + "".join(b for b, _ in messages[-1:])


def _header(channels: Channels, name: str, addressed: bool) -> str:
    return (f" {channels.recipient}" if addressed else channels.channel) + name + channels.body


def _call_header(channels: Channels, name: str) -> str:
    channel = channels.channel + channels.calls if channels.calls else ""
    constraint = f" {channels.constraint}json" if channels.constraint else ""
    return f"{channel} {channels.recipient}{channels.namespace}{name}{constraint}{channels.body}"


def _arguments(call: CallSyntax, name: str, arguments: Mapping[str, Any]) -> str:
    match syntax := call.arguments:
        case JsonObject(name_key=""):
            return _json({name: arguments})
        case JsonObject():
            return _json({syntax.name_key: name, syntax.arguments_keys[0]: arguments})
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
    return value if isinstance(value, str) else _json(value)


def _tagged(syntax: Tagged, key: str, value: object) -> str:
    text = _json(value) if syntax.quoted_strings else _raw(value)
    if syntax.cdata and isinstance(value, str) and any(char in value for char in "<&\n"):
        text = "<![CDATA[" + text.replace("]]>", "]]]]><![CDATA[>") + "]]>"
    if syntax.escaped_keys:
        key = key.replace("&", "&amp;").replace('"', "&quot;")
    other_type = "false" if syntax.string_type == "true" else _TYPE_NAMES.get(type(value), "object")
    opener = fill(syntax.open, key=key, type=syntax.string_type if isinstance(value, str) else other_type)
    return opener.rstrip() + syntax.padding + text + syntax.padding + fill(syntax.close, key=key).lstrip()


def _brace(syntax: Brace, value: object, quote_members: bool = False) -> str:
    if isinstance(value, Mapping):
        members = (f"{key}:{_brace(syntax, _raw(item) if quote_members else item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_brace(syntax, item) for item in value) + "]"
    return syntax.quote + value + syntax.quote if isinstance(value, str) else _json(value)


def _elements(syntax: NestedXml, value: object) -> str:
    if not isinstance(value, Mapping | list):
        return _raw(value)
    members = value.items() if isinstance(value, Mapping) else [(syntax.item, item) for item in value]
    return "".join(
        fill(syntax.open, key=key) + _elements(syntax, item) + fill(syntax.close, key=key) for key, item in members
    )
