"""From a request's bytes to its fields: the limits on JSON, and the fields that no reader takes.

No stream moves while JSON is decoded, and how long that takes goes by its values and keys, not by its bytes. So in a
large body those are counted first, with byte operations that are quick on any input.
"""

import codecs
import gc
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from typing import Any, Final

import msgspec
import regex
from cachetools import LRUCache

from unspool.chat.shared import Shared
from unspool.errors import RequestError
from unspool.server.limits import Limits
from unspool.server.log import logger

# A body up to this size is decoded in a few milliseconds, whatever it holds.
SMALL_BYTES: Final = 2**18
# All later code can follow this many levels.
_MOST_LEVELS: Final = 200
# This many token ids cost about what one value of another kind does.
_IDS_PER_VALUE: Final = 6
# Reading and writing an integer take time by the square of its length. No float has more digits than this.
_MOST_DIGITS: Final = 309
_MOST_UNKNOWN_FIELDS: Final = 256
# Of JSON. A list or an object in it counts as so many more bytes, since each full collection goes through them all.
_REMEMBERED_TOOL_BYTES: Final = 2**22
_CONTAINER_BYTES: Final = 128
# In a shorter or a longer body, the tools are not worth a second pass.
_SHORTEST_SHARING: Final = 2**11
_LONGEST_SHARING: Final = 2**21
# These do not bear on the output, or are hints that a server is free not to take.
_HINTS: Final = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)

_split_fields: Final = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_value: Final = msgspec.json.Decoder().decode

_DIGITS_AS_ZEROS: Final = bytes.maketrans(b"123456789", b"0" * 9)
# The escape of half a surrogate pair. An escaped backslash and a whole pair are passed over.
_LONE_SURROGATE: Final = regex.compile(
    rb"(?:\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)(*SKIP)(*FAIL)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)


class BodyReader:
    """Decodes bodies. It remembers recent lists of tools and the unknown fields that it has logged, up to bounds."""

    def __init__(self, limits: Limits) -> None:
        self._most_values = max(limits.body_bytes // 32, SMALL_BYTES)
        self._logged: set[str] = set()
        self._tools: LRUCache[bytes, tuple[Shared[Any], int]] = LRUCache(_REMEMBERED_TOOL_BYTES, itemgetter(1))
        self._lock = threading.Lock()

    def decode(self, body: bytes, *, takes_ids: bool = False) -> dict[str, Any]:
        """The JSON object in a body. With `takes_ids`, it may have more numbers."""
        self.check_size(body, takes_ids=takes_ids)
        if _SHORTEST_SHARING < len(body) <= _LONGEST_SHARING and not takes_ids:
            with suppress(ValueError, RecursionError):  # the way below mends the fault, or names it
                return self._decode_sharing_tools(body)
        try:
            fields = _decode(body.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
        except RecursionError:
            raise _too_deep() from None
        if not isinstance(fields, dict):
            raise RequestError("The body must be a JSON object.")
        if _is_too_deep(fields):
            raise _too_deep()
        return fields

    def check_size(self, body: bytes, *, takes_ids: bool = False) -> None:
        """Refuse JSON that has too many values or digits."""
        if len(body) <= SMALL_BYTES:
            return
        # Text may look like either, so a body is refused only for what is outside its strings.
        if not self._has_too_many(body, takes_ids) and not _has_long_number(body):
            return
        unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
        if unescaped.count(b'"') > 2 * self._most_values:
            raise self._too_many()
        outside = b"".join(unescaped.split(b'"')[::2])
        if self._has_too_many(outside, takes_ids):
            raise self._too_many()
        if _has_long_number(outside):
            raise RequestError(f"In a body of over 256 KiB, a number can have at most {_MOST_DIGITS} digits.")

    def check_fields(self, fields: Mapping[str, object], known: Collection[str], refused: Mapping[str, str]) -> None:
        """Refuse a field that cannot be honoured, with its remedy. Log those that nobody here knows."""
        for name, remedy in refused.items():
            if fields.get(name):
                raise RequestError(f"This server does not support {name}. {remedy}", name)
        for name in islice(fields, _MOST_UNKNOWN_FIELDS):
            if name not in known and name not in _HINTS and name not in refused:
                self._log(name[:64])

    def _decode_sharing_tools(self, body: bytes) -> dict[str, Any]:
        """Decode field by field, and tools only if their very bytes have not come lately."""
        parts = _split_fields(body)
        fields = {name: None if name == "tools" else _decode_value(part) for name, part in parts.items()}
        if _is_too_deep(fields):
            raise _too_deep()
        if "tools" in parts:
            fields["tools"] = self._shared_tools(bytes(parts["tools"]))
        return fields

    def _shared_tools(self, written: bytes) -> object:
        with self._lock:
            known = self._tools.get(written)
        if known:
            return known[0]
        tools = _decode_value(written)
        if _is_too_deep([tools]):
            raise _too_deep()
        size = max(len(written) + _CONTAINER_BYTES * (written.count(b"[") + written.count(b"{")), _SHORTEST_SHARING)
        if isinstance(tools, list) and size <= _REMEMBERED_TOOL_BYTES // 4:
            tools = Shared(tools)
            with self._lock:
                self._tools[written] = tools, size
        return tools

    def _log(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < _MOST_UNKNOWN_FIELDS:
            self._logged.add(name)
            logger.warning("The unknown field %a is ignored, now and in later requests.", name)

    def _has_too_many(self, text: bytes, takes_ids: bool) -> bool:
        commas = text.count(b",") // (_IDS_PER_VALUE if takes_ids else 1)
        return commas + text.count(b"[") + text.count(b"{") + text.count(b":") > self._most_values

    def _too_many(self) -> RequestError:
        return RequestError(f"The request is over this server's limit of {self._most_values} JSON values and keys.")


def _decode(body: bytes) -> object:
    try:
        return _decode_value(body)
    except msgspec.DecodeError:
        # Clients cut text inside an emoji, and then send it with every later turn (rule 26).
        mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", body, concurrent=True)
        if not count:
            raise
    return _decode_value(mended)


def _is_too_deep(value: object) -> bool:
    """Go down level by level. The collector lists what lists and dicts hold, many times as fast as a loop would."""
    level = [value]
    for _ in range(_MOST_LEVELS + 1):
        level = gc.get_referents(*level)
        if not level:
            return False
    return True


def _has_long_number(text: bytes) -> bool:
    return b"0" * (_MOST_DIGITS + 1) in text.translate(_DIGITS_AS_ZEROS)


def _too_deep() -> RequestError:
    return RequestError(f"The body's JSON can have at most {_MOST_LEVELS} levels of nesting.")
