"""Finding stop strings in text that arrives in pieces."""

from functools import lru_cache
from typing import Final, final

from mypy_extensions import i64


@final
class _Stop:
    """One stop string and how much of it has been seen (Knuth, Morris and Pratt), so nothing is read twice."""

    def __init__(self, text: str) -> None:
        self.text: Final = text
        self.first: Final = text[0]
        self.fallback: Final = _fallbacks(text)
        self.seen: i64 = 0


def _advance(text: str, fallback: list[int], seen: i64, char: i64) -> i64:
    """Return how much of `text` is matched after one more character, when `seen` of it was before."""
    while seen and ord(text[seen]) != char:
        seen = fallback[seen]
    if ord(text[seen]) == char:
        return seen + 1
    return 0


@lru_cache(maxsize=256)
def _fallbacks(text: str) -> list[int]:
    """For each length of a partial match, the length of the longest one that it ends in."""
    fallback = [0, 0]
    for index in range(1, len(text)):
        fallback.append(_advance(text, fallback, fallback[index], ord(text[index])))
    return fallback


@final
class StopStrings:
    """Passes text on up to the first stop string, which it keeps in `match`. None starts while it is `suspended`."""

    def __init__(self, stops: list[str]) -> None:
        # Of two that end together the longer wins, so that no part of either is sent.
        self._stops: Final = [_Stop(text) for text in sorted(stops, key=len, reverse=True)]
        # The buffered text is always the start of a stop string, so that string and a length stand for it.
        self._partial_match = ""
        self._buffered: i64 = 0
        self.match: str | None = None
        self.suspended = False

    def filter(self, text: str) -> str:
        """Take the next text, and return all that is now sure to come before any stop string."""
        if not text or self.suspended or (self._buffered == 0 and not self._may_start_in(text)):
            return text
        length: i64 = len(text)
        for index in range(length):
            char: i64 = ord(text[index])
            for stop in self._stops:
                stop.seen = _advance(stop.text, stop.fallback, stop.seen, char)
                if stop.seen == len(stop.text):
                    self.match = stop.text
                    return (self.release() + text[: index + 1])[: -len(stop.text)]
        longest = self._stops[0]
        for stop in self._stops:
            if stop.seen > longest.seen:
                longest = stop
        free = self._buffered + length - longest.seen
        from_buffer = min(free, self._buffered)
        text = self._partial_match[:from_buffer] + text[: free - from_buffer]
        self._partial_match = longest.text
        self._buffered = longest.seen
        return text

    def release(self) -> str:
        """Return the buffered text. No match will run across this point."""
        text = self._partial_match[: self._buffered]
        self._buffered = 0
        for stop in self._stops:
            stop.seen = 0
        return text

    def _may_start_in(self, text: str) -> bool:
        for stop in self._stops:
            if stop.first in text:
                return True
        return False
