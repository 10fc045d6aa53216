"""Finding stop strings in text that arrives in pieces."""

from typing import Any, Final, final

from mypy_extensions import i64

from unspool.errors import InputError


@final
class _Stop:
    """One stop string and how much of it has been seen (Knuth, Morris and Pratt), so nothing is read twice."""

    def __init__(self, text: str) -> None:
        self.text: Final = text
        self.seen: i64 = 0
        self.fallback = [0, 0]
        for index in range(1, len(text)):
            self.fallback.append(self.advance(ord(text[index])))
        self.seen = 0

    def advance(self, char: i64) -> i64:
        seen = self.seen
        while seen and ord(self.text[seen]) != char:
            seen = self.fallback[seen]
        self.seen = seen + 1 if ord(self.text[seen]) == char else 0
        return self.seen


@final
class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        # Of two that end together the longer wins, so that no part of either is sent.
        self._stops: Final = [_Stop(text) for text in sorted(stops, key=len, reverse=True)]
        self._firsts: Final = list({text[0] for text in stops})
        self._held = ""
        self.match: str | None = None

    def filter(self, text: str) -> str:
        """The text that is now sure to come before any stop string."""
        if not text or not (self._held or self._may_start_in(text)):
            return text
        open_length: i64 = 0
        length: i64 = len(text)
        for index in range(length):
            char: i64 = ord(text[index])
            open_length = 0
            for stop in self._stops:
                open_length = max(open_length, stop.advance(char))
                if stop.seen == len(stop.text):
                    self.match = stop.text
                    return (self.release() + text[: index + 1])[: -len(stop.text)]
        if self._held:
            text = self._held + text
            self._held = ""
        if not open_length:
            return text
        self._held = text[-open_length:]
        return text[:-open_length]

    def release(self) -> str:
        """Give up the held text: no match will run across this point."""
        held, self._held = self._held, ""
        for stop in self._stops:
            stop.seen = 0
        return held

    def _may_start_in(self, text: str) -> bool:
        for first in self._firsts:
            if first in text:
                return True
        return False


def as_stop_strings(stop: object) -> list[str]:
    stops: list[Any] = [] if stop is None else list(stop) if isinstance(stop, (list, tuple, set)) else [stop]
    for text in stops:
        if not isinstance(text, str) or not text:
            raise InputError(f"stop must be a non-empty string or a list of them, but has {text!r}")
    return stops
