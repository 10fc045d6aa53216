"""Reading a run of calls: the markers around and between them, and what to do when they are wrong."""

from typing import final

from unspool.parsing.characters import END, is_letter
from unspool.parsing.draft import Draft
from unspool.parsing.grammar import CallRule, RunRule
from unspool.parsing.limits import MAX_CALL_LENGTH, MAX_STRAY_LENGTH
from unspool.parsing.openings import match_head, sees_any
from unspool.parsing.scanner import Broken, Note, Reading, Scanner
from unspool.parsing.tools import Tools
from unspool.parsing.transcript import Transcript


@final
class RunReader:
    """Reads one run, which starts at `start`.

    Calls go to the `transcript`. Without one the run is only tried out, as a rehearsal is. The text from
    `claimed` to the cursor is what no call accounts for.
    """

    def __init__(self, scanner: Scanner, tools: Tools, run: RunRule, start: int, transcript: Transcript | None) -> None:
        self.run = run
        self.claimed = start
        self.recognised = run.marked  # the text was meant as a call, whatever came of it
        self.failure = ""
        self.cut = False  # it failed only because the length limit cut it
        self.last_rule = run.calls[0]
        self._scanner = scanner
        self._tools = tools
        self._start = start
        self._transcript = transcript
        self._count = 0
        self._opened = True
        self._needed_repair = False
        self._has_unquoted_values = False
        self._draft: Draft | None = None
        self._unconfirmed: list[Draft] = []  # in a list with no marker, calls count only once it is closed

    def read(self, addressee: str = "") -> Reading[None]:
        """Read from the run's start, or else the arguments of a call to the `addressee` that a header named."""
        scanner = self._scanner
        scanner.slips.clear()
        try:
            if addressee:
                self.recognised = True
                yield from self._read_call(self.run.calls[0], self._start, addressee, "", True)
            else:
                yield from self._read_run()
            self._commit()
        except Broken as broken:
            self.failure = str(broken)
        if self.failure:
            self._give_up()

    def borrows_ending(self, closers: list[str]) -> bool:
        """Whether a rehearsal broke off in a value, and seems complete only by running past one of its enclosure's
        `closers`, into a later call or a mention of its closing marker.
        """
        if not self._has_unquoted_values:
            return False
        text = self._scanner.slice(self._start, self.claimed)
        leads = [lead.text for lead in self.run.leads if lead is not None]
        beyond = [text.partition(closer)[2] for closer in closers if closer in text]
        return any([self._needed_repair or lead in rest for rest in beyond for lead in leads])

    def _give_up(self) -> None:
        scanner = self._scanner
        if scanner.starved:
            scanner.position = scanner.end
            self.cut = scanner.cut and not scanner.limited()
            if scanner.limited():
                self.failure = f"the call is longer than {MAX_CALL_LENGTH} characters"
        scanner.limit()
        scanner.slips.clear()
        self.recognised = self.recognised or bool(self._unconfirmed) or bool(self._draft and self._draft.recognised())
        if self._transcript is not None:
            self._transcript.drop_call()

    def _read_run(self) -> Reading[None]:
        scanner, run = self._scanner, self.run
        self._opened = opened = yield from scanner.match(run.open)
        while True:
            before = scanner.mark()
            scanner.starved = False
            separated = not self._count or (yield from scanner.match(run.separator))
            while scanner.skip_space():
                yield
            start = scanner.offset() if self._count else self._start
            rule = yield from match_head(scanner, run)
            if rule is not None:
                if not opened and not self._count:
                    scanner.repaired(start, "the opening marker is missing")
                if not separated and not run.close.empty:
                    scanner.repaired(start, "the separator is missing")
                yield from self._read_call(rule, start, scanner.name, scanner.id, run.marked)
                if run.single:
                    return
            elif run.close.empty and self._count:
                scanner.restore(before)
                return
            elif not run.close.empty and (self._count or run.marked) and (yield from scanner.match(run.close)):
                if not self._count:
                    scanner.slips.append(Note("stray", self._start, scanner.offset(), "the markers hold no call"))
                return
            elif not (opened and (yield from self._skip_stray_text())):
                yield from self._end_unclosed(before.offset)
                return

    def _end_unclosed(self, last_end: int) -> Reading[None]:
        """Neither a call nor the closer is next. Calls that are complete stay so."""
        scanner, run = self._scanner, self.run
        if not self._count:
            raise Broken("no call follows the opening marker")
        if not run.marked:
            raise Broken("the list is not closed")
        if scanner.starved and scanner.cut:
            if scanner.position < scanner.end:
                raise Broken("the next marker is not complete")
            return
        if not (yield from scanner.turn_ends(run.close)):
            scanner.seek(last_end)
        scanner.repaired(self._start, "the closing marker is missing")

    def _skip_stray_text(self) -> Reading[bool]:
        """Pass a little text that stands in the run, if the run goes on after it."""
        scanner, run = self._scanner, self.run
        heads = [rule.head.lead for rule in run.calls if rule.marked]
        if not heads:
            return False
        for head in heads:
            if head is not None and (yield from scanner.sees(head)) and not (yield from scanner.follows(run.open)):
                scanner.skip(len(head.text))
                raise Broken("a call's head cannot be read")
        mark, starved = scanner.mark(), scanner.starved
        for _ in range(MAX_STRAY_LENGTH):
            while scanner.waiting():
                yield
            if scanner.peek() == END or (
                (yield from scanner.sees(run.open.lead)) and (yield from scanner.follows(run.open))
            ):
                break
            scanner.skip()
            if (yield from sees_any(scanner, [*heads, run.close.lead] if self._count else heads)):
                scanner.slips.append(Note("stray", mark.offset, scanner.offset(), "text stands between call markers"))
                return True
        scanner.restore(mark)
        scanner.starved = starved
        return False

    def _read_call(self, rule: CallRule, start: int, name: str, written_id: str, marked: bool) -> Reading[None]:
        scanner, run = self._scanner, self.run
        self.last_rule = rule
        self._has_unquoted_values = self._has_unquoted_values or not rule.reader.quotes_strings
        self._draft = draft = Draft(start, self._tools, marked)
        draft.written_id = written_id
        if name:
            draft.set_name(name)
        if self._transcript is not None and not self._unconfirmed:
            self._transcript.draft = draft
        scanner.limit(scanner.offset() + MAX_CALL_LENGTH)
        if not rule.reader.quotes_strings:
            yield from self._skip_doubled_head(rule, name)
        yield from rule.reader.read(scanner, draft)
        if not (yield from scanner.match(rule.tail)):
            if not (yield from self._ends_without_tail(rule, draft)):
                raise Broken("the call's closing marker was expected")
            scanner.repaired(start, "the call's closing marker is missing")
        if self._is_mention(rule, draft):
            raise Broken("the markers enclose words, and no call")
        scanner.limit()
        draft.end = scanner.offset()
        self._draft = None
        self._count += 1
        if draft.end > 0:
            self._unconfirmed.append(draft)
        elif self._transcript is not None:  # it stands in the prompt, and is not sent again
            self._transcript.drop_call()
        if marked or run.close.empty:
            self._commit()

    def _skip_doubled_head(self, rule: CallRule, name: str) -> Reading[None]:
        scanner = self._scanner
        mark = scanner.mark()
        if (yield from scanner.match(rule.head)) and scanner.name == name:
            scanner.repaired(mark.offset, "a tag is doubled")
        else:
            scanner.restore(mark)

    def _ends_without_tail(self, rule: CallRule, draft: Draft) -> Reading[bool]:
        scanner, run = self._scanner, self.run
        if not self._opened and draft.arguments == ["{}"]:
            return False  # a head on its own is only a mention
        if (yield from scanner.follows(run.close)) or (yield from scanner.follows(run.open)):
            return True
        if (yield from scanner.follows(rule.head)) or (yield from scanner.turn_ends(rule.tail)):
            return True
        # Words on a new line go on with the answer. Anything else may be the rest of a broken call.
        mark = scanner.mark()
        while scanner.skip_space():
            yield
        goes_on = is_letter(scanner.peek()) and "\n" in scanner.slice(mark.offset, scanner.offset())
        scanner.restore(mark)
        return goes_on

    def _is_mention(self, rule: CallRule, draft: Draft) -> bool:
        """Where nothing delimits the name, `<call> and </call>` and `<call>...</call>` read as calls."""
        if rule.head.last is not None or rule.reader.quotes_strings or draft.arguments != ["{}"]:
            return False
        spaced = f" {draft.name} " in self._scanner.slice(draft.start, self._scanner.offset())
        return not draft.tools.offers(draft.name) and (spaced or not draft.name.strip("."))

    def _commit(self) -> None:
        scanner, transcript = self._scanner, self._transcript
        if transcript is not None:
            for draft in self._unconfirmed:
                transcript.add_call(draft)
            for slip in scanner.slips:
                transcript.note(slip)
        self._needed_repair = self._needed_repair or bool(scanner.slips)
        self._unconfirmed.clear()
        scanner.slips.clear()
        self.claimed = scanner.offset()
