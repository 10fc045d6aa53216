"""What the argument readers share: their base, and the markers that show where unquoted arguments end."""

from typing import Final, final

from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import END, NEWLINE, is_letter
from unspool.parsing.markers import Marker, Word
from unspool.parsing.near_misses import match_near
from unspool.parsing.scanner import MalformedCall, Reading, Scanner

_ATTRIBUTE: Final = Marker('{_}="')


class Reader:
    """Reads one call's arguments. It keeps no state, so all streams share it. This one reads none."""

    def __init__(self, openers: list[Word], quotes_strings: bool = True) -> None:
        self.openers = openers  # one of these must follow the call's head; empty if anything may
        self.quotes_strings = quotes_strings

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        """Append a JSON object to `call.arguments`, piece by piece, or raise MalformedCall."""
        call.arguments.append("{}")
        yield from ()


@final
class CallMarkers:
    """A call's `head` and `tail`, and the `open` and `close` of the section that it stands in.

    Code that handles these markers quotes them in mid-line, so there it takes more to end a value than on a line
    of their own. The tests for that take nothing from the scanner.
    """

    def __init__(self, open: Marker, head: Marker, tail: Marker, close: Marker, separator: Marker) -> None:
        self._separator = separator
        self.ender = close if tail.empty else tail
        self._after_ender = Marker("") if tail.empty else close
        self._open = open
        self._head = head

    def openers(self, argument: list[Marker]) -> list[Word]:
        """The words that can follow the head: an argument's markers, the tail or the next call."""
        if argument[0].lead is None:
            return []
        return [marker.lead for marker in [*argument, self.ender, self._head] if marker.lead is not None]

    def closer_follows(self, scanner: Scanner) -> Reading[bool]:
        return (yield from scanner.at_marker(self.ender)) or (yield from scanner.at_marker(self._after_ender))

    def call_follows(self, scanner: Scanner, argument: Marker, call: PartialCall | None = None) -> Reading[bool]:
        """Whether a head is next, and what must follow one. Given a `call`, it has to name a tool on offer."""
        mark = scanner.mark()
        yield from scanner.match(self._separator)
        yield from scanner.match(self._open)
        found = (yield from scanner.match(self._head)) and (call is None or call.tools.allows(scanner.name))
        found = found and ((yield from scanner.at_marker(argument)) or (yield from scanner.at_marker(self.ender)))
        scanner.restore(mark)
        return found

    def _note_doubt(self, scanner: Scanner, call: PartialCall) -> None:
        """A value held a marker that did not end it. Note that, if the call lacks an argument or holds another call."""
        schema, lead = call.schema(), self._head.lead
        holds_call = lead is not None and scanner.slice(call.start, scanner.offset()).count(lead.text) > 1
        if holds_call or not schema.known() or schema.declares_more(call.keys):
            scanner.stray(call.start, "a value holds a marker, and may have swallowed what follows it")

    def arguments_end(self, scanner: Scanner, own_line: bool, argument: Marker, call: PartialCall) -> Reading[bool]:
        """After a value's closer: whether the call's tail is next, or what comes after it if it was left out."""
        mark, close = scanner.mark(), self._after_ender
        if (yield from scanner.match(self.ender)):
            found = own_line or close.empty or (yield from _line_ends(scanner))
            found = found or (yield from scanner.at_marker(close)) or (yield from self._call_or_end_follows(scanner))
        elif not close.empty and (yield from scanner.match(close)):
            found = own_line or (yield from _line_ends(scanner))
        elif (yield from scanner.turn_ends(self.ender)) or (yield from self.call_follows(scanner, argument, call)):
            found = True
        else:
            found = (yield from match_near(scanner, self.ender)) and (
                (yield from scanner.at_marker(close)) or (yield from self._call_or_end_follows(scanner))
            )
        scanner.restore(mark)
        return found

    def call_ends(self, scanner: Scanner, own_line: bool, argument: Marker) -> Reading[bool]:
        """In a value that has had no closer: whether the tail is next, with proof that it is meant."""
        mark, close = scanner.mark(), self._after_ender
        found = False
        if (yield from scanner.match(self.ender)):
            closed = not close.empty and (yield from scanner.match(close))
            found = (closed and own_line) or (yield from scanner.turn_ends(self.ender if close.empty else close))
            found = found or (yield from self.call_follows(scanner, argument))
        scanner.restore(mark)
        return found

    def close_object(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        """End the arguments, where no further one opens."""
        if not (yield from scanner.at_marker(self.ender)):
            # With no argument and no tail there is only a name, and the model may have broken off there.
            whole = bool(call.arguments) or (call.tools.offers(call.name) and not call.schema().has_properties())
            closes = whole and (yield from scanner.at_marker(self._after_ender))
            mark = scanner.mark()
            yield from scanner.match(self._separator)
            closes = closes or (whole and (yield from self._call_or_end_follows(scanner)))
            if not (closes or (yield from match_near(scanner, self.ender))):
                raise MalformedCall("an argument or the end of the call was expected")
            scanner.restore(mark)
        if call.in_doubt:
            self._note_doubt(scanner, call)
        call.arguments.append("}" if call.arguments else "{}")

    def _call_or_end_follows(self, scanner: Scanner) -> Reading[bool]:
        if (yield from scanner.at_marker(self._head)) or (yield from scanner.at_marker(self._open)):
            return True
        mark = scanner.mark()
        found = (yield from scanner.turn_ends(self.ender)) or (yield from scanner.turn_ends(self._after_ender))
        scanner.restore(mark)
        return found


def is_mentioned(scanner: Scanner) -> Reading[bool]:
    """After a marker in a value: whether the text goes on as prose or code does that only speaks of the marker."""
    mark = scanner.mark()
    while scanner.waiting():
        yield
    sign = "" if scanner.peek() == END else scanner.take(1)
    while scanner.waiting():
        yield
    spoken_of = sign in (" ", "\\") or (sign != "" and sign in "`'\".,;:)" and not is_letter(scanner.peek()))
    scanner.restore(mark)
    return spoken_of and not (yield from scanner.at_marker(_ATTRIBUTE))


def _line_ends(scanner: Scanner) -> Reading[bool]:
    while scanner.waiting():
        yield
    return scanner.peek() == NEWLINE or scanner.peek() == END
