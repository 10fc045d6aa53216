"""Patterns that find added tokens' spellings, and the guard that hides one."""

import re
from collections.abc import Iterable

from unspool.interrupts import pause

# Noncharacters, which Unicode sets aside for a program's internal use.
GUARD = "\ufdd0\ufdef"
# A search holds the GIL, so it is given no more than this many characters at once.
WINDOW = 2**15
# More characters than this take too long to encode on the event loop.
LONG_TEXT = 2**14


def starts(spellings: Iterable[str]) -> dict[str, str]:
    """For each first character, a pattern for it in a spelling, or in a start that the next string could complete."""
    return {
        first: f"{re.escape(first)}(?={any_of(rests, cut=not first.isalnum() and not first.isspace())})"
        for first, rests in _by_first(spelling for spelling in spellings if len(spelling) > 1).items()
    }


def search(pattern: re.Pattern[str], text: str, start: int, longest: int) -> int:
    """Where the next match starts, or else the text's length. No match has more than `longest` characters."""
    while start < len(text):
        found = pattern.search(text, start, start + WINDOW + longest)
        start += WINDOW
        if found and found.start() < start:
            return found.start()
        pause()
    return len(text)


def any_of(spellings: list[str], cut: bool = False) -> str:
    """The spellings as a tree of alternatives, so that a thousand of them cost no more to try than one."""
    if "" in spellings:
        return ""
    branches = [re.escape(first) + any_of(rests, cut) for first, rests in _by_first(spellings).items()]
    if cut:
        branches.append(r"\s*+\Z")
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})"


def _by_first(spellings: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for spelling in spellings:
        groups.setdefault(spelling[0], []).append(spelling[1:])
    return groups
