"""The one state machine.

Theory of operation
-------------------
The machine is a generator that reads a turn from start to end, and yields whenever it runs out of text. A feed
appends to the scanner and resumes it. There is no other way in, so a whole parse and a stream cannot disagree.

    TurnReader        passes text on, up to the next word that could start a marker, and tries what may stand there
      RunReader       reads a run of calls: the markers around and between them
        Reader        turns one call's arguments into JSON text

All three read from one `Scanner` by the rules of one `Grammar`, and write to one `Transcript`, which decides when
each result goes to the sink.

A reader goes back only after a look ahead, which is bounded, or after a rehearsal (see `prose`), and no two
rehearsals cover the same text. So no character is read more than a fixed number of times.
"""

import re
from typing import Final, final

from unspool.formats.checks import MAX_PATTERN_LENGTH
from unspool.message import FinishReason, Problem
from unspool.parsing.call_ids import CallIds
from unspool.parsing.grammar import Grammar
from unspool.parsing.markers import Marker
from unspool.parsing.scanner import Note, Scanner, resume
from unspool.parsing.sink import Sink
from unspool.parsing.tools import Tools
from unspool.parsing.transcript import Transcript
from unspool.parsing.turn import TurnReader


@final
class Machine:
    """`prompt` is the prompt's text, or the end of it; None if there is no prompt.

    If it came from ids, `masked` is the same with the first character of each marker's look-alike blanked out.
    """

    def __init__(
        self,
        grammar: Grammar,
        sink: Sink,
        tools: Tools,
        prompt: str | None,
        hold: int | None,
        stops: list[str],
        earlier_calls: int = 0,
        max_calls: int | None = None,
        masked: str | None = None,
        seed: str | None = None,
    ) -> None:
        markers = grammar.prompt_reader.replay(masked or prompt)
        replay = prompt[len(prompt) - len(markers) :] if prompt else markers
        self.scanner: Final = Scanner(replay, grammar.ends)
        self.transcript: Final = Transcript(sink, CallIds(grammar.call_id, earlier_calls, seed), stops, hold, max_calls)
        self._grammar: Final = grammar
        self._turn: Final = TurnReader(grammar, self.scanner, self.transcript, tools)
        self._reading: Final = self._turn.read()
        self._allow_markers(markers, -len(markers))

    def push(self, text: str) -> None:
        """Read text in which a marker that has a token counts only where `allow_marker` has said so."""
        self.scanner.push(text)
        resume(self._reading)

    def push_text(self, text: str) -> None:
        """Read text in which markers count by their spelling."""
        self._allow_markers(text, self.scanner.length)
        self.push(text)

    def allow_marker(self, offset: int) -> None:
        """A marker's token starts at this offset, in text that is about to be pushed."""
        self.scanner.token_starts[offset] = True

    def flush(self) -> None:
        """End a feed: a call that has run past the hold is sent as far as it has come."""
        self.transcript.stream(self.scanner.offset())

    def stopped(self) -> bool:
        """Whether an end marker or a stop string was met."""
        return self._turn.ended or self.transcript.content.stopped

    def finish(self, cut: bool | None) -> FinishReason:
        """With None, the output was cut unless it ends as a turn does."""
        if cut is None:
            output = self.output().rstrip()
            tail = self._find(self._grammar.last_words, output, max(len(output) - MAX_PATTERN_LENGTH, 0), len(output))
            cut = not any([found.end() == len(output) for found in tail])
        self.scanner.finish(cut)
        resume(self._reading)
        if cut and not self.stopped():
            return "length"
        return "tool_calls" if self.transcript.has_calls() else "stop"

    def output(self) -> str:
        return "".join(self.scanner.pieces[1:])

    def turn_end(self) -> int:
        """The offset after the marker that ended the turn, or else after all the text."""
        return max(self._turn.end, 0) if self._turn.ended else self.scanner.length

    def problems(self, output: str) -> list[Problem]:
        # Looking for these only now spares the answer from being held at every `<`.
        misplaced: list[Note] = []
        for segment in self.transcript.content.segments():
            for found in self._find(self._grammar.misplaced, output, segment.start, segment.end):
                misplaced.append(Note("stray", found.start(), found.end(), "a reasoning marker is in the answer"))
        return self.transcript.problems(output, misplaced)

    def _find(self, markers: list[Marker], output: str, start: int, end: int) -> list[re.Match[str]]:
        spelled = [(marker.lead, found) for marker in markers for found in marker.find_all(output, start, end)]
        return [found for lead, found in spelled if lead is not None and self.scanner.has_tokens(lead, found.start())]

    def _allow_markers(self, text: str, start: int) -> None:
        for first in self._grammar.token_firsts:
            index = text.find(first)
            while index >= 0:
                self.scanner.token_starts[start + index] = True
                index = text.find(first, index + 1)
