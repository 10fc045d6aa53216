"""What becomes of text that was meant as a call, and is none."""

from typing import final

from unspool.parsing.markers import Word
from unspool.parsing.prose import Prose
from unspool.parsing.scanner import Note, Scanner
from unspool.parsing.transcript import Transcript


@final
class Failures:
    """Reading stops at a call's first fault and goes on in the content. The problem should quote the whole call,
    so it is stretched later: to the call's closer or, lacking that, to the next call or the end of the output.
    """

    def __init__(self, scanner: Scanner, transcript: Transcript, prose: Prose) -> None:
        self._scanner = scanner
        self._transcript = transcript
        self._prose = prose
        self._note: Note | None = None
        self._closer: Word | None = None

    def add(self, start: int, detail: str, cut: bool, closer: Word | None) -> None:
        """The call from `start` fails at the cursor: because it was `cut`, or for the reason in `detail`."""
        scanner = self._scanner
        self.settle(start)
        if cut:
            scanner.position = scanner.end
            self._transcript.set_aside(Note("truncated", start, scanner.offset(), "the length limit cut the call"))
            self._prose.content.marker()
            return
        note = Note("malformed", start, scanner.offset(), detail)
        self._transcript.note(note)
        self._note, self._closer = note, closer
        self._prose.write_from(start)

    def settle(self, end: int) -> None:
        """The last malformed call cannot reach past `end`."""
        note, closer = self._note, self._closer
        self._note = None
        if note is None or end <= note.end or self._prose.content.stopped:
            return
        found = -1 if closer is None else self._scanner.slice(note.end, end).find(closer.text)
        note.end = end if closer is None or found < 0 else note.end + found + len(closer.text)
