"""Where the content only quotes markers: in Markdown's fenced blocks and code spans, and in an answer in JSON."""

import re
from typing import Final, final

from mypy_extensions import i64

from unspool.parsing.characters import END, NEWLINE, is_letter, is_space
from unspool.parsing.markers import MarkerStarts, Word
from unspool.parsing.scanner import Reading, Scanner
from unspool.parsing.text import TextField

_BACKTICK: Final = 96
_TILDE: Final = 126
_LIST_AND_QUOTE_MARKS: Final = ">-*+.0123456789"  # these may stand before a fence on its line

_BACKTICKS: Final = re.compile("`+")
_BACKTICK_WORD: Final = Word("`")
_SPAN_ENDS: Final = MarkerStarts([_BACKTICK_WORD, Word("\n")])

_JSON_SIGNS: Final = re.compile(r'["\\{}\[\]]')


@final
class Fences:
    """Tells whether text is inside a fenced code block. It watches the text go by, and buffers none of it."""

    def __init__(self) -> None:
        self._fence: i64 = 0  # the character of the open fence
        self._fence_length: i64 = 0
        self._run: i64 = 0  # the character of the run that may become a fence
        self._run_length: i64 = 0
        self._line_is_blank = True
        self._on_opening_line = False

    def inside(self) -> bool:
        return self._fence != 0

    def idle(self) -> bool:
        """Whether nothing on the rest of this line can open or close a block."""
        return self._run == 0 and not self._line_is_blank and not self._on_opening_line

    def observe(self, text: str) -> bool:
        """Take the next text, and say whether a block closes in it."""
        if self.idle() and "\n" not in text:
            return False
        closes = False
        length: i64 = len(text)
        for index in range(length):
            char: i64 = ord(text[index])
            if self._run:
                if char == self._run:
                    self._run_length += 1
                    continue
                if self.end_run(char):
                    closes = True
            if char == NEWLINE:
                self.new_line()
            elif self._line_is_blank or self._on_opening_line:
                if char == _BACKTICK or char == _TILDE:
                    self._run = char
                    self._run_length = 1
                if not is_space(char) and chr(char) not in _LIST_AND_QUOTE_MARKS:
                    self._line_is_blank = False
        return closes

    def new_line(self) -> None:
        self._line_is_blank = True
        self._on_opening_line = False

    def end_run(self, following: i64 = NEWLINE) -> bool:
        """Settle the backticks or tildes just seen, and say whether they close a block."""
        char, length = self._run, self._run_length
        self._run = self._run_length = 0
        if not self._fence:
            if length >= 3:
                self._fence, self._fence_length = char, length
                self._on_opening_line = True
            return False
        if char != self._fence or length < self._fence_length or is_letter(following):
            return False
        self._fence = 0
        self._on_opening_line = False
        return True


def span_after(text: str, span: str) -> str:
    """Return the backticks of the code span that is open after text on one line, given those of the one before."""
    if "`" not in text:
        return span
    for run in _BACKTICKS.findall(text):
        if not span:
            span = run
        elif run == span:
            span = ""
    return span


def skip_code_span(scanner: Scanner, opener: str) -> Reading[bool]:
    """Move past the backticks that close a code span. False if its line ends first."""
    while True:
        scanner.take_until(_SPAN_ENDS)
        if scanner.waiting():
            yield
            continue
        if scanner.peek() == END or scanner.peek() == NEWLINE:
            return False
        run = ""
        while (yield from scanner.at_word(_BACKTICK_WORD)):
            run += scanner.take(1)
        if run == opener:
            return True


@final
class JsonAnswer:
    """Tells where an answer in JSON runs, as under a `response_format`. In its strings a marker is text.

    It looks back over the content only when a marker may be next, and never twice over the same text.
    """

    def __init__(self, scanner: Scanner, content: TextField) -> None:
        self._scanner: Final = scanner
        self._content: Final = content
        # Offsets, each -1 until it is known.
        self._start = -1
        self._seen = -1
        self._end = -1
        self._depth = 0
        self._in_string = False

    def encloses(self, offset: int, is_tag: bool) -> bool:
        """Whether the JSON has begun and goes on here. Outside its strings a tag shows that it broke off."""
        self._read_to(offset)
        return self._start >= 0 and self._end < 0 and (self._in_string or not is_tag)

    def end(self, offset: int) -> int:
        """Find where the JSON ends, in content that runs to `offset`; 0 if the content is no JSON."""
        self._read_to(offset)
        if self._start >= 0 and self._end < 0:
            return offset
        return max(self._end, 0)

    def _read_to(self, offset: int) -> None:
        """Follow the brackets and quotes up to `offset`."""
        if self._end >= 0 or not self._content.started:
            return
        if self._start < 0:
            self._start = self._seen = self._content.start()
        base = self._seen
        text = self._scanner.slice(base, offset)
        has_begun = self._depth > 0 or self._in_string
        if not has_begun and text.strip() and text.lstrip()[0] not in '{["':
            self._end = 0
            return
        for found in _JSON_SIGNS.finditer(text):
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
