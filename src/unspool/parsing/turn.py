"""Reading a turn from start to end: which markers count in which place."""

from typing import Final, final

from unspool.parsing.characters import END
from unspool.parsing.failures import Failures
from unspool.parsing.grammar import Grammar, RunRule
from unspool.parsing.headers import Header, HeaderGrammar
from unspool.parsing.openings import find_run
from unspool.parsing.prose import Prose
from unspool.parsing.runs import RunReader
from unspool.parsing.scanner import Broken, Note, Reading, Scanner
from unspool.parsing.tools import Tools
from unspool.parsing.transcript import Transcript


@final
class TurnReader:
    def __init__(self, grammar: Grammar, scanner: Scanner, transcript: Transcript, tools: Tools) -> None:
        self.ended = False  # by an end marker
        self.end = 0
        self._grammar: Final = grammar
        self._scanner: Final = scanner
        self._transcript: Final = transcript
        self._tools: Final = tools
        self._prose: Final = Prose(grammar, scanner, transcript)
        self._failures: Final = Failures(scanner, transcript, self._prose)
        self._tried_to = scanner.offset()  # how far the last rehearsal was read
        self._opened_in_output = False
        self._reasoning_start = 0
        self._header_started = True

    def read(self) -> Reading[None]:
        scanner, prose = self._scanner, self._prose
        while True:
            self._pass_text()
            if scanner.waiting() or scanner.undecided(prose.lookout()):
                yield
            elif scanner.peek() != END and not (yield from self._read_marker()):
                start = scanner.offset()
                prose.write(scanner.take(1), start)
            elif (self.ended or (scanner.closed and scanner.position == scanner.end)) and not self._reads_again():
                break
        self.end = scanner.offset()
        self._failures.settle(self.end)
        prose.reasoning.finish()
        prose.content.finish()
        while not scanner.closed:
            scanner.position = scanner.end
            yield

    def _pass_text(self) -> None:
        start = self._scanner.offset()
        text = self._scanner.take_until(self._prose.lookout())
        if text:
            self._prose.write(text, start)

    def _reads_again(self) -> bool:
        """At the end of the turn, decide on held rehearsals, and say whether they are to be read as real calls."""
        scanner, prose = self._scanner, self._prose
        if not self.ended:
            prose.interrupt(scanner.offset())
            if scanner.cut:
                prose.release(scanner.offset())
        if prose.in_reasoning and (self.ended or not scanner.cut):
            end = prose.held_from if prose.holding else scanner.offset()
            self._transcript.note(Note("repaired", self._reasoning_start, max(end, 0), "the reasoning is not closed"))
        if not prose.holding:
            return False
        prose.make_rehearsals_real()
        self._tried_to = scanner.offset()
        self.ended = False
        return True

    def _read_marker(self) -> Reading[bool]:
        """Read what starts at the cursor, if it is a marker in this place."""
        scanner, prose = self._scanner, self._prose
        start = scanner.offset()
        scanner.starved = False
        if prose.in_reasoning and (yield from self._read_in_reasoning(start)):
            return True
        if prose.fresh() and (yield from self._read_before_text(start)):
            return True
        run = yield from find_run(scanner, self._grammar.runs, self._tools, prose.in_reasoning, prose.fresh())
        if run is not None:
            prose.interrupt(start)
            if prose.enclosed():
                return (yield from self._rehearse(run, start))
            return (yield from self._read_calls(run, start, ""))
        if not prose.in_reasoning and not prose.holding and (yield from self._read_noise(start)):
            return True
        return (yield from self._read_end(start)) or (yield from self._read_false_start(start))

    def _read_in_reasoning(self, start: int) -> Reading[bool]:
        scanner, prose = self._scanner, self._prose
        closed = yield from scanner.match_any(self._grammar.reasoning_closers)
        if closed or (yield from scanner.match_any(self._grammar.content_open)):
            if not closed and prose.reasoning.started:
                self._note_repair(start, "the reasoning is not closed")
            prose.release(start)
            prose.enter(prose.content)
            return True
        if self._grammar.header is not None and (yield from self._read_unended(self._grammar.header, start)):
            return True
        if prose.reasoning.started or prose.holding or not (yield from scanner.match_any(self._grammar.reasoning_open)):
            return False
        if self._opened_in_output:
            self._note_repair(start, "a tag is doubled")
        return True

    def _read_unended(self, grammar: HeaderGrammar, start: int) -> Reading[bool]:
        """A header inside reasoning ends it, unless it is a call's: that may be a rehearsal."""
        scanner, prose = self._scanner, self._prose
        mark = scanner.mark()
        header = yield from grammar.follows(scanner)
        if header is None:
            return False
        if header.recipient and prose.enclosed():
            prose.hold(start)
            return True
        self._note_repair(start, "the message before this header lacks its end")
        scanner.restore(mark)
        prose.release(start)
        prose.enter(prose.content)
        return True

    def _read_before_text(self, start: int) -> Reading[bool]:
        """The markers that count only where no content has come since the last one."""
        scanner, grammar, prose = self._scanner, self._grammar, self._prose
        if not prose.content.started and (yield from scanner.match_any(grammar.reasoning_open)):
            if self._opened_in_output or prose.reasoning.started:
                self._note_repair(start, "the reasoning opens again")
            self._opened_in_output = start >= 0
            self._reasoning_start = max(start, 0)
            prose.enter(prose.reasoning)
            return True
        if (yield from scanner.match_any(grammar.content_open)):
            prose.enter(prose.content)
            return True
        return grammar.header is not None and (yield from self._read_message(grammar.header, start))

    def _read_noise(self, start: int) -> Reading[bool]:
        scanner, grammar, content = self._scanner, self._grammar, self._prose.content
        closer = scanner.echo if content.after_marker and grammar.is_closing_tag(scanner.echo) else None
        if closer is not None and (yield from scanner.sees(closer)):
            scanner.skip(len(closer.text))
            self._note_repair(start, "a tag is doubled")
            return True
        if grammar.header is not None and (yield from scanner.match(grammar.header.start)):
            self._header_started = True
        elif not (yield from scanner.match_any(grammar.noise)):
            if content.started or not (yield from scanner.match_any(grammar.reasoning_close)):
                return False
            self._note_repair(start, "a closer has no reasoning to close")
        self._prose.enter(content)
        return True

    def _read_end(self, start: int) -> Reading[bool]:
        scanner = self._scanner
        mark = scanner.mark()
        if not (yield from scanner.match_any(self._grammar.ends)):
            return False
        if self._prose.in_reasoning:
            # Reasoning that goes on has only mentioned the marker.
            while scanner.skip_space():
                yield
            if scanner.peek() != END:
                scanner.restore(mark)
                return False
        self.ended = True
        self._prose.interrupt(start)
        return True

    def _read_message(self, grammar: HeaderGrammar, start: int) -> Reading[bool]:
        """A channel format's header, and the body too if that is not text."""
        scanner, prose = self._scanner, self._prose
        header: Header | None = None
        scanner.slips.clear()
        try:
            header = yield from grammar.read(scanner)
        except Broken as broken:
            self._failures.add(start, str(broken), scanner.starved and scanner.cut, grammar.ends[0].last)
            return True
        if header is None:
            return False
        for slip in scanner.slips:
            self._transcript.note(slip)
        if not self._header_started:
            self._note_repair(start, "a header lacks its start")
        self._header_started = False
        self._failures.settle(start)
        if not header.recipient:
            self._reasoning_start = max(start, 0)
            prose.enter(prose.reasoning if header.is_reasoning else prose.content)
        elif not header.tool:
            yield from grammar.skip_body(scanner)
            detail = f"the recipient {header.recipient!r} is not a function"
            self._transcript.set_aside(Note("unknown_tool", start, scanner.offset(), detail))
            prose.enter(prose.content)
        elif self._grammar.addressed_call is None:
            prose.write_from(start)
        else:
            yield from self._read_calls(self._grammar.addressed_call, start, header.tool)
        return True

    def _read_calls(self, run: RunRule, start: int, addressee: str) -> Reading[bool]:
        scanner, prose = self._scanner, self._prose
        reader = RunReader(scanner, self._tools, run, start, self._transcript)
        yield from reader.read(addressee)
        if reader.claimed > start:
            self._failures.settle(start)
            prose.enter(prose.content)
        if reader.failure and reader.recognised:
            self._failures.add(reader.claimed, reader.failure, reader.cut, run.close.last or reader.last_rule.tail.last)
        elif reader.failure:
            prose.write_from(reader.claimed)
        return scanner.offset() > start

    def _rehearse(self, run: RunRule, start: int) -> Reading[bool]:
        """Try a call out. What is not complete is read again as text, so that it cannot hide its enclosure's closer."""
        scanner = self._scanner
        if start < self._tried_to:  # trying again in text that a failed try has covered would be quadratic
            return False
        reader = RunReader(scanner, self._tools, run, start, None)
        yield from reader.read()
        self._tried_to = scanner.offset()
        if reader.claimed == start or reader.borrows_ending(self._prose.enclosure_closers()):
            scanner.seek(start)
            return False
        scanner.seek(reader.claimed)
        self._prose.hold(start)
        return True

    def _read_false_start(self, start: int) -> Reading[bool]:
        """A call's first marker, after which no call can be read."""
        scanner = self._scanner
        cut = scanner.starved and scanner.cut
        if self._prose.enclosed():
            return False
        for run in self._grammar.runs:
            for lead in run.leads:
                if lead is None or not run.marked or not (lead.is_tag or (cut and not lead.text[0].isalnum())):
                    continue
                if (yield from scanner.sees(lead)):
                    scanner.skip(len(lead.text))
                    closer = run.close.last or run.calls[0].tail.last
                    self._failures.add(start, "no call follows the marker", cut, closer)
                    return True
        return False

    def _note_repair(self, start: int, detail: str) -> None:
        self._transcript.note(Note("repaired", start, self._scanner.offset(), detail))
