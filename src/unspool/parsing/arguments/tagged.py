"""Arguments as raw text between tags: `<parameter=city>Oban</parameter>`.

Nothing is escaped, so a value may hold its own closer. It ends only at a closer that is followed by what must
follow one, or, where the model forgot the closer, at the next argument's line or the end of the call.
"""

from typing import Final, final

from unspool.formats.arguments import Tagged
from unspool.parsing.arguments.reader import Reader
from unspool.parsing.arguments.strings import RawText
from unspool.parsing.arguments.surroundings import Surroundings
from unspool.parsing.arguments.untyped import UntypedValue, typed_by
from unspool.parsing.characters import END, quote
from unspool.parsing.draft import Draft
from unspool.parsing.markers import Lookout, Marker, Word
from unspool.parsing.scanner import Broken, Reading, Scanner
from unspool.parsing.schema import ANY

_CDATA_OPEN: Final = Word("<![CDATA[")
_CDATA_CLOSE: Final = Word("]]>")
_CDATA_LOOKOUT: Final = Lookout([_CDATA_CLOSE])
_UNCLOSED: Final = "a value is not closed"


@final
class TaggedReader(Reader):
    def __init__(self, syntax: Tagged, around: Surroundings, tokens: tuple[str, ...]) -> None:
        opener = Marker(syntax.open, tokens)
        super().__init__(around.openers(opener), quotes_strings=False)
        self._open = opener
        self._syntax = syntax
        self._around = around
        self._close = Marker(syntax.close, tokens)
        self._separator = Marker(syntax.separator, tokens)
        self._padding = Word(syntax.padding) if syntax.padding else None
        # Each word that can end a value, and each with the whitespace that then is not part of the value.
        self._closer = _after(syntax.padding, self._close.lead)
        self._ender = _after("\n", around.ender.lead)
        self._opener = _after("\n", self._open.lead)
        self._lookout = Lookout([self._closer, self._ender, self._opener, self._close.lead, around.ender.lead])

    def read(self, scanner: Scanner, draft: Draft) -> Reading[None]:
        out = draft.arguments
        while (yield from self._opens(scanner)):
            key, declared = scanner.key, scanner.type
            yield from self._skip_doubled_opener(scanner, key)
            if self._syntax.escaped_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            out.append(f"{', ' if out else '{'}{quote(key)}: ")
            padded = yield from scanner.sees(self._padding)
            if padded:
                scanner.skip(len(self._syntax.padding))
            if self._syntax.cdata and (yield from scanner.sees(_CDATA_OPEN)):
                yield from self._read_cdata(scanner, UntypedValue(out, 0))
            elif declared or self._syntax.quoted_strings:
                literals = 0 if declared and declared == self._syntax.string_type else ANY
                yield from self._read_text(scanner, UntypedValue(out, literals), padded)
            else:
                yield from self._read_text(scanner, typed_by(draft.schema().member(key), out), padded)
        yield from self._around.close_object(scanner, draft)

    def _opens(self, scanner: Scanner) -> Reading[bool]:
        if (yield from scanner.follows(self._around.ender)):  # an opener such as `<{key}>` would fit it too
            return False
        mark = scanner.mark()
        yield from scanner.match(self._separator)
        if (yield from scanner.match(self._open)):
            return True
        scanner.restore(mark)
        return False

    def _skip_doubled_opener(self, scanner: Scanner, key: str) -> Reading[None]:
        if not (yield from scanner.sees(self._close.lead)):
            yield from scanner.skip_echo()
        mark = scanner.mark()
        if (yield from scanner.sees(self._open.lead)) or (yield from scanner.sees(self._opener)):  # noqa: SIM102
            if (yield from scanner.match(self._open)) and scanner.key == key:
                scanner.repaired(mark.offset, "a tag is doubled")
                return
        scanner.restore(mark)

    def _read_text(self, scanner: Scanner, value: RawText, padded: bool) -> Reading[None]:
        start = scanner.offset()
        if padded and (yield from scanner.sees(self._open.lead)) and (yield from scanner.follows(self._open)):
            scanner.repaired(start - 1, "a value's closer is missing")
            value.close()
            return
        while True:
            text = scanner.take_until(self._lookout)
            if text:
                value.add(text)
            if scanner.waiting() or scanner.undecided(self._lookout):
                yield
            elif scanner.peek() == END:
                raise Broken(_UNCLOSED)
            elif (yield from self._ends(scanner, start)):
                value.close()
                return
            else:
                value.add(scanner.take(1))

    def _ends(self, scanner: Scanner, start: int) -> Reading[bool]:
        padded = yield from scanner.sees(self._closer)
        if (padded or (yield from scanner.sees(self._close.lead))) and (yield from self._closes(scanner, padded)):
            return True
        at_opener = (yield from scanner.sees(self._opener)) and (yield from scanner.follows(self._open))
        own_line = yield from scanner.sees(self._ender)
        at_ender = own_line or (yield from scanner.sees(self._around.ender.lead))
        if at_opener or (at_ender and (yield from self._around.call_ends(scanner, own_line, self._open))):
            scanner.repaired(start, "a value's closer is missing")
            return True
        return False

    def _closes(self, scanner: Scanner, padded: bool) -> Reading[bool]:
        """Take the closer if what must follow it does."""
        mark = scanner.mark()
        if (yield from scanner.match(self._close)):
            if not padded:
                scanner.echo = None  # this closer is the value's last text if the real one follows
            after, own_line = scanner.mark(), padded and self._padding is not None
            if (yield from self._opens(scanner)) or (yield from self._around.arguments_end(scanner, own_line)):
                scanner.restore(after)
                return True
        scanner.restore(mark)
        return False

    def _read_cdata(self, scanner: Scanner, value: RawText) -> Reading[None]:
        scanner.skip(len(_CDATA_OPEN.text))
        while True:
            text = scanner.take_until(_CDATA_LOOKOUT)
            if text:
                value.add(text)
            if scanner.waiting():
                yield
            elif scanner.peek() == END:
                raise Broken(_UNCLOSED)
            elif not (yield from scanner.sees(_CDATA_CLOSE)):
                value.add(scanner.take(1))
            else:
                scanner.skip(len(_CDATA_CLOSE.text))
                if (yield from self._closes(scanner, True)):
                    value.close()
                    return
                # XML spells `]]>` by closing the section inside it and opening another.
                if (yield from scanner.sees(_CDATA_OPEN)):
                    scanner.skip(len(_CDATA_OPEN.text))
                else:
                    value.add(_CDATA_CLOSE.text)


def _after(space: str, word: Word | None) -> Word | None:
    return None if word is None else Word(space + word.text, [len(space) + offset for offset in word.tokens])
