"""The ids of the pieces of recent prompts. A prompt looks up dozens, so this is compiled, as cachetools is not."""

import threading
from collections import OrderedDict
from sys import getsizeof
from typing import Final, final

from unspool.decoding.packed import Piece

_ENTRY_BYTES: Final = 320


@final
class PieceCache:
    """Keeps pieces by their text, up to `size` bytes. The least recently used go first. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size: Final = size
        self._used = 0
        self._pieces: Final[OrderedDict[str, Piece]] = OrderedDict()
        self._lock: Final = threading.Lock()

    def get(self, text: str) -> Piece | None:
        with self._lock:
            piece = self._pieces.get(text)
            if piece is not None:
                self._pieces.move_to_end(piece.text)  # the very key, which needs no comparing
        return piece

    def add(self, piece: Piece) -> None:
        with self._lock:
            if piece.text in self._pieces or _size_of(piece) > self._size:
                return
            self._pieces[piece.text] = piece
            self._used += _size_of(piece)
            while self._used > self._size:
                self._used -= _size_of(self._pieces.popitem(last=False)[1])


def _size_of(piece: Piece) -> int:
    return getsizeof(piece.text) + Piece.BYTES_PER_ID * len(piece) + _ENTRY_BYTES
