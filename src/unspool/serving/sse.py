"""JSON as the bytes of server-sent events."""

import json
from typing import Any, Final

from unspool.parsing.characters import escape

# Most frames carry one token, and a few thousand tokens make up nearly all text. All streams share this.
_token_texts: Final[dict[str, bytes]] = {}
_LONGEST_TOKEN: Final = 16
_MOST_TOKENS: Final = 1 << 16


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
    return encode(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
