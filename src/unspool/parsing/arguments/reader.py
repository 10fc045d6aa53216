"""What the argument readers share: their base class, and the markers that show where unquoted arguments end."""

from typing import Final, final

from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import END, NEWLINE, is_letter
from unspool.parsing.markers import Marker, Word
from unspool.parsing.near_misses import match_near, match_unprefixed
from unspool.parsing.scanner import MalformedCall, Reading, Scanner

MISSING_CLOSER: Final = "a value's closer is missing"
STRAY_WORDS: Final = "words stand between arguments"
MISPLACED_CLOSER: Final = "a value holds its closer, and does not end in one"

_ATTRIBUTE: Final = Marker('{_}="')
_MAX_STRAY_WORDS_LENGTH: Final = 256


class ArgumentReader:
    """Turns one call's arguments into JSON text. It keeps no state, so all streams share it.

    This base class serves calls that have no arguments.
    """

    def __init__(self, openers: list[Word], quotes_strings: bool = True) -> None:
        self.openers = openers  # one of these must follow the call's head; empty if anything may
        self.quotes_strings = quotes_strings

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        """Append a JSON object to `call.arguments`, piece by piece, or raise MalformedCall."""
        call.arguments.append("{}")
        yield from ()


@final
class CallMarkers:
    """The markers around a call's arguments, and the tests for whether they stand at the cursor.

    Source code that handles these markers quotes them in mid-line, so there it takes more evidence to end a value
    than on a line of their own. The tests take nothing from the scanner. Their `argument` is an argument's opener.
    A call in any syntax of the same section starts with one of the `starts`.
    """

    def __init__(
        self, open: Marker, head: Marker, tail: Marker, close: Marker, separator: Marker, starts: list[Marker]
    ) -> None:
        self.head = head
        self._starts = [open, *starts]
        self._open = open
        self._separator = separator
        # The first marker after the arguments, and the one after that.
        self.closer = tail
        self._outer_closer = close
        if tail.empty:
            self.closer = close
            self._outer_closer = Marker("")

    def openers(self, argument: list[Marker]) -> list[Word]:
        """List the words that can follow the head: an argument's markers, the call's closer or the next call."""
        if argument[0].lead is None:
            return []
        return [marker.lead for marker in [*argument, self.closer, self.head] if marker.lead is not None]

    def closer_follows(self, scanner: Scanner) -> Reading[bool]:
        """Whether the closer of the call or of its section is next."""
        return (yield from scanner.at_marker(self.closer)) or (yield from scanner.at_marker(self._outer_closer))

    def call_follows(self, scanner: Scanner, argument: Marker, call: PartialCall | None = None) -> Reading[bool]:
        """Whether a head is next, and what must follow one. Given a `call`, it has to name a tool on offer."""
        bookmark = scanner.bookmark()
        yield from scanner.match(self._separator)
        yield from scanner.match(self._open)
        found = False
        if (yield from scanner.match(self.head)) and (call is None or call.tools.allows(scanner.name)):
            found = (yield from scanner.at_marker(argument)) or (yield from scanner.at_marker(self.closer))
        scanner.restore(bookmark)
        return found

    def arguments_end(self, scanner: Scanner, own_line: bool, argument: Marker, call: PartialCall) -> Reading[bool]:
        """After a value's closer: whether the call's closer is next, or what comes after it if it was left out."""
        bookmark = scanner.bookmark()
        if (yield from scanner.match(self.closer)):
            if own_line or self._outer_closer.empty or (yield from _line_ends(scanner)):
                found = True
            else:
                found = yield from self._follows_a_call(scanner)
        elif not self._outer_closer.empty and (yield from scanner.match(self._outer_closer)):
            found = own_line or (yield from _line_ends(scanner))
        elif (yield from scanner.turn_ends(self.closer)) or (yield from self.call_follows(scanner, argument, call)):
            found = True
        else:
            found = (yield from match_near(scanner, self.closer)) and (yield from self._follows_a_call(scanner))
        scanner.restore(bookmark)
        return found

    def call_ends(self, scanner: Scanner, own_line: bool, argument: Marker) -> Reading[bool]:
        """In a value that has had no closer: whether the call's closer is next, with proof that it is meant."""
        bookmark = scanner.bookmark()
        if not (yield from scanner.match(self.closer)):
            return False
        last = self.closer
        found = False
        if not self._outer_closer.empty:
            last = self._outer_closer
            found = (yield from scanner.match(last)) and own_line
        if not found:
            found = (yield from scanner.turn_ends(last)) or (yield from self.call_follows(scanner, argument))
        scanner.restore(bookmark)
        return found

    def close_object(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        """End the arguments' JSON, where no further argument opens. Raise unless the call ends here."""
        if not (yield from scanner.at_marker(self.closer)) and not (yield from self._ends_irregularly(scanner, call)):
            raise MalformedCall("an argument or the end of the call was expected")
        if call.in_doubt:
            self._note_doubt(scanner, call)
        call.arguments.append("}" if call.arguments else "{}")

    def _ends_irregularly(self, scanner: Scanner, call: PartialCall) -> Reading[bool]:
        """Whether the call ends here although its closer is missing or misspelt."""
        # With no argument and no closer there is only a name, and the model may have broken off there.
        is_complete = bool(call.arguments) or (call.tools.offers(call.name) and not call.schema().has_properties())
        if is_complete and (yield from scanner.at_marker(self._outer_closer)):
            return True
        bookmark = scanner.bookmark()
        yield from scanner.match(self._separator)
        if (is_complete and (yield from self._call_or_end_follows(scanner))) or (
            yield from match_near(scanner, self.closer)
        ):
            scanner.restore(bookmark)
            return True
        return False

    def _note_doubt(self, scanner: Scanner, call: PartialCall) -> None:
        """Note that a value held a marker, if the call also lacks an argument or holds another call."""
        schema, lead = call.schema(), self.head.lead
        holds_call = lead is not None and scanner.slice(call.start, scanner.offset()).count(lead.text) > 1
        if holds_call or not schema.known() or schema.declares_more(call.keys):
            scanner.stray(call.start, "a value holds a marker, and may have swallowed what follows it")

    def _follows_a_call(self, scanner: Scanner) -> Reading[bool]:
        """Whether the section's closer, another call or the end of the turn is next."""
        if (yield from scanner.at_marker(self._outer_closer)):
            return True
        bookmark = scanner.bookmark()
        yield from match_unprefixed(scanner, self._outer_closer)
        found = yield from self._call_or_end_follows(scanner)
        scanner.restore(bookmark)
        return found

    def _call_or_end_follows(self, scanner: Scanner) -> Reading[bool]:
        for start in self._starts:
            if (yield from scanner.at_marker(start)):
                return True
        bookmark = scanner.bookmark()
        found = (yield from scanner.turn_ends(self.closer)) or (yield from scanner.turn_ends(self._outer_closer))
        scanner.restore(bookmark)
        return found


def is_mentioned(scanner: Scanner) -> Reading[bool]:
    """After a marker in a value: whether the text goes on as prose or code does that only speaks of the marker."""
    bookmark = scanner.bookmark()
    while scanner.waiting():
        yield
    if scanner.peek() == END:
        return False
    sign = scanner.take(1)
    while scanner.waiting():
        yield
    is_spoken_of = sign in " \\" or (sign in "`'\".,;:)" and not is_letter(scanner.peek()))
    scanner.restore(bookmark)
    return is_spoken_of and not (yield from scanner.at_marker(_ATTRIBUTE))


def is_quoted(scanner: Scanner) -> bool:
    """After a marker in a value, with the next character in view: whether that character ends a quotation."""
    char = scanner.peek()
    return char != END and chr(char) in "`'\"\\"


def skip_words(scanner: Scanner, opener: Marker) -> Reading[bool]:
    """Skip a little text, up to a sign that could start a tag or the `opener`. False if no such sign comes soon."""
    start = scanner.offset()
    while scanner.offset() - start < _MAX_STRAY_WORDS_LENGTH:
        while scanner.waiting():
            yield
        char = scanner.peek()
        if char == END:
            return False
        if char == ord("<") or (opener.lead is not None and char == opener.lead.first):
            return bool(scanner.slice(start, scanner.offset()).strip())
        scanner.skip()
    return False


def _line_ends(scanner: Scanner) -> Reading[bool]:
    while scanner.waiting():
        yield
    return scanner.peek() == NEWLINE or scanner.peek() == END
