"""The bodies of other formats, which models that were trained on several put between their own markers."""

import re
from dataclasses import replace

from unspool.formats import CallSyntax
from unspool.formats.arguments import HeaderJson, JsonObject, Pythonic, Tagged
from unspool.parsing.markers import Marker

_NAMED_BY_TAG = [
    (Tagged("<parameter={key}>", "</parameter>", padding="\n"), "<function={name}>", "</function>"),
    (Tagged('<parameter name="{key}">', "</parameter>"), '<invoke name="{name}">', "</invoke>"),
]
_KEYS_AND_VALUES = Tagged("<arg_key>{key}</arg_key> <arg_value>", "</arg_value>")


def siblings(own: CallSyntax) -> list[CallSyntax]:
    """What else may stand between a syntax's outermost tags; nothing if it has none."""
    lead = Marker(own.open or own.head).lead
    if lead is None or not lead.is_tag:
        return []
    if own.open:
        outer = CallSyntax(JsonObject(), open=own.open.rstrip("["), separator=",", close=own.close.removeprefix("]"))
    else:
        outer = CallSyntax(JsonObject(), open=lead.text, separator=",", close=own.tail)
    objects = replace(outer, arguments=own.arguments) if isinstance(own.arguments, JsonObject) else outer
    found = [objects, *[replace(outer, arguments=tags, head=head, tail=tail) for tags, head, tail in _NAMED_BY_TAG]]
    # A head such as `<|call>call:{name}` turns up with other arguments, and without its word.
    head = own.head.removeprefix(lead.text)
    if not own.open and re.match(r"\w+\W+\{name\}", head):
        found += [replace(outer, arguments=Pythonic(), head=head)]
        found += [replace(outer, arguments=own.arguments, head=each) for each in (re.sub(r"^\w+", "", head), "{name}")]
    found += [replace(outer, arguments=body, head="{name}") for body in (HeaderJson(), Pythonic())]
    if outer.close.strip():
        found.append(replace(outer, arguments=_KEYS_AND_VALUES, head="{name}"))
    lists = [objects, replace(outer, arguments=Pythonic(), head="{name}")]
    return found + [replace(each, open=each.open + " [", close="] " + each.close) for each in lists]
