"""Arguments as XML whose tags are the keys: `<stops><item>Oban</item></stops>`. Leaves are raw text."""

from typing import final

from unspool.formats.arguments import NestedXml
from unspool.parsing.arguments.reader import CallMarkers, Reader, is_mentioned
from unspool.parsing.arguments.untyped import typed_by
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import quote
from unspool.parsing.markers import Marker, MarkerStarts
from unspool.parsing.near_misses import refuse_broken_closer
from unspool.parsing.scanner import MAX_DEPTH, MalformedCall, Reading, Scanner
from unspool.parsing.schema import ARRAY, OBJECT, STRING, Schema


@final
class _Container:
    def __init__(self, tag: str, schema: Schema, is_array: bool) -> None:
        self.tag = tag
        self.schema = schema
        self.is_array = is_array
        self.count = 0
        self.keys: set[str] = set()


@final
class NestedXmlReader(Reader):
    def __init__(self, syntax: NestedXml, markers: CallMarkers, tokens: tuple[str, ...]) -> None:
        opener = Marker(syntax.open, tokens)
        super().__init__(markers.openers([opener]), quotes_strings=False)
        self._open = opener
        self._markers = markers
        self._close = Marker(syntax.close, tokens)
        self._item = syntax.item
        self._starts = MarkerStarts([self._close.lead, opener.lead, markers.ender.lead])
        self._signs = "".join([gap[-1:] for gap in opener.gaps[-2:]])  # no key holds those that stand around it

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out = call.arguments
        path = [_Container("", call.schema(), is_array=False)]
        call.keys = path[0].keys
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
            parent.keys.add(tag)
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
                yield from self._read_leaf(scanner, call, parent, tag, schema)
        if len(path) > 1:
            raise MalformedCall(f"the element {path[-1].tag!r} is not closed")
        yield from self._markers.close_object(scanner, call)

    def _opens(self, scanner: Scanner) -> Reading[str]:
        """Take an opening tag and give its key, or "" if none is next."""
        # The opener's pattern also fits a closer, with the slash in its key.
        if (yield from scanner.at_marker(self._close)) or (yield from self._markers.closer_follows(scanner)):
            return ""
        mark = scanner.mark()
        if (yield from self._markers.call_follows(scanner, self._open)) or not (yield from scanner.match(self._open)):
            return ""
        if any([sign in scanner.key for sign in self._signs]):
            scanner.restore(mark)
            return ""
        return scanner.key

    def _closes(self, scanner: Scanner, tag: str) -> Reading[bool]:
        mark = scanner.mark()
        if (yield from scanner.match(self._close)) and scanner.key == tag:
            return True
        scanner.restore(mark)
        return False

    def _read_leaf(
        self, scanner: Scanner, call: PartialCall, parent: _Container, tag: str, schema: Schema
    ) -> Reading[None]:
        value, start, in_doubt = typed_by(schema, call.arguments), scanner.offset(), False
        while True:
            while value.take(scanner, self._starts):
                yield
            mark = scanner.mark()
            if (yield from self._closes(scanner, tag)):
                if (yield from self._structure_follows(scanner, call)):
                    break
                if not (yield from is_mentioned(scanner)):
                    call.in_doubt = in_doubt = True
            elif (yield from self._ends_unclosed(scanner, call, parent, tag, schema)):
                scanner.restore(mark)
                refuse_broken_closer(scanner, start, self._close, tag)
                scanner.repaired(start, "a value's closer is missing")
                break
            scanner.restore(mark)
            value.add(scanner.take(1))
        if in_doubt and parent.tag:  # below the top, nothing shows whether a member is missing
            scanner.stray(start, "a value holds its own closer")
        value.close()

    def _ends_unclosed(
        self, scanner: Scanner, call: PartialCall, parent: _Container, tag: str, schema: Schema
    ) -> Reading[bool]:
        if (yield from self._markers.call_ends(scanner, False, self._open)):
            return True
        key = yield from self._opens(scanner)
        # With tags as plain as XML's, a value may well hold an element of the same name.
        if key == tag and len(self._open.stems) > 1 and not (yield from is_mentioned(scanner)):
            raise MalformedCall(f"the element {tag!r} opens again")
        due = key not in parent.keys and parent.schema.declares(key)
        if key and not due and not schema.types() & STRING:
            raise MalformedCall(f"text and elements are mixed in {tag!r}")
        return due

    def _structure_follows(self, scanner: Scanner, call: PartialCall) -> Reading[bool]:
        # The patterns for an element's tags fit the call's closers too, which are held to more.
        if not (yield from self._markers.closer_follows(scanner)):  # noqa: SIM102
            if (yield from scanner.at_marker(self._open)) or (yield from scanner.at_marker(self._close)):
                return True
        return (yield from self._markers.arguments_end(scanner, False, self._open, call))
