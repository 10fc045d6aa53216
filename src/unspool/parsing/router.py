"""The text of a turn: which field it goes to, and what of it is held back as a possible rehearsal.

A call inside reasoning or a code fence is only tried out. If it is complete, everything from its start is held.
When the enclosure closes, that text is released as it stands; if the turn stops first, it is read again and this
time the calls are real.
"""

import re
from typing import Final, final

from mypy_extensions import i64

from unspool.parsing.builder import MessageBuilder
from unspool.parsing.characters import NEWLINE, is_letter, is_space
from unspool.parsing.markers import MarkerStarts
from unspool.parsing.rules import ParseRules
from unspool.parsing.scanner import Scanner
from unspool.parsing.text import TextField


@final
class TextRouter:
    def __init__(self, rules: ParseRules, scanner: Scanner, builder: MessageBuilder) -> None:
        self.reasoning: Final = builder.reasoning
        self.content: Final = builder.content
        self.content.pads_start = rules.pads_start
        self.content.pads_end = rules.pads_end
        self.in_reasoning = False
        self.holding = False
        self._field = self.content
        self._rules: Final = rules
        self._scanner: Final = scanner
        self._fences = Fences()
        self._watches_fences: Final = bool(rules.sections)
        self.held_from: i64 = 0
        self._held_in_fence = False
        self._went_back = False
        self._span = ""  # the backticks of the code span that is open at `_spans_seen_to`
        self._spans_seen_to = scanner.offset()
        self._rehearsals_are_real = False

    def starts(self) -> MarkerStarts:
        """The words that could start a marker here."""
        field, rules = self._field, self._rules
        if self.in_reasoning:
            return rules.in_reasoning if field.started else rules.before_reasoning
        if not field.started:
            return rules.before_content
        return rules.after_marker if field.after_marker else rules.in_content

    def fresh(self) -> bool:
        """Whether this is content, of which there has been none since the last marker."""
        return not self.in_reasoning and (self.content.after_marker or not self.content.started)

    def write(self, text: str, start: i64, within_line: bool = False) -> None:
        fence_closed = self._watches_fences and not (within_line and self._fences.idle()) and self._fences.observe(text)
        if not self.holding:
            self._field.write(text, start)
        elif fence_closed and self._held_in_fence:
            self.release(start + len(text))

    def write_from(self, start: i64) -> None:
        """What was read from `start` to the cursor is text after all."""
        self.write(self._scanner.slice(start, self._scanner.offset()), start)

    def enter(self, field: TextField) -> None:
        """A marker has been read, after which text belongs to `field`."""
        self._field.marker()
        self._field = field
        self.in_reasoning = field is self.reasoning
        field.marker()
        self._fences = Fences()
        self.leave_span()

    def open_span(self) -> str:
        """The backticks of a code span that is open on this line. Looking back costs nothing until a call comes."""
        if self.holding or self.fresh():
            return ""
        end = self._scanner.offset()
        _, newline, line = self._scanner.slice(min(self._spans_seen_to, end), end).rpartition("\n")
        self._span, self._spans_seen_to = "" if newline else self._span, end
        for run in _BACKTICKS.findall(line) if "`" in line else []:
            self._span = "" if run == self._span else self._span or run
        return self._span

    def leave_span(self) -> None:
        self._span, self._spans_seen_to = "", self._scanner.offset()

    def interrupt(self, offset: i64) -> None:
        """Something other than text starts here, which settles a fence that stands right before it."""
        if self._fences.end_run() and self._held_in_fence:
            self.release(offset)

    def enclosed(self) -> bool:
        return not self._rehearsals_are_real and (self.in_reasoning or self._fences.inside())

    def enclosure_closers(self) -> list[str]:
        closers = ["\n```", "\n~~~"] if self._fences.inside() else []
        if self.in_reasoning:
            closers += [marker.lead.text for marker in self._rules.reasoning_enders if marker.lead is not None]
        return closers

    def hold(self, start: i64) -> None:
        """A complete rehearsal stands from `start` to the cursor."""
        if not self.holding and self._scanner.offset() > 0:
            self.holding = True
            self.held_from = start
            self._held_in_fence = self._fences.inside()
        self._fences.new_line()

    def release(self, end: i64) -> None:
        if self.holding:
            self.holding = self._held_in_fence = False
            self._field.write(self._scanner.slice(self.held_from, end), self.held_from)

    def make_rehearsals_real(self) -> None:
        """Go back to the first held call, to read it and all that follows as content."""
        self._scanner.seek(self.held_from)
        # After reasoning that never closed, fences still count. But going back again and again would be quadratic.
        self._rehearsals_are_real = self._held_in_fence or self._went_back
        self._went_back = True
        self.holding = self._held_in_fence = False
        self.enter(self.content)


_BACKTICKS: Final = re.compile("`+")
_BACKTICK: Final = 96
_TILDE: Final = 126
_LIST_AND_QUOTE_MARKS: Final = ">-*+.0123456789"


@final
class Fences:
    """Watches text go by, and holds none of it."""

    def __init__(self) -> None:
        self._fence: i64 = 0  # the character of the open fence
        self._fence_length: i64 = 0
        self._run: i64 = 0  # the character of the run that may become a fence
        self._run_length: i64 = 0
        self._line_is_blank = True
        self._on_opening_line = False

    def inside(self) -> bool:
        return self._fence != 0

    def idle(self) -> bool:
        """Whether nothing on the rest of this line can open or close a block."""
        return self._run == 0 and not self._line_is_blank and not self._on_opening_line

    def observe(self, text: str) -> bool:
        """Whether a block closes in this text."""
        if self.idle() and "\n" not in text:
            return False
        closes = False
        length: i64 = len(text)
        for index in range(length):
            char: i64 = ord(text[index])
            if self._run:
                if char == self._run:
                    self._run_length += 1
                    continue
                closes = self.end_run(char) or closes
            if char == NEWLINE:
                self.new_line()
            elif self._line_is_blank or self._on_opening_line:
                if char == _BACKTICK or char == _TILDE:
                    self._run = char
                    self._run_length = 1
                if not is_space(char) and chr(char) not in _LIST_AND_QUOTE_MARKS:
                    self._line_is_blank = False
        return closes

    def new_line(self) -> None:
        self._line_is_blank = True
        self._on_opening_line = False

    def end_run(self, following: i64 = NEWLINE) -> bool:
        """Settle the backticks or tildes just seen, and say whether they close a block."""
        char, length = self._run, self._run_length
        self._run = self._run_length = 0
        if not self._fence:
            if length >= 3:
                self._fence, self._fence_length = char, length
                self._on_opening_line = True
            return False
        if char != self._fence or length < self._fence_length or is_letter(following):
            return False
        self._fence = 0
        self._on_opening_line = False
        return True
