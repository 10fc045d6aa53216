"""Arguments that a model has wrapped in one more object: `{"arguments": {"city": "Oban"}}`."""

import json
import re
from typing import Final

from unspool.parsing.schema import Schema

_KEYS: Final = ["arguments", "parameters"]
# With `int` for a constant, `NaN` is refused.
_decode: Final = json.JSONDecoder(parse_int=str, parse_constant=int).decode
_START: Final = re.compile(r'\{\s*"(arguments|parameters)"\s*:')


def may_be_wrapped(pieces: list[str], schema: Schema) -> bool | None:
    """Whether arguments that start with these pieces have a wrapper's key; None if it is too early to say."""
    text = "".join("".join(pieces).split())
    for key in _KEYS:
        opener = f'{{"{key}"'
        if opener.startswith(text[: len(opener)]) and schema.has_properties() and not schema.declares(key):
            # Endless whitespace must not make us join the pieces again and again.
            if len(text) >= len(opener) or len(pieces) > 2 * len(opener):
                return True
            return None
    return False


def wrapper_key(arguments: str) -> str:
    """The arguments' first key, if it is one that a wrapper has; or else ""."""
    start = arguments.find('"') + 1
    if arguments[start : start + 3] not in ("arg", "par"):  # cheaper than the pattern
        return ""
    found = _START.match(arguments)
    return "" if found is None else found[1]


def unwrap(arguments: str, key: str, schema: Schema) -> str:
    """Return the object inside, if the tool has no argument of the wrapper's name and has all those inside; or ""."""
    if not schema.has_properties() or schema.declares(key):
        return ""
    inner = arguments.partition(":")[2][:-1].strip()
    try:
        if inner.startswith('"'):
            inner = _decode(inner).strip()
        value = _decode(inner)
    except (ValueError, RecursionError):
        return ""
    if isinstance(value, dict) and all([schema.declares(name) for name in value]):
        return inner
    return ""
