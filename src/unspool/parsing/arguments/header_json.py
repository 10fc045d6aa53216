"""Arguments that are one JSON object, after a head that names the tool."""

from typing import final

from unspool.parsing.arguments.reader import Reader
from unspool.parsing.arguments.values import JSON, OPEN_BRACE, read_value
from unspool.parsing.draft import Draft
from unspool.parsing.markers import Word
from unspool.parsing.scanner import Broken, Reading, Scanner


@final
class HeaderJsonReader(Reader):
    def __init__(self) -> None:
        super().__init__([Word("{")])

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        return read_json_object(scanner, draft)


def read_json_object(scanner: Scanner, draft: Draft) -> Reading[None]:
    while scanner.skip_space():
        yield
    if scanner.peek() != OPEN_BRACE:
        raise Broken("the arguments are not a JSON object")
    yield from read_value(scanner, draft.arguments, JSON)
