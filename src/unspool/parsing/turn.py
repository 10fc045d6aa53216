"""Reading a turn from start to end.

A marker counts only in some places, and is text in the others. They are tried from the top:

                        in reasoning           before any content   right after a marker   in content
    reasoning closer    closes it              dropped, and noted   -                      -
    content opener      closes it              dropped              dropped                -
    reasoning opener    doubled, if first      opens reasoning      -                      -
    message header      ends the message       read                 read                   -
    call with a marker  a rehearsal            a call               a call                 a call
    call without one    -                      a call               a call                 a call, if it stands apart
    noise               -                      dropped              dropped                dropped
    end of the turn     ends it, if last       ends it              ends it                ends it

In a code fence, too, a call is only a rehearsal (rule 13); `router` has how those are settled. In a code
span it is text, and so is every marker in the strings of a JSON answer.
"""

from typing import Final, final

from mypy_extensions import i64

from unspool.message import Phase
from unspool.parsing.builder import MessageBuilder
from unspool.parsing.call_starts import find_section
from unspool.parsing.calls import SectionReader
from unspool.parsing.channels import Header, HeaderReader
from unspool.parsing.characters import END
from unspool.parsing.markers import Word
from unspool.parsing.quoting import JsonAnswer, skip_code_span
from unspool.parsing.router import TextRouter
from unspool.parsing.rules import ParseRules, SectionRule
from unspool.parsing.scanner import DOUBLED, MalformedCall, ProblemSpan, Reading, Scanner
from unspool.parsing.tools import Tools


@final
class TurnReader:
    """Reads a whole turn: passes its text to the router, and tries each marker where it counts."""

    def __init__(
        self, rules: ParseRules, scanner: Scanner, builder: MessageBuilder, tools: Tools, answer: JsonAnswer | None
    ) -> None:
        self.ended = False  # by an end marker
        self.end = 0  # the offset at which reading stopped
        self._rules: Final = rules
        self._scanner: Final = scanner
        self._builder: Final = builder
        self._tools: Final = tools
        self._answer: Final = answer
        self._router: Final = TextRouter(rules, scanner, builder)
        self._malformed: ProblemSpan | None = None  # the last such call, and its closer
        self._closer: Word | None = None
        self._tried_to = scanner.offset()  # how far the last rehearsal was read
        self._opened_in_output = False  # the reasoning's opener is not the prompt's
        self._reasoning_start = 0
        self._header_started = True  # a header's `start` has come since the last message
        self._passed_to: i64 = 0  # what follows is, or may be, a marker or a call
        self._section: SectionReader | None = None

    def phase(self) -> Phase:
        """What the next text belongs to."""
        if self._section is not None and self._section.recognised():
            return "call"
        if self._section is None and not self._router.enclosed():
            # The tag alone does not make a call, but the model is by now writing one.
            scanner, start = self._scanner, self._passed_to
            for tag in self._rules.call_tags:
                if scanner.stood_at(tag, start, scanner.slice(start, start + len(tag.text))):
                    return "call"
        return "reasoning" if self._router.in_reasoning else "content"

    def unsettled(self) -> int:
        """The offset from which what has been read may yet turn out to be content. A streaming call is past that."""
        if self._builder.call is not None and self._builder.call.index >= 0:
            return self._scanner.offset()
        if self._router.buffering:
            return self._router.buffered_from
        if self._section is not None:
            return self._section.claimed
        return self._passed_to

    def read(self, may_start_open: bool) -> Reading[None]:
        """Read to the end of the turn, and then pass over whatever else is fed."""
        scanner, router = self._scanner, self._router
        if may_start_open and (yield from self._closer_comes_first()):
            router.enter(router.reasoning)
        while True:
            self._pass_text()
            if scanner.waiting() or scanner.undecided(router.starts()):
                yield
            elif scanner.peek() != END and not (yield from self._read_marker()):
                start = scanner.offset()
                router.write(scanner.take(1), start)
            elif (self.ended or scanner.exhausted()) and not self._reads_again():
                break
        self.end = scanner.offset()
        self._settle(self.end)
        router.reasoning.finish()
        router.content.finish()
        while not scanner.closed:
            scanner.skip_to_end()
            yield

    def _closer_comes_first(self) -> Reading[bool]:
        """Whether a reasoning closer comes before any other marker. Takes nothing.

        With no prompt to tell, only that shows that the output began in reasoning.
        """
        scanner, rules = self._scanner, self._rules
        first = scanner.bookmark()
        while True:
            scanner.take_until(rules.before_reasoning)
            if scanner.waiting() or scanner.undecided(rules.before_reasoning):
                yield
                continue
            closes = yield from scanner.match_any(rules.reasoning_close)
            if closes or scanner.peek() == END or (yield from scanner.match_any(rules.settle_start)):
                scanner.restore(first)
                return closes
            scanner.skip()

    def _pass_text(self) -> None:
        """Write the text up to the next word that could start a marker."""
        start = self._scanner.offset()
        text = self._scanner.take_until(self._router.starts())
        if text:
            self._router.write(text, start, self._scanner.took_plain_text)
        self._passed_to = start + len(text)

    def _reads_again(self) -> bool:
        """At the end of the turn, decide on buffered rehearsals, and say whether to read them again as real calls."""
        scanner, router = self._scanner, self._router
        if not self.ended:
            router.interrupt(scanner.offset())
            if scanner.truncated:
                router.release(scanner.offset())
        if router.in_reasoning and (self.ended or not scanner.truncated):
            end = scanner.offset()
            if router.buffering:
                end = router.buffered_from
            self._builder.note("repaired", self._reasoning_start, max(end, 0), "the reasoning is not closed")
        if not router.buffering:
            return False
        router.make_rehearsals_real()
        self._tried_to = scanner.offset()
        self.ended = False
        return True

    def _read_marker(self) -> Reading[bool]:
        """Read what starts at the cursor, if it is a marker in this place."""
        scanner, router = self._scanner, self._router
        start = scanner.offset()
        scanner.hit_end = False
        if self._answer is not None and self._answer.encloses(start, is_tag=chr(scanner.peek()) not in "{["):
            return False
        if router.in_reasoning and (yield from self._read_in_reasoning(start)):
            return True
        if router.fresh() and (yield from self._read_before_text(start)):
            return True
        section = yield from find_section(scanner, self._rules.sections, self._tools, router)
        if section is not None:
            router.interrupt(start)
            if router.enclosed():
                return (yield from self._rehearse(section, start))
            if router.open_span() and (yield from self._read_code_span(section, start)):
                return True
            return (yield from self._read_calls(section, start, addressee=""))
        if not router.in_reasoning and not router.buffering and (yield from self._read_noise(start)):
            return True
        return (yield from self._read_end(start)) or (yield from self._read_false_start(start))

    def _read_in_reasoning(self, start: int) -> Reading[bool]:
        """Read a marker that ends the reasoning, or repeats its opener."""
        scanner, router = self._scanner, self._router
        closed = yield from scanner.match_any(self._rules.reasoning_closers)
        if closed or (yield from scanner.match_any(self._rules.content_open)):
            if not closed and router.reasoning.started:
                self._repaired(start, "the reasoning is not closed")
            router.release(start)
            router.enter(router.content)
            return True
        if self._rules.header is not None and (yield from self._read_unended(self._rules.header, start)):
            return True
        if (
            router.reasoning.started
            or router.buffering
            or not (yield from scanner.match_any(self._rules.reasoning_open))
        ):
            return False
        if self._opened_in_output:  # models often repeat an opener that the prompt has, which is no fault
            self._repaired(start, DOUBLED)
        return True

    def _read_unended(self, headers: HeaderReader, start: int) -> Reading[bool]:
        """Read a header inside reasoning. It ends the reasoning, unless it is a call's: that may be a rehearsal."""
        scanner, router = self._scanner, self._router
        bookmark = scanner.bookmark()
        header = yield from headers.read_next(scanner)
        if header is None:
            return False
        if header.recipient and router.enclosed():
            router.buffer_from(start)
            return True
        self._repaired(start, "the message before this header lacks its end")
        scanner.restore(bookmark)
        router.release(start)
        router.enter(router.content)
        return True

    def _read_before_text(self, start: int) -> Reading[bool]:
        """Read one of the markers that count only where no content has come since the last one."""
        scanner, rules, router = self._scanner, self._rules, self._router
        if not router.content.started and (yield from scanner.match_any(rules.reasoning_open)):
            if self._opened_in_output or router.reasoning.started:
                self._repaired(start, "the reasoning opens again")
            self._opened_in_output = start >= 0
            self._reasoning_start = max(start, 0)
            router.enter(router.reasoning)
            return True
        if (yield from scanner.match_any(rules.content_open)):
            router.enter(router.content)
            return True
        return rules.header is not None and (yield from self._read_message(rules.header, start))

    def _read_noise(self, start: int) -> Reading[bool]:
        """Drop a marker that means nothing here: a doubled closer, the format's noise, or a lone reasoning closer."""
        scanner, rules, content = self._scanner, self._rules, self._router.content
        last = scanner.last_tag
        if content.after_marker and last is not None and rules.is_closing(last) and (yield from scanner.at_word(last)):
            scanner.skip(len(last.text))
            self._repaired(start, DOUBLED)
            return True
        if rules.header is not None and (yield from scanner.match(rules.header.start)):
            self._header_started = True
        elif not (yield from scanner.match_any(rules.noise)):
            if content.started or not (yield from scanner.match_any(rules.reasoning_close)):
                return False
            self._repaired(start, "a closer has no reasoning to close")
        self._router.enter(content)
        return True

    def _read_end(self, start: int) -> Reading[bool]:
        """Read a marker that ends the turn."""
        scanner = self._scanner
        bookmark = scanner.bookmark()
        if not (yield from scanner.match_any(self._rules.ends)):
            return False
        if self._router.in_reasoning:
            # Reasoning that goes on has only mentioned the marker.
            while scanner.skip_space():
                yield
            if scanner.peek() != END:
                scanner.restore(bookmark)
                return False
        self.ended = True
        self._router.interrupt(start)
        return True

    def _read_message(self, headers: HeaderReader, start: int) -> Reading[bool]:
        """Read a channel format's header, and the body too if that is not text."""
        scanner, router = self._scanner, self._router
        header: Header | None = None
        scanner.take_repairs()
        try:
            header = yield from headers.read(scanner)
        except MalformedCall as fault:
            truncated = scanner.hit_end and scanner.truncated
            self._fail(start, str(fault), truncated, closer=headers.ends[0].last)
            return True
        if header is None:
            return False
        self._builder.note_all(scanner.take_repairs())
        if not self._header_started:
            self._repaired(start, "a header lacks its start")
        self._header_started = False
        self._settle(start)
        if not header.recipient:
            self._reasoning_start = max(start, 0)
            router.enter(router.reasoning if header.is_reasoning else router.content)
            yield from scanner.skip_doubled()
            self._builder.note_all(scanner.take_repairs())
        elif not header.tool:
            yield from headers.skip_body(scanner)
            detail = f"the recipient {header.recipient!r} is not a function"
            self._builder.set_aside("unknown_tool", start, scanner.offset(), detail)
            router.enter(router.content)
        elif self._rules.addressed_call is None:
            router.write_from(start)
        else:
            yield from self._read_calls(self._rules.addressed_call, start, header.tool)
        return True

    def _read_calls(self, section: SectionRule, start: int, addressee: str) -> Reading[bool]:
        """Read a section of real calls, and say whether any text was taken."""
        scanner, router = self._scanner, self._router
        self._section = reader = SectionReader(scanner, self._tools, section, start, self._builder)
        yield from reader.read(addressee)
        self._section = None
        if reader.claimed > start:
            self._settle(start)
            router.enter(router.content)
        if reader.failure and reader.recognised():
            closer = reader.section.close.last or reader.last_rule.tail.last
            self._fail(reader.claimed, reader.failure, reader.truncated, closer)
        elif reader.failure:
            router.write_from(reader.claimed)
        return scanner.offset() > start

    def _rehearse(self, section: SectionRule, start: int) -> Reading[bool]:
        """Try a call out. What is not complete is read again as text, so that it cannot hide its enclosure's closer."""
        scanner = self._scanner
        if start < self._tried_to:  # trying again in text that a failed try has covered would be quadratic
            return False
        reader = yield from self._try_out(section, start)
        if reader.claimed == start or reader.borrows_ending(self._router.enclosure_closers()):
            scanner.seek(start)
            return False
        scanner.seek(reader.claimed)
        self._router.buffer_from(start)
        return True

    def _try_out(self, section: SectionRule, start: int) -> Reading[SectionReader]:
        """Read a section of calls without adding anything to the message."""
        reader = SectionReader(self._scanner, self._tools, section, start, builder=None)
        yield from reader.read()
        self._tried_to = self._scanner.offset()
        return reader

    def _read_code_span(self, section: SectionRule | None, start: int) -> Reading[bool]:
        """Take as text the rest of the open code span, if it closes on this line."""
        scanner, router = self._scanner, self._router
        opener = router.open_span()
        bookmark = scanner.bookmark()
        if section is not None and start >= self._tried_to:
            # The backticks in a call's own arguments close nothing.
            reader = yield from self._try_out(section, start)
            if "\n" in scanner.slice(start, reader.claimed):
                scanner.seek(start)
            else:
                scanner.seek(reader.claimed)
        closed = yield from skip_code_span(scanner, opener)
        if closed:
            router.write_from(start)
        else:
            scanner.restore(bookmark)
        router.leave_span()
        return closed

    def _read_false_start(self, start: int) -> Reading[bool]:
        """Take a call's first marker, after which no call can be read, and note the problem."""
        scanner = self._scanner
        truncated = scanner.hit_end and scanner.truncated
        if self._router.enclosed():
            return False
        for section in self._rules.sections:
            if not section.marked:
                continue
            for lead in section.leads:
                if lead is None or not _announces_call(lead, truncated) or not (yield from scanner.at_word(lead)):
                    continue
                if self._router.open_span() and (yield from self._read_code_span(None, start)):
                    return True
                scanner.skip(len(lead.text))
                closer = section.close.last or section.calls[0].tail.last
                self._fail(start, "no call follows the marker", truncated, closer)
                return True
        return False

    def _repaired(self, start: int, detail: str) -> None:
        self._builder.note("repaired", start, self._scanner.offset(), detail)

    def _fail(self, start: int, detail: str, truncated: bool, closer: Word | None) -> None:
        """Note that the call from `start` fails at the cursor: it was `truncated`, or `detail` has the reason."""
        scanner = self._scanner
        self._settle(start)
        if truncated:
            scanner.skip_to_end()
            self._builder.set_aside("truncated", start, scanner.offset(), "the length limit cut the call")
            self._router.content.marker()
            return
        self._malformed = self._builder.note("malformed", start, scanner.offset(), detail)
        self._closer = closer
        self._router.write_from(start)

    def _settle(self, end: int) -> None:
        """Extend the last malformed call's problem to its closer, or else to `end`.

        Reading stops at a call's first fault, but its problem should quote all of it.
        """
        problem, closer = self._malformed, self._closer
        self._malformed = None
        if problem is None or end <= problem.end or self._router.content.stopped:
            return
        if closer is not None:
            position = self._scanner.slice(problem.end, end).find(closer.text)
            if position >= 0:
                end = problem.end + position + len(closer.text)
        problem.end = end


def _announces_call(lead: Word, truncated: bool) -> bool:
    """Whether a call's first word proves an attempt at one.

    A word such as `Action:` may be only that, but signs at the very end are the start of a call that was cut.
    """
    return lead.is_tag or (truncated and not lead.text[0].isalnum())
