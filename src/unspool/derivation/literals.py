"""Whether a rendering holds a call's arguments at all, judged without our own parser.

Many templates leave strings unescaped or drop nulls. No format could read such a turn back, so it proves nothing.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from unspool.formats import HeaderJson, JsonObject, Pythonic
from unspool.formats.arguments import Arguments
from unspool.prompts.probes import Call

_DECODER = json.JSONDecoder()
_JSON_WORDS = {"true": True, "false": False, "null": None}


def holds_arguments(text: str, call: Call, reader: Arguments | None) -> bool:
    """Whether the text has the call's values, written so that a reader of this kind could get them back."""
    if isinstance(reader, JsonObject | HeaderJson):
        found = (each for value, _, _ in json_objects(text) for each in (value, *map(unquoted, value.values())))
        return not call.arguments or any(same(each, call.arguments) for each in found)
    if reader is None:  # nothing says that the template is at fault
        return True
    if isinstance(reader, Pythonic):
        return any(same(each, call.arguments) for each in _keywords(text, call.name))
    return all(any(form in text for form in _spellings(word)) for word in _strings(call.arguments))


def same(one: Any, other: Any) -> bool:
    """Equal as JSON, where `true` is not `1`."""
    return json.dumps(one, sort_keys=True, default=repr) == json.dumps(other, sort_keys=True, default=repr)


def json_objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each JSON object in the text, nested ones too, with its start and end."""
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError, RecursionError):
            value, end = _DECODER.raw_decode(text, brace.start())
            yield value, brace.start(), end


def unquoted(value: Any) -> Any:
    """The value, or what it encodes if it is JSON in a string."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


class _JsonWords(ast.NodeTransformer):
    """Reads `true`, `false` and `null` in Python source."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _keywords(text: str, name: str) -> Iterator[dict[str | None, Any]]:
    """The keyword arguments of each Python call of this name that the text can be cut to."""
    text = text[text.find("(", text.rfind(name)) :]
    for closer in re.finditer(r"\)", text):
        with suppress(SyntaxError, ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f{text[: closer.end()]}", mode="eval").body
            if isinstance(call, ast.Call):
                yield {word.arg: ast.literal_eval(_JsonWords().visit(word.value)) for word in call.keywords}


def _strings(value: Any) -> Iterator[str]:
    """Each key and string in a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _spellings(word: str) -> tuple[str, ...]:
    """The ways in which a template may write a string."""
    return word, json.dumps(word)[1:-1], json.dumps(word, ensure_ascii=False)[1:-1], repr(word)[1:-1]
