"""The text of a turn: which field it goes to, and what of it is buffered as a possible rehearsal.

A call inside reasoning or a code fence is only tried out. If it is complete, everything from its start is buffered.
When the enclosure closes, that text is released as it stands; if the turn stops first, it is read again and this
time the calls are real.
"""

from typing import Final, final

from mypy_extensions import i64

from unspool.parsing.builder import MessageBuilder
from unspool.parsing.markers import MarkerStarts
from unspool.parsing.quoting import Fences, span_after
from unspool.parsing.rules import ParseRules
from unspool.parsing.scanner import Scanner
from unspool.parsing.text import TextField


@final
class TextRouter:
    """Writes text to the field that the turn is in, and keeps track of the code that it quotes."""

    def __init__(self, rules: ParseRules, scanner: Scanner, builder: MessageBuilder) -> None:
        self.reasoning: Final = builder.reasoning
        self.content: Final = builder.content
        self.content.pads_start = rules.pads_start
        self.content.pads_end = rules.pads_end
        self.in_reasoning = False
        self.buffering = False
        self._field = self.content
        self._rules: Final = rules
        self._scanner: Final = scanner
        self._fences = Fences()
        self._watches_fences: Final = bool(rules.sections)
        self.buffered_from: i64 = 0
        self._buffered_in_fence = False
        self._went_back = False  # to read rehearsals as real calls
        self._span = ""  # the backticks of the code span that is open at `_spans_seen_to`
        self._spans_seen_to = scanner.offset()
        self._rehearsals_are_real = False

    def starts(self) -> MarkerStarts:
        """The words that could start a marker here."""
        field, rules = self._field, self._rules
        if self.in_reasoning:
            if field.started:
                return rules.in_reasoning
            return rules.before_reasoning
        if not field.started:
            return rules.before_content
        if field.after_marker:
            return rules.after_marker
        return rules.in_content

    def fresh(self) -> bool:
        """Whether this is content, of which there has been none since the last marker."""
        return not self.in_reasoning and (self.content.after_marker or not self.content.started)

    def write(self, text: str, start: i64, within_line: bool = False) -> None:
        """Write text that stands at offset `start`. With `within_line`, it is known to have no line break."""
        fence_closed = False
        if self._watches_fences and not (within_line and self._fences.idle()):
            fence_closed = self._fences.observe(text)
        if not self.buffering:
            self._field.write(text, start)
        elif fence_closed and self._buffered_in_fence:
            self.release(start + len(text))

    def write_from(self, start: i64) -> None:
        """Write what was read from `start` to the cursor, which is text after all."""
        self.write(self._scanner.slice(start, self._scanner.offset()), start)

    def enter(self, field: TextField) -> None:
        """Go on in `field`, after a marker."""
        self._field.marker()
        self._field = field
        self.in_reasoning = field is self.reasoning
        field.marker()
        self._fences = Fences()
        self.leave_span()

    def open_span(self) -> str:
        """The backticks of a code span that is open on this line, or "".

        It looks back over the text, so that spans cost nothing until a call comes.
        """
        if self.buffering or self.fresh():
            return ""
        end = self._scanner.offset()
        _, newline, line = self._scanner.slice(min(self._spans_seen_to, end), end).rpartition("\n")
        self._spans_seen_to = end
        if newline:
            self._span = ""
        self._span = span_after(line, self._span)
        return self._span

    def leave_span(self) -> None:
        self._span = ""
        self._spans_seen_to = self._scanner.offset()

    def interrupt(self, offset: i64) -> None:
        """Settle a fence that stands right before `offset`, where something other than text starts."""
        if self._fences.end_run() and self._buffered_in_fence:
            self.release(offset)

    def enclosed(self) -> bool:
        """Whether a call here would be only a rehearsal."""
        return not self._rehearsals_are_real and (self.in_reasoning or self._fences.inside())

    def enclosure_closers(self) -> list[str]:
        """List the texts that would end the reasoning or the fenced block that the cursor is in."""
        closers: list[str] = []
        if self._fences.inside():
            closers += ["\n```", "\n~~~"]
        if self.in_reasoning:
            closers += [marker.lead.text for marker in self._rules.reasoning_enders if marker.lead is not None]
        return closers

    def buffer_from(self, start: i64) -> None:
        """Start to buffer at `start`, from where a complete rehearsal runs to the cursor."""
        if not self.buffering and self._scanner.offset() > 0:
            self.buffering = True
            self.buffered_from = start
            self._buffered_in_fence = self._fences.inside()
        self._fences.new_line()

    def release(self, end: i64) -> None:
        """Write the buffered text up to `end` as it stands."""
        if self.buffering:
            self.buffering = self._buffered_in_fence = False
            self._field.write(self._scanner.slice(self.buffered_from, end), self.buffered_from)

    def make_rehearsals_real(self) -> None:
        """Go back to the first buffered call, to read it and all that follows as content."""
        self._scanner.seek(self.buffered_from)
        # After reasoning that never closed, fences still count. But going back again and again would be quadratic.
        self._rehearsals_are_real = self._buffered_in_fence or self._went_back
        self._went_back = True
        self.buffering = self._buffered_in_fence = False
        self.enter(self.content)
