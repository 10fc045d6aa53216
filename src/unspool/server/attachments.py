"""Keeping images out of a request's JSON.

An agent sends all its screenshots with every turn. To decode them with the rest would hold up every stream, and each
later step would copy them. So an image's base64 stays where it is in the body, and the fields get a reference to it.
The limits on a body then hold for what is left.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

import msgspec
import regex

from unspool.chat.image_files import Base64
from unspool.chat.images import digest, tidied
from unspool.interrupts import pause
from unspool.pacing import ITEM, advance
from unspool.server.body import SMALL_BYTES
from unspool.server.errors import HttpError
from unspool.server.limits import Limits

Fields = dict[str, Any]

REFERENCE: Final = "sha256:"
# Where an image's base64 may start. Inside a string a quotation mark has a backslash before it, so this is no text.
_START: Final = regex.compile(
    rb'"(?:(?:image_)?url"\s{0,8}:\s{0,8}"(?i:data:[^",]{0,200}; ?base64),|data"\s{0,8}:\s{0,8}")(?=[^"]{1024})'
)
_IMAGE_TYPES: Final = ("image", "image_url", "input_image")
_LONGEST_START: Final = 2048
_WINDOW: Final = 2**20
# Stands for a string while the JSON is decoded. No client can guess it.
_HOLE: Final = f"Qz{os.urandom(8).hex()}"


class _Span(NamedTuple):
    start: int
    end: int


class Attachments:
    """One request's images. `base64` has each by its reference, and `size` is theirs in all.

    A small one stays in the JSON, as does one in any other form. `has_images` counts those too.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.base64: dict[str, Base64] = {}
        self.has_images = False
        self.size = 0

    def decode(self, body: bytes, decode: Callable[[bytes], Fields]) -> Fields:
        """The body's fields, by `decode`, with references for the images."""
        if len(body) <= min(SMALL_BYTES, self._limits.body_bytes):  # quicker to decode than to search
            fields = decode(body)
            if not _all_image_places(fields):
                return fields
        elif len(body) <= self._limits.body_bytes and b'"image' not in body:
            return decode(body)
        spans = list(self._long_strings(body))
        while True:
            fields = decode(self._with_holes(body, spans))
            places = _all_image_places(fields)
            holes = [(part, key) for part, key in places if isinstance(part.get(key), str) and _HOLE in part[key]]
            if len(holes) == len(spans):
                break
            # The others only looked like images, and are text.
            spans = sorted(spans[int(part[key].partition(_HOLE)[2])] for part, key in holes)
        for part, key in holes:
            head, _, number = part[key].partition(_HOLE)
            part[key] = head + self.add(_string_at(body, spans[int(number)]))
        self.has_images = bool(places)
        return fields

    def add(self, base64: Base64) -> str:
        """Keep an image, and give its reference."""
        pause()
        reference = REFERENCE + digest(base64).hex()
        self.restore(reference, base64)
        return reference

    def restore(self, reference: str, base64: Base64) -> None:
        """Keep an image whose reference is known."""
        self.base64.setdefault(reference, base64)
        self.size += len(base64)
        if self.size > self._limits.images_bytes:
            limit = self._limits.images_bytes
            raise HttpError(f"The request's images are over this server's limit of {limit} bytes.", status=413)

    def _long_strings(self, body: bytes) -> Iterator[_Span]:
        """Where the body has what may be an image's base64."""
        position = taken = 0
        while position < len(body):
            pause()
            self._check_text(position - taken)
            found = _START.search(body, position, position + _WINDOW + _LONGEST_START)
            if found is None:
                position += _WINDOW
                continue
            position = body.find(b'"', found.end())
            if position < 0:
                return
            if body[position - 1] != ord("\\"):
                taken += position - found.end()
                yield _Span(found.end(), position)

    def _with_holes(self, body: bytes, spans: list[_Span]) -> bytes:
        self._check_text(len(body) - sum(end - start for start, end in spans))
        pieces: list[bytes] = []
        position = 0
        for number, (start, end) in enumerate(spans):
            pieces += body[position:start], f"{_HOLE}{number}".encode()
            position = end
        return b"".join([*pieces, body[position:]])

    def _check_text(self, size: int) -> None:
        if size > self._limits.body_bytes:
            limit = f"this server's limit of {self._limits.body_bytes} bytes"
            raise HttpError(f"Apart from its images, the body is over {limit}.", status=413)


def may_have_images(start: bytes) -> bool:
    """Whether an image may have begun in this much of a body. Its base64 can come before its type."""
    return b'"image' in start or b'"data"' in start


def _all_image_places(fields: Fields) -> list[tuple[Fields, str]]:
    return image_places(fields.get("messages")) + image_places(fields.get("input"))


def image_places(items: object) -> list[tuple[Fields, str]]:
    """For each image in any protocol's messages, the object and the key at which its URL or base64 should be."""
    places: list[tuple[Fields, str]] = []
    _add_image_places(items, places)
    return places


def _add_image_places(items: object, places: list[tuple[Fields, str]]) -> None:
    if not isinstance(items, list):
        return
    for item in items:
        if not isinstance(item, dict):
            continue
        advance(ITEM)
        kind = item.get("type")
        if kind == "document" and isinstance(source := item.get("source"), dict):
            _add_image_places(source.get("content"), places)
        elif "role" in item or kind not in _IMAGE_TYPES:
            _add_image_places(item.get("content"), places)
            _add_image_places(item.get("output"), places)
        elif kind == "image" and isinstance(source := item.get("source"), dict):
            places.append((source, "data" if source.get("type") == "base64" else "url"))
        elif isinstance(item.get("image_url"), dict):
            places.append((item["image_url"], "url"))
        else:
            places.append((item, "image_url"))


def _string_at(body: bytes, span: _Span) -> Base64:
    """The string's bytes. Some JSON encoders escape each slash, and base64 may be in lines: one copy mends both."""
    view = memoryview(body)[span.start : span.end]
    if body.find(b"\\", *span) < 0:
        return view
    try:
        return tidied(view, lambda piece: msgspec.json.decode(b'"%b"' % piece, type=str).encode())
    except ValueError:
        return view  # which is then no valid base64
