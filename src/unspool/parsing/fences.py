"""Following Markdown's fenced code blocks, in which a call may be only an example."""

from typing import Final, final

from mypy_extensions import i64

from unspool.parsing.characters import NEWLINE, is_letter, is_space

_BACKTICK: Final = 96
_TILDE: Final = 126
_LIST_AND_QUOTE_MARKS: Final = ">-*+.0123456789"


@final
class Fences:
    """Watches text go by, and holds none of it."""

    def __init__(self) -> None:
        self._fence: i64 = 0  # the character of the open fence
        self._fence_length: i64 = 0
        self._run: i64 = 0  # the character of the run that may become a fence
        self._run_length: i64 = 0
        self._line_is_blank = True
        self._on_opening_line = False

    def inside(self) -> bool:
        return self._fence != 0

    def observe(self, text: str) -> bool:
        """Whether a block closes in this text."""
        if not (self._run or self._line_is_blank or self._on_opening_line or "\n" in text):
            return False
        closes = False
        length: i64 = len(text)
        for index in range(length):
            char: i64 = ord(text[index])
            if self._run:
                if char == self._run:
                    self._run_length += 1
                    continue
                closes = self.end_run(char) or closes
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
