"""Python keyword arguments: `(city="Oban", days=3)`. Only literals are read; nothing is evaluated."""

from typing import Final, final

from unspool.parsing.arguments.reader import Reader
from unspool.parsing.arguments.values import CLOSE_PAREN, COMMA, OPEN_PAREN, PYTHON, read_value
from unspool.parsing.characters import quote
from unspool.parsing.draft import Draft
from unspool.parsing.markers import Marker, Word
from unspool.parsing.scanner import Broken, Reading, Scanner

_KEYWORD: Final = Marker("{key}=")


@final
class PythonicReader(Reader):
    def __init__(self) -> None:
        super().__init__([Word("(")])

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        if scanner.peek() != OPEN_PAREN:
            raise Broken("'(' was expected")
        scanner.skip()
        out = draft.arguments
        while True:
            while scanner.skip_space():
                yield
            if scanner.peek() == CLOSE_PAREN:
                break
            if not (yield from scanner.match(_KEYWORD)):
                raise Broken("a keyword argument was expected")
            out.append(f"{', ' if out else '{'}{quote(scanner.key)}: ")
            yield from read_value(scanner, out, PYTHON, 1)
            while scanner.skip_space():
                yield
            if scanner.peek() == COMMA:
                scanner.skip()
            elif scanner.peek() != CLOSE_PAREN:
                scanner.repaired(draft.start, "a comma is missing")
        scanner.skip()
        out.append("}" if out else "{}")
