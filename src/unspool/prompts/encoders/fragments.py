"""Encoding as llama.cpp goes about it: cut out the added tokens, then encode each fragment that is left."""

import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby

from unspool.decoding.packed import pack
from unspool.interrupts import before_long_call
from unspool.prompts.encoders.spellings import GUARD, LONG_TEXT, any_of

# Encodes text that has no added tokens.
Plain = Callable[[str], list[int]]


class FragmentEncoder:
    """Encodes added tokens itself, and the rest with `plain`.

    `start` and `end` frame a text. The added tokens in `stripping` swallow the whitespace after them.
    """

    is_quick = False

    def __init__(
        self,
        added: Mapping[str, int],
        plain: Plain,
        start: Sequence[int] = (),
        end: Sequence[int] = (),
        stripping: Collection[str] = (),
    ) -> None:
        self.start = tuple(start)
        self._end = end
        self._added = added
        self._plain = plain
        self._stripping = stripping
        # Of two spellings that overlap, the longer wins, even if it starts later.
        by_size = groupby(sorted(added, key=_size, reverse=True), _size)
        self._patterns = [re.compile(f"({any_of(list(spellings))})") for _, spellings in by_size]

    def stands_alone(self, spelling: str) -> bool:
        """Whether this added token is found whatever stands beside it."""
        return spelling in self._added

    def encode(self, text: str, framed: bool) -> list[int]:
        if len(text) > LONG_TEXT:
            before_long_call()
        parts: list[str | int] = [text]
        for pattern in self._patterns:
            if pattern.search(text):
                parts = list(self._cut(parts, pattern))
        ids = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif fragment := part.replace(GUARD, ""):
                ids += self._plain(fragment)
        return [*self.start, *ids, *self._end] if framed else ids

    def encode_packed(self, text: str) -> bytes:
        """The ids, unframed."""
        return pack(self.encode(text, framed=False))

    def _cut(self, parts: list[str | int], pattern: re.Pattern[str]) -> Iterator[str | int]:
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            first, *rest = pattern.split(part)
            yield first
            for spelling, after in zip(rest[::2], rest[1::2], strict=True):
                yield self._added[spelling]
                yield after.lstrip(string.whitespace) if spelling in self._stripping else after


def _size(spelling: str) -> int:
    return len(spelling.encode())
