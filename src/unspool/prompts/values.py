"""The walks through a request's messages and tools that every prompt takes. They stand apart to be compiled."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, MappingView
from typing import Any, Final, final

from unspool.prompts.encoders.spellings import GUARD, starts

CONTAINERS: Final = (list, dict, tuple, set, Mapping, MappingView)
_DEEPEST: Final = 256


@final
class Guard:
    """Keeps some added tokens from being read out of a value's strings. See `encoder`."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._pattern: Final = re.compile("|".join(starts(spellings)) or "(?!)")
        self._initials: Final = sorted({spelling[:1] for spelling in spellings})

    def __call__(self, value: Any) -> Any:
        return self._guarded(value, 0)

    def _guarded(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            for initial in self._initials:
                if initial in value:
                    # Unlike a replacement string, a function lets other threads run between matches.
                    return self._pattern.sub(lambda start: start[0] + GUARD, value)
            return value
        depth = _deeper(depth)
        if isinstance(value, dict):
            return {self._guarded(key, depth): self._guarded(item, depth) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._guarded(item, depth) for item in value]
        return self._guarded(dict(value), depth) if isinstance(value, Mapping) else value


def copied(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str) or value is None:
        return value
    depth = _deeper(depth)
    if isinstance(value, dict):
        return {key: copied(item, depth) for key, item in value.items()}
    if isinstance(value, list):
        return [copied(item, depth) for item in value]
    if isinstance(value, (int, float)):
        return value
    if type(value) is tuple:
        return tuple([copied(item, depth) for item in value])
    if isinstance(value, Mapping):
        return copied(dict(value), depth)
    return copied(list(value), depth) if isinstance(value, (MappingView, Iterator)) else copy.deepcopy(value)  # type: ignore[arg-type]


def _deeper(depth: int) -> int:
    """Compiled code has no limit on recursion of its own, and would overflow the stack."""
    if depth >= _DEEPEST:
        raise RecursionError
    return depth + 1


def measure(value: object, most_size: int, most_parts: int) -> tuple[int, int]:
    """About how long the value is when written out, and how many parts it has. It stops once past either limit.

    A container counts its items up front, so one that holds itself is too large before `pending` is.
    """
    pending: list[Any] = [value]
    size = count = 0
    while pending and size <= most_size and count <= most_parts:
        part = pending.pop()
        count += 1
        if isinstance(part, str):
            size += len(part)
        elif isinstance(part, dict):
            pending.extend(part)
            pending.extend(part.values())
            size += 2 * len(part)
        elif isinstance(part, int):
            size += part.bit_length() // 4
        elif isinstance(part, bytes):
            size += len(part)
        elif isinstance(part, list) or (part is not None and isinstance(part, CONTAINERS)):
            waiting, items = len(pending), part
            pending.extend([*items.keys(), *items.values()] if isinstance(items, Mapping) else items)  # type: ignore[arg-type]
            size += len(pending) - waiting
    return size, count
