"""A prompt's ids in the forms in which engines are sent them.

To go through a list of 20,000 ints takes longer than to render its prompt, and most of a prompt was sent before. So
each remembered piece keeps its ids as bytes, and as JSON once an engine has wanted that.
"""

import struct
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

import msgspec

if TYPE_CHECKING:
    _Array = array[int]
else:  # it takes no type argument before Python 3.12
    _Array = array

_PART = 2**16


class Piece:
    """The ids of a part of a prompt."""

    __slots__ = ("_json", "packed")

    # What an id may come to take: four bytes, and six digits with their comma.
    BYTES_PER_ID = 11

    def __init__(self, ids: Sequence[int]) -> None:
        # In parts, between which other threads can run.
        parts = [ids[start : start + _PART] for start in range(0, len(ids), _PART)] if len(ids) > _PART else [ids]
        self.packed = b"".join([struct.pack(f"{len(part)}i", *part) for part in parts])
        self._json = b""

    def __len__(self) -> int:
        return len(self.packed) // 4

    def json(self) -> bytes:
        """The ids with commas between them."""
        if not self._json:
            self._json = msgspec.json.encode(array("i", self.packed).tolist())[1:-1]
        return self._json


class PackedIds(_Array):
    """The ids of some pieces, as an array that is not to be changed. All are below `limit`."""

    __slots__ = ("limit", "pieces")

    limit: int
    pieces: list[Piece]

    def __new__(cls, pieces: list[Piece], limit: int) -> Self:
        ids = cast(Self, super().__new__(cls, "i", b"".join([piece.packed for piece in pieces])))
        ids.pieces, ids.limit = pieces, limit
        return ids

    def json(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % b",".join([piece.json() for piece in self.pieces if piece.packed]))
