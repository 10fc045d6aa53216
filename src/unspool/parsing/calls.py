"""Reading a section of calls: the markers around and between them, and what to do when they are wrong."""

import re
from typing import Final, final

from unspool.parsing.builder import MessageBuilder, PartialCall
from unspool.parsing.characters import END, is_letter
from unspool.parsing.router import TextRouter
from unspool.parsing.rules import CallRule, SectionRule
from unspool.parsing.scanner import MAX_CALL_LENGTH, MAX_STRAY_LENGTH, MalformedCall, Reading, Scanner
from unspool.parsing.tools import Tools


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
        if not self._has_unquoted_values:
            return False
        text = self._scanner.slice(self._start, self.claimed)
        leads = [lead.text for lead in self.section.leads if lead is not None]
        beyond = [text.partition(closer)[2] for closer in closers if closer in text]
        return any([self._needed_repair or lead in rest for rest in beyond for lead in leads])

    def _give_up(self) -> None:
        scanner = self._scanner
        if scanner.hit_end:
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
        self._opened = opened = yield from scanner.match(section.open)
        while True:
            before = scanner.mark()
            scanner.hit_end = False
            separated = not self._count or (yield from scanner.match(section.separator))
            while scanner.skip_space():
                yield
            start = scanner.offset() if self._count else self._start
            rule = yield from match_head(scanner, section)
            if rule is not None:
                if not opened and not self._count:
                    scanner.repaired(start, "the opening marker is missing")
                if not separated and not close.empty:
                    scanner.repaired(start, "the separator is missing")
                yield from self._read_call(rule, start, scanner.name, scanner.id, section.marked)
                if section.single:
                    return
            elif close.empty and self._count:
                scanner.restore(before)
                return
            elif not close.empty and (self._count or section.marked) and (yield from scanner.match(close)):
                if not self._count:
                    scanner.stray(self._start, "the markers hold no call")
                return
            elif not (opened and (yield from self._skip_stray_text())):
                yield from self._end_unclosed(before.offset)
                return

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
        mark, hit_end = scanner.mark(), scanner.hit_end
        for _ in range(MAX_STRAY_LENGTH):
            while scanner.waiting():
                yield
            if scanner.peek() == END or (
                (yield from scanner.at_word(opener.lead)) and (yield from scanner.at_marker(opener))
            ):
                break
            scanner.skip()
            if (yield from scanner.at_any([*heads, section.close.lead] if self._count else heads)):
                scanner.stray(mark.offset, "text stands between call markers")
                return True
        scanner.restore(mark)
        scanner.hit_end = hit_end
        return False

    def _read_call(self, rule: CallRule, start: int, name: str, written_id: str, marked: bool) -> Reading[None]:
        scanner, section = self._scanner, self.section
        self.last_rule = rule
        self._has_unquoted_values = self._has_unquoted_values or not rule.reader.quotes_strings
        self._call = call = PartialCall(start, self._tools, marked)
        call.written_id = written_id
        if name:
            call.set_name(name)
        if self._builder is not None and not self._unconfirmed:
            self._builder.call = call
        scanner.limit(scanner.offset() + MAX_CALL_LENGTH)
        if not rule.reader.quotes_strings:
            yield from self._skip_doubled_head(rule, name)
        yield from rule.reader.read(scanner, call)
        if not (yield from scanner.match(rule.tail)):
            if not (yield from self._ends_without_tail(rule, call)):
                raise MalformedCall("the call's closing marker was expected")
            scanner.repaired(start, "the call's closing marker is missing")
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

    def _skip_doubled_head(self, rule: CallRule, name: str) -> Reading[None]:
        scanner = self._scanner
        mark = scanner.mark()
        if (yield from scanner.match(rule.head)) and scanner.name == name:
            scanner.repaired(mark.offset, "a tag is doubled")
        else:
            scanner.restore(mark)

    def _ends_without_tail(self, rule: CallRule, call: PartialCall) -> Reading[bool]:
        """Rule 17: whether what follows shows that the model has finished the call."""
        scanner, section = self._scanner, self.section
        if not self._opened and call.arguments == ["{}"]:
            return False  # a head on its own is only a mention
        if (yield from scanner.at_marker(section.close)) or (yield from scanner.at_marker(section.open)):
            return True
        if (yield from scanner.at_marker(rule.head)) or (yield from scanner.turn_ends(rule.tail)):
            return True
        # Words on a new line go on with the answer. Anything else may be the rest of a broken call.
        mark = scanner.mark()
        while scanner.skip_space():
            yield
        goes_on = is_letter(scanner.peek()) and "\n" in scanner.slice(mark.offset, scanner.offset())
        scanner.restore(mark)
        return goes_on

    def _is_mention(self, rule: CallRule, call: PartialCall) -> bool:
        """Where nothing delimits the name, `<call> and </call>` and `<call>...</call>` read as calls."""
        if rule.head.last is not None or rule.reader.quotes_strings or call.arguments != ["{}"]:
            return False
        spaced = f" {call.name} " in self._scanner.slice(call.start, self._scanner.offset())
        return not call.tools.offers(call.name) and (spaced or not call.name.strip("."))

    def _commit(self) -> None:
        scanner, builder, repairs = self._scanner, self._builder, self._scanner.take_repairs()
        if builder is not None:
            for call in self._unconfirmed:
                builder.add_call(call)
            builder.note_all(repairs)
        self._needed_repair = self._needed_repair or bool(repairs)
        self._unconfirmed.clear()
        self.claimed = scanner.offset()


_INSIDE_DATA: Final = re.compile(r"""(?:[\[(=]|":|(?:["'\d\]}]|null|true|false),)\Z""")
_INSIDE_WORD: Final = re.compile(r"[\w\])]\Z")
_LOOK_BACK: Final = 32


def find_section(
    scanner: Scanner, sections: list[SectionRule], tools: Tools, router: TextRouter
) -> Reading[SectionRule | None]:
    """The section that starts at the cursor, if any. Takes nothing."""
    for each in sections:
        # Rule 17: a call with no marker is too like other text to be looked for everywhere.
        if not each.marked and (
            router.in_reasoning or not (router.fresh() or (yield from _is_apart(scanner, each, tools)))
        ):
            continue
        if (yield from _head_follows(scanner, each)) if each.open.empty else (yield from scanner.at_marker(each.open)):
            return each
    for each in sections:  # the opener may be missing
        if (
            not each.open.empty
            and (yield from scanner.at_any(each.heads))
            and (yield from _head_follows(scanner, each))
        ):
            return each
    return None


def match_head(scanner: Scanner, section: SectionRule) -> Reading[CallRule | None]:
    """Take the head of one of the section's calls, and stop where its arguments start."""
    for rule in section.calls:
        mark = scanner.mark()
        if (yield from scanner.match(rule.head)):
            if not rule.must_follow or (yield from _arguments_follow(scanner, rule)):
                return rule
            scanner.restore(mark)
    return None


def _arguments_follow(scanner: Scanner, rule: CallRule) -> Reading[bool]:
    while True:
        while scanner.skip_space():
            yield
        if scanner.peek() == END:
            return not rule.head.empty
        for word in rule.must_follow:
            if (yield from scanner.at_word(word)):
                return True
        if not (yield from scanner.skip_doubled()):
            return False


def _head_follows(scanner: Scanner, section: SectionRule) -> Reading[bool]:
    mark = scanner.mark()
    found = (yield from match_head(scanner, section)) is not None
    scanner.restore(mark)
    return found


def _is_apart(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[bool]:
    """Whether a bracket that could start a call is next, and is no part of some JSON, code or word before it."""
    if not (yield from scanner.at_any(section.leads)):
        return False
    before = scanner.slice(scanner.offset() - _LOOK_BACK, scanner.offset())
    if before.endswith("`") or _INSIDE_DATA.search(before.rstrip()[-6:]):
        return False
    return tools.known or not _INSIDE_WORD.search(before[-1:])
