"""The text of a turn: which field it goes to, and what of it is held back as a possible rehearsal.

A call inside reasoning or a code fence is only tried out. If it is complete, everything from its start is held.
When the enclosure closes, that text is released as it stands; if the turn stops first, it is read again and this
time the calls are real.
"""

from typing import Final, final

from mypy_extensions import i64

from unspool.parsing.fences import Fences
from unspool.parsing.fields import TextField
from unspool.parsing.grammar import Grammar
from unspool.parsing.markers import Lookout
from unspool.parsing.scanner import Scanner
from unspool.parsing.transcript import Transcript


@final
class Prose:
    def __init__(self, grammar: Grammar, scanner: Scanner, transcript: Transcript) -> None:
        self.reasoning: Final = transcript.reasoning
        self.content: Final = transcript.content
        self.content.pads_start = grammar.pads_start
        self.content.pads_end = grammar.pads_end
        self.in_reasoning = False
        self.holding = False
        self._field = self.content
        self._grammar: Final = grammar
        self._scanner: Final = scanner
        self._fences = Fences()
        self._watches_fences: Final = bool(grammar.runs)
        self.held_from: i64 = 0
        self._held_in_fence = False
        self._went_back = False
        self._rehearsals_are_real = False

    def lookout(self) -> Lookout:
        """The words that could start a marker here."""
        field, grammar = self._field, self._grammar
        if self.in_reasoning:
            return grammar.in_reasoning if field.started else grammar.before_reasoning
        if not field.started:
            return grammar.before_content
        return grammar.after_marker if field.after_marker else grammar.in_content

    def fresh(self) -> bool:
        """Whether this is content, of which there has been none since the last marker."""
        return not self.in_reasoning and (self.content.after_marker or not self.content.started)

    def write(self, text: str, start: i64) -> None:
        fence_closed = self._watches_fences and self._fences.observe(text)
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

    def interrupt(self, offset: i64) -> None:
        """Something other than text starts here, which settles a fence that stands right before it."""
        if self._fences.end_run() and self._held_in_fence:
            self.release(offset)

    def enclosed(self) -> bool:
        return not self._rehearsals_are_real and (self.in_reasoning or self._fences.inside())

    def enclosure_closers(self) -> list[str]:
        closers = ["\n```", "\n~~~"] if self._fences.inside() else []
        if self.in_reasoning:
            closers += [marker.lead.text for marker in self._grammar.reasoning_enders if marker.lead is not None]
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
