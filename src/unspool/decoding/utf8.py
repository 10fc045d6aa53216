"""Bytes to characters, a few bytes at a time."""

from typing import Final, final

REPLACEMENT: Final = "\ufffd"


@final
class Utf8Reader:
    """An incremental UTF-8 decoder. Unlike the one in `codecs`, it keeps a few ints where that joins and slices bytes.

    A character that breaks off becomes one U+FFFD, as in Python and Rust, or with `per_byte` one for each of its
    bytes, as in SentencePiece.
    """

    def __init__(self, per_byte: bool) -> None:
        self._per_byte = per_byte
        self.pending = 0  # bytes read of the open character
        self._length = 0
        self._code = 0
        # The bounds of its next byte, which rule out overlong forms, surrogates and anything past U+10FFFF.
        self._low = 0
        self._high = 0

    def feed(self, data: bytes) -> str:
        text = ""
        for position in range(len(data)):
            byte = data[position]
            if self.pending:
                if self._low <= byte <= self._high:
                    self._code = self._code << 6 | byte & 0x3F
                    self._low = 0x80
                    self._high = 0xBF
                    self.pending += 1
                    if self.pending == self._length:
                        self.pending = 0
                        text += chr(self._code)
                    continue
                text += self.finish()
            if byte < 0x80:
                text += chr(byte)
            elif 0xC2 <= byte <= 0xF4:
                self._open(byte)
            else:
                text += REPLACEMENT
        return text

    def finish(self) -> str:
        """Gives up on the open character, if there is one."""
        pending = self.pending
        if not pending:
            return ""
        self.pending = 0
        return REPLACEMENT * pending if self._per_byte else REPLACEMENT

    def _open(self, lead: int) -> None:
        self.pending = 1
        self._length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
        self._code = lead & (0x7F >> self._length)
        self._low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        self._high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
