"""A prompt's ids in the forms in which engines are sent them.

To go through a list of 20,000 ints takes longer than to render its prompt, and most of a prompt was sent before. So
each remembered piece keeps its ids as bytes, and as JSON once an engine has wanted that.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import overload

import msgspec

# Ids are converted in parts of this many, between which other threads can run.
_PART = 2**16


def pack(ids: Sequence[int]) -> bytes:
    """Four bytes for each id, in this machine's order."""
    parts = [ids[start : start + _PART] for start in range(0, len(ids), _PART)]
    return b"".join([struct.pack(f"{len(part)}i", *part) for part in parts])


def unpack(packed: bytes) -> list[int]:
    view = memoryview(packed).cast("i")
    ids = view[:_PART].tolist()
    for start in range(_PART, len(view), _PART):
        ids += view[start : start + _PART].tolist()
    return ids


class Piece:
    """The ids of a part of a prompt, and its `text` if it is to be remembered by that."""

    __slots__ = ("_json", "packed", "text")

    # What an id may come to take: four bytes, and six digits with their comma.
    BYTES_PER_ID = 11

    def __init__(self, packed: bytes, text: str = "") -> None:
        self.packed = packed
        self.text = text
        self._json = b""

    def __len__(self) -> int:
        return len(self.packed) // 4

    def json(self) -> bytes:
        """The ids with commas between them."""
        if not self._json:
            self._json = msgspec.json.encode(unpack(self.packed))[1:-1]
        return self._json


class PackedIds(Sequence[int]):
    """The ids of some pieces, which it shares with the cache and with other requests. All are below `limit`.

    Each lookup joins the pieces anew, so take a slice or a list rather than many single ids.
    """

    __slots__ = ("_length", "limit", "pieces")

    ndim = 1  # as an array has it: a stream then reads only the end

    def __init__(self, pieces: list[Piece], limit: int) -> None:
        self.pieces = pieces
        self.limit = limit
        self._length = sum([len(piece.packed) for piece in pieces]) // 4

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        ids = memoryview(self._bytes_for(index)).cast("i")
        return ids[index].tolist() if isinstance(index, slice) else ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def tolist(self) -> list[int]:
        return self[:]

    def tobytes(self) -> bytes:
        return b"".join([piece.packed for piece in self.pieces])

    def _bytes_for(self, index: int | slice) -> bytes:
        """All the ids or, since a stream asks only for the last few, those of the last two pieces."""
        if isinstance(index, slice) and index.stop is None and index.step is None and (index.start or 0) < 0:
            end = b"".join([piece.packed for piece in self.pieces[-2:]])
            if len(end) >= -4 * index.start:
                return end
        return self.tobytes()

    def json(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % b",".join([piece.json() for piece in self.pieces if piece.packed]))
