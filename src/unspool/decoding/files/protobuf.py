"""As much of the Protocol Buffers wire format as a SentencePiece model needs."""

from collections.abc import Iterator

from unspool.decoding.files.reading import Unreadable, cut_short

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Fields:
    """The fields of one message, by number."""

    def __init__(self, data: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.strings: dict[int, list[bytes]] = {}
        for field, value in _fields(data):
            if isinstance(value, int):
                self.numbers[field] = value
            else:
                self.strings.setdefault(field, []).append(value)

    def text(self, field: int, default: str) -> str:
        return self.strings[field][-1].decode() if field in self.strings else default

    def message(self, field: int) -> "Fields":
        return Fields(b"".join(self.strings.get(field, ())))


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        field, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            number, position = _varint(data, position)
            yield field, number
            continue
        if wire_type == _DELIMITED:
            size, position = _varint(data, position)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise _damaged()
        position += size
        if position > len(data):
            raise cut_short()
        if wire_type == _DELIMITED:
            yield field, data[position - size : position]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    number = shift = 0
    while shift < 70:
        if position == len(data):
            raise cut_short()
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
        shift += 7
    raise _damaged()


def _damaged() -> Unreadable:
    return Unreadable("it is damaged. Download or copy it again, as a binary file")
