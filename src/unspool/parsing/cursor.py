"""A position in text that is still arriving.

The readers are generators that `yield` when they need more text than there is, and go on from the same spot
when it comes. So each is written as if it had the whole output, and cannot tell how that was cut into feeds.
The cursor's methods never wait themselves; those that may have to say so, and the caller yields:

    while cursor.waiting():
        yield

Offsets count characters from the start of the output. They are negative in the replayed end of the prompt.
"""

from typing import Final

from mypy_extensions import i64

from unspool.parsing.characters import END, is_space
from unspool.parsing.markers import MarkerStarts, Word

NO: Final = 0
YES: Final = 1
MAYBE: Final = 2

_UNLIMITED: Final = 1 << 60


class Cursor:
    """The text that has been fed, and how far a reader has come in it."""

    def __init__(self, prefix: str = "") -> None:
        # The window: what the last feed brought, after whatever was still unread.
        self.text = prefix
        self.position: i64 = 0
        self.end: i64 = len(prefix)
        self.base: i64 = -len(prefix)
        # All the text, as it was fed. It is read again only to go back or to quote a problem.
        self.pieces: Final = [prefix]
        self.length: i64 = 0
        # The offsets at which a marker token starts, or text that may stand for one.
        self.token_starts: dict[int, bool] = {}
        self.closed = False  # nothing more will come into view
        self.hit_end = False  # a reader wanted more than will ever come
        self.took_plain_text = False  # the last `take_until` surely passed no line break
        self.finished = False
        self.truncated = False
        self._limit: i64 = _UNLIMITED

    def push(self, piece: str) -> None:
        """Add the next piece of text, and drop from the window what has been read."""
        self.pieces.append(piece)
        self.length += len(piece)
        self.base += self.position
        if self.position == len(self.text):
            self.text = piece
        else:
            self.text = self.text[self.position :] + piece
        self.position = 0
        self._frame()

    def finish(self, truncated: bool) -> None:
        """Say that no more text will come, and whether the length limit cut it."""
        self.finished = True
        self.truncated = truncated
        self._frame()

    def limit(self, offset: i64 = _UNLIMITED) -> None:
        """Hide the text from `offset` on, so that a reader fails there however the feeds were cut."""
        self._limit = offset
        self._frame()

    def limited(self) -> bool:
        """Whether the text has reached the `limit`."""
        return self.length >= self._limit

    def _frame(self) -> None:
        """Work out how much of the window is in view, and whether more can come."""
        if self.length < self._limit:
            self.end = len(self.text)
            self.closed = self.finished
        else:
            self.end = self._limit - self.base
            self.closed = True

    def offset(self) -> i64:
        """The cursor's offset in the output."""
        return self.base + self.position

    def waiting(self) -> bool:
        """Whether all that is in view has been read, and more may come."""
        return self.position == self.end and not self.closed

    def exhausted(self) -> bool:
        """Whether all has been read, and no more will come."""
        return self.closed and self.position == self.end

    def peek(self) -> i64:
        """The next character, or END. Call it only when not `waiting`."""
        if self.position < self.end:
            return ord(self.text[self.position])
        self.hit_end = True
        return END

    def skip(self, count: i64 = 1) -> None:
        self.position += count

    def skip_to_end(self) -> None:
        self.position = self.end

    def take(self, count: i64) -> str:
        """Move past `count` characters, which must be in view, and return them."""
        start = self.position
        self.position += count
        if count == len(self.text):  # as for nearly every token; it spares a copy
            return self.text
        return self.text[start : self.position]

    def space_ahead(self) -> i64:
        """Count the whitespace that is in view at the cursor."""
        index = self.position
        while index < self.end and is_space(ord(self.text[index])):
            index += 1
        return index - self.position

    def take_until(self, starts: MarkerStarts) -> str:
        """Take the text in view up to where one of these words starts, or may."""
        text, first_bytes, end = self.text, starts.first_bytes, self.end
        self.took_plain_text = True
        index = self.position
        while index < end:
            char: i64 = ord(text[index])
            if first_bytes[char & 0xFF]:
                if self._stops_at(index, char, starts):
                    break
                self.took_plain_text = False
            index += 1
        return self.take(index - self.position)

    def undecided(self, starts: MarkerStarts) -> bool:
        """Whether the text in view ends in what may become one of these words."""
        for word in starts.words:
            if self.compare(word) == MAYBE:
                return True
        return False

    def _stops_at(self, index: i64, char: i64, starts: MarkerStarts) -> bool:
        """Whether plain text ends at `index`, where `char` stands."""
        for word in starts.words:
            if word.first == char and self._compare_at(word, index) != NO:
                return True
        return starts.any_text and not is_space(char)

    def compare(self, word: Word) -> i64:
        """Whether the word is next: YES, NO or, until more comes, MAYBE."""
        found = self._compare_at(word, self.position)
        if found == MAYBE and self.closed:
            self.hit_end = True
            return NO
        if self.truncated and self.text.endswith("\ufffd") and self.end - self.position <= len(word.text):
            # The limit may have cut one of the word's characters in two.
            before_cut = self.text[self.position : -1]
            if word.text.startswith(before_cut):
                self.hit_end = True
        return found

    def _compare_at(self, word: Word, start: i64) -> i64:
        length: i64 = len(word.text)
        count = min(length, self.end - start)
        for index in range(count):
            if ord(self.text[start + index]) != ord(word.text[index]):
                return NO
        for at in word.tokens:
            if at < count and self.base + start + at not in self.token_starts:
                return NO
        return YES if count == length else MAYBE

    def stood_at(self, word: Word | None, offset: i64, text: str) -> bool:
        """Whether `text`, which was read at `offset`, starts with the word in its own tokens."""
        if word is None or not text.startswith(word.text):
            return False
        return all([offset + at in self.token_starts for at in word.tokens])

    def seek(self, offset: i64) -> None:
        """Move to an offset, which may lie before the window."""
        if offset < self.base:
            self.text = self.slice(offset, self.base) + self.text
            self.base = offset
            self._frame()
        self.position = offset - self.base

    def slice(self, start: i64, end: i64) -> str:
        """The text between two offsets, or as much of it as there is."""
        if start >= self.base:
            return self.text[start - self.base : end - self.base]
        first = len(self.pieces)
        offset = self.length
        while offset > start and first > 0:
            first -= 1
            offset -= len(self.pieces[first])
        return "".join(self.pieces[first:])[max(start - offset, 0) : max(end - offset, 0)]
