"""The notation in which a format writes its markers.

A pattern is the marker as the model writes it, such as `<invoke name="{name}">\\n`. Whitespace in it stands for
any whitespace or none. A hole stands for text that varies: `{name}`, `{id}`, `{key}`, `{type}`, or `{_}` for a
word that is ignored. Every other character, braces included, stands for itself.
"""

import re

HOLE = re.compile(r"\{(name|id|key|type|_)\}")
_PIECE = re.compile(rf"{HOLE.pattern}|(?:(?!{HOLE.pattern})\S)+")


def pieces(pattern: str) -> list[tuple[int, str]]:
    """The pattern's holes and the words between them, each with its offset."""
    return [(match.start(), match[0]) for match in _PIECE.finditer(pattern)]


def holes(pattern: str) -> list[str]:
    """The names of the pattern's holes."""
    return HOLE.findall(pattern)


def lead(pattern: str) -> str:
    """The word that the pattern starts with, or "" if it is empty or starts with a hole."""
    first = _PIECE.search(pattern)
    if first is None or HOLE.fullmatch(first[0]):
        return ""
    return first[0]


def fill(pattern: str, **values: str) -> str:
    """The pattern as a model would write it. A hole without a value takes the name."""
    return HOLE.sub(lambda hole: values.get(hole[1], values.get("name", "")), pattern)
