"""The walks through a request's messages and tools that every prompt takes. They stand apart to be compiled."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, MappingView
from contextvars import ContextVar
from typing import Any, Final, final

from unspool.interrupts import pause
from unspool.pacing import STRIDE, advance
from unspool.prompts.encoders.spellings import GUARD, WINDOW, starts

CONTAINERS: Final = (list, dict, tuple, set, Mapping, MappingView)
_DEEPEST: Final = 256

# Applied to what a template decodes with `from_json`, where escapes may have become the spelling of a token.
json_guard: Final[ContextVar[Callable[[Any], Any]]] = ContextVar("json_guard", default=lambda value: value)


@final
class JsonMemo:
    """The JSON that a template has written of some tools that never change, or of their functions or parameters."""

    def __init__(self, tools: list[Any]) -> None:
        functions = [tool.get("function", tool) for tool in tools]
        # To hold them keeps their ids from being used again.
        self._parts: Final = [*tools, *functions, *[function.get("parameters") for function in functions]]
        self._texts: Final[dict[int, tuple[object, str] | None]] = {id(part): None for part in self._parts}

    def get(self, value: object, options: object) -> str | None:
        known = self._texts.get(id(value))
        if known is None or known[0] != options:
            return None
        return known[1]

    def keep(self, value: object, options: object, text: str) -> None:
        """Remember the text, if the value is one of the parts."""
        if id(value) in self._texts:
            self._texts[id(value)] = options, text


json_memo: Final[ContextVar[JsonMemo | None]] = ContextVar("json_memo", default=None)


@final
class Guard:
    """Keeps some added tokens from being read out of a value's strings. See `encoder`.

    `stems` are parts of those tokens' spellings, which a template may complete, as by writing `'<' + key + '>'`.
    They are hidden where they are a whole string, and `tails`, which reach to a spelling's end, where they start one.
    """

    def __init__(self, spellings: Collection[str], stems: Collection[str] = (), tails: Collection[str] = ()) -> None:
        self._stems: Final = frozenset([*stems, *tails])
        self._tails: Final = frozenset(tails)
        self._tail_ends: Final = sorted({tail[-1] for tail in tails})
        by_initial = starts(spellings)
        self._pattern: Final = re.compile("|".join(by_initial.values()) or "(?!)")
        # A pattern that begins with one known character is several times as quick to search for.
        self._searches: Final = [(initial, re.compile(pattern).search) for initial, pattern in by_initial.items()]
        self._longest: Final = max([len(spelling) for spelling in spellings], default=0)

    def __call__(self, value: Any) -> Any:
        """The value itself if it is plain JSON with nothing to hide, as nearly all are; otherwise a copy."""
        return value if self.passes(value) else self._guarded(value, 0)

    def passes(self, value: object, depth: int = 0) -> bool:
        """True only if the value needs no change."""
        if type(value) is str:
            return self._passes_text(value)
        if type(value) is dict:
            depth = _deeper(depth)
            members: dict[object, object] = value
            for key, item in members.items():
                if not (self.passes(key, depth) and self.passes(item, depth)):
                    return False
            return True
        if isinstance(value, list):
            depth = _deeper(depth)
            for item in value:
                if not self.passes(item, depth):
                    return False
            return True
        return value is None or isinstance(value, (int, float))

    def _passes_text(self, text: str) -> bool:
        for initial, search in self._searches:
            start = text.find(initial)
            if start >= 0:
                advance(1 + len(text) // 16)
                if len(text) > WINDOW or search(text, start):
                    return False
        return not self._stems or self._end_of_stem(text) == 0

    def _guarded(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            advance(1)
            text = plain(value)
            return text if self.passes(text) else self._text(text)
        depth = _deeper(depth)
        if isinstance(value, dict):
            return {self._guarded(key, depth): self._guarded(item, depth) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._guarded(item, depth) for item in value]
        return self._guarded(dict(value), depth) if isinstance(value, Mapping) else value

    def _end_of_stem(self, text: str) -> int:
        """Where the stem or the tail that the text starts with ends; 0 if there is none. A template may trim it."""
        if text and text[0].isspace():
            trimmed = text.lstrip()
            end = self._end_of_stem(trimmed)
            return end + len(text) - len(trimmed) if end else 0
        for last in self._tail_ends:
            end = text.find(last, 0, self._longest) + 1
            while end:
                if text[:end] in self._tails:
                    return end
                end = text.find(last, end, self._longest) + 1
        trimmed = text.rstrip()
        return len(trimmed) if len(trimmed) < self._longest and trimmed in self._stems else 0

    def _text(self, text: str) -> str:
        if end := self._end_of_stem(text):
            return self._without_spellings(text[: end - 1]) + GUARD + self._without_spellings(text[end - 1 :])
        return self._without_spellings(text)

    def _without_spellings(self, text: str) -> str:
        windows = []
        for start in range(0, len(text), WINDOW):
            pause()
            end, pieces = start + WINDOW, []
            for found in self._pattern.finditer(text, start, end + self._longest):
                # The pattern takes a window's end for the text's, so it is asked again.
                if found.start() < end and self._pattern.match(text, found.start()):
                    pieces.append(text[start : found.end()])
                    start = found.end()
            windows.append(GUARD.join([*pieces, text[start:end]]))
        return "".join(windows)


def plain(text: str) -> str:
    """The text as a `str` itself. A subclass may print as something else, as an enum's member does."""
    return text if type(text) is str else "".join([text])


def copied(value: Any, depth: int = 0) -> Any:
    """A deep copy, for a template to change as it likes."""
    if isinstance(value, str) or value is None:
        return value
    depth = _deeper(depth)
    if type(value) is dict:
        members: dict[object, object] = value.copy()
        for key, item in members.items():
            if not isinstance(item, str):
                members[key] = copied(item, depth)
        return members
    if isinstance(value, list):
        return [copied(item, depth) for item in value]
    if isinstance(value, (int, float)):
        return value
    if type(value) is tuple:
        return tuple([copied(item, depth) for item in value])
    if isinstance(value, Mapping):
        return copied(dict(value), depth)
    return copied(list(value), depth) if isinstance(value, (MappingView, Iterator)) else copy.deepcopy(value)  # type: ignore[arg-type]


def measure(value: object, most_size: int, most_parts: int) -> tuple[int, int, bool]:
    """About how long the value is when written out, how many parts it has, and whether it is JSON with no float.

    It stops once past either limit. A container counts its items up front, so one that holds itself is too large
    before `pending` is.
    """
    pending: list[Any] = [value]
    size = count = 0
    is_simple = True
    next_pause = STRIDE
    while pending and size <= most_size and count <= most_parts:
        part = pending.pop()
        count += 1
        if count > next_pause:
            next_pause = count + STRIDE
            pause()
        if type(part) is dict:
            members: dict[object, object] = part
            size += 2 * len(members)
            for key, item in members.items():
                if type(key) is str and type(item) is str:
                    size += len(key) + len(item)
                    count += 2
                else:
                    is_simple = is_simple and type(key) is str
                    pending.append(key)
                    pending.append(item)
        elif isinstance(part, str):
            size += len(part)
            is_simple = is_simple and type(part) is str
        elif type(part) is list:
            pending.extend(part)
            size += len(part)
        elif type(part) is int or type(part) is bool:
            size += part.bit_length() // 4
        elif part is not None:
            is_simple = False
            if isinstance(part, bytes):
                size += len(part)
            elif isinstance(part, CONTAINERS):
                waiting, items = len(pending), part
                pending.extend([*items.keys(), *items.values()] if isinstance(items, Mapping) else items)  # type: ignore[arg-type]
                size += len(pending) - waiting
    return size, count, is_simple


def _deeper(depth: int) -> int:
    """The next depth, if there is room.

    Compiled code has no limit on recursion of its own, and would overflow the stack.
    """
    if depth >= _DEEPEST:
        raise RecursionError
    advance(1)
    return depth + 1
