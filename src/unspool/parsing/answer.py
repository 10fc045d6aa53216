"""An answer in JSON, as under a `response_format`. Its strings may hold anything, so in them a marker is text."""

import re
from typing import Final, final

from unspool.parsing.scanner import Scanner
from unspool.parsing.text import TextField

_SIGNS: Final = re.compile(r'["\\{}\[\]]')


@final
class JsonAnswer:
    """It looks back over the content only when a marker may be next, and never twice over the same text."""

    def __init__(self, scanner: Scanner, content: TextField) -> None:
        self._scanner: Final = scanner
        self._content: Final = content
        self._start = self._seen = self._end = -1
        self._depth = 0
        self._in_string = False

    def encloses(self, offset: int, is_tag: bool) -> bool:
        """Whether the JSON has begun and goes on here. Outside its strings a tag shows that it broke off."""
        self._read_to(offset)
        return self._start >= 0 and self._end < 0 and (self._in_string or not is_tag)

    def end(self, offset: int) -> int:
        """Where the JSON ends, in content that runs to `offset`; 0 if the content is no JSON."""
        self._read_to(offset)
        return offset if self._end < 0 <= self._start else max(self._end, 0)

    def _read_to(self, offset: int) -> None:
        if self._end >= 0 or not self._content.started:
            return
        if self._start < 0:
            self._start = self._seen = self._content.start()
        text, base = self._scanner.slice(self._seen, offset), self._seen
        if not self._depth and not self._in_string and text.strip() and text.lstrip()[0] not in '{["':
            self._end = 0
            return
        for found in _SIGNS.finditer(text):
            sign = found[0]
            if base + found.start() < self._seen:  # it is escaped
                continue
            if self._in_string and sign == "\\":
                self._seen = base + found.end() + 1
            elif sign == '"':
                self._in_string = not self._in_string
            elif not self._in_string and sign != "\\":
                self._depth += 1 if sign in "{[" else -1
            if not self._depth and not self._in_string:
                self._end = base + found.end()
                return
        self._seen = max(self._seen, offset)
