"""Patterns that find added tokens' spellings, and the guard that hides one."""

import re
from collections.abc import Iterable

# Noncharacters, which Unicode sets aside for a program's internal use.
GUARD = "\ufdd0\ufdef"


def starts(spellings: Iterable[str]) -> list[str]:
    """Patterns for the first character of a spelling, or of the start of one that the next string could complete."""
    return [
        f"{re.escape(first)}(?={any_of(rests, cut=not first.isalnum() and not first.isspace())})"
        for first, rests in _by_first(spelling for spelling in spellings if len(spelling) > 1).items()
    ]


def any_of(spellings: list[str], cut: bool = False) -> str:
    """The spellings as a tree of alternatives, so that a thousand of them cost no more to try than one."""
    if "" in spellings:
        return ""
    branches = [re.escape(first) + any_of(rests, cut) for first, rests in _by_first(spellings).items()]
    if cut:
        branches.append(r"\s*\Z")
    return f"(?:{'|'.join(branches)})"


def _by_first(spellings: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for spelling in spellings:
        groups.setdefault(spelling[0], []).append(spelling[1:])
    return groups
