"""Cutting a file into the texts of its records, one at a time, so that a broken one spoils no other."""

import codecs
import io
import json
import re
from collections.abc import Generator, Iterator
from itertools import chain, count, repeat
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
    """The text of a record that starts at `line`. In an array it is also the `item`-th; both count from 1.

    The text is empty where an array lacks its closing bracket.
    """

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
    text.detach()  # or it would close the source, which is the caller's


def _lines(pieces: Pieces) -> Iterator[Cut]:
    for line, piece in pieces:
        parts = [piece]
        while not parts[-1].endswith("\n") and (more := next(pieces, None)):
            parts.append(more[1])
        if text := "".join(parts).strip(_BLANK):
            yield Cut(text, line)


def _items(pieces: Pieces, in_array: bool) -> Generator[Cut, None, tuple[int, str] | None]:
    """Values that may share lines or span them. Returns what follows the array on its last line."""
    nesting = _Nesting()
    parts: list[str] = []
    line = first_line = 0
    numbers = count(1) if in_array else repeat(None)
    for line, piece in pieces:
        start, first_line = 0, first_line or line
        for boundary in nesting.boundaries(piece):
            if text := ("".join(parts) + piece[start : boundary.start()]).strip(_BLANK):
                yield Cut(text, first_line, next(numbers))
            if boundary[0] == "]":
                return line, piece[boundary.end() :]
            start = boundary.start() if boundary[0] == "{" else boundary.end()
            parts, first_line = [], 0 if boundary[0] == "\n" else line
        parts.append(piece[start:])
    if text := "".join(parts).strip(_BLANK):
        yield Cut(text, first_line, next(numbers))
    if in_array and not nesting.opened:
        yield Cut("", line, next(numbers))
    return None


class _Nesting:
    """Follows brackets and quotes from piece to piece, and forgives what `json` will report anyway."""

    def __init__(self) -> None:
        self.opened: list[str] = []
        self._previous = ""

    def boundaries(self, piece: str) -> Iterator[re.Match[str]]:
        """The marks that end a value: a comma, a newline, the array's bracket, or the next object's brace."""
        opened, position = self.opened, 0
        while found := _NEXT[(inside := opened[-1] if opened else "")].search(piece, position):
            mark, position = found[0], found.end()
            if inside == '"':
                if mark[0] != "\\":
                    opened.pop()
                continue
            if inside == mark == "{" and self._previous != ":":
                opened.clear()  # an object cannot stand where a key should, so the record before it has lost its end
            if not opened and mark not in '"[':
                yield found
            if mark in '"[{':
                opened.append(mark)
            elif mark == "]" and inside == "[":
                opened.pop()
            elif mark == "}":
                while opened and opened.pop() != "{":
                    pass
            self._previous = mark
