"""A prompt's ids in the forms in which engines are sent them.

To go through a list of 20,000 ints takes longer than to render its prompt, and most of a prompt was sent before. So
each remembered piece keeps its ids as bytes, and as JSON once an engine has wanted that.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import overload

import msgspec

_PART = 2**16


class Piece:
    """The ids of a part of a prompt."""

    __slots__ = ("_json", "packed")

    # What an id may come to take: four bytes, and six digits with their comma.
    BYTES_PER_ID = 11

    def __init__(self, ids: Sequence[int]) -> None:
        # In parts, between which other threads can run.
        parts = [ids[start : start + _PART] for start in range(0, len(ids), _PART)]
        self.packed = b"".join([struct.pack(f"{len(part)}i", *part) for part in parts])
        self._json = b""

    def __len__(self) -> int:
        return len(self.packed) // 4

    def json(self) -> bytes:
        """The ids with commas between them."""
        if not self._json:
            self._json = msgspec.json.encode(memoryview(self.packed).cast("i").tolist())[1:-1]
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
        ids = memoryview(self.tobytes()).cast("i")
        return ids[index].tolist() if isinstance(index, slice) else ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def tolist(self) -> list[int]:
        return self[:]

    def tobytes(self) -> bytes:
        """Four bytes for each id, in this machine's order."""
        return b"".join([piece.packed for piece in self.pieces])

    def json(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % b",".join([piece.json() for piece in self.pieces if piece.packed]))
