"""Arguments as raw text between tags: `<parameter=city>Oban</parameter>`.

Nothing is escaped, so a value may hold its own closer. It ends only at a closer that is followed by what must
follow one, or, where the model forgot the closer, at the next argument's line or the end of the call.
"""

from typing import Final, final

from unspool.formats.arguments import Tagged
from unspool.parsing.arguments.reader import CallMarkers, Reader
from unspool.parsing.arguments.strings import RawText
from unspool.parsing.arguments.untyped import UntypedValue, typed_by
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import quote
from unspool.parsing.markers import Marker, MarkerStarts, Word
from unspool.parsing.scanner import Reading, Scanner
from unspool.parsing.schema import ANY

_CDATA_OPEN: Final = Word("<![CDATA[")
_CDATA_CLOSE: Final = Word("]]>")
_CDATA_STARTS: Final = MarkerStarts([_CDATA_CLOSE])


@final
class TaggedReader(Reader):
    def __init__(self, syntax: Tagged, markers: CallMarkers, tokens: tuple[str, ...]) -> None:
        opener = Marker(syntax.open, tokens)
        super().__init__(markers.openers(opener), quotes_strings=False)
        self._open = opener
        self._syntax = syntax
        self._markers = markers
        self._close = Marker(syntax.close, tokens)
        self._separator = Marker(syntax.separator, tokens)
        self._padding = Word(syntax.padding) if syntax.padding else None
        # Each word that can end a value, and each with the whitespace that then is not part of the value.
        self._closer = _after(syntax.padding, self._close.lead)
        self._ender = _after("\n", markers.ender.lead)
        self._opener = _after("\n", self._open.lead)
        self._starts = MarkerStarts([self._closer, self._ender, self._opener, self._close.lead, markers.ender.lead])

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out = call.arguments
        while (yield from self._opens(scanner)):
            key, declared = scanner.key, scanner.type
            yield from self._skip_doubled_opener(scanner, key)
            if self._syntax.escaped_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            out.append(f"{', ' if out else '{'}{quote(key)}: ")
            padded = yield from scanner.at_word(self._padding)
            if padded:
                scanner.skip(len(self._syntax.padding))
            if self._syntax.cdata and (yield from scanner.at_word(_CDATA_OPEN)):
                yield from self._read_cdata(scanner, UntypedValue(out, 0))
            elif declared or self._syntax.quoted_strings:
                literals = 0 if declared and declared == self._syntax.string_type else ANY
                yield from self._read_text(scanner, UntypedValue(out, literals), padded)
            else:
                yield from self._read_text(scanner, typed_by(call.schema().member(key), out), padded)
        yield from self._markers.close_object(scanner, call)

    def _opens(self, scanner: Scanner) -> Reading[bool]:
        if (yield from scanner.at_marker(self._markers.ender)):  # an opener such as `<{key}>` would fit it too
            return False
        mark = scanner.mark()
        yield from scanner.match(self._separator)
        if (yield from scanner.match(self._open)):
            return True
        scanner.restore(mark)
        return False

    def _skip_doubled_opener(self, scanner: Scanner, key: str) -> Reading[None]:
        if not (yield from scanner.at_word(self._close.lead)):
            yield from scanner.skip_doubled()
        mark = scanner.mark()
        if (yield from scanner.at_word(self._open.lead)) or (yield from scanner.at_word(self._opener)):  # noqa: SIM102
            if (yield from scanner.match(self._open)) and scanner.key == key:
                scanner.repaired(mark.offset, "a tag is doubled")
                return
        scanner.restore(mark)

    def _read_text(self, scanner: Scanner, value: RawText, padded: bool) -> Reading[None]:
        start = scanner.offset()
        if padded and (yield from scanner.at_word(self._open.lead)) and (yield from scanner.at_marker(self._open)):
            scanner.repaired(start - 1, "a value's closer is missing")
            value.close()
            return
        while True:
            if value.take(scanner, self._starts):
                yield
            elif (yield from self._ends(scanner, start)):
                value.close()
                return
            else:
                value.add(scanner.take(1))

    def _ends(self, scanner: Scanner, start: int) -> Reading[bool]:
        padded = yield from scanner.at_word(self._closer)
        if (padded or (yield from scanner.at_word(self._close.lead))) and (yield from self._closes(scanner, padded)):
            return True
        at_opener = (yield from scanner.at_word(self._opener)) and (yield from scanner.at_marker(self._open))
        own_line = yield from scanner.at_word(self._ender)
        at_ender = own_line or (yield from scanner.at_word(self._markers.ender.lead))
        if at_opener or (at_ender and (yield from self._markers.call_ends(scanner, own_line, self._open))):
            scanner.repaired(start, "a value's closer is missing")
            return True
        return False

    def _closes(self, scanner: Scanner, padded: bool) -> Reading[bool]:
        """Take the closer if what must follow it does."""
        mark = scanner.mark()
        if (yield from scanner.match(self._close)):
            if not padded:
                scanner.last_tag = None  # this closer is the value's last text if the real one follows
            after, own_line = scanner.mark(), padded and self._padding is not None
            if (yield from self._opens(scanner)) or (yield from self._markers.arguments_end(scanner, own_line)):
                scanner.restore(after)
                return True
        scanner.restore(mark)
        return False

    def _read_cdata(self, scanner: Scanner, value: RawText) -> Reading[None]:
        scanner.skip(len(_CDATA_OPEN.text))
        while True:
            if value.take(scanner, _CDATA_STARTS):
                yield
            elif not (yield from scanner.at_word(_CDATA_CLOSE)):
                value.add(scanner.take(1))
            else:
                scanner.skip(len(_CDATA_CLOSE.text))
                if (yield from self._closes(scanner, True)):
                    value.close()
                    return
                # XML spells `]]>` by closing the section inside it and opening another.
                if (yield from scanner.at_word(_CDATA_OPEN)):
                    scanner.skip(len(_CDATA_OPEN.text))
                else:
                    value.add(_CDATA_CLOSE.text)


def _after(space: str, word: Word | None) -> Word | None:
    return None if word is None else Word(space + word.text, [len(space) + offset for offset in word.tokens])
