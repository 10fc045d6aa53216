"""Calls in JSON: the arguments after a head that names the tool, or one object with the name inside."""

import json
from typing import Final, final

from unspool.formats.arguments import JsonObject
from unspool.parsing.arguments.reader import ArgumentReader, CallMarkers
from unspool.parsing.arguments.strings import read_json_string
from unspool.parsing.arguments.values import CLOSE_BRACE, COLON, JSON_CALL, OPEN_BRACE, next_member, read_value, to_json
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import QUOTE
from unspool.parsing.markers import Marker, Word
from unspool.parsing.scanner import MalformedCall, Reading, Scanner


@final
class HeaderJsonReader(ArgumentReader):
    """Reads `HeaderJson` arguments."""

    def __init__(self, markers: CallMarkers) -> None:
        super().__init__([Word("{")])
        self._markers = markers

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        while True:
            while scanner.skip_space():
                yield
            if not (yield from scanner.skip_doubled()):
                break
        if scanner.peek() == OPEN_BRACE:
            yield from read_value(scanner, call.arguments, JSON_CALL)
        else:
            yield from self._markers.close_object(scanner, call)
            scanner.repaired(call.start, "the arguments are missing")


_NULL: Final = Marker("null")


@final
class JsonObjectReader(ArgumentReader):
    """Reads a call that is one `JsonObject`."""

    def __init__(self, syntax: JsonObject) -> None:
        super().__init__([Word("{")])
        self._name_key = syntax.name_key
        self._arguments_keys = syntax.arguments_keys
        self._id_key = syntax.id_key

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        yield from _expect(scanner, OPEN_BRACE)
        has_other_keys = False
        while True:
            start = scanner.offset()
            key = yield from _read_text(scanner)
            if not self._name_key:
                if call.name:
                    raise MalformedCall("the object has more keys than the tool's name")
                call.set_name(key)
            elif not call.marked and not self._belongs(key):
                raise MalformedCall("the object is not shaped like a call")
            yield from _expect(scanner, COLON)
            if not self._name_key or key in self._arguments_keys:
                if call.arguments:
                    raise MalformedCall("the arguments are given twice")
                if scanner.peek() == OPEN_BRACE:
                    yield from read_value(scanner, call.arguments, JSON_CALL)
                else:
                    yield from _read_odd_arguments(scanner, call)
            elif key == self._name_key:
                if call.name:
                    raise MalformedCall("the name is given twice")
                call.set_name((yield from _read_text(scanner)))
            elif key == self._id_key and scanner.peek() == QUOTE:
                written = yield from _read_text(scanner)
                # After the arguments it is too late, since the call may have been announced.
                call.written_id = "" if call.arguments else written
            else:
                value: list[str] = []
                yield from read_value(scanner, value, JSON_CALL, depth=1)
                if key != "type" or "".join(value) != '"function"':
                    has_other_keys = True
                    scanner.stray(start, "the call has a key of no meaning")
            if not (yield from next_member(scanner, [], JSON_CALL, CLOSE_BRACE, first=False)):
                break
        if not call.name:
            raise MalformedCall(f"the object has no {self._name_key!r}")
        if not call.arguments:
            # Other keys may be arguments in the wrong place, and a name alone may be anybody's.
            if has_other_keys or not (call.marked or call.tools.known):
                raise MalformedCall(f"the object has no {self._arguments_keys[0]!r}")
            call.arguments.append("{}")
            scanner.repaired(call.start, "the arguments are missing")

    def _belongs(self, key: str) -> bool:
        return key in (self._name_key, self._id_key, "type") or key in self._arguments_keys


def _expect(scanner: Scanner, char: int) -> Reading[None]:
    """Take the character and the whitespace around it."""
    while scanner.skip_space():
        yield
    scanner.expect(char)
    while scanner.skip_space():
        yield


def _read_text(scanner: Scanner) -> Reading[str]:
    """Read a JSON string, and return the text that it stands for."""
    if scanner.peek() != QUOTE:
        raise MalformedCall("a JSON string was expected")
    pieces: list[str] = []
    yield from read_json_string(scanner, pieces, repairs=True)
    text = "".join(pieces)
    if "\\" in text:
        return str(json.loads(text))
    return text[1:-1]


def _read_odd_arguments(scanner: Scanner, call: PartialCall) -> Reading[None]:
    """Read arguments that are no object.

    In a marked call, the object may be encoded as a string, and null or "" means that there are none.
    """
    start = scanner.offset()
    arguments = ""
    if call.marked and scanner.peek() == QUOTE:
        encoded = yield from _read_text(scanner)
        arguments = to_json(encoded or "{}", JSON_CALL)
    elif call.marked and (yield from scanner.match(_NULL)):
        arguments = "{}"
    if not arguments.startswith("{"):
        raise MalformedCall("the arguments are not a JSON object")
    call.arguments.append(arguments)
    scanner.repaired(start, "the arguments are not written as an object")
