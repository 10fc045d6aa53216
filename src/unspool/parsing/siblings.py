"""The bodies of other formats, which models that were trained on several put between their own markers."""

import re
from dataclasses import replace

from unspool.formats import CallSyntax
from unspool.formats.arguments import HeaderJson, JsonObject, Pythonic, Tagged
from unspool.parsing.markers import Marker

# Arguments, head and tail.
_NAMED_BY_TAG = [
    (Tagged("<parameter={key}>", "</parameter>", padding="\n"), "<function={name}>", "</function>"),
    (Tagged('<parameter name="{key}">', "</parameter>"), '<invoke name="{name}">', "</invoke>"),
]
_KEYS_AND_VALUES = Tagged("<arg_key>{key}</arg_key> <arg_value>", "</arg_value>")


def siblings(own: CallSyntax) -> list[CallSyntax]:
    """List what else may stand between a syntax's outermost tags; nothing if it has none."""
    lead = Marker(own.open or own.head).lead
    if lead is None or not lead.is_tag:
        return []
    if own.open:
        outer = CallSyntax(JsonObject(), open=own.open.rstrip("["), separator=",", close=own.close.removeprefix("]"))
    else:
        outer = CallSyntax(JsonObject(), open=lead.text, separator=",", close=own.tail)
    json_objects = outer
    if isinstance(own.arguments, JsonObject):
        json_objects = replace(outer, arguments=own.arguments)
    python_calls = replace(outer, arguments=Pythonic(), head="{name}")

    found = [json_objects]
    for arguments, head, tail in _NAMED_BY_TAG:
        found.append(replace(outer, arguments=arguments, head=head, tail=tail))
    # A head such as `<|call>call:{name}` turns up with other arguments, and without its word.
    head = own.head.removeprefix(lead.text)
    if not own.open and re.match(r"\w+\W+\{name\}", head):
        found.append(replace(outer, arguments=Pythonic(), head=head))
        found.append(replace(outer, arguments=own.arguments, head=re.sub(r"^\w+", "", head)))
        found.append(replace(outer, arguments=own.arguments, head="{name}"))
    found += [replace(outer, arguments=HeaderJson(), head="{name}"), python_calls]
    if outer.close.strip():
        found.append(replace(outer, arguments=_KEYS_AND_VALUES, head="{name}"))
    for syntax in (json_objects, python_calls):
        found.append(replace(syntax, open=syntax.open + " [", close="] " + syntax.close))
    return found
