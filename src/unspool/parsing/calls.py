"""Reading a section of calls: the markers around and between them, and what to do when they are wrong."""

from typing import Final, final

from unspool.parsing.arguments.values import COMMA, JSON_CALL, read_value
from unspool.parsing.builder import MessageBuilder, PartialCall
from unspool.parsing.call_starts import find_sibling, match_head
from unspool.parsing.characters import END, is_letter
from unspool.parsing.markers import Marker
from unspool.parsing.near_misses import match_near
from unspool.parsing.rules import CallRule, SectionRule
from unspool.parsing.scanner import (
    DOUBLED,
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
        self._count = 0  # of complete calls
        self._has_opener = True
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
                yield from self._read_call(self.section.calls[0], self._start, addressee, written_id="", marked=True)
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
        """Whether a rehearsal seems complete only because it ran past one of its enclosure's `closers` (rule 13).

        That happens when it broke off in a value, and a later call or a mention of a marker ended it.
        """
        if not self._has_unquoted_values and not self._needed_repair:
            return False
        text = self._scanner.slice(self._start, self.claimed)
        leads = [lead.text for lead in self.section.leads if lead is not None]
        for closer in closers:
            _, found, beyond = text.partition(closer)
            if found and any([self._needed_repair or lead in beyond for lead in leads]):
                return True
        return False

    def _give_up(self) -> None:
        """Drop the call that has failed, and move to where its text ends."""
        scanner = self._scanner
        line_breaks = [repair.start for repair in scanner.repairs if repair.detail == RAW_CONTROL]
        was_cut = scanner.hit_end and (scanner.truncated or scanner.limited())
        if line_breaks and not was_cut:
            # More likely the string lacks its quote, and what follows the line is no part of it.
            scanner.strict_until = scanner.offset()
            scanner.seek(line_breaks[0])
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
        """Read the opener, the calls and the closer."""
        scanner, section = self._scanner, self.section
        first = scanner.bookmark()
        self._has_opener = yield from scanner.match(section.open)
        while True:
            before = scanner.bookmark()
            scanner.hit_end = False
            if (yield from self._read_next_call()):
                if section.single:
                    return
                continue
            if section.close.empty:
                if self._count:
                    scanner.restore(before)
                    return
            elif (self._count or section.marked) and (yield from self._closes()):
                if not self._count:
                    scanner.stray(self._start, "the markers hold no call")
                return
            if not self._count and not self._is_sibling and (yield from self._read_sibling(first)):
                return
            if not self._has_opener or not (yield from self._skip_stray_text()):
                yield from self._end_unclosed(before.offset)
                return

    def _read_next_call(self) -> Reading[bool]:
        """Pass the separator, and read a call if a head follows."""
        scanner, section = self._scanner, self.section
        is_first = not self._count
        before = scanner.offset()
        separated = is_first or (yield from scanner.match(section.separator))
        while scanner.skip_space():
            yield
        start = self._start
        if not is_first:
            if scanner.peek() == COMMA and not section.close.empty:
                scanner.skip()
                scanner.repaired(before, "a comma is surplus")
            start = scanner.offset()
        rule = yield from match_head(scanner, section, self._tools)
        if rule is None:
            return False
        if is_first and not self._has_opener:
            scanner.repaired(start, "the opening marker is missing")
        if not separated and not section.close.empty:
            scanner.repaired(start, "the separator is missing")
        another = yield from self._read_call(rule, start, scanner.name, scanner.id, section.marked)
        while another:
            another = yield from self._read_call(rule, scanner.offset(), "", "", section.marked)
        return True

    def _closes(self) -> Reading[bool]:
        """Take the section's closer, or a near miss of it."""
        scanner, section = self._scanner, self.section
        if (yield from scanner.match(section.close)):
            return True
        if (yield from scanner.at_marker(section.open)):
            return False
        return (yield from match_near(scanner, section.close))

    def _read_sibling(self, first: Bookmark) -> Reading[bool]:
        """Read the section from `first` as another format writes it, if one fits."""
        scanner = self._scanner
        bookmark = scanner.bookmark()
        scanner.restore(first)
        sibling = yield from find_sibling(scanner, self.section, self._tools)
        if sibling is None:
            scanner.restore(bookmark)
            return False
        self.section = sibling
        self._is_sibling = True
        yield from self._read_section()
        return True

    def _end_unclosed(self, last_end: int) -> Reading[None]:
        """End a section in which neither a call nor the closer is next. Calls that are complete stay so."""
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
        continuations = list(heads)
        if self._count:
            continuations.append(section.close.lead)
        for _ in range(MAX_STRAY_LENGTH):
            while scanner.waiting():
                yield
            if scanner.peek() == END:
                break
            if (yield from scanner.at_word(opener.lead)) and (yield from scanner.at_marker(opener)):
                break
            scanner.skip()
            if (yield from scanner.at_any(continuations)):
                scanner.stray(bookmark.offset, "text stands between call markers")
                return True
        scanner.restore(bookmark)
        scanner.hit_end = hit_end
        return False

    def _read_call(self, rule: CallRule, start: int, name: str, written_id: str, marked: bool) -> Reading[bool]:
        """Read a call from the end of its head, and say whether another shares that head."""
        scanner, section = self._scanner, self.section
        self.last_rule = rule
        if not rule.reader.quotes_strings:
            self._has_unquoted_values = True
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
        if rule.reader.quotes_strings or not (yield from self._read_as_json(rule, call)):
            yield from rule.reader.read(scanner, call)
        another = False
        if not (yield from scanner.match(rule.tail)):
            another = yield from self._end_without_tail(rule, call)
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
        if rule.tail.empty and (yield from self._skip_surplus_braces(rule)) and marked:
            self._commit()
        return another

    def _read_as_json(self, rule: CallRule, call: PartialCall) -> Reading[bool]:
        """After the head of a call with tagged arguments, skip its double, and read a JSON object if one is next."""
        scanner = self._scanner
        bookmark = scanner.bookmark()
        if (yield from scanner.match(rule.head)) and scanner.name == call.name:
            scanner.repaired(bookmark.offset, DOUBLED)
        else:
            scanner.restore(bookmark)
        if not (yield from scanner.at_marker(_OBJECT)) or not self._tools.allows(call.name):
            return False
        scanner.skip_space()
        yield from read_value(scanner, call.arguments, JSON_CALL)
        scanner.repaired(call.start, "the arguments are written as JSON")
        return True

    def _skip_surplus_braces(self, rule: CallRule) -> Reading[bool]:
        """Skip closing braces after the arguments, and say whether there were any."""
        scanner = self._scanner
        start = scanner.offset()
        while rule.reader.quotes_strings and (yield from scanner.match(_SURPLUS_BRACE)):
            pass
        if scanner.offset() == start:
            return False
        scanner.repaired(start, "a brace is surplus")
        return True

    def _end_without_tail(self, rule: CallRule, call: PartialCall) -> Reading[bool]:
        """End a call whose tail is not next. Say whether a second object follows between the same markers."""
        scanner = self._scanner
        if (yield from self._skip_surplus_braces(rule)) and (yield from scanner.match(rule.tail)):
            return False
        another = not rule.named and (yield from scanner.at_marker(_OBJECT))
        if another or (yield from self._is_finished(rule, call)):
            scanner.repaired(call.start, "the call's closing marker is missing")
        elif not (yield from match_near(scanner, rule.tail)):
            raise MalformedCall("the call's closing marker was expected")
        return another

    def _is_finished(self, rule: CallRule, call: PartialCall) -> Reading[bool]:
        """Whether what follows shows that the model has finished a call that lacks its tail (rule 17)."""
        scanner, section = self._scanner, self.section
        if not self._has_opener and call.arguments == ["{}"]:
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
        """Whether this is only prose, as `<call> and </call>` is where nothing delimits the name."""
        if rule.head.last is not None or rule.reader.quotes_strings or call.arguments != ["{}"]:
            return False
        if call.tools.offers(call.name):
            return False
        is_among_words = f" {call.name} " in self._scanner.slice(call.start, self._scanner.offset())
        is_ellipsis = not call.name.strip(".")
        return is_among_words or is_ellipsis or self._is_sibling

    def _commit(self) -> None:
        """Hand the complete calls and their repairs to the builder."""
        scanner, builder = self._scanner, self._builder
        repairs = scanner.take_repairs()
        if builder is not None:
            for call in self._unconfirmed:
                builder.add_call(call)
            builder.note_all(repairs)
        if repairs:
            self._needed_repair = True
        self._unconfirmed.clear()
        self.claimed = scanner.offset()
