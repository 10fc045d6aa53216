"""Arguments like JSON, but with bare keys and a marker for quotes: `{city:<|"|>Oban<|"|>,days:3}`."""

import json
from typing import final

from unspool.formats.arguments import Brace
from unspool.parsing.arguments.reader import Reader
from unspool.parsing.arguments.untyped import typed_by
from unspool.parsing.arguments.values import (
    CLOSE_BRACE,
    OPEN_BRACE,
    Dialect,
    next_member,
    read_delimited,
    read_key,
    read_value,
)
from unspool.parsing.draft import Draft
from unspool.parsing.markers import Marker, Word
from unspool.parsing.scanner import Broken, Reading, Scanner


@final
class BraceReader(Reader):
    def __init__(self, syntax: Brace, tokens: tuple[str, ...]) -> None:
        super().__init__([Word("{")])
        self._dialect = Dialect(lenient=True, delimiter=Marker(syntax.quote, tokens).lead)
        self._quotes_all = syntax.quotes_all

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        out, dialect = draft.arguments, self._dialect
        if scanner.peek() != OPEN_BRACE:
            raise Broken("'{' was expected")
        scanner.skip()
        out.append("{")
        while (yield from next_member(scanner, out, dialect, CLOSE_BRACE, len(out) == 1)):
            key = yield from read_key(scanner, dialect)
            out.append(key)
            while scanner.skip_space():
                yield
            if self._quotes_all and (yield from scanner.sees(dialect.delimiter)):
                value = typed_by(draft.schema().member(json.loads(key.removesuffix(": "))), out)
                yield from read_delimited(scanner, value, dialect)
            else:
                yield from read_value(scanner, out, dialect, 1)
        out.append("}")
