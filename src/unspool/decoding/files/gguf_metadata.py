"""The key-value pairs at the start of a GGUF file. The weights that follow them are never read."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from unspool.decoding.files.reading import Unreadable, cut_short

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


def read_metadata(path: Path) -> dict[str, Any]:
    """Strings in arrays stay bytes, since a token need not be valid UTF-8."""
    with path.open("rb") as file:
        return _Reader(file, path.stat().st_size).metadata()


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._left = size
        self._byte_order = "<"

    def metadata(self) -> dict[str, Any]:
        version = self._take(8)[4:]
        if version[:3] == bytes(3):
            self._byte_order = ">"
        (number,) = struct.unpack(self._byte_order + "I", version)
        if number not in (2, 3):
            raise Unreadable(f"it is GGUF version {number}, and unspool reads versions 2 and 3")
        _tensors, pairs = self._numbers("Q", 2)
        metadata = {}
        for _ in range(pairs):
            key = self._strings(1)[0].decode(errors="replace")
            (value,) = self._values(self._numbers("I", 1)[0], 1)
            metadata[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return metadata

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._values(*self._numbers("I", 1), *self._numbers("Q", 1)) for _ in range(count)]
        if kind not in _NUMBERS:
            raise Unreadable(f"it is damaged: {kind} is not a type of value. Download or copy it again")
        return self._numbers(_NUMBERS[kind], count)

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(self._byte_order + code))
        return list(struct.unpack(f"{self._byte_order}{count}{code}", data))

    def _strings(self, count: int) -> list[bytes]:
        length = struct.Struct(self._byte_order + "Q")
        return [self._take(*length.unpack(self._take(8))) for _ in range(count)]

    def _take(self, size: int) -> bytes:
        if size > self._left:
            raise cut_short()
        self._left -= size
        return self._file.read(size)
