"""Arguments as raw text between tags: `<parameter=city>Oban</parameter>`.

Nothing is escaped, so a value may hold its own closer. It ends only at a closer that is followed by what must
follow one, or, where the model forgot the closer, at the next argument or the end of the call.
"""

import re
from string import punctuation
from typing import Final, final

from unspool.formats.arguments import Tagged
from unspool.parsing.arguments.reader import (
    MISPLACED_CLOSER,
    MISSING_CLOSER,
    STRAY_WORDS,
    ArgumentReader,
    CallMarkers,
    is_mentioned,
    is_quoted,
    skip_words,
)
from unspool.parsing.arguments.strings import RawText
from unspool.parsing.arguments.untyped import UntypedValue, typed_by
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import END
from unspool.parsing.markers import Marker, MarkerStarts, Word
from unspool.parsing.near_misses import match_near, refuse_broken_closer
from unspool.parsing.scanner import DOUBLED, MAX_NAME_LENGTH, MalformedCall, ProblemSpan, Reading, Scanner
from unspool.parsing.schema import ANY, STRING

_CDATA_OPEN: Final = Word("<![CDATA[")
_CDATA_CLOSE: Final = Word("]]>")
_CDATA_STARTS: Final = MarkerStarts([_CDATA_CLOSE])

# What models leave out of an opener: the type, or the second of two tags.
_OPTIONAL_PARTS: Final = [r'\s*\w+="\{type\}"', r"(?<=>)\s*<[^<>{}]+>\s*\Z"]
_NEAR_LENGTH: Final = 3  # a misspelt closer is looked for where so much of it is right

# What stands at a place in a value where its closer could start.
_TEXT: Final = 0
_ENDING_CLOSER: Final = 1
_INNER_CLOSER: Final = 2  # the closer, unquoted, but the value goes on


@final
class TaggedReader(ArgumentReader):
    """Reads `Tagged` arguments."""

    def __init__(self, syntax: Tagged, markers: CallMarkers, tokens: tuple[str, ...]) -> None:
        opener, closer = Marker(syntax.open, tokens), Marker(syntax.close, tokens)
        super().__init__(markers.openers([opener, closer]), quotes_strings=False)
        self._syntax = syntax
        self._markers = markers
        self._open = opener
        self._close = closer
        self._separator = Marker(syntax.separator, tokens)
        self._padding = Word(syntax.padding) if syntax.padding else None
        shortened = [re.sub(part, "", syntax.open) for part in _OPTIONAL_PARTS]
        self._shortened_openers = [Marker(pattern, tokens) for pattern in shortened if pattern != syntax.open]
        words = [word.text for word in opener.words() + closer.words()]
        self._tags = ["</", *[word for word in words if len(word) > 2 and word[0] == "<"]]

        # Each word that can end a value, also with the whitespace that then is no part of the value.
        self._closer_starts: list[Word | None] = []
        for each in (closer, closer.unprefixed):
            if each is not None and each.lead is not None:
                self._closer_starts.append(Word(each.lead.text[:_NEAR_LENGTH]))
        self._padded_closer_starts = [_after(syntax.padding, word) for word in self._closer_starts]
        self._call_closer_line = _after("\n", markers.closer.lead)
        self._opener_line = _after("\n", opener.lead)
        others = [self._call_closer_line, self._opener_line, markers.closer.lead, opener.lead]
        self._starts = MarkerStarts(self._closer_starts + self._padded_closer_starts + others)

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out = call.arguments
        while (yield from self._match_opener(scanner, call)):
            key, written_type = scanner.key, scanner.type
            yield from self._skip_doubled_opener(scanner, key)
            if self._syntax.escaped_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            call.start_argument(key)
            padded = yield from scanner.at_word(self._padding)
            if padded:
                scanner.skip(len(self._syntax.padding))
            if self._syntax.cdata and (yield from scanner.at_word(_CDATA_OPEN)):
                yield from self._read_cdata(scanner, call, key)
            else:
                yield from self._read_text(scanner, call, key, self._new_value(call, key, written_type), padded)
        start = scanner.offset()
        if not out and not call.schema().has_properties() and (yield from scanner.match(self._close)):
            scanner.repaired(start, "a closer has no value to close")
        yield from self._markers.close_object(scanner, call)

    def _new_value(self, call: PartialCall, key: str, written_type: str) -> UntypedValue:
        """Start a value, typed by what the opener says or else by the schema."""
        if written_type and written_type == self._syntax.string_type:
            return UntypedValue(call.arguments, literals=0)
        if written_type or self._syntax.quoted_strings:
            return UntypedValue(call.arguments, literals=ANY)
        return typed_by(call.schema().member(key), call.arguments)

    def _match_opener(self, scanner: Scanner, call: PartialCall) -> Reading[bool]:
        """Take an argument's opener. One that is not written as it should be has to name an argument that is due."""
        if (yield from scanner.at_marker(self._markers.closer)):  # an opener such as `<{key}>` would fit it too
            return False
        bookmark = scanner.bookmark()
        yield from scanner.match(self._separator)
        start = scanner.bookmark()
        if (yield from scanner.match(self._open)) and not self._holds_marker(scanner.key):
            if not scanner.key.isidentifier():
                _strip_key(scanner, call, start.offset)
            return True
        scanner.restore(start)
        if (yield from match_near(scanner, self._open)) and call.may_lack(scanner.key):
            return True
        for shortened in self._shortened_openers:
            scanner.restore(start)
            if (yield from scanner.match(shortened)) and call.may_lack(scanner.key):
                while scanner.waiting():
                    yield
                # What starts like a tag may be the missing part, misspelt.
                if scanner.peek() != END and chr(scanner.peek()) not in "<\n":
                    scanner.repaired(start.offset, "a part of an argument's opener is missing")
                    return True
        scanner.restore(bookmark)
        return False

    def _holds_marker(self, key: str) -> bool:
        return not key.isidentifier() and any([tag in key for tag in self._tags])

    def _skip_doubled_opener(self, scanner: Scanner, key: str) -> Reading[None]:
        if not (yield from scanner.at_word(self._close.lead)):
            yield from scanner.skip_doubled()
        if not (yield from scanner.at_word(self._open.lead)) and not (yield from scanner.at_word(self._opener_line)):
            return
        bookmark = scanner.bookmark()
        if (yield from scanner.match(self._open)) and scanner.key == key:
            scanner.repaired(bookmark.offset, DOUBLED)
        else:
            scanner.restore(bookmark)

    def _read_text(self, scanner: Scanner, call: PartialCall, key: str, value: RawText, padded: bool) -> Reading[None]:
        """Read a value and its closer."""
        start = scanner.offset()
        if padded and (yield from scanner.at_word(self._open.lead)) and (yield from scanner.at_marker(self._open)):
            scanner.repaired(start - 1, MISSING_CLOSER)
            value.close()
            return
        holds_closer = False
        while True:
            while value.take(scanner, self._starts):
                yield
            found = yield from self._match_closer(scanner, call, start)
            if found == _ENDING_CLOSER:
                break
            if found == _INNER_CLOSER:
                holds_closer = True
            if (yield from self._ends_unclosed(scanner, call, start)):
                refuse_broken_closer(scanner, start, self._close, key)
                if holds_closer:
                    raise MalformedCall(MISPLACED_CLOSER)
                scanner.repaired(start, MISSING_CLOSER)
                break
            value.add(scanner.take(1))
        value.close()

    def _match_closer(self, scanner: Scanner, call: PartialCall, start: int) -> Reading[int]:
        """Say what stands at the cursor in the value from `start`. Take it if it is a closer that ends the value."""
        padded = yield from scanner.at_any(self._padded_closer_starts)
        if not padded and not (yield from scanner.at_any(self._closer_starts)):
            return _TEXT
        bookmark = scanner.bookmark()
        found = _TEXT
        if (yield from scanner.match(self._close)):
            found = yield from self._judge_closer(scanner, call, start, padded)
        elif (yield from match_near(scanner, self._close)) and (
            yield from self._structure_follows(scanner, call, padded=False)
        ):
            found = _ENDING_CLOSER
        if found != _ENDING_CLOSER:
            scanner.restore(bookmark)
        return found

    def _judge_closer(self, scanner: Scanner, call: PartialCall, start: int, padded: bool) -> Reading[int]:
        """Tell by what follows a closer whether it ends the value."""
        if not padded:
            scanner.last_tag = None  # this closer is the value's last text if the real one follows
        if (yield from self._structure_follows(scanner, call, padded)):
            return _ENDING_CLOSER
        after = scanner.bookmark()
        if (yield from scanner.match(self._close)):
            if padded and (yield from self._structure_follows(scanner, call, padded)):
                scanner.repaired(after.offset, DOUBLED)
                return _ENDING_CLOSER
            return _TEXT
        mentioned = yield from is_mentioned(scanner)
        found = _TEXT
        if not is_quoted(scanner):
            if (yield from self._skip_stray_words(scanner, call, start)):
                return _ENDING_CLOSER
            found = _INNER_CLOSER
        if not mentioned:
            call.in_doubt = True
        return found

    def _skip_stray_words(self, scanner: Scanner, call: PartialCall, start: int) -> Reading[bool]:
        """After a closer, pass words at whose end the value would end anyway, and note them."""
        after = scanner.offset()
        if not (yield from skip_words(scanner, self._open)):
            return False
        if scanner.slice(scanner.offset() - 1, scanner.offset()) == "\n":
            scanner.seek(scanner.offset() - 1)
        if not (yield from self._ends_unclosed(scanner, call, start)):
            return False
        scanner.stray(after, STRAY_WORDS)
        return True

    def _structure_follows(self, scanner: Scanner, call: PartialCall, padded: bool) -> Reading[bool]:
        """Whether what must follow a value's closer is next: another argument, or the end of the arguments."""
        bookmark = scanner.bookmark()
        found = yield from self._match_opener(scanner, call)
        if not found:
            own_line = padded and self._padding is not None
            found = yield from self._markers.arguments_end(scanner, own_line, self._open, call)
        scanner.restore(bookmark)
        return found

    def _ends_unclosed(self, scanner: Scanner, call: PartialCall, start: int) -> Reading[bool]:
        """Whether the value from `start` ends here without a closer, at the next argument or the end of the call."""
        own_line = yield from scanner.at_word(self._opener_line)
        if own_line or (yield from scanner.at_word(self._open.lead)):
            bookmark = scanner.bookmark()
            opens = (yield from scanner.match(self._open)) and not self._holds_marker(scanner.key)
            end = scanner.offset()
            scanner.restore(bookmark)
            if opens and (own_line or call.lacks(scanner.key)):
                return True
            if opens and self._may_be_meant(scanner, call, start):
                scanner.repairs.append(ProblemSpan("stray", bookmark.offset, end, "a value holds an argument's opener"))
        own_line = yield from scanner.at_word(self._call_closer_line)
        if not own_line and not (yield from scanner.at_word(self._markers.closer.lead)):
            return False
        return (yield from self._markers.call_ends(scanner, own_line, self._open))

    def _may_be_meant(self, scanner: Scanner, call: PartialCall, start: int) -> bool:
        """Whether an opener in a value may be a later call's, or one that no schema can tell from text."""
        if not call.schema().known():
            return scanner.key.isidentifier()
        closer = self._close.lead
        before = scanner.slice(max(start, scanner.offset() - MAX_NAME_LENGTH), scanner.offset())
        return closer is not None and closer.text[1:] in before and call.tools.have_argument(scanner.key)

    def _read_cdata(self, scanner: Scanner, call: PartialCall, key: str) -> Reading[None]:
        """Read a value in `<![CDATA[...]]>`, and its closer. It is a string wherever the schema allows one."""
        types = call.schema().member(key).types()
        value = UntypedValue(call.arguments, literals=0 if types & STRING else types)
        scanner.skip(len(_CDATA_OPEN.text))
        while True:
            while value.take(scanner, _CDATA_STARTS):
                yield
            if not (yield from scanner.at_word(_CDATA_CLOSE)):
                value.add(scanner.take(1))
                continue
            scanner.skip(len(_CDATA_CLOSE.text))
            if (yield from self._match_cdata_closer(scanner, call)):
                value.close()
                return
            # XML spells `]]>` by closing the section inside it and opening another.
            if (yield from scanner.at_word(_CDATA_OPEN)):
                scanner.skip(len(_CDATA_OPEN.text))
            else:
                value.add(_CDATA_CLOSE.text)

    def _match_cdata_closer(self, scanner: Scanner, call: PartialCall) -> Reading[bool]:
        """After `]]>`, take the value's closer if the value ends here."""
        bookmark = scanner.bookmark()
        closed = (yield from scanner.match(self._close)) or (yield from match_near(scanner, self._close))
        if (yield from self._structure_follows(scanner, call, padded=True)):
            if not closed:
                scanner.repaired(bookmark.offset, MISSING_CLOSER)
            return True
        if closed:
            if (yield from self._skip_stray_words(scanner, call, bookmark.offset)):
                return True
            call.in_doubt = True
        scanner.restore(bookmark)
        return False


def _strip_key(scanner: Scanner, call: PartialCall, start: int) -> None:
    """Take quotes or other signs off the key that was just read, if that makes it an argument that is due."""
    schema = call.schema()
    signs = punctuation + " " if schema.known() else "\"'"
    bare = scanner.key.strip(signs)
    if bare != scanner.key and not schema.declares(scanner.key) and call.may_lack(bare):
        scanner.key = bare
        scanner.repaired(start, "a key stands in quotes or other signs")


def _after(space: str, word: Word | None) -> Word | None:
    """Make the word that is `word` with whitespace before it."""
    if word is None:
        return None
    return Word(space + word.text, [len(space) + offset for offset in word.tokens])
