"""JSON that is written back as it was read: no number is rounded, and no string is refused."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

# Legal in JSON as they are, but terminals obey them, `splitlines` breaks at them, or UTF-8 has no bytes for them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class _Digits:
    """A number that a float would not write the same way."""

    text: str


def _float(text: str) -> float | _Digits:
    number = float(text)
    return number if repr(number) == text else _Digits(text)


loads = json.JSONDecoder(parse_float=_float).decode
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def loads_plainly(text: str) -> Any:
    """`loads` with ordinary floats, at twice the speed."""
    try:
        return msgspec.json.decode(text)
    except ValueError:  # it refuses the NaN and the half surrogates that Python programs write
        return json.loads(text)


def dumps(value: Any) -> str:
    return printable(_dumps(value))


def dumps_plainly(value: Any) -> str:
    """`dumps`, three times as fast, for a value whose floats are all in `msgspec.Raw` and whose text is whole."""
    return printable(msgspec.json.format(msgspec.json.encode(value), indent=0).decode())


def printable(text: str) -> str:
    """JSON text with escapes for the characters that are unsafe."""
    if text.isascii() and "\x7f" not in text:
        return text
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _dumps(value: Any) -> str:
    if isinstance(value, _Digits):
        return value.text
    try:
        return _encode(value)
    except TypeError:  # somewhere inside are digits, or one of Parquet's types, such as a date
        if not isinstance(value, list | dict):
            return _encode(str(value))
        if isinstance(value, list):
            return "[" + ", ".join(map(_dumps, value)) + "]"
        return "{" + ", ".join(f"{_encode(key)}: {_dumps(item)}" for key, item in value.items()) + "}"
