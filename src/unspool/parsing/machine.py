"""The one state machine.

Theory of operation
-------------------
The machine is a generator that reads a turn from start to end, and yields whenever it runs out of text. A feed
appends to the scanner and resumes it. There is no other way in, so parsing and streaming cannot disagree.

    TurnReader           passes text on, up to the next word that could start a marker, and tries what may stand there
      SectionReader      reads a section of calls: the markers around and between them
        ArgumentReader   turns one call's arguments into JSON text

All three read from one `Scanner` by the same `ParseRules`, and write to one `MessageBuilder`, which decides when each
result goes to the sink.

A reader goes back only after a look ahead, or after a rehearsal (see `router`). A look ahead is bounded, or else is
never made twice over the same text, and neither is a rehearsal. So no character is read more than a fixed number
of times.
"""

import re
from typing import Final, final

from unspool.formats.call_ids import CallIds
from unspool.formats.checks import MAX_PATTERN_LENGTH
from unspool.message import FinishReason, Phase, Problem
from unspool.parsing.builder import MessageBuilder
from unspool.parsing.demands import NO_DEMANDS
from unspool.parsing.markers import Marker
from unspool.parsing.options import Options
from unspool.parsing.quoting import JsonAnswer
from unspool.parsing.rules import ParseRules
from unspool.parsing.scanner import Scanner, resume
from unspool.parsing.sink import Sink
from unspool.parsing.turn import TurnReader


@final
class Machine:
    """Reads one output, and sends its results to the sink.

    `prompt` is the prompt's text, or the end of it; None if there is no prompt. If it came from ids, `masked` is
    the same with the first character of each marker's look-alike blanked out. `history` has at least the heads of
    all the prompt's calls.
    """

    def __init__(
        self, rules: ParseRules, sink: Sink, options: Options, prompt: str | None, *, masked: str = "", history: str
    ) -> None:
        markers = rules.prompt_reader.replay(masked or prompt)
        replay = markers
        if prompt:  # take the same stretch of it, without the mask
            replay = prompt[len(prompt) - len(markers) :]
        index = max(options.call_index, rules.prompt_reader.call_index(history, markers))
        self.scanner: Final = Scanner(replay, rules.ends)
        self.builder: Final = MessageBuilder(sink, CallIds(rules.call_id, index, options.seed), options)
        self.finish_reason: FinishReason | None = None
        self._rules: Final = rules
        self._tools: Final = options.tools
        self._has_demands: Final = options.demands is not NO_DEMANDS
        self._answer: JsonAnswer | None = None
        if options.json_answer:
            self._answer = JsonAnswer(self.scanner, self.builder.content)
        self._turn: Final = TurnReader(rules, self.scanner, self.builder, options.tools, self._answer)
        self._reading: Final = self._turn.read(may_start_open=prompt is None and rules.may_start_open)
        self._allow_markers(markers, -len(markers))
        if replay:
            resume(self._reading)

    def push(self, text: str) -> None:
        """Read text in which a marker that has a token counts only where `allow_marker` has said so."""
        self.scanner.push(text)
        resume(self._reading)

    def push_text(self, text: str) -> None:
        """Read text in which markers count by their spelling."""
        self._allow_markers(text, self.scanner.length)
        self.push(text)

    def allow_marker(self, offset: int) -> None:
        """Say that a marker's token starts at this offset, in text that is about to be pushed."""
        self.scanner.token_starts[offset] = True

    def flush(self) -> None:
        """End a feed: a call that has run past the hold is sent as far as it has come."""
        self.builder.stream(self.scanner.offset())

    def stopped(self) -> bool:
        """Whether an end marker or a stop string was met."""
        return self._turn.ended or self.builder.content.stopped

    def finish(self, truncated: bool | None) -> None:
        """End the output. If `truncated` is None, it was cut unless it ends as a turn does."""
        if truncated is None:
            truncated = not self._ends_as_a_turn()
        self.scanner.finish(truncated)
        resume(self._reading)
        if truncated and not self.stopped():
            self.finish_reason = "length"
            return
        self.finish_reason = "tool_calls" if self.builder.calls else "stop"
        # A stop string is the client's own cut, so what it leaves is no fault of the model.
        if self._has_demands and not self.builder.content.stopped:
            self.builder.check_demands(self.output(), self._tools)

    def phase(self) -> Phase:
        return self._turn.phase()

    def is_settled(self) -> bool:
        """Whether all that was read has its place, so that no marker can be half written."""
        return not self.scanner.slice(max(self._turn.unsettled(), 0), self.scanner.length).strip()

    def has_only_reasoning(self) -> bool:
        """Whether the output so far has reasoning, and neither content nor a call."""
        builder = self.builder
        if not builder.reasoning.started or builder.content.started or builder.calls or builder.breach:
            return False
        return self.phase() != "call" and self.is_settled()

    def settled(self) -> int:
        """The offset before which no stop string can start; once one has matched, where it does."""
        if self.finish_reason is None:
            return self.builder.content.unsent(otherwise=self._turn.unsettled())
        return self.builder.content.unsent(otherwise=self.scanner.length)

    def output(self) -> str:
        """All the text that has been pushed."""
        return "".join(self.scanner.pieces[1:])

    def turn_end(self) -> int:
        """The offset after the marker that ended the turn, or else after all the text."""
        if self._turn.ended:
            return max(self._turn.end, 0)
        return self.scanner.length

    def problems(self, output: str) -> list[Problem]:
        """List the problems that were noted, and the markers that are out of place in the content."""
        problems = self.builder.problems(output)
        segments = self.builder.content.segments()
        json_end = 0
        if self._answer is not None and segments:
            json_end = self._answer.end(segments[-1].end)
        for segment in segments:
            start = max(segment.start, json_end)
            for found in self._find(self._rules.misplaced, output, start, segment.end):
                problems.append(Problem("stray", found[0], "a reasoning marker is in the answer", found.start()))
            # A call that failed leaves its parts too, and has its own problem.
            if not problems and (leftover := self._find_leftover(output, start, segment.end)):
                problems.append(Problem("stray", leftover[0], "a part of a call is in the answer", leftover.start()))
        return problems

    def _ends_as_a_turn(self) -> bool:
        output = self.output().rstrip()
        start = max(len(output) - MAX_PATTERN_LENGTH, 0)
        last_words = self._find(self._rules.last_words, output, start, len(output))
        return any([found.end() == len(output) for found in last_words])

    def _find_leftover(self, output: str, start: int, end: int) -> re.Match[str] | None:
        """Find the first part of a call between two offsets. A tag counts only in its own tokens."""
        leftovers = self._rules.leftovers
        if leftovers is None:
            return None
        for found in leftovers.find(output, start, end, self._tools):
            tag = leftovers.tags.get(found[0])
            if tag is None or self.scanner.stood_at(tag, found.start(), found[0]):
                return found
        return None

    def _find(self, markers: list[Marker], output: str, start: int, end: int) -> list[re.Match[str]]:
        """Find where the markers stood in the output, in their own tokens."""
        by_start: dict[int, re.Match[str]] = {}  # two spellings may share a start
        for marker in markers:
            for found in marker.find_all(output, start, end):
                if self.scanner.stood_at(marker.lead, found.start(), found[0]):
                    by_start.setdefault(found.start(), found)
        return list(by_start.values())

    def _allow_markers(self, text: str, start: int) -> None:
        """Let every marker that is spelled in this text count, which stands at offset `start`."""
        for first in self._rules.token_firsts:
            index = text.find(first)
            while index >= 0:
                self.scanner.token_starts[start + index] = True
                index = text.find(first, index + 1)
