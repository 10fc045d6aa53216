"""Matching markers at the cursor, with the tolerance that models need."""

from collections.abc import Generator
from typing import Final, TypeAlias, TypeVar, final

from mypy_extensions import i64

from unspool.message import ProblemKind
from unspool.parsing.characters import END, NEWLINE, is_name_character
from unspool.parsing.cursor import MAYBE, YES, Cursor
from unspool.parsing.markers import Marker, MarkerPart, Word

MAX_DEPTH: Final = 128
MAX_NAME_LENGTH: Final = 256
MAX_CALL_LENGTH: Final = 16 * 1024 * 1024

# How far into a section of calls we look for the next marker before taking the text as prose.
MAX_STRAY_LENGTH: Final = 64

# The details of problems that several modules raise or look for.
DOUBLED: Final = "a tag is doubled"
MISSPELT: Final = "a marker is misspelt"
SIBLING: Final = "the call is written as another format writes it"
RAW_CONTROL: Final = "a JSON string holds a raw control character"
TOO_DEEP: Final = f"values nest more than {MAX_DEPTH} deep"

T = TypeVar("T")

# A reader: it yields whenever it needs more text, and in the end returns a T.
Reading: TypeAlias = Generator[None, None, T]


def resume(reading: Reading[None]) -> None:
    """Run a reader until it needs more text, or ends."""
    for _ in reading:  # unlike `next`, this compiles to a direct call
        break


class MalformedCall(Exception):
    """The text at the cursor cannot continue the call that is being read. The argument says why."""


@final
class ProblemSpan:
    """A problem whose text is still given by its offsets."""

    def __init__(self, kind: ProblemKind, start: i64, end: i64, detail: str) -> None:
        self.kind: ProblemKind = kind
        self.start = start
        self.end = end
        self.detail = detail
        self.set_aside = False  # its text is in no field


@final
class Bookmark:
    """A place to come back to after looking ahead."""

    def __init__(self, offset: i64, last_tag: Word | None, last_tag_end: i64, repairs: i64) -> None:
        self.offset = offset
        self.last_tag = last_tag
        self.last_tag_end = last_tag_end
        self.repairs = repairs


@final
class Scanner(Cursor):
    """A cursor that matches markers, and collects the repairs that this took.

    `ends` are the markers that end the turn.
    """

    def __init__(self, prefix: str = "", ends: list[Marker] | None = None) -> None:
        super().__init__(prefix)
        self._ends = ends or []
        # What the last marker had in its holes.
        self.name = ""
        self.id = ""
        self.key = ""
        self.type = ""
        # The last tag that matched. If it comes again at `_last_tag_end`, the model has doubled it.
        self.last_tag: Word | None = None
        self._last_tag_end: i64 = 0
        # Repairs that count only if what is being read turns out to be a call.
        self.repairs: list[ProblemSpan] = []
        # Up to here a string with a raw line break has been read before, in a call that failed.
        self.strict_until: i64 = -len(prefix)

    def bookmark(self) -> Bookmark:
        return Bookmark(self.offset(), self.last_tag, self._last_tag_end, len(self.repairs))

    def restore(self, bookmark: Bookmark) -> None:
        """Go back to a bookmark, and forget the repairs that were noted since."""
        self.seek(bookmark.offset)
        self.last_tag = bookmark.last_tag
        self._last_tag_end = bookmark.last_tag_end
        while len(self.repairs) > bookmark.repairs:
            self.repairs.pop()

    def repaired(self, start: i64, detail: str) -> None:
        """Note a repair of the text from `start` to the cursor."""
        self.repairs.append(ProblemSpan("repaired", start, self.offset(), detail))

    def expect(self, char: int) -> None:
        """Take this character, or raise MalformedCall."""
        if self.peek() != char:
            raise MalformedCall(f"{chr(char)!r} was expected")
        self.skip()

    def stray(self, start: i64, detail: str) -> None:
        """Note that the text from `start` to the cursor is out of place."""
        self.repairs.append(ProblemSpan("stray", start, self.offset(), detail))

    def take_repairs(self) -> list[ProblemSpan]:
        """Return the problems that have been noted, and start a new list."""
        repairs, self.repairs = self.repairs, []
        return repairs

    def skip_space(self) -> bool:
        """Skip the whitespace in view, and say whether to wait and call again."""
        count = self.space_ahead()
        if self._last_tag_end == self.offset():
            self._last_tag_end += count
        self.skip(count)
        return self.waiting()

    def at_word(self, word: Word | None) -> Reading[bool]:
        """Whether the word stands right at the cursor."""
        if word is None:
            return False
        while self.compare(word) == MAYBE:
            yield
        return self.compare(word) == YES

    def at_any(self, words: list[Word | None]) -> Reading[bool]:
        for word in words:
            if (yield from self.at_word(word)):
                return True
        return False

    def skip_doubled(self) -> Reading[bool]:
        """Skip the tag at the cursor if it only repeats the one before."""
        last_tag, start = self.last_tag, self.offset()
        if last_tag is None or self._last_tag_end != start or not (yield from self.at_word(last_tag)):
            return False
        self.skip(len(last_tag.text))
        self.last_tag = None
        self.repaired(start, DOUBLED)
        return True

    def match(self, marker: Marker) -> Reading[bool]:
        """Take the marker, and any whitespace before it; or else leave the cursor where it was."""
        bookmark = self.bookmark()
        self.clear_holes()
        for part in marker.parts:
            while True:
                while self.skip_space():
                    yield
                word = part.word
                if word is None:
                    if (yield from self.skip_doubled()):
                        continue
                    if (yield from self._read_hole(part)):
                        break
                else:
                    while self.compare(word) == MAYBE:
                        yield
                    if self.compare(word) == YES:
                        self.skip(len(word.text))
                        self.last_tag = word if word.is_tag else None
                        self._last_tag_end = self.offset()
                        break
                if not (yield from self.skip_doubled()):
                    self.restore(bookmark)
                    return False
        if marker.ends_word:
            while self.waiting():
                yield
            if is_name_character(self.peek()):
                self.restore(bookmark)
                return False
        return True

    def match_any(self, markers: list[Marker]) -> Reading[bool]:
        """Take the first of the markers that matches."""
        for marker in markers:
            if (yield from self.match(marker)):
                return True
        return False

    def at_marker(self, marker: Marker) -> Reading[bool]:
        """Whether the marker is next, without taking it. An empty marker never is."""
        bookmark = self.bookmark()
        found = not marker.empty and (yield from self.match(marker))
        self.restore(bookmark)
        return found

    def turn_ends(self, within: Marker) -> Reading[bool]:
        """Whether the model ends its turn here, or part of the way through a marker that does not match.

        If so, what there is of the marker is taken.
        """
        bookmark, hit_end = self.bookmark(), self.hit_end
        if (yield from self.match_any(self._ends)):
            self.restore(bookmark)
            return True
        self.hit_end = False
        while self.skip_space():
            yield
        ran_out = self.peek() == END
        if not ran_out and not (yield from self.match(within)):
            ran_out = self.hit_end
        if ran_out and not self.truncated and not self.limited():
            self.skip_to_end()
            return True
        self.restore(bookmark)
        if hit_end:
            self.hit_end = True
        return False

    def _read_hole(self, part: MarkerPart) -> Reading[bool]:
        """Take the text that fills a hole, and say whether there is any."""
        start, until = self.offset(), part.until
        while True:
            while self.waiting() or (until is not None and self.compare(until) == MAYBE):
                yield
            char = self.peek()
            if not _fits(part, char) or (until is not None and self.compare(until) == YES):
                break
            self.skip()
            if self.offset() - start > MAX_NAME_LENGTH:
                return False
        return self.fill(part.hole, start)

    def clear_holes(self) -> None:
        self.name = self.id = self.key = self.type = ""

    def fill(self, hole: str, start: i64) -> bool:
        """Keep the text from `start` as what a marker has in this hole, and say whether there is any."""
        value = self.slice(start, self.offset()).rstrip()
        if hole == "name":
            self.name = value
        elif hole == "key":
            self.key = value
        elif hole == "type":
            self.type = value
        elif hole == "id":
            self.id = value
        return bool(value)


def _fits(part: MarkerPart, char: i64) -> bool:
    """Whether a character can stand in this hole."""
    until = part.until
    if until is None or not part.takes_any_text:
        return is_name_character(char)
    if char == END or char == NEWLINE:
        return False
    is_closing_quote = char == until.first and chr(char) in "\"'"
    return not is_closing_quote
