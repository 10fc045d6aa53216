"""Arguments as XML whose tags are the keys: `<stops><item>Oban</item></stops>`. Leaves are raw text."""

from typing import final

from unspool.formats.arguments import NestedXml
from unspool.parsing.arguments.reader import CallMarkers, Reader
from unspool.parsing.arguments.untyped import typed_by
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import quote
from unspool.parsing.markers import Marker, MarkerStarts
from unspool.parsing.scanner import MAX_DEPTH, MalformedCall, Reading, Scanner
from unspool.parsing.schema import ARRAY, OBJECT, STRING, Schema


@final
class _Container:
    def __init__(self, tag: str, schema: Schema, is_array: bool) -> None:
        self.tag = tag
        self.schema = schema
        self.is_array = is_array
        self.count = 0


@final
class NestedXmlReader(Reader):
    def __init__(self, syntax: NestedXml, markers: CallMarkers, tokens: tuple[str, ...]) -> None:
        opener = Marker(syntax.open, tokens)
        super().__init__(markers.openers(opener), quotes_strings=False)
        self._open = opener
        self._markers = markers
        self._close = Marker(syntax.close, tokens)
        self._item = syntax.item
        self._starts = MarkerStarts([self._close.lead])

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out = call.arguments
        path = [_Container("", call.schema(), is_array=False)]
        while True:
            parent = path[-1]
            if len(path) > 1 and (yield from self._closes(scanner, parent.tag)):
                out.append("]" if path.pop().is_array else "}")
                continue
            tag = yield from self._opens(scanner)
            if not tag:
                break
            out.append(", " if parent.count else "[" if parent.is_array else "{")
            if not parent.is_array:
                out.append(quote(tag) + ": ")
            schema = parent.schema.item(parent.count) if parent.is_array else parent.schema.member(tag)
            parent.count += 1
            types, mark = schema.types(), scanner.mark()
            child = (yield from self._opens(scanner)) if types & (ARRAY | OBJECT) else ""
            scanner.restore(mark)
            if child:
                if len(path) == MAX_DEPTH:
                    raise MalformedCall(f"values nest more than {MAX_DEPTH} deep")
                is_array = not types & OBJECT or (child == self._item and bool(types & ARRAY))
                path.append(_Container(tag, schema, is_array))
            elif types & (ARRAY | OBJECT) and not types & STRING and (yield from self._closes(scanner, tag)):
                out.append("[]" if types & ARRAY else "{}")
            else:
                yield from self._read_leaf(scanner, tag, schema, out)
        if len(path) > 1:
            raise MalformedCall(f"the element {path[-1].tag!r} is not closed")
        yield from self._markers.close_object(scanner, call)

    def _opens(self, scanner: Scanner) -> Reading[str]:
        """Take an opening tag and give its key, or "" if none is next."""
        # The opener's pattern also fits a closer, with the slash in its key.
        if (yield from scanner.at_marker(self._close)) or (yield from self._markers.closer_follows(scanner)):
            return ""
        return scanner.key if (yield from scanner.match(self._open)) else ""

    def _closes(self, scanner: Scanner, tag: str) -> Reading[bool]:
        mark = scanner.mark()
        if (yield from scanner.match(self._close)) and scanner.key == tag:
            return True
        scanner.restore(mark)
        return False

    def _read_leaf(self, scanner: Scanner, tag: str, schema: Schema, out: list[str]) -> Reading[None]:
        value = typed_by(schema, out)
        while True:
            while value.take(scanner, self._starts):
                yield
            mark = scanner.mark()
            if (yield from self._closes(scanner, tag)) and (yield from self._structure_follows(scanner)):
                value.close()
                return
            scanner.restore(mark)
            value.add(scanner.take(1))

    def _structure_follows(self, scanner: Scanner) -> Reading[bool]:
        # The patterns for an element's tags fit the call's closers too, which are held to more.
        if not (yield from self._markers.closer_follows(scanner)):  # noqa: SIM102
            if (yield from scanner.at_marker(self._open)) or (yield from scanner.at_marker(self._close)):
                return True
        return (yield from self._markers.arguments_end(scanner, False))
