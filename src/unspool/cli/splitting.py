"""Cutting a file into the texts of its records, one at a time, so that a broken one spoils no other."""

import codecs
import io
import json
import re
from collections.abc import Generator, Iterator
from itertools import chain
from typing import NamedTuple

# Stands for bytes that are not text. No decoder gives a lone surrogate otherwise.
UNDECODABLE = "\udcff"
codecs.register_error("unspool.undecodable", lambda error: (UNDECODABLE, error.end))

_PIECE_SIZE = 1 << 16
_BLANK = " \t\n\ufeff"
# A first line such as `[1, 2]` is a bad record, and not the start of an array of records.
_STARTS_DOCUMENT = re.compile(r"\[(.*\{|.*,\s*$|\s*\]?\s*$)|\{\s*$")
# What matters next, by the innermost thing that is open. Commas are passed over in lists, where ids abound.
_NEXT = {
    "": re.compile(r'["\[\]{,\n]'),
    "{": re.compile(r'["\[\]{},:]'),
    "[": re.compile(r'["\[\]{}]'),
    '"': re.compile(r'\\.|["\n]'),
}

Pieces = Iterator[tuple[int, str]]


class Cut(NamedTuple):
    """The text of a record that starts at `line`. In an array it is also the `item`-th; both count from 1."""

    text: str
    line: int
    item: int | None = None


def split(source: io.BufferedReader) -> Iterator[Cut]:
    """The records of JSON Lines, of one array, or of indented objects, in UTF-8, UTF-16 or UTF-32."""
    pieces = _pieces(source)
    first = next(((line, piece) for line, piece in pieces if piece.strip(_BLANK)), None)
    if first is not None and _STARTS_DOCUMENT.match(start := first[1].lstrip(_BLANK)):
        first = yield from _items(chain([(first[0], start.removeprefix("["))], pieces), in_array=start[0] == "[")
    if first is not None:
        yield from _lines(chain([first], pieces))


def _pieces(source: io.BufferedReader) -> Pieces:
    """Numbered lines, the long ones in several pieces. No piece ends between a backslash and what it escapes."""
    text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "unspool.undecodable")
    line = 1
    while piece := text.readline(_PIECE_SIZE):
        if (len(piece) - len(piece.rstrip("\\"))) % 2:
            piece += text.read(1)
        yield line, piece
        line += piece.endswith("\n")


def _lines(pieces: Pieces) -> Iterator[Cut]:
    for line, piece in pieces:
        parts = [piece]
        while not parts[-1].endswith("\n") and (more := next(pieces, None)):
            parts.append(more[1])
        if text := "".join(parts).strip(_BLANK):
            yield Cut(text, line)


def _items(pieces: Pieces, in_array: bool) -> Generator[Cut, None, tuple[int, str] | None]:
    """Values that may share lines or span them. Returns what follows the array on its last line."""
    opened = [""]
    parts: list[str] = []
    previous = ""
    line = first_line = count = 0
    for line, piece in pieces:
        start = position = 0
        first_line = first_line or line
        while found := _NEXT[opened[-1]].search(piece, position):
            mark, position, inside = found[0], found.end(), opened[-1]
            if inside == '"':
                if len(mark) == 1:
                    opened.pop()
                continue
            # An object cannot stand where a key should: the record before it has lost its end.
            if not inside or (inside == mark == "{" and previous != ":"):
                if mark not in '"[':
                    if text := ("".join(parts) + piece[start : found.start()]).strip(_BLANK):
                        count += 1
                        yield Cut(text, first_line, count if in_array else None)
                    opened, parts, first_line = [""], [], 0 if mark == "\n" else line
                    start = found.start() if mark == "{" else position
                if mark == "]":
                    return line, piece[position:]
            if mark in '"[{':
                opened.append(mark)
            elif mark == "]" and inside == "[":
                opened.pop()
            elif mark == "}":
                while len(opened) > 1 and opened.pop() != "{":
                    pass
            previous = mark
        parts.append(piece[start:])
    if (text := "".join(parts).strip(_BLANK)) or in_array:
        yield Cut(text, first_line or line, count + 1 if in_array else None)
    return None
