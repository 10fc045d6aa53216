"""Reading a section of calls: the markers around and between them, and what to do when they are wrong."""

from typing import Final, final

from unspool.parsing.arguments.values import COMMA, JSON_CALL, read_value
from unspool.parsing.builder import MessageBuilder, PartialCall
from unspool.parsing.characters import END, is_letter
from unspool.parsing.heads import find_sibling, match_head
from unspool.parsing.markers import Marker
from unspool.parsing.near_misses import match_near
from unspool.parsing.rules import CallRule, SectionRule
from unspool.parsing.scanner import (
    MAX_CALL_LENGTH,
    MAX_STRAY_LENGTH,
    RAW_CONTROL,
    SIBLING,
    Bookmark,
    MalformedCall,
    Reading,
    Scanner,
)
from unspool.parsing.tools import Tools

_SURPLUS_BRACE: Final = Marker("}")
_OBJECT: Final = Marker('{ "')


@final
class SectionReader:
    """Reads one section, which starts at `start`.

    Calls go to the `builder`. Without one the section is only tried out, as a rehearsal is. The text from
    `claimed` to the cursor is what no call accounts for.
    """

    def __init__(
        self, scanner: Scanner, tools: Tools, section: SectionRule, start: int, builder: MessageBuilder | None
    ) -> None:
        self.section = section
        self.claimed = start
        self.failure = ""
        self.truncated = False  # it failed only because the length limit cut it
        self.last_rule = section.calls[0]
        self._scanner = scanner
        self._tools = tools
        self._start = start
        self._builder = builder
        self._count = 0
        self._opened = True
        self._is_sibling = False
        self._needed_repair = False
        self._has_unquoted_values = False
        self._call: PartialCall | None = None
        self._unconfirmed: list[PartialCall] = []  # in a list with no marker, calls count only once it is closed

    def read(self, addressee: str = "") -> Reading[None]:
        """Read from the section's start, or else the arguments of a call to the `addressee` that a header named."""
        scanner = self._scanner
        scanner.take_repairs()
        try:
            if addressee:
                yield from self._read_call(self.section.calls[0], self._start, addressee, "", True)
            else:
                yield from self._read_section()
            self._commit()
        except MalformedCall as fault:
            self.failure = str(fault)
        if self.failure:
            self._give_up()

    def recognised(self) -> bool:
        """Whether the text is meant as a call, whatever comes of it."""
        return self.section.marked or bool(self._unconfirmed) or (self._call is not None and self._call.recognised())

    def borrows_ending(self, closers: list[str]) -> bool:
        """Whether a rehearsal broke off in a value, and seems complete only by running past one of its enclosure's
        `closers`, into a later call or a mention of its closing marker. Rule 13: it must not hide that closer.
        """
        if not self._has_unquoted_values and not self._needed_repair:
            return False
        text = self._scanner.slice(self._start, self.claimed)
        leads = [lead.text for lead in self.section.leads if lead is not None]
        beyond = [text.partition(closer)[2] for closer in closers if closer in text]
        return any([self._needed_repair or lead in rest for rest in beyond for lead in leads])

    def _give_up(self) -> None:
        scanner = self._scanner
        breaks = [repair.start for repair in scanner.repairs if repair.detail == RAW_CONTROL]
        if breaks and not (scanner.hit_end and (scanner.truncated or scanner.limited())):
            # More likely the string lacks its quote, and what follows the line is no part of it.
            scanner.strict_until = scanner.offset()
            scanner.seek(breaks[0])
            self.failure = RAW_CONTROL
        elif scanner.hit_end:
            scanner.skip_to_end()
            self.truncated = scanner.truncated and not scanner.limited()
            if scanner.limited():
                self.failure = f"the call is longer than {MAX_CALL_LENGTH} characters"
        scanner.limit()
        scanner.take_repairs()
        if self._builder is not None:
            self._builder.drop_call()

    def _read_section(self) -> Reading[None]:
        scanner, section, close = self._scanner, self.section, self.section.close
        first = scanner.bookmark()
        self._opened = opened = yield from scanner.match(section.open)
        while True:
            before = scanner.bookmark()
            scanner.hit_end = False
            separated = not self._count or (yield from scanner.match(section.separator))
            while scanner.skip_space():
                yield
            if self._count and scanner.peek() == COMMA and not close.empty:
                scanner.skip()
                scanner.repaired(before.offset, "a comma is surplus")
            start = scanner.offset() if self._count else self._start
            rule = yield from match_head(scanner, section, self._tools)
            if rule is not None:
                if not opened and not self._count:
                    scanner.repaired(start, "the opening marker is missing")
                if not separated and not close.empty:
                    scanner.repaired(start, "the separator is missing")
                while (yield from self._read_call(rule, start, scanner.name, scanner.id, section.marked)):
                    start, scanner.name, scanner.id = scanner.offset(), "", ""
                if section.single:
                    return
            elif close.empty and self._count:
                scanner.restore(before)
                return
            elif not close.empty and (self._count or section.marked) and (yield from self._closes()):
                if not self._count:
                    scanner.stray(self._start, "the markers hold no call")
                return
            elif not self._count and not self._is_sibling and (yield from self._read_sibling(first)):
                return
            elif not (opened and (yield from self._skip_stray_text())):
                yield from self._end_unclosed(before.offset)
                return

    def _closes(self) -> Reading[bool]:
        scanner, section = self._scanner, self.section
        if (yield from scanner.match(section.close)):
            return True
        return not (yield from scanner.at_marker(section.open)) and (yield from match_near(scanner, section.close))

    def _read_sibling(self, first: Bookmark) -> Reading[bool]:
        scanner = self._scanner
        bookmark = scanner.bookmark()
        scanner.restore(first)
        sibling = yield from find_sibling(scanner, self.section, self._tools)
        if sibling is None:
            scanner.restore(bookmark)
            return False
        self.section, self._is_sibling = sibling, True
        yield from self._read_section()
        return True

    def _end_unclosed(self, last_end: int) -> Reading[None]:
        """Neither a call nor the closer is next. Calls that are complete stay so."""
        scanner, section = self._scanner, self.section
        if not self._count:
            raise MalformedCall("no call follows the opening marker")
        if not section.marked:
            raise MalformedCall("the list is not closed")
        if scanner.hit_end and scanner.truncated:
            if scanner.position < scanner.end:
                raise MalformedCall("the next marker is not complete")
            return
        if not (yield from scanner.turn_ends(section.close)):
            scanner.seek(last_end)
        scanner.repaired(self._start, "the closing marker is missing")

    def _skip_stray_text(self) -> Reading[bool]:
        """Pass a little text that stands in the section, if the section goes on after it, so that no call is lost."""
        scanner, section = self._scanner, self.section
        heads, opener = section.heads, section.open
        if not heads:
            return False
        for head in heads:
            if head is not None and (yield from scanner.at_word(head)) and not (yield from scanner.at_marker(opener)):
                scanner.skip(len(head.text))
                raise MalformedCall("a call's head cannot be read")
        bookmark, hit_end = scanner.bookmark(), scanner.hit_end
        for _ in range(MAX_STRAY_LENGTH):
            while scanner.waiting():
                yield
            if scanner.peek() == END or (
                (yield from scanner.at_word(opener.lead)) and (yield from scanner.at_marker(opener))
            ):
                break
            scanner.skip()
            if (yield from scanner.at_any([*heads, section.close.lead] if self._count else heads)):
                scanner.stray(bookmark.offset, "text stands between call markers")
                return True
        scanner.restore(bookmark)
        scanner.hit_end = hit_end
        return False

    def _read_call(self, rule: CallRule, start: int, name: str, written_id: str, marked: bool) -> Reading[bool]:
        """Read a call from the end of its head, and say whether another shares that head."""
        scanner, section = self._scanner, self.section
        self.last_rule = rule
        self._has_unquoted_values = self._has_unquoted_values or not rule.reader.quotes_strings
        self._call = call = PartialCall(start, self._tools, marked)
        call.written_id = written_id
        if self._is_sibling:
            call.must_be_offered = True
            scanner.repaired(start, SIBLING)
        if name:
            call.set_name(name)
        if self._builder is not None and not self._unconfirmed:
            self._builder.call = call
        scanner.limit(scanner.offset() + MAX_CALL_LENGTH)
        if not rule.reader.quotes_strings:
            yield from self._skip_doubled_head(rule, name)
        if not rule.reader.quotes_strings and (yield from scanner.at_marker(_OBJECT)) and self._tools.allows(name):
            scanner.skip_space()
            yield from read_value(scanner, call.arguments, JSON_CALL)
            scanner.repaired(start, "the arguments are written as JSON")
        else:
            yield from rule.reader.read(scanner, call)
        another = not (yield from scanner.match(rule.tail)) and (yield from self._end_without_tail(rule, call))
        if self._is_mention(rule, call):
            raise MalformedCall("the markers enclose words, and no call")
        scanner.limit()
        call.end = scanner.offset()
        self._call = None
        self._count += 1
        if call.end > 0:
            self._unconfirmed.append(call)
        elif self._builder is not None:  # it stands in the prompt, and is not sent again
            self._builder.drop_call()
        if marked or section.close.empty:
            self._commit()
        if rule.tail.empty and rule.reader.quotes_strings and (yield from self._skip_surplus_braces()) and marked:
            self._commit()
        return another

    def _skip_surplus_braces(self) -> Reading[bool]:
        scanner = self._scanner
        start = scanner.offset()
        while (yield from scanner.match(_SURPLUS_BRACE)):
            pass
        if scanner.offset() > start:
            scanner.repaired(start, "a brace is surplus")
        return scanner.offset() > start

    def _end_without_tail(self, rule: CallRule, call: PartialCall) -> Reading[bool]:
        """The tail is not next. Say whether another call is, as a second object between the same markers."""
        scanner = self._scanner
        if rule.reader.quotes_strings and (yield from self._skip_surplus_braces()):  # noqa: SIM102
            if (yield from scanner.match(rule.tail)):
                return False
        another = not rule.named and (yield from scanner.at_marker(_OBJECT))
        if another or (yield from self._is_finished(rule, call)):
            scanner.repaired(call.start, "the call's closing marker is missing")
        elif not (yield from match_near(scanner, rule.tail)):
            raise MalformedCall("the call's closing marker was expected")
        return another

    def _skip_doubled_head(self, rule: CallRule, name: str) -> Reading[None]:
        scanner = self._scanner
        bookmark = scanner.bookmark()
        if (yield from scanner.match(rule.head)) and scanner.name == name:
            scanner.repaired(bookmark.offset, "a tag is doubled")
        else:
            scanner.restore(bookmark)

    def _is_finished(self, rule: CallRule, call: PartialCall) -> Reading[bool]:
        """Rule 17: whether what follows shows that the model has finished the call."""
        scanner, section = self._scanner, self.section
        if not self._opened and call.arguments == ["{}"]:
            return False  # a head on its own is only a mention
        if (yield from scanner.at_marker(section.close)) or (yield from scanner.at_marker(section.open)):
            return True
        if (yield from scanner.at_marker(rule.head)) or (yield from scanner.turn_ends(rule.tail)):
            return True
        if (yield from scanner.at_marker(section.separator)) and not rule.reader.quotes_strings:
            return True
        # Words on a new line go on with the answer. Anything else may be the rest of a broken call.
        bookmark = scanner.bookmark()
        while scanner.skip_space():
            yield
        goes_on = is_letter(scanner.peek()) and "\n" in scanner.slice(bookmark.offset, scanner.offset())
        scanner.restore(bookmark)
        return goes_on

    def _is_mention(self, rule: CallRule, call: PartialCall) -> bool:
        """Where nothing delimits the name, `<call> and </call>` and `<call>...</call>` read as calls."""
        if rule.head.last is not None or rule.reader.quotes_strings or call.arguments != ["{}"]:
            return False
        spaced = f" {call.name} " in self._scanner.slice(call.start, self._scanner.offset())
        return not call.tools.offers(call.name) and (spaced or self._is_sibling or not call.name.strip("."))

    def _commit(self) -> None:
        scanner, builder, repairs = self._scanner, self._builder, self._scanner.take_repairs()
        if builder is not None:
            for call in self._unconfirmed:
                builder.add_call(call)
            builder.note_all(repairs)
        self._needed_repair = self._needed_repair or bool(repairs)
        self._unconfirmed.clear()
        self.claimed = scanner.offset()
