"""Arguments as XML whose tags are the keys: `<stops><item>Oban</item></stops>`. Leaves are raw text.

A format may put a prefix before every tag. Since text hardly ever holds that, more slips can then be repaired.
"""

import re
from typing import Final, final

from unspool.formats.arguments import NestedXml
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
from unspool.parsing.arguments.untyped import typed_by
from unspool.parsing.builder import PartialCall
from unspool.parsing.characters import END, quote
from unspool.parsing.cursor import YES
from unspool.parsing.markers import Marker, MarkerStarts, Word
from unspool.parsing.near_misses import match_unprefixed, refuse_broken_closer
from unspool.parsing.scanner import MAX_DEPTH, MAX_NAME_LENGTH, TOO_DEEP, MalformedCall, ProblemSpan, Reading, Scanner
from unspool.parsing.schema import ARRAY, OBJECT, STRING, Schema

_CONTAINER: Final = ARRAY | OBJECT


@final
class _Element:
    """An element that is open, and has others inside it. The arguments themselves are one, with no tag."""

    def __init__(self, tag: str, schema: Schema, is_array: bool) -> None:
        self.tag = tag
        self.schema = schema
        self.is_array = is_array
        self.count = 0
        self.keys: set[str] = set()

    def start_child(self, tag: str, out: list[str]) -> Schema:
        """Write the JSON that comes before a child's value, and return the child's schema."""
        if self.count:
            out.append(", ")
        else:
            out.append("[" if self.is_array else "{")
        self.count += 1
        self.keys.add(tag)
        if self.is_array:
            return self.schema.item(self.count - 1)
        out.append(quote(tag) + ": ")
        return self.schema.member(tag)

    def lacks(self, key: str) -> bool:
        """Whether the schema has this member, and it has not been given yet."""
        return key not in self.keys and self.schema.declares(key)


@final
class NestedXmlReader(ArgumentReader):
    """Reads `NestedXml` arguments. A `path` lists the elements that are open, outermost first."""

    def __init__(self, syntax: NestedXml, markers: CallMarkers, tokens: tuple[str, ...]) -> None:
        opener, closer = Marker(syntax.open, tokens), Marker(syntax.close, tokens)
        super().__init__(markers.openers([opener]), quotes_strings=False)
        self._markers = markers
        self._open = opener
        self._close = closer
        self._item = syntax.item
        prefix, bracket, _ = syntax.open.partition("<{key}")
        self._prefix = Marker(prefix if bracket else "", tokens)
        self._has_plain_tags = len(opener.stems) == 1
        self._signs = "".join([gap[-1:] for gap in opener.gaps[-2:]])  # no key holds those that stand around it
        tags = [closer.lead, opener.lead, markers.closer.lead]
        self._tag_starts = MarkerStarts([*tags, markers.head.lead])
        if closer.unprefixed is not None:
            tags.append(closer.unprefixed.lead)
        self._leaf_ends = MarkerStarts(tags)

    def read(self, scanner: Scanner, call: PartialCall) -> Reading[None]:
        out = call.arguments
        path = [_Element("", call.schema(), is_array=False)]
        call.keys = path[0].keys
        while True:
            parent = path[-1]
            if parent.tag and (yield from self._match_closer(scanner, parent.tag)):
                out.append("]" if parent.is_array else "}")
                path.pop()
                continue
            tag = (yield from self._match_opener(scanner)) or (yield from self._infer_opener(scanner, parent))
            if not tag:
                break
            schema = parent.start_child(tag, out)
            types = schema.types()
            child = yield from self._first_child(scanner, parent, tag, types)
            if child:
                if len(path) == MAX_DEPTH:
                    raise MalformedCall(TOO_DEEP)
                is_array = not types & OBJECT or (child == self._item and bool(types & ARRAY))
                path.append(_Element(tag, schema, is_array))
            elif types & _CONTAINER and not types & STRING and (yield from self._ends_empty(scanner, parent, tag)):
                out.append("[]" if types & ARRAY else "{}")
            else:
                yield from self._read_leaf(scanner, call, path, tag, schema)
        if len(path) > 1:
            raise MalformedCall(f"the element {path[-1].tag!r} is not closed")
        yield from self._markers.close_object(scanner, call)

    def _match_opener(self, scanner: Scanner) -> Reading[str]:
        """Take an opening tag and return its key, or "" if none is next."""
        # The opener's pattern also fits a closer, with the slash in its key.
        if (yield from scanner.at_marker(self._close)) or (yield from self._markers.closer_follows(scanner)):
            return ""
        bookmark = scanner.bookmark()
        if (yield from self._markers.call_follows(scanner, self._open)) or not (yield from scanner.match(self._open)):
            return ""
        if any([sign in scanner.key for sign in self._signs]):
            scanner.restore(bookmark)
            return ""
        return scanner.key

    def _peek_opener(self, scanner: Scanner) -> Reading[str]:
        bookmark = scanner.bookmark()
        key = yield from self._match_opener(scanner)
        scanner.restore(bookmark)
        return key

    def _match_closer(self, scanner: Scanner, tag: str) -> Reading[bool]:
        """Take the closing tag of this name, with or without its prefix."""
        bookmark = scanner.bookmark()
        found = (yield from scanner.match(self._close)) or (yield from match_unprefixed(scanner, self._close))
        if found and scanner.key == tag:
            return True
        scanner.restore(bookmark)
        return False

    def _at_closer(self, scanner: Scanner, tag: str) -> Reading[bool]:
        """Whether the closing tag of this name is next, spelled in full."""
        return (yield from scanner.at_marker(self._close)) and scanner.key == tag

    def _at_bare_prefix(self, scanner: Scanner) -> Reading[bool]:
        """Whether the prefix is next without a closer after it. Where no opener is next, one was left out."""
        if not (yield from scanner.at_marker(self._prefix)) or (yield from scanner.at_marker(self._close)):
            return False
        return not (yield from self._markers.closer_follows(scanner))

    def _first_child(self, scanner: Scanner, parent: _Element, tag: str, types: int) -> Reading[str]:
        """Look at the key of the first element inside one that has just opened; "" if it has none."""
        if not types & _CONTAINER:
            return ""
        child = yield from self._peek_opener(scanner)
        if not child and (yield from self._at_bare_prefix(scanner)):
            bookmark = scanner.bookmark()
            yield from scanner.match(self._prefix)
            key = yield from self._find_unmatched_closer(scanner, may_nest=True)
            scanner.restore(bookmark)
            if key != tag:
                child = key
        if not types & OBJECT and child != self._item and parent.lacks(child):
            return ""  # a list lacks its closer, and this is the next member of its parent
        return child

    def _ends_empty(self, scanner: Scanner, parent: _Element, tag: str) -> Reading[bool]:
        """Take the closer of a list or object that has just opened, or note that it is empty and lacks one."""
        if (yield from self._match_closer(scanner, tag)):
            return True
        if parent.tag:
            ends = yield from self._at_closer(scanner, parent.tag)
        else:
            ends = yield from self._markers.call_ends(scanner, False, self._open)
        if ends or (yield from self._peek_opener(scanner)):
            scanner.repaired(scanner.offset() - 1, MISSING_CLOSER)
            return True
        return False

    def _infer_opener(self, scanner: Scanner, parent: _Element) -> Reading[str]:
        """Where an opener is left out, return the key that its closer has, and move to its value; or else return ""."""
        if (yield from scanner.at_marker(self._close)) or (yield from self._markers.closer_follows(scanner)):
            return ""
        bookmark, hit_end = scanner.bookmark(), scanner.hit_end
        has_prefix = not self._prefix.empty and (yield from scanner.match(self._prefix))
        value = scanner.bookmark()
        key = yield from self._find_unmatched_closer(scanner, may_nest=has_prefix)
        if self._is_due(parent, key) and not self._starts_with_broken_opener(scanner, value.offset, key):
            repair = ProblemSpan("repaired", bookmark.offset, scanner.offset(), "an argument's opener is missing")
            scanner.restore(value)
            scanner.repairs.append(repair)
            return key
        scanner.restore(bookmark)
        if not scanner.truncated:
            scanner.hit_end = hit_end
        return ""

    def _is_due(self, parent: _Element, key: str) -> bool:
        if parent.is_array:
            return key == self._item
        if parent.schema.known():
            return parent.lacks(key)
        return key.isidentifier() and key not in parent.keys

    def _find_unmatched_closer(self, scanner: Scanner, may_nest: bool) -> Reading[str]:
        """Read over text, or with `may_nest` over whole elements, and return the key of the closer that follows."""
        opened: list[str] = []
        may_nest = may_nest and bool((yield from self._peek_opener(scanner)))
        while len(opened) < MAX_DEPTH:
            scanner.take_until(self._tag_starts)
            if scanner.waiting() or scanner.undecided(self._tag_starts):
                yield
                continue
            if scanner.peek() == END or (yield from self._markers.closer_follows(scanner)):
                break
            if (yield from scanner.at_marker(self._markers.head)):  # so that no two calls look over the same text
                break
            if (yield from scanner.match(self._close)):
                if not opened:
                    return scanner.key
                if opened.pop() != scanner.key:
                    break
            elif may_nest and (yield from self._match_opener(scanner)):
                opened.append(scanner.key)
            else:
                break
        return ""

    def _starts_with_broken_opener(self, scanner: Scanner, start: int, key: str) -> bool:
        """Whether the text from `start` to the cursor begins with what is left of an opener of this key."""
        text = scanner.slice(start, min(start + MAX_NAME_LENGTH, scanner.offset()))
        if self._open.lead is not None:
            text = text.partition(self._open.lead.text)[0]
        name = re.escape(key)
        return re.search(rf"<[^\w/]*{name}|{name}\W*>", text) is not None

    def _read_leaf(
        self, scanner: Scanner, call: PartialCall, path: list[_Element], tag: str, schema: Schema
    ) -> Reading[None]:
        """Read an element's text, and its closer."""
        parent = path[-1]
        value = typed_by(schema, call.arguments)
        start = scanner.offset()
        holds_closer = in_doubt = False
        while True:
            while value.take(scanner, self._leaf_ends):
                yield
            if (yield from self._at_other_plain_closer(scanner, tag)):
                value.add(scanner.take(1))
                continue
            bookmark = scanner.bookmark()
            in_full = (yield from scanner.match(self._close)) and scanner.key == tag
            if not in_full:
                scanner.restore(bookmark)
            if in_full or (yield from self._match_closer(scanner, tag)):
                if (yield from self._structure_follows(scanner, call, path, tag, in_full)):
                    break
                if in_full:
                    mentioned = yield from is_mentioned(scanner)
                    if not is_quoted(scanner):
                        if (yield from self._follows_a_slip(scanner, parent)):
                            break
                        holds_closer = True
                    if not mentioned:
                        call.in_doubt = in_doubt = True
            elif (yield from self._ends_unclosed(scanner, call, path, tag, schema)):
                scanner.restore(bookmark)
                refuse_broken_closer(scanner, start, self._close, tag)
                if holds_closer:
                    raise MalformedCall(MISPLACED_CLOSER)
                scanner.repaired(start, MISSING_CLOSER)
                break
            scanner.restore(bookmark)
            value.add(scanner.take(1))
        if in_doubt and parent.tag:  # below the top, nothing shows whether a member is missing
            scanner.stray(start, "a value holds its own closer")
        value.close()

    def _at_other_plain_closer(self, scanner: Scanner, tag: str) -> Reading[bool]:
        """Whether a closer with no prefix is next that is not this leaf's. A quick test, since HTML is full of them."""
        plain = self._close.unprefixed
        if plain is None or plain.lead is None or self._prefix.empty or scanner.compare(plain.lead) != YES:
            return False
        return not (yield from scanner.at_word(Word(plain.lead.text + tag)))

    def _follows_a_slip(self, scanner: Scanner, parent: _Element) -> Reading[bool]:
        """After a leaf's closer: whether the next element lacks its opener, or follows words, which are then taken."""
        after = scanner.bookmark()
        if (yield from self._at_bare_prefix(scanner)):
            return True
        if not self._has_plain_tags and (yield from self._infer_opener(scanner, parent)):
            scanner.restore(after)
            return True
        if (yield from skip_words(scanner, self._open)) and (yield from self._parent_goes_on(scanner, parent)):
            scanner.stray(after.offset, STRAY_WORDS)
            return True
        return False

    def _parent_goes_on(self, scanner: Scanner, parent: _Element) -> Reading[bool]:
        """Whether another of the parent's members is next, or its end. Plain tags prove less, as text may hold them."""
        key = yield from self._peek_opener(scanner)
        if self._has_plain_tags:
            if key:
                return parent.lacks(key)
        elif key:
            return self._is_due(parent, key)
        elif parent.tag:
            return (yield from self._at_closer(scanner, parent.tag))
        return (yield from self._markers.call_ends(scanner, False, self._open))

    def _ends_unclosed(
        self, scanner: Scanner, call: PartialCall, path: list[_Element], tag: str, schema: Schema
    ) -> Reading[bool]:
        """Whether a leaf ends here without a closer: at a member that is due, or where its parent or the call ends."""
        parent = path[-1]
        if (yield from self._markers.call_ends(scanner, False, self._open)):
            return True
        if parent.tag and not self._has_plain_tags and (yield from self._at_closer(scanner, parent.tag)):
            yield from scanner.match(self._close)
            return (yield from self._structure_follows(scanner, call, path[:-1], tag, in_full=False))
        key = yield from self._match_opener(scanner)
        # With tags as plain as XML's, a value may well hold an element of the same name.
        if key == tag and not self._has_plain_tags and not (yield from is_mentioned(scanner)):
            raise MalformedCall(f"the element {tag!r} opens again")
        if parent.lacks(key):
            return True
        if key and not schema.types() & STRING:
            raise MalformedCall(f"text and elements are mixed in {tag!r}")
        return False

    def _structure_follows(
        self, scanner: Scanner, call: PartialCall, path: list[_Element], tag: str, in_full: bool
    ) -> Reading[bool]:
        """After a leaf's closer, which was spelled `in_full` or not: whether a tag or the arguments' end is next."""
        bookmark = scanner.bookmark()
        depth = len(path) - 1
        while depth and (yield from match_unprefixed(scanner, self._close)) and scanner.key == path[depth].tag:
            depth -= 1
        if depth == len(path) - 1:
            scanner.restore(bookmark)
        # The patterns for an element's tags fit the call's closers too, which need more proof.
        is_call_closer = yield from self._markers.closer_follows(scanner)
        if not is_call_closer and (yield from scanner.at_marker(self._close)):
            found = in_full or scanner.key != tag  # if the real closer follows, what came before it is text
        elif not is_call_closer and (yield from scanner.at_marker(self._open)):
            found = True
        else:
            found = yield from self._markers.arguments_end(scanner, False, self._open, call)
        scanner.restore(bookmark)
        return found
