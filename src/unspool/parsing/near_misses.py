"""Markers whose words are right and whose punctuation is not: `</parameter/>`, `<invoke name=tide>`.

A near miss may be ordinary text. So it is tried only where the marker itself is missing, and counts only with
more evidence: a name that was offered, or what must follow the marker.
"""

import re
from typing import Final

from mypy_extensions import i64

from unspool.parsing.characters import END, is_name_character, is_space
from unspool.parsing.markers import Marker
from unspool.parsing.scanner import MAX_NAME_LENGTH, MISSPELT, MalformedCall, Reading, Scanner

_SURPLUS: Final = 2  # how many signs too many a gap may have


def match_near(scanner: Scanner, marker: Marker) -> Reading[bool]:
    """Take a near miss of the marker and note the repair; or else leave the cursor where it was."""
    if not marker.stems or not marker.gaps[0] or not marker.gaps[-1]:
        return False
    mark = scanner.mark()
    scanner.name = scanner.id = scanner.key = scanner.type = ""
    while scanner.skip_space():
        yield
    start, first = scanner.offset(), ord(marker.gaps[0][0])
    gaps: list[str] = []
    if scanner.peek() == first:
        for index, stem in enumerate(marker.stems):
            gap = yield from _read_gap(scanner, marker.gaps[index])
            # The slash is all that tells many a closer from its opener.
            if ("/" in gap) != ("/" in marker.gaps[index]) or not (yield from _read_stem(scanner, stem, marker, index)):
                break
            gaps.append(gap)
        else:
            ending = yield from _read_ending(scanner, marker.gaps[-1], first)
            # With no difference at all, it is the marker's look-alike in ordinary tokens (rule 9).
            if ending is not None and [*gaps, ending] != marker.gaps:
                scanner.last_tag = None
                scanner.repaired(start, MISSPELT)
                return True
    scanner.restore(mark)
    return False


def refuse_broken_closer(scanner: Scanner, start: int, closer: Marker, key: str) -> None:
    """A value from `start` ends here without its closer. It must not end in what is left of one."""
    stems = [key if stem == "{key}" else stem for stem in closer.stems]
    text = scanner.slice(max(start, scanner.offset() - MAX_NAME_LENGTH), scanner.offset())
    if stems and re.search(r"[^\w\s]" + r"[\W_]{0,8}".join([re.escape(stem) for stem in stems]) + r"\W{0,8}\Z", text):
        raise MalformedCall("a value's closer is broken")


def _is_sign(char: i64) -> bool:
    return char > 32 and chr(char) != "{" and not chr(char).isalnum()


def _read_gap(scanner: Scanner, usual: str) -> Reading[str]:
    gap = ""
    while True:
        while scanner.skip_space():
            yield
        if len(gap) == len(usual) + _SURPLUS or not _is_sign(scanner.peek()):
            return gap
        gap += scanner.take(1)


def _read_stem(scanner: Scanner, stem: str, marker: Marker, index: int) -> Reading[bool]:
    start, is_hole = scanner.offset(), stem[0] == "{"
    while True:
        while scanner.waiting():
            yield
        char, length = scanner.peek(), scanner.offset() - start
        if char == END or length > MAX_NAME_LENGTH:
            break
        if is_hole:
            if not is_name_character(char) or marker.gaps[index + 1].startswith(chr(char)):
                break
        elif length == len(stem):
            return not chr(char).isalnum() or index + 1 < len(marker.stems)
        elif char != ord(stem[length]):
            return False
        scanner.skip()
    if is_hole:
        return 0 < length <= MAX_NAME_LENGTH and scanner.fill(stem[1:-1], start)
    return length == len(stem)


def _read_ending(scanner: Scanner, usual: str, first: i64) -> Reading[str | None]:
    """The last signs: to the usual last one, to a space or the next marker, or as many as stand in for the usual."""
    gap = ""
    while not gap.endswith(usual[-1]):
        while scanner.waiting():
            yield
        char = scanner.peek()
        if char == END:
            return None if scanner.truncated else gap
        if is_space(char) or char == first:
            break
        if not _is_sign(char):
            return gap if len(gap) <= len(usual) else None
        if len(gap) == len(usual) + _SURPLUS:
            return None
        gap += scanner.take(1)
    return gap
