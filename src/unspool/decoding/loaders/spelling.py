"""The two ways in which vocabularies write bytes as text."""

import codecs
from string import hexdigits

SPACE_MARK = "▁"

# GPT-2's alphabet: a visible Latin-1 character stands for itself, and the other bytes are numbered from U+0100.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_ALPHABET = {byte: byte for byte in _VISIBLE} | dict(enumerate(_HIDDEN, 0x100))

# "<0x0A>" and its like, in either case.
BYTE_TOKENS = {f"<0x{high}{low}>": bytes.fromhex(high + low) for high in hexdigits for low in hexdigits}


def from_alphabet(token: str) -> bytes:
    """Turn a byte-level token into its bytes. One with a character from outside the alphabet stands for itself."""
    try:
        return codecs.charmap_encode(token, "strict", _ALPHABET)[0]
    except UnicodeEncodeError:
        return token.encode()
