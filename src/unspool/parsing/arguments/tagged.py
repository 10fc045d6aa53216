"""Arguments as raw text between tags: `<parameter=city>Oban</parameter>`.

Nothing is escaped, so a value may hold its own closer. It ends only at a closer that is followed by what must
follow one, or, where the model forgot the closer, at the next argument or the end of the call.
"""

import re
from string import punctuation
from typing import Final, final

from unspool.formats.arguments import Tagged
from unspool.parsing.arguments.reader import CallMarkers, Reader, is_mentioned
from unspool.parsing.arguments.strings import RawText
from unspool.parsing.arguments.untyped import UntypedValue, typed_by
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import END, quote
from unspool.parsing.markers import Marker, MarkerStarts, Word
from unspool.parsing.near_misses import match_near, refuse_broken_closer
from unspool.parsing.scanner import MAX_NAME_LENGTH, ProblemSpan, Reading, Scanner
from unspool.parsing.schema import ANY, STRING

_CDATA_OPEN: Final = Word("<![CDATA[")
_CDATA_CLOSE: Final = Word("]]>")
_CDATA_STARTS: Final = MarkerStarts([_CDATA_CLOSE])

# What models leave out of an opener: the type, or the second of two tags.
_OPTIONAL_PARTS: Final = [r'\s*\w+="\{type\}"', r"(?<=>)\s*<[^<>{}]+>\s*\Z"]
_NEAR_LENGTH: Final = 3  # a misspelt closer is looked for where so much of it is right


@final
class TaggedReader(Reader):
    def __init__(self, syntax: Tagged, markers: CallMarkers, tokens: tuple[str, ...]) -> None:
        opener, closer = Marker(syntax.open, tokens), Marker(syntax.close, tokens)
        super().__init__(markers.openers([opener, closer]), quotes_strings=False)
        self._open = opener
        self._syntax = syntax
        self._markers = markers
        self._close = closer
        self._separator = Marker(syntax.separator, tokens)
        self._padding = Word(syntax.padding) if syntax.padding else None
        shorter = [re.sub(part, "", syntax.open) for part in _OPTIONAL_PARTS]
        self._shorter = [Marker(pattern, tokens) for pattern in shorter if pattern != syntax.open]
        self._tags = [
            "</",
            *[word.text for word in opener.words() + closer.words() if len(word.text) > 2 and word.text[0] == "<"],
        ]
        # Each word that can end a value, and each with the whitespace that then is not part of the value.
        near = None if closer.lead is None else Word(closer.lead.text[:_NEAR_LENGTH])
        self._near = [near, _after(syntax.padding, near)]
        self._ender = _after("\n", markers.ender.lead)
        self._opener = _after("\n", opener.lead)
        self._starts = MarkerStarts([*self._near, self._ender, self._opener, markers.ender.lead, opener.lead])

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out = call.arguments
        while (yield from self._opens(scanner, call)):
            key, declared = scanner.key, scanner.type
            yield from self._skip_doubled_opener(scanner, key)
            if self._syntax.escaped_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            call.keys.add(key)
            out.append(f"{', ' if out else '{'}{quote(key)}: ")
            padded = yield from scanner.at_word(self._padding)
            if padded:
                scanner.skip(len(self._syntax.padding))
            if self._syntax.cdata and (yield from scanner.at_word(_CDATA_OPEN)):
                types = call.schema().member(key).types()
                yield from self._read_cdata(scanner, call, UntypedValue(out, 0 if types & STRING else types))
            elif declared or self._syntax.quoted_strings:
                literals = 0 if declared and declared == self._syntax.string_type else ANY
                yield from self._read_text(scanner, call, key, UntypedValue(out, literals), padded)
            else:
                yield from self._read_text(scanner, call, key, typed_by(call.schema().member(key), out), padded)
        start = scanner.offset()
        if not out and not call.schema().has_properties() and (yield from scanner.match(self._close)):
            scanner.repaired(start, "a closer has no value to close")
        yield from self._markers.close_object(scanner, call)

    def _opens(self, scanner: Scanner, call: PartialCall) -> Reading[bool]:
        """Take an argument's opener. One that is not written as it should be has to name an argument that is due."""
        if (yield from scanner.at_marker(self._markers.ender)):  # an opener such as `<{key}>` would fit it too
            return False
        mark = scanner.mark()
        yield from scanner.match(self._separator)
        start = scanner.mark()
        if (yield from scanner.match(self._open)) and not self._holds_marker(scanner.key):
            key = scanner.key
            bare = key.strip(punctuation + " " if call.schema().known() else "\"'") if not key.isidentifier() else key
            if bare != key and not call.schema().declares(key) and call.may_lack(bare):
                scanner.key = bare
                scanner.repaired(start.offset, "a key stands in quotes or other signs")
            return True
        scanner.restore(start)
        if (yield from match_near(scanner, self._open)) and call.may_lack(scanner.key):
            return True
        for shorter in self._shorter:
            scanner.restore(start)
            if (yield from scanner.match(shorter)) and call.may_lack(scanner.key):
                while scanner.waiting():
                    yield
                # What starts like a tag may be the missing part, misspelt.
                if scanner.peek() != END and chr(scanner.peek()) not in "<\n":
                    scanner.repaired(start.offset, "a part of an argument's opener is missing")
                    return True
        scanner.restore(mark)
        return False

    def _holds_marker(self, key: str) -> bool:
        return not key.isidentifier() and any([tag in key for tag in self._tags])

    def _skip_doubled_opener(self, scanner: Scanner, key: str) -> Reading[None]:
        if not (yield from scanner.at_word(self._close.lead)):
            yield from scanner.skip_doubled()
        mark = scanner.mark()
        if (yield from scanner.at_word(self._open.lead)) or (yield from scanner.at_word(self._opener)):  # noqa: SIM102
            if (yield from scanner.match(self._open)) and scanner.key == key:
                scanner.repaired(mark.offset, "a tag is doubled")
                return
        scanner.restore(mark)

    def _read_text(self, scanner: Scanner, call: PartialCall, key: str, value: RawText, padded: bool) -> Reading[None]:
        start = scanner.offset()
        if padded and (yield from scanner.at_word(self._open.lead)) and (yield from scanner.at_marker(self._open)):
            scanner.repaired(start - 1, "a value's closer is missing")
            value.close()
            return
        while True:
            if value.take(scanner, self._starts):
                yield
            elif (yield from self._closes(scanner, call)):
                break
            elif (yield from self._ends_unclosed(scanner, call, start)):
                refuse_broken_closer(scanner, start, self._close, key)
                scanner.repaired(start, "a value's closer is missing")
                break
            else:
                value.add(scanner.take(1))
        value.close()

    def _closes(self, scanner: Scanner, call: PartialCall) -> Reading[bool]:
        """Take the closer, or a near miss of it, if what must follow it does."""
        mark = scanner.mark()
        padded = yield from scanner.at_word(self._near[1])
        if not padded and not (yield from scanner.at_word(self._near[0])):
            return False
        if (yield from scanner.match(self._close)):
            if not padded:
                scanner.last_tag = None  # this closer is the value's last text if the real one follows
            if (yield from self._structure_follows(scanner, call, padded)):
                return True
            after = scanner.offset()
            if not (yield from scanner.match(self._close)):
                call.in_doubt = call.in_doubt or not (yield from is_mentioned(scanner))
            elif padded and (yield from self._structure_follows(scanner, call, padded)):
                scanner.repaired(after, "a tag is doubled")
                return True
        elif (yield from match_near(scanner, self._close)) and (
            yield from self._structure_follows(scanner, call, False)
        ):
            return True
        scanner.restore(mark)
        return False

    def _structure_follows(self, scanner: Scanner, call: PartialCall, padded: bool) -> Reading[bool]:
        mark, own_line = scanner.mark(), padded and self._padding is not None
        found = (yield from self._opens(scanner, call)) or (
            yield from self._markers.arguments_end(scanner, own_line, self._open, call)
        )
        scanner.restore(mark)
        return found

    def _ends_unclosed(self, scanner: Scanner, call: PartialCall, start: int) -> Reading[bool]:
        own_line = yield from scanner.at_word(self._opener)
        if own_line or (yield from scanner.at_word(self._open.lead)):
            mark = scanner.mark()
            opens = (yield from scanner.match(self._open)) and not self._holds_marker(scanner.key)
            end = scanner.offset()
            scanner.restore(mark)
            if opens and (own_line or call.lacks(scanner.key)):
                return True
            if opens and self._may_be_meant(scanner, call, start):
                scanner.repairs.append(ProblemSpan("stray", mark.offset, end, "a value holds an argument's opener"))
        own_line = yield from scanner.at_word(self._ender)
        at_ender = own_line or (yield from scanner.at_word(self._markers.ender.lead))
        return at_ender and (yield from self._markers.call_ends(scanner, own_line, self._open))

    def _may_be_meant(self, scanner: Scanner, call: PartialCall, start: int) -> bool:
        """Of an opener in a value: whether it may be a later call's, or one that no schema can tell from text."""
        if not call.schema().known():
            return scanner.key.isidentifier()
        closer = self._close.lead
        before = scanner.slice(max(start, scanner.offset() - MAX_NAME_LENGTH), scanner.offset())
        return closer is not None and closer.text[1:] in before and call.tools.have_argument(scanner.key)

    def _read_cdata(self, scanner: Scanner, call: PartialCall, value: RawText) -> Reading[None]:
        scanner.skip(len(_CDATA_OPEN.text))
        while True:
            if value.take(scanner, _CDATA_STARTS):
                yield
            elif not (yield from scanner.at_word(_CDATA_CLOSE)):
                value.add(scanner.take(1))
            else:
                scanner.skip(len(_CDATA_CLOSE.text))
                mark = scanner.mark()
                closed = (yield from scanner.match(self._close)) or (yield from match_near(scanner, self._close))
                if (yield from self._structure_follows(scanner, call, True)):
                    if not closed:
                        scanner.repaired(mark.offset, "a value's closer is missing")
                    value.close()
                    return
                call.in_doubt = call.in_doubt or closed
                scanner.restore(mark)
                # XML spells `]]>` by closing the section inside it and opening another.
                if (yield from scanner.at_word(_CDATA_OPEN)):
                    scanner.skip(len(_CDATA_OPEN.text))
                else:
                    value.add(_CDATA_CLOSE.text)


def _after(space: str, word: Word | None) -> Word | None:
    return None if word is None else Word(space + word.text, [len(space) + offset for offset in word.tokens])
