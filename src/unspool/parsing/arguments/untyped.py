"""A value written as raw text, whose type only the schema can tell."""

from typing import Final, final

from unspool.parsing.arguments.scalars import type_of
from unspool.parsing.arguments.strings import RawText
from unspool.parsing.arguments.values import JSON, PYTHON, read_only_value, to_json
from unspool.parsing.characters import END, escape
from unspool.parsing.scanner import MalformedCall, Reading, Scanner, resume
from unspool.parsing.schema import ANY, ARRAY, BOOLEAN, FRACTION, INTEGER, NULL, OBJECT, STRING, Schema

_NUMBER: Final = INTEGER | FRACTION
TYPE_BY_FIRST_CHARACTER: Final = {
    "{": OBJECT,
    **dict.fromkeys("[(", ARRAY),
    **dict.fromkeys("tTfF", BOOLEAN),
    **dict.fromkeys("nN", NULL),
    **dict.fromkeys("0123456789+-.", _NUMBER),
    '"': STRING,
}


@final
class UntypedValue(RawText):
    """Takes raw text that may turn out to be a literal, such as a number or a list.

    It is buffered while it could be a literal of one of the types in `literals`, and from then on streams as a
    string. With `python`, Python's spellings count too.
    """

    def __init__(self, out: list[str], literals: int, python: bool = True) -> None:
        super().__init__(out)
        self._literals = literals
        self._python = python
        self._literal: list[str] = []
        self._scanner: Scanner | None = None
        self._reading: Reading[None] | None = None
        if literals:
            self._scanner = Scanner()
            self._reading = self._read_literal(self._scanner)
        else:
            out.append('"')

    def add(self, text: str) -> None:
        if self._scanner is None:
            super().add(text)
        else:
            self._scanner.push(text)
            self._advance()

    def close(self) -> None:
        if self._scanner is not None:
            self._scanner.finish(truncated=False)
            self._advance()
        scanner = self._scanner
        if scanner is None:
            super().close()
            return
        # Where JSON and Python both read the text but differ, as on `\/`, JSON is meant.
        raw = "".join(scanner.pieces)
        as_json = to_json(raw, JSON) if "\\" in raw else ""
        self.out.append(as_json or "".join(self._literal))

    def _advance(self) -> None:
        """Read on in the literal. If the text is none, write it out as the start of a string."""
        scanner, reading = self._scanner, self._reading
        if scanner is None or reading is None:
            return
        try:
            resume(reading)
        except MalformedCall:
            self.out.append('"' + escape("".join(scanner.pieces)))
            self._scanner = self._reading = None

    def _read_literal(self, scanner: Scanner) -> Reading[None]:
        while scanner.skip_space():
            yield
        first = scanner.peek()
        kind = 0 if first == END else TYPE_BY_FIRST_CHARACTER.get(chr(first), 0)
        if not kind & self._literals:
            raise MalformedCall("no allowed literal starts like this")
        yield from read_only_value(scanner, self._literal, PYTHON if self._python else JSON)
        if kind == _NUMBER and not type_of(self._literal[0]) & self._literals:
            raise MalformedCall("the number is not whole")


def typed_by(schema: Schema, out: list[str]) -> UntypedValue:
    """Start a value that a schema types.

    With a schema, a literal of an allowed type other than string wins. With none, valid JSON does.
    """
    if schema.known():
        return UntypedValue(out, schema.types() & ~STRING)
    return UntypedValue(out, ANY, python=False)
