"""JSON and Python's notation, as the standard library has them, but never in one long call that holds the GIL."""

import json
from collections.abc import Callable
from typing import Any, Final

import msgspec
from mypy_extensions import mypyc_attr

from unspool.interrupts import pause
from unspool.pacing import advance
from unspool.prompts.values import measure, plain

# What the C code gets through in a few milliseconds, even if it is all numbers.
_SHORT_SIZE: Final = 2**16
_FEW_PARTS: Final = 2**12

_decode: Final = msgspec.json.Decoder().decode
_compact: Final = msgspec.json.Encoder().encode


@mypyc_attr(native_class=False)
class Verbatim(str):
    """Text that a template's `tojson` leaves as it is."""


def from_json(text: str) -> Any:
    """As `json.loads`, which also takes NaN and half of a surrogate pair."""
    if len(text) <= _SHORT_SIZE:
        advance(len(text) // 16)
        try:
            return _decode(plain(text))
        except ValueError:
            return json.loads(text)
    return json.loads(
        text, parse_int=_pausing(int), parse_float=_pausing(float), object_hook=_pausing(lambda members: members)
    )


def to_json(value: object, measured: tuple[int, int, bool] | None = None, **options: Any) -> str:
    """Write JSON. `measured` is what `measure` gave for the value, if that is known.

    `options` are those of `json.dumps`, except that text is not escaped to ASCII by default.
    """
    size, count, is_simple = measured or measure(value, _SHORT_SIZE, _FEW_PARTS)
    is_short = size <= _SHORT_SIZE and count <= _FEW_PARTS
    if is_short and is_simple and not options:
        try:
            return msgspec.json.format(_compact(value), indent=0).decode()
        except UnicodeEncodeError:  # half of a surrogate pair
            pass
    encoder = json.JSONEncoder(**{"ensure_ascii": False, **options})
    return encoder.encode(value) if is_short else "".join(map(_pausing(str), encoder.iterencode(value)))


def to_python(value: Any) -> str:
    """As `repr`, of a value that does not hold itself."""
    pause()
    if type(value) is list:
        return f"[{', '.join([to_python(item) for item in value])}]"
    if type(value) is dict:
        return "{" + ", ".join([f"{key!r}: {to_python(item)}" for key, item in value.items()]) + "}"
    return repr(value)


def _pausing(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def converted(value: Any) -> Any:
        pause()
        return convert(value)

    return converted
