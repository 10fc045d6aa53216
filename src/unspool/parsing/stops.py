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
    while seen and ord(text[seen]) != char:
        seen = fallback[seen]
    return seen + 1 if ord(text[seen]) == char else 0


@lru_cache(maxsize=256)
def _fallbacks(text: str) -> list[int]:
    """For each length of a partial match, the length of the longest one that it ends in."""
    fallback = [0, 0]
    for index in range(1, len(text)):
        fallback.append(_advance(text, fallback, fallback[index], ord(text[index])))
    return fallback


@final
class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        # Of two that end together the longer wins, so that no part of either is sent.
        self._stops: Final = [_Stop(text) for text in sorted(stops, key=len, reverse=True)]
        # The held text is the start of a stop string, and so is never copied.
        self._held_from = ""
        self._held: i64 = 0
        self.match: str | None = None

    def filter(self, text: str) -> str:
        """The text that is now sure to come before any stop string."""
        if not text or not (self._held != 0 or self._may_start_in(text)):
            return text
        longest = self._stops[0]
        length: i64 = len(text)
        for index in range(length):
            char: i64 = ord(text[index])
            for stop in self._stops:
                stop.seen = _advance(stop.text, stop.fallback, stop.seen, char)
                if stop.seen == len(stop.text):
                    self.match = stop.text
                    return (self.release() + text[: index + 1])[: -len(stop.text)]
        for stop in self._stops:
            longest = stop if stop.seen > longest.seen else longest
        free = self._held + length - longest.seen
        text = self._held_from[: min(free, self._held)] + text[: max(free - self._held, 0)]
        self._held_from, self._held = longest.text, longest.seen
        return text

    def release(self) -> str:
        """Give up the held text: no match will run across this point."""
        held, self._held = self._held_from[: self._held], 0
        for stop in self._stops:
            stop.seen = 0
        return held

    def _may_start_in(self, text: str) -> bool:
        for stop in self._stops:
            if stop.first in text:
                return True
        return False
