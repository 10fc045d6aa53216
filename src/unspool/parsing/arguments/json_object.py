"""A call that is one JSON object, with its name inside."""

import json
from typing import Final, final

from unspool.formats.arguments import JsonObject
from unspool.parsing.arguments.reader import Reader
from unspool.parsing.arguments.strings import read_json_string
from unspool.parsing.arguments.values import CLOSE_BRACE, COLON, COMMA, JSON, OPEN_BRACE, as_json, read_value
from unspool.parsing.characters import QUOTE
from unspool.parsing.draft import Draft
from unspool.parsing.markers import Marker, Word
from unspool.parsing.scanner import Broken, Note, Reading, Scanner

_NULL: Final = Marker("null")


@final
class JsonObjectReader(Reader):
    def __init__(self, syntax: JsonObject) -> None:
        super().__init__([Word("{")])
        self._name_key = syntax.name_key
        self._arguments_keys = syntax.arguments_keys
        self._id_key = syntax.id_key

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        yield from _expect(scanner, OPEN_BRACE)
        has_other_keys = False
        while True:
            start = scanner.offset()
            key = yield from _read_text(scanner)
            if not self._name_key:
                if draft.name:
                    raise Broken("the object has more keys than the tool's name")
                draft.set_name(key)
            elif not draft.marked and not self._belongs(key):
                raise Broken("the object is not shaped like a call")
            yield from _expect(scanner, COLON)
            if not self._name_key or key in self._arguments_keys:
                if draft.arguments:
                    raise Broken("the arguments are given twice")
                if scanner.peek() == OPEN_BRACE:
                    yield from read_value(scanner, draft.arguments, JSON)
                else:
                    yield from _read_odd_arguments(scanner, draft)
            elif key == self._name_key:
                if draft.name:
                    raise Broken("the name is given twice")
                draft.set_name((yield from _read_text(scanner)))
            elif key == self._id_key and scanner.peek() == QUOTE:
                written = yield from _read_text(scanner)
                draft.written_id = "" if draft.arguments else written
            else:
                value: list[str] = []
                yield from read_value(scanner, value, JSON, 1)
                if key != "type" or "".join(value) != '"function"':
                    has_other_keys = True
                    scanner.slips.append(Note("stray", start, scanner.offset(), "the call has a key of no meaning"))
            while scanner.skip_space():
                yield
            if scanner.peek() == CLOSE_BRACE:
                break
            yield from _expect(scanner, COMMA)
        scanner.skip()
        if not draft.name:
            raise Broken(f"the object has no {self._name_key!r}")
        if not draft.arguments:
            # Other keys may be arguments in the wrong place, and a name alone may be anybody's.
            if has_other_keys or not (draft.marked or draft.tools.known):
                raise Broken(f"the object has no {self._arguments_keys[0]!r}")
            draft.arguments.append("{}")
            scanner.repaired(draft.start, "the arguments are missing")

    def _belongs(self, key: str) -> bool:
        return key in (self._name_key, self._id_key, "type") or key in self._arguments_keys


def _expect(scanner: Scanner, char: int) -> Reading[None]:
    """Take the character and the whitespace around it."""
    while scanner.skip_space():
        yield
    if scanner.peek() != char:
        raise Broken(f"{chr(char)!r} was expected")
    scanner.skip()
    while scanner.skip_space():
        yield


def _read_text(scanner: Scanner) -> Reading[str]:
    if scanner.peek() != QUOTE:
        raise Broken("a JSON string was expected")
    pieces: list[str] = []
    yield from read_json_string(scanner, pieces)
    text = "".join(pieces)
    return str(json.loads(text)) if "\\" in text else text[1:-1]


def _read_odd_arguments(scanner: Scanner, draft: Draft) -> Reading[None]:
    """In a marked call, the object may be encoded as a string, and null or "" means that there are no arguments."""
    start, arguments = scanner.offset(), ""
    if draft.marked and scanner.peek() == QUOTE:
        arguments = as_json((yield from _read_text(scanner)) or "{}", JSON)
    elif draft.marked and (yield from scanner.match(_NULL)):
        arguments = "{}"
    if not arguments.startswith("{"):
        raise Broken("the arguments are not a JSON object")
    draft.arguments.append(arguments)
    scanner.repaired(start, "the arguments are not written as an object")
