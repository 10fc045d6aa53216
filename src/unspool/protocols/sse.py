"""JSON as the bytes of server-sent events."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Final

import msgspec

from unspool.parsing.characters import escape

# Most frames carry one token, and a few thousand tokens make up nearly all text. All streams share this.
_token_texts: Final[dict[str, bytes]] = {}
_LONGEST_TOKEN: Final = 16
_MOST_TOKENS: Final = 1 << 16
_SLICE: Final = 256
_to_json: Final = msgspec.json.Encoder(enc_hook=dict).encode


def encode(text: str) -> bytes:
    """JSON text as UTF-8. Half a surrogate pair, which only text input can hold, becomes its JSON escape."""
    return text.encode("utf-8", "backslashreplace")


def escaped(text: str) -> bytes:
    """The text as it stands between the quotes of a JSON string."""
    data = _token_texts.get(text)
    if data is not None:
        return data
    data = encode(escape(text))
    if len(text) <= _LONGEST_TOKEN:
        if len(_token_texts) >= _MOST_TOKENS:
            _token_texts.clear()
        _token_texts[text] = data
    return data


def compact(value: Any) -> bytes:
    try:
        data: bytes = _to_json(value)
        return data
    except UnicodeEncodeError:
        return encode(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict))


def in_slices(items: list[Any], spell: Callable[[list[Any]], bytes]) -> Iterator[bytes]:
    """A long JSON list in pieces. `spell` gives the JSON of some items, with commas between."""
    yield b"["
    for start in range(0, len(items), _SLICE):
        yield (b"," if start else b"") + spell(items[start : start + _SLICE])
    yield b"]"


def members(fields: dict[str, Any]) -> bytes:
    """To go after another member of an object."""
    return b"," + compact(fields)[1:-1] if fields else b""


def event(kind: str, members: dict[str, Any]) -> bytes:
    """A frame that has its type both as the event's name and in its data."""
    return b"event: " + kind.encode() + b"\ndata: " + compact({"type": kind, **members}) + b"\n\n"
