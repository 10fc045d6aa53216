"""Character classes and JSON escaping.

Characters are code points. Here and in the other per-token modules, `i64` is an `int` that compiles to a bare
machine integer; a loop over characters takes a quarter of the instructions with it.
"""

from json.encoder import encode_basestring
from typing import Final

from mypy_extensions import i64

END: Final = -1
NEWLINE: Final = 10
QUOTE: Final = 34
BACKSLASH: Final = 92

SPACES: Final = " \t\n\r"


def is_space(char: i64) -> bool:
    return char <= 32 and (char == 32 or char == 10 or char == 9 or char == 13)


def is_digit(char: i64) -> bool:
    return 48 <= char <= 57


def is_letter(char: i64) -> bool:
    return 97 <= char <= 122 or 65 <= char <= 90


def is_hex_digit(char: i64) -> bool:
    return is_digit(char) or 97 <= char <= 102 or 65 <= char <= 70


def is_name_character(char: i64) -> bool:
    """Whether a character can stand in a tool's name that has no quotes around it."""
    if is_letter(char) or is_digit(char):
        return True
    return char > 32 and (chr(char) in "_-.:/@$#+?" or chr(char).isalnum())


def escape(text: str) -> str:
    """Escape text so that it can stand between the quotes of a JSON string."""
    length: i64 = len(text)
    for index in range(length):
        char: i64 = ord(text[index])
        if char < 32 or char == QUOTE or char == BACKSLASH:
            return encode_basestring(text)[1:-1]
    return text


def quote(text: str) -> str:
    """Write text as a JSON string."""
    return encode_basestring(text)
