"""Arguments with bare keys: `(city="Oban", days=3)` and `{city:<|"|>Oban<|"|>,days:3}`. Nothing is evaluated."""

from typing import Final, final

from unspool.formats.arguments import Brace
from unspool.parsing.arguments.reader import ArgumentReader
from unspool.parsing.arguments.untyped import typed_by
from unspool.parsing.arguments.values import (
    APOSTROPHE,
    CLOSE_BRACE,
    CLOSE_PAREN,
    COMMA,
    OPEN_BRACE,
    OPEN_PAREN,
    PYTHON_CALL,
    Notation,
    key_text,
    next_member,
    read_delimited,
    read_key,
    read_value,
)
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import QUOTE
from unspool.parsing.markers import Marker, Word
from unspool.parsing.scanner import MalformedCall, Reading, Scanner

_KEYWORD: Final = Marker("{key}=")


@final
class PythonicReader(ArgumentReader):
    """Reads `Pythonic` arguments."""

    def __init__(self) -> None:
        super().__init__([Word("(")])

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        scanner.expect(OPEN_PAREN)
        out = call.arguments
        while True:
            while scanner.skip_space():
                yield
            if scanner.peek() == CLOSE_PAREN:
                break
            if not (yield from scanner.match(_KEYWORD)):
                raise MalformedCall("a keyword argument was expected")
            key = scanner.key
            call.start_argument(key)
            while scanner.skip_space():
                yield
            schema = None  # only a bare word needs it
            if scanner.peek() != QUOTE and scanner.peek() != APOSTROPHE:
                schema = call.schema().member(key)
            yield from read_value(scanner, out, PYTHON_CALL, depth=1, schema=schema)
            while scanner.skip_space():
                yield
            if scanner.peek() == COMMA:
                scanner.skip()
            elif scanner.peek() != CLOSE_PAREN:
                scanner.repaired(call.start, "a comma is missing")
        scanner.skip()
        out.append("}" if out else "{}")


@final
class BraceReader(ArgumentReader):
    """Reads `Brace` arguments."""

    def __init__(self, syntax: Brace, tokens: tuple[str, ...]) -> None:
        super().__init__([Word("{")])
        self._notation = Notation(lenient=True, repairs=True, delimiter=Marker(syntax.quote, tokens).lead)
        self._quotes_all = syntax.quotes_all

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out, notation = call.arguments, self._notation
        scanner.expect(OPEN_BRACE)
        out.append("{")
        while (yield from next_member(scanner, out, notation, CLOSE_BRACE, first=len(out) == 1)):
            key = yield from read_key(scanner, notation, call.schema())
            out.append(key)
            while scanner.skip_space():
                yield
            if not (yield from scanner.at_word(notation.delimiter)):
                yield from read_value(scanner, out, notation, depth=1, schema=call.schema().member(key_text(key)))
            elif self._quotes_all:
                yield from read_delimited(scanner, typed_by(call.schema().member(key_text(key)), out), notation)
            else:
                yield from read_value(scanner, out, notation, depth=1)
        out.append("}")
