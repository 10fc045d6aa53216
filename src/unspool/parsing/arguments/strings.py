"""Quoted strings. Each reader starts at the opening quote; within the string, markers are text."""

import re
import unicodedata
from typing import Final

from mypy_extensions import i64

from unspool.parsing.characters import BACKSLASH, END, QUOTE, escape, is_hex_digit
from unspool.parsing.markers import MarkerStarts, Word
from unspool.parsing.scanner import RAW_CONTROL, MalformedCall, Reading, Scanner

_UNCLOSED: Final = "a string is not closed"

_PYTHON_QUOTES: Final = [MarkerStarts([Word(quote), Word("\\")]) for quote in ('"""', "'''", '"', "'")]
_SIMPLE_ESCAPES: Final = {
    "\n": "",
    "\\": "\\",
    "'": "'",
    '"': '"',
    "a": "\a",
    "b": "\b",
    "f": "\f",
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "v": "\v",
}
_CODE_ESCAPE: Final = re.compile(r"[0-7]{1,3}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|N\{[\w -]{1,90}\}")
_CODE_ESCAPE_START: Final = re.compile(
    r"[0-7]{0,2}|x[0-9a-fA-F]?|u[0-9a-fA-F]{0,3}|U[0-9a-fA-F]{0,7}|N(\{[\w -]{0,90})?"
)


class RawText:
    """Takes unescaped text for a JSON string whose opening quote has been written."""

    def __init__(self, out: list[str]) -> None:
        self.out = out

    def add(self, text: str) -> None:
        self.out.append(escape(text))

    def take(self, scanner: Scanner, starts: MarkerStarts) -> bool:
        """Add the text in view up to one of these words, and say whether to wait and call again."""
        text = scanner.take_until(starts)
        if text:
            self.add(text)
        if scanner.waiting() or scanner.undecided(starts):
            return True
        if scanner.peek() == END:
            raise MalformedCall("a value is not closed")
        return False

    def close(self) -> None:
        self.out.append('"')


def read_json_string(scanner: Scanner, out: list[str], repairs: bool) -> Reading[None]:
    """Check a JSON string and copy it as written. With `repairs`, a raw control character is escaped."""
    out.append(scanner.take(1))
    noted = False
    while True:
        count = _valid_json_ahead(scanner)
        if count:
            out.append(scanner.take(count))
        if scanner.waiting():
            yield
            continue
        char = scanner.peek()
        if char == QUOTE:
            out.append(scanner.take(1))
            return
        if char == END:
            raise MalformedCall(_UNCLOSED)
        if char != BACKSLASH:
            if not repairs or scanner.offset() < scanner.strict_until:
                raise MalformedCall(RAW_CONTROL)
            out.append(escape(scanner.take(1)))
            if not noted:
                scanner.repaired(scanner.offset() - 1, RAW_CONTROL)
                noted = True
            continue
        if _json_escape_length(scanner.text, scanner.position, scanner.end) < 0:
            raise MalformedCall("a JSON string holds an invalid escape")
        if scanner.closed:
            scanner.hit_end = True
            raise MalformedCall(_UNCLOSED)
        yield


def _valid_json_ahead(scanner: Scanner) -> i64:
    """Count the characters in view that can be copied as they are, inside a JSON string."""
    text, end = scanner.text, scanner.end
    index = scanner.position
    while index < end:
        char: i64 = ord(text[index])
        if char == QUOTE or char < 32:
            break
        length: i64 = 1
        if char == BACKSLASH:
            length = _json_escape_length(text, index, end)
        if length <= 0:
            break
        index += length
    return index - scanner.position


def _json_escape_length(text: str, start: i64, end: i64) -> i64:
    """The length of the escape at `start`: 0 if it is unfinished, -1 if it is invalid."""
    if start + 1 == end:
        return 0
    letter: i64 = ord(text[start + 1])
    if letter != ord("u"):
        is_valid = letter == ord("n") or letter == QUOTE or chr(letter) in "\\/bfrt"
        return 2 if is_valid else -1
    for index in range(start + 2, min(start + 6, end)):
        if not is_hex_digit(ord(text[index])):
            return -1
    return 6 if start + 6 <= end else 0


def read_python_string(scanner: Scanner, out: list[str], raw: bool) -> Reading[None]:
    """Turn a Python string into a JSON one. A line break may stand in it, since some templates escape nothing."""
    starts = _PYTHON_QUOTES[0]
    for starts in _PYTHON_QUOTES:
        if (yield from scanner.at_word(starts.words[0])):
            break
    else:
        raise MalformedCall("a value was expected")
    closer = starts.words[0]
    scanner.skip(len(closer.text))
    out.append('"')
    while True:
        text = scanner.take_until(starts)
        if text:
            out.append(escape(text))
        if scanner.waiting():
            yield
        elif scanner.peek() == END:
            raise MalformedCall(_UNCLOSED)
        elif scanner.peek() == BACKSLASH:
            scanner.skip()
            text = yield from _read_python_escape(scanner, raw)
            if text:
                out.append(text)
        elif (yield from scanner.at_word(closer)):
            scanner.skip(len(closer.text))
            out.append('"')
            return
        else:
            out.append(escape(scanner.take(1)))


def _read_python_escape(scanner: Scanner, raw: bool) -> Reading[str]:
    """Read what follows a backslash, and return it as JSON. As in Python, an unknown escape keeps its backslash."""
    while scanner.waiting():
        yield
    if scanner.peek() == END:
        raise MalformedCall(_UNCLOSED)
    if raw:
        return escape("\\" + scanner.take(1))
    simple = _SIMPLE_ESCAPES.get(chr(scanner.peek()))
    if simple is not None:
        scanner.skip()
        return escape(simple)
    while True:
        unfinished = _CODE_ESCAPE_START.fullmatch(scanner.text, scanner.position, scanner.end)
        if scanner.closed or not unfinished:
            break
        yield
    found = _CODE_ESCAPE.match(scanner.text, scanner.position, scanner.end)
    code = _code_point(found[0]) if found else -1
    if found is None or not 0 <= code <= 0x10FFFF:
        return "\\\\"
    scanner.skip(len(found[0]))
    if 0xD800 <= code <= 0xDFFF:  # half of a surrogate pair is no character, but JSON can spell it
        return f"\\u{code:04x}"
    return escape(chr(code))


def _code_point(sequence: str) -> int:
    """Work out the character that an escape such as `x41` or `N{DASH}` stands for; -1 if there is none."""
    if sequence[0].isdigit():
        return int(sequence, 8)
    if sequence[0] != "N":
        return int(sequence[1:], 16)
    try:
        named = unicodedata.lookup(sequence[2:-1])
    except (KeyError, ValueError):
        return -1
    return ord(named) if len(named) == 1 else -1
