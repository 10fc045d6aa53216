"""Arguments that are one JSON object, after a head that names the tool."""

from typing import final

from unspool.parsing.arguments.reader import Reader
from unspool.parsing.arguments.surroundings import Surroundings
from unspool.parsing.arguments.values import JSON, OPEN_BRACE, read_value
from unspool.parsing.draft import Draft
from unspool.parsing.markers import Word
from unspool.parsing.scanner import Reading, Scanner


@final
class HeaderJsonReader(Reader):
    def __init__(self, around: Surroundings) -> None:
        super().__init__([Word("{")])
        self._around = around

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        while scanner.skip_space() or (yield from scanner.skip_echo()):
            if scanner.waiting():
                yield
        if scanner.peek() == OPEN_BRACE:
            yield from read_value(scanner, draft.arguments, JSON)
        else:
            yield from self._around.close_object(scanner, draft)
            scanner.repaired(draft.start, "the arguments are missing")
