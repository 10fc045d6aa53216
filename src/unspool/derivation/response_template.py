"""A `Format` from a checkpoint's `response_template`, the transformers convention, where one can express it."""

import re
from collections.abc import Mapping
from typing import Any

from unspool.errors import FormatError
from unspool.formats import Brace, CallSyntax, Format, HeaderJson, JsonObject, Pythonic, ReasoningSyntax, Tagged
from unspool.formats.arguments import Arguments
from unspool.prompts.conventions import REASONING_FIELDS
from unspool.signatures import Json

_VALUE = "\0"
_MAX_ALTERNATIVES = 16
_CLASS = r"(?:\[(?:\\.|[^\]\\])+\]|\\[wSd]|\.)"
_PART = re.compile(
    rf"""(?P<space>(?:\\s|\\n|\ |\n)[*+?]\??|\\s)
    | \(\?P<(?P<hole>\w+)>(?:{_CLASS}[*+]?\??)+\)
    | \(\?:(?P<choice>(?:\\.|[^()\\])*)\)(?P<optional>\?)?
    | (?P<word>(?:\\[wd]|\[(?:\\.|[^\]\\])+\])\+)
    | (?P<literal>\\n|\\[^\w]|[^\\.^$*+?()\[|])(?![*+?])""",
    re.VERBOSE,
)


def from_response_template(template: Json) -> Format:
    """The format that it describes.

    Raises `FormatError`, with the reason, for one that needs more than a format can say.
    """
    try:
        return _format(template)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = error if isinstance(error, FormatError) else f"it is not in the documented shape ({error!r})"
        raise FormatError(f"the response_template cannot be used: {reason}") from error


def _format(template: Json) -> Format:
    fields = dict(template["fields"])
    if template.get("version", 1) != 1 or not fields:
        raise FormatError("it is empty, or of an unknown version")
    thinking = next((fields.pop(name) for name in REASONING_FIELDS if name in fields), None)
    calls, content = fields.pop("tool_calls", None), fields.pop("content", {})
    if fields:
        raise FormatError(f"a message has no field {next(iter(fields))!r}")
    closers = tuple(_anchors(content, "close"))
    openers = tuple(_anchors(content, "open"))
    return Format(
        reasoning=ReasoningSyntax(_only(thinking, "open"), _only(thinking, "close")) if thinking else None,
        calls=tuple(_call(calls, opener) for opener in _anchors(calls, "open") or [""]) if calls else (),
        content_open=openers,
        # A field that is opened and closed may be followed by others.
        noise=closers if openers else (),
        end=() if openers else closers,
    )


def _anchors(field: Json, side: str) -> list[str]:
    """The patterns that open or close a field."""
    if f"{side}_pattern" in field:
        return [pattern.strip() for pattern in _patterns(field[f"{side}_pattern"]) if pattern.strip()]
    literals = field.get(side, [])
    return [literals] if isinstance(literals, str) else list(literals)


def _only(field: Json, side: str) -> str:
    """The one pattern that opens or closes a field."""
    anchors = _anchors(field, side)
    if len(anchors) != 1:
        raise FormatError(f"a field has {len(anchors)} ways to {side}, where a format has one")
    return anchors[0]


def _patterns(expression: str) -> list[str]:
    """The patterns that match what a regular expression does. Its named groups become holes."""
    done: list[str] = []
    found, position = [""], 0
    while position < len(expression):
        if expression[position] == "|":
            done += found
            found = [""]
            position += 1
            continue
        part = _PART.match(expression, position)
        if part is None or len(found) > _MAX_ALTERNATIVES:
            raise FormatError(f"no pattern matches what {expression!r} does")
        found = [start + option for start in found for option in _options(part)]
        position = part.end()
    return done + found


def _options(part: re.Match[str]) -> list[str]:
    """The patterns for one part of a regular expression."""
    if part["choice"] is not None:
        return _patterns(part["choice"]) + [""] * bool(part["optional"])
    if part["hole"] == "value":
        return [_VALUE]
    if part["hole"] in ("name", "id", "key", "type"):
        return [f"{{{part['hole']}}}"]
    if part["hole"] or part["word"]:
        return ["{_}"]
    if part["literal"]:
        return ["\n" if part["literal"] == r"\n" else part["literal"][-1]]
    return ["\n" if "n" in part[0] else " "]


def _call(field: Json, opener: str) -> CallSyntax:
    """The syntax of the calls that start with this opener."""
    closer = next(iter(_anchors(field, "close")), "")
    kind, options = field.get("content", "text"), field.get("content_args", {})
    if kind == "python-call-list":
        return CallSyntax(Pythonic(), "{name}", open=f"{opener} [", separator=", ", close=f"] {closer}")
    if kind == "xml-inline":
        return CallSyntax(_tagged(options), opener, closer)
    if kind != "json":
        raise FormatError(f"no reader reads arguments as {kind!r}")
    if "{name}" in opener:
        return CallSyntax(_braced(options), opener, closer)
    arguments = _json_object(field.get("transform"))
    if field.get("transform_each") or not field.get("repeats"):
        return CallSyntax(arguments, open=f"{opener} [", separator=", ", close=f"] {closer}")
    return CallSyntax(arguments, opener, closer)


def _braced(options: Json) -> Arguments:
    quotes = {quote for pair in options.get("string_delims", []) for quote in pair}
    if len(quotes) > 1 or bool(quotes) != bool(options.get("unquoted_keys")):
        raise FormatError("no reader reads this dialect of JSON")
    return Brace(quotes.pop()) if quotes else HeaderJson()


def _json_object(transform: Any) -> JsonObject:
    function = transform.get("function", transform) if isinstance(transform, Mapping) else None
    if not isinstance(function, Mapping):
        return JsonObject()
    name, arguments = (function[part].strip("{}").removeprefix("content.") for part in ("name", "arguments"))
    return JsonObject(name, (arguments,))


def _tagged(options: Json) -> Tagged:
    expression, string_type = options["tag_pattern"], ""
    if typed := options.get("value_parser_by"):
        expression = expression.replace(f"(?P<{typed['group']}>", "(?P<type>")
        string_type = next((word for word, how in typed["parsers"].items() if how.get("name") == "text"), "")
    opener, _, closer = _patterns(expression)[0].partition(_VALUE)
    padding = "\n" if opener != opener.rstrip() else ""
    return Tagged(opener.strip(), closer.strip(), padding=padding, string_type=string_type)
