"""The one state machine.

Theory of operation
-------------------
The machine is a generator that reads a turn from start to end, and yields whenever it runs out of text. A feed
appends to the scanner and resumes it. There is no other way in, so a whole parse and a stream cannot disagree.

Nearly all the time it is in `_read_turn`, passing text to the reasoning or the content up to the next word that
could start a marker there. At such a word, `_read_marker` tries what the format allows in that place. A run of
calls is handed to a `RunReader`, and a call's arguments to the reader for their syntax.

Rehearsals. A call inside reasoning or a code fence is only tried out. If it is complete, everything from its
start is held. When the enclosure closes, that text is released as it stands; if the turn stops first, it is read
again and this time the calls are real. If it is not complete, its text is read again as text, so that it cannot
hide the enclosure's closer. No enclosed call is tried in text that a failed try has covered, which keeps the work
linear: no character is read more than a fixed number of times.
"""

from typing import Final, final

from unspool.message import FinishReason, Message, Span
from unspool.parsing.call_ids import CallIds
from unspool.parsing.characters import END, SPACES
from unspool.parsing.fences import Fences
from unspool.parsing.fields import TextField
from unspool.parsing.grammar import Grammar, RunRule
from unspool.parsing.headers import Header, HeaderGrammar
from unspool.parsing.markers import Lookout, Word
from unspool.parsing.runs import RunReader, find_run
from unspool.parsing.scanner import Broken, Note, Reading, Scanner, resume
from unspool.parsing.sink import Sink
from unspool.parsing.tools import Tools
from unspool.parsing.transcript import Transcript
from unspool.parsing.wrecks import Wreck

_NOWHERE: Final = -(1 << 60)


@final
class Machine:
    """`prompt` is the prompt's text, or the end of it; None if there is no prompt."""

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
    ) -> None:
        replay = grammar.prompt_reader.replay(prompt)
        self.scanner = Scanner(replay, grammar.ends)
        self.transcript = Transcript(sink, CallIds(grammar.call_id, earlier_calls), stops, hold, max_calls)
        self.ended = False  # by an end marker
        self._grammar = grammar
        self._tools = tools
        self._reasoning = self.transcript.reasoning
        self._content = self.transcript.content
        self._content.pads_start = grammar.pads_start
        self._content.pads_end = grammar.pads_end
        self._field = self._content
        self._fences = Fences()
        self._watches_fences = bool(grammar.runs)
        self._held_from = _NOWHERE  # where the first complete rehearsal starts
        self._held_in_fence = False
        self._tried_to = _NOWHERE
        self._rehearsals_are_real = False
        self._opened_at = _NOWHERE
        self._header_started = True
        self._wreck: Wreck | None = None
        self._reading = self._read_turn()
        self._allow_markers(replay, -len(replay))

    def push(self, text: str) -> None:
        """Read text in which a marker that has a token counts only where `allow_marker` has said so."""
        self.scanner.push(text)
        resume(self._reading)

    def push_text(self, text: str) -> None:
        """Read text in which markers count by their spelling."""
        self._allow_markers(text, self.scanner.length)
        self.push(text)

    def allow_marker(self, index: int) -> None:
        """A marker's token starts at this index of the next text."""
        self.scanner.token_starts.add(self.scanner.length + index)

    def flush(self) -> None:
        """End a feed: a call that has run past the hold is sent as far as it has come."""
        self.transcript.stream(self.scanner.offset())

    def finish(self, cut: bool) -> None:
        self.scanner.finish(cut)
        resume(self._reading)

    def finish_reason(self) -> FinishReason:
        return self.transcript.finish_reason(self.scanner.cut and not self.ended)

    def message(self, finish_reason: FinishReason | None, spans: list[Span]) -> Message:
        return self.transcript.message(self.scanner.pieces[1:], finish_reason, spans)

    def _allow_markers(self, text: str, start: int) -> None:
        for first in self._grammar.token_firsts:
            index = text.find(first)
            while index >= 0:
                self.scanner.token_starts.add(start + index)
                index = text.find(first, index + 1)

    def _read_turn(self) -> Reading[None]:
        scanner = self.scanner
        while True:
            start = scanner.offset()
            text = scanner.take_until(self._lookout())
            if text:
                self._write(text, start)
            if scanner.waiting() or scanner.undecided(self._lookout()):
                yield
            elif scanner.peek() != END and not (yield from self._read_marker()):
                start = scanner.offset()
                self._write(scanner.take(1), start)
            elif (self.ended or (scanner.position == scanner.end and scanner.closed)) and not self._settle_rehearsals():
                break
        end = scanner.offset()
        self._settle_wreck(end)
        self._reasoning.finish()
        self._content.finish()
        while not scanner.closed:
            scanner.position = scanner.end
            yield
        if scanner.slice(end, scanner.length).strip(SPACES):
            self.transcript.set_aside(Note("stray", end, scanner.length, "text follows the end of the turn"))

    def _lookout(self) -> Lookout:
        field, grammar = self._field, self._grammar
        if field is self._reasoning:
            return grammar.in_reasoning if field.started else grammar.before_reasoning
        if not field.started:
            return grammar.before_content
        return grammar.after_marker if field.after_marker else grammar.in_content

    def _write(self, text: str, start: int) -> None:
        fence_closed = self._watches_fences and self._fences.observe(text)
        if self._held_from == _NOWHERE:
            self._field.write(text, start)
        elif fence_closed and self._held_in_fence:
            self._release_rehearsals(start + len(text))

    def _enter(self, field: TextField) -> None:
        """A marker has been read, after which text belongs to `field`."""
        self._field.marker()
        self._field = field
        field.marker()
        self._fences = Fences()

    def _read_marker(self) -> Reading[bool]:
        """Read what starts at the cursor, if it is a marker in this place."""
        scanner, grammar = self.scanner, self._grammar
        start = scanner.offset()
        scanner.starved = False
        in_content = self._field is self._content
        fresh = in_content and (self._content.after_marker or not self._content.started)
        if not in_content and (yield from self._read_in_reasoning(start)):
            return True
        if fresh and (yield from self._read_before_text(start)):
            return True
        run = yield from find_run(scanner, grammar.runs, self._tools, not in_content, fresh)
        if run is not None:
            return (yield from self._read_run(run, start))
        if in_content and self._held_from == _NOWHERE and (yield from self._read_noise(start)):
            return True
        return (yield from self._read_end(start)) or (yield from self._read_false_start(start))

    def _read_in_reasoning(self, start: int) -> Reading[bool]:
        scanner, grammar = self.scanner, self._grammar
        if (yield from scanner.match_any(grammar.reasoning_enders)):
            self._release_rehearsals(start)
            self._enter(self._content)
            return True
        if self._reasoning.started or self._held_from != _NOWHERE:
            return False
        if not (yield from scanner.match_any(grammar.reasoning_open)):
            return False
        if self._opened_at >= 0:
            self.transcript.note(Note("repaired", start, scanner.offset(), "a tag is doubled"))
        return True

    def _read_before_text(self, start: int) -> Reading[bool]:
        """The markers that count only where no content has come since the last one."""
        scanner, grammar = self.scanner, self._grammar
        if not self._content.started and (yield from scanner.match_any(grammar.reasoning_open)):
            self._opened_at = start
            self._enter(self._reasoning)
            return True
        if (yield from scanner.match_any(grammar.content_open)):
            self._enter(self._content)
            return True
        if grammar.header is not None:
            return (yield from self._read_message(grammar.header, start))
        return False

    def _read_noise(self, start: int) -> Reading[bool]:
        scanner, grammar = self.scanner, self._grammar
        echo = scanner.echo
        if self._content.after_marker and echo is not None and _is_among(echo, grammar.closing_tags):  # noqa: SIM102
            if (yield from scanner.sees(echo)):
                scanner.skip(len(echo.text))
                self.transcript.note(Note("repaired", start, scanner.offset(), "a tag is doubled"))
                return True
        if grammar.header is not None and (yield from scanner.match(grammar.header.start)):
            self._header_started = True
        elif not (yield from scanner.match_any(grammar.noise)) and (
            self._content.started or not (yield from scanner.match_any(grammar.reasoning_close))
        ):
            return False
        self._enter(self._content)
        return True

    def _read_end(self, start: int) -> Reading[bool]:
        scanner = self.scanner
        mark = scanner.mark()
        if not (yield from scanner.match_any(self._grammar.ends)):
            return False
        if self._field is self._reasoning:
            # Reasoning that goes on has only mentioned the marker.
            while scanner.skip_space():
                yield
            if scanner.peek() != END:
                scanner.restore(mark)
                return False
        self.ended = True
        if self._held_in_fence and self._fences.end_run():
            self._release_rehearsals(start)
        return True

    def _read_message(self, grammar: HeaderGrammar, start: int) -> Reading[bool]:
        """A channel format's header, and the body too if that is not text."""
        scanner = self.scanner
        header: Header | None = None
        failure = ""
        try:
            header = yield from grammar.read(scanner)
        except Broken as broken:
            failure = str(broken)
        if failure:
            self._fail(start, failure, scanner.starved and scanner.cut, grammar.ends[0].last)
            return True
        if header is None:
            return False
        if not self._header_started:
            self.transcript.note(Note("repaired", start, scanner.offset(), "a header lacks its start"))
        self._header_started = False
        self._settle_wreck(start)
        run = self._grammar.addressed_call
        if header.tool and not self._grammar.reads_calls:
            self._write(scanner.slice(start, scanner.offset()), start)
        elif header.tool and run is not None:
            yield from self._read_calls(RunReader(scanner, self._tools, run, start, self.transcript), header.tool)
        elif header.recipient:
            yield from grammar.skip_body(scanner)
            detail = f"the recipient {header.recipient!r} is not a function"
            self.transcript.set_aside(Note("unknown_tool", start, scanner.offset(), detail))
            self._enter(self._content)
        else:
            self._enter(self._reasoning if header.is_reasoning else self._content)
        return True

    def _read_run(self, run: RunRule, start: int) -> Reading[bool]:
        scanner = self.scanner
        if self._fences.end_run() and self._held_in_fence:
            self._release_rehearsals(start)
        if self._enclosed():
            return start >= self._tried_to and (yield from self._rehearse(run, start))
        if run.marked:
            self._settle_wreck(start)
        yield from self._read_calls(RunReader(scanner, self._tools, run, start, self.transcript), "")
        return scanner.offset() > start

    def _read_calls(self, reader: RunReader, addressee: str) -> Reading[None]:
        scanner = self.scanner
        start = reader.claimed
        yield from reader.read(addressee)
        if reader.claimed > start:
            self._enter(self._content)
        if not reader.failure:
            return
        if reader.recognised:
            closer = reader.run.close.last or reader.last_rule.tail.last
            self._fail(reader.claimed, reader.failure, scanner.starved and scanner.cut and not reader.too_long, closer)
        else:
            self._write(scanner.slice(reader.claimed, scanner.offset()), reader.claimed)

    def _read_false_start(self, start: int) -> Reading[bool]:
        """A call's first marker, after which no call can be read."""
        scanner = self.scanner
        cut = scanner.starved and scanner.cut
        if self._enclosed():
            return False
        for run in self._grammar.runs:
            for lead in run.leads:
                if lead is None or not run.marked or not (lead.is_tag or (cut and not lead.text[0].isalnum())):
                    continue
                if (yield from scanner.sees(lead)):
                    scanner.skip(len(lead.text))
                    self._settle_wreck(start)
                    self._fail(start, "no call follows the marker", cut, run.close.last or run.calls[0].tail.last)
                    return True
        return False

    def _fail(self, start: int, detail: str, cut: bool, closer: Word | None) -> None:
        """The text from `start` was meant as a call, and is none."""
        scanner = self.scanner
        if cut:
            scanner.position = scanner.end
            self.transcript.set_aside(Note("truncated", start, scanner.offset(), "the length limit cut the call"))
            self._content.marker()
            return
        self._settle_wreck(start)
        note = Note("malformed", start, scanner.offset(), detail)
        self.transcript.note(note)
        self._wreck = Wreck(note, closer)
        self._write(scanner.slice(start, note.end), start)

    def _settle_wreck(self, end: int) -> None:
        if self._wreck is not None:
            self._wreck.settle(self.scanner, end)
            self._wreck = None

    def _enclosed(self) -> bool:
        return not self._rehearsals_are_real and (self._field is self._reasoning or self._fences.inside())

    def _rehearse(self, run: RunRule, start: int) -> Reading[bool]:
        scanner = self.scanner
        reader = RunReader(scanner, self._tools, run, start, None)
        yield from reader.read()
        end = reader.claimed
        if reader.has_unquoted_values and self._swallows_closer(scanner.slice(start, end), run):
            end = start
        self._tried_to = scanner.offset()
        scanner.seek(end)
        if end == start:
            return False
        if self._held_from == _NOWHERE and end > 0:
            self._held_from = start
            self._held_in_fence = self._fences.inside()
        self._fences.new_line()
        return True

    def _swallows_closer(self, text: str, run: RunRule) -> bool:
        """Whether a rehearsal broke off in a value, and seems complete only by borrowing a later call's ending."""
        closers = ["\n```", "\n~~~"] if self._fences.inside() else []
        if self._field is self._reasoning:
            closers += [marker.lead.text for marker in self._grammar.reasoning_enders if marker.lead is not None]
        for closer in closers:
            after = text.partition(closer)[2]
            if any([lead is not None and lead.text in after for lead in run.leads]):
                return True
        return False

    def _release_rehearsals(self, end: int) -> None:
        start, self._held_from = self._held_from, _NOWHERE
        self._held_in_fence = False
        if start != _NOWHERE:
            self._field.write(self.scanner.slice(start, end), start)

    def _settle_rehearsals(self) -> bool:
        """At the end of the turn, decide on what is held, and say whether to read it again as real calls."""
        scanner = self.scanner
        if self._held_from == _NOWHERE:
            return False
        if not self.ended and (scanner.cut or (self._held_in_fence and self._fences.end_run())):
            self._release_rehearsals(scanner.offset())
            return False
        scanner.seek(self._held_from)
        self._held_from = _NOWHERE
        self._held_in_fence = False
        self._rehearsals_are_real = True
        self.ended = False
        self._enter(self._content)
        return True


def _is_among(word: Word, words: list[Word]) -> bool:
    return any([other.text == word.text for other in words])
