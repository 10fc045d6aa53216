"""Edits made to text while it streams. Each filter buffers only what a later character could still change."""

from typing import final

from unspool.decoding.rules import Replace, Separate, StreamEdit


class Filter:
    """One edit, applied to text that comes in pieces."""

    def __init__(self) -> None:
        self.buffer = ""
        self.spent = False  # from now on, text passes untouched

    def feed(self, text: str) -> str:
        """Take the next text, and return what is certain."""
        raise NotImplementedError

    def finish(self) -> str:
        """End the text, and return what was buffered."""
        text, self.buffer = self.buffer, ""
        return text


@final
class ReplaceFilter(Filter):
    """Applies a `Replace`. It buffers an end of the text that could become a match."""

    def __init__(self, old: str, new: str) -> None:
        super().__init__()
        self._old = old
        self._new = new

    def feed(self, text: str) -> str:
        old = self._old
        text = self.buffer + text
        replaced = ""
        if old in text:
            parts = text.split(old)
            text = parts.pop()
            replaced = self._new.join(parts) + self._new
        cut = text.find(old[0], max(len(text) - len(old) + 1, 0))
        while cut >= 0 and not old.startswith(text[cut:]):
            cut = text.find(old[0], cut + 1)
        if cut < 0:
            self.buffer = ""
            return replaced + text
        self.buffer = text[cut:]
        return replaced + text[:cut]


@final
class StripFilter(Filter):
    """Applies a `Strip`. It buffers the characters that would be stripped if the text ended here."""

    def __init__(self, character: str, start: int, stop: int) -> None:
        super().__init__()
        self._character = character
        self._start = start
        self._stop = stop

    def feed(self, text: str) -> str:
        if self._start:
            rest = text[: self._start].lstrip(self._character) + text[self._start :]
            self._start = 0 if rest else self._start - len(text)
            text = rest
        if not self._stop:
            self.spent = not self._start
            return text
        text = self.buffer + text
        cut = max(len(text.rstrip(self._character)), len(text) - self._stop)
        self.buffer = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        self.buffer = ""
        return ""


@final
class SeparateFilter(Filter):
    """Applies a `Separate`. It buffers the start of the text while that could become the prefix."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def feed(self, text: str) -> str:
        if self.spent:
            return text
        self.buffer += text
        if self.buffer.startswith(self._prefix):
            self.spent = True
            return self.finish()[len(self._prefix) :]
        if self._prefix.startswith(self.buffer):
            return ""
        return self.finish()

    def finish(self) -> str:
        space = "" if self.spent else " "
        self.spent = True
        return space + super().finish()


@final
class EchoFilter(Filter):
    """Drops the end of a prompt, which earlier stages were still buffering, when they let go of it.

    They may have deleted some of it by then (a space before a full stop) or replaced it (the start of a character).
    """

    def __init__(self, echo: str) -> None:
        super().__init__()
        self._echo = echo

    def feed(self, text: str) -> str:
        while text and self._echo:
            _, found, self._echo = self._echo.partition(text[0])
            text = text[len(found) :]
        self.spent = not self._echo
        return text


def open_filters(edits: tuple[StreamEdit, ...]) -> list[Filter]:
    return [_open_filter(edit) for edit in edits]


def _open_filter(edit: StreamEdit) -> Filter:
    if isinstance(edit, Replace):
        return ReplaceFilter(edit.old, edit.new)
    if isinstance(edit, Separate):
        return SeparateFilter(edit.prefix)
    return StripFilter(edit.character, edit.start, edit.stop)


def feed_filters(filters: list[Filter], text: str) -> str:
    """Pass `text` through each in turn, and take spent ones off the end of the list."""
    for stage in filters:
        if not text:
            break
        text = stage.feed(text)
    while filters and filters[-1].spent:
        filters.pop()
    return text


def finish_filters(filters: list[Filter], text: str) -> str:
    """Pass the last `text` through each in turn, and empty the list."""
    for stage in filters:
        text = stage.feed(text)
        text += stage.finish()
    filters.clear()
    return text
