"""JSON that is written back as it was read: no number is rounded, and no string is refused."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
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


def unescaped(raw: msgspec.Raw) -> msgspec.Raw:
    """The value with characters in place of their escapes. Half of a surrogate pair raises a `ValueError`."""
    text = bytes(raw)
    if 0x5C not in text or b"\\u" not in text:  # a backslash is quicker to look for
        return raw
    return msgspec.Raw(_dumps(loads(text.decode())).encode())


def spliced(raw: dict[str, msgspec.Raw], added: dict[str, Any]) -> bytes:
    """An object with the `raw` members as they are, and the `added` ones, which hold no float, in place of any such."""
    for key in added:
        raw.pop(key, None)
    line = _layout(tuple(raw)) % (*raw.values(), msgspec.json.format(msgspec.json.encode(added), indent=0)[1:])
    if 0x0A in line:  # a line break; a number is quicker to look for than `bytes`
        line = msgspec.json.format(line, indent=0)
    # In UTF-8, each unsafe character starts with one of these.
    if 0x7F in line or 0xC2 in line or 0xE2 in line:
        return printable(line.decode()).encode()
    return line


@lru_cache(maxsize=64)
def _layout(keys: tuple[str, ...]) -> bytes:
    """A pattern for `%`, with a place for the value of each key, and one for the rest of the object."""
    members = [msgspec.json.encode(key).replace(b"%", b"%%") + b": %b, " for key in keys]
    return b"{" + b"".join(members) + b"%b"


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
