"""How far a malformed call reaches."""

from typing import final

from unspool.parsing.markers import Word
from unspool.parsing.scanner import Note, Scanner


@final
class Wreck:
    """Reading stops at a call's first fault and goes on in the content. Its problem should quote all of the call,
    so it is stretched later: to the call's closer or, lacking that, to the next call or the end of the output.
    """

    def __init__(self, note: Note, closer: Word | None) -> None:
        self._note = note
        self._closer = closer

    def settle(self, scanner: Scanner, end: int) -> None:
        note, closer = self._note, self._closer
        found = -1 if closer is None else scanner.slice(note.end, end).find(closer.text)
        note.end = max(note.end, end) if closer is None or found < 0 else note.end + found + len(closer.text)
