"""Markers that are nearly right: with wrong punctuation, as in `</parameter/>`, or without the format's prefix.

A near miss may be ordinary text. So it is tried only where the marker itself is missing, and counts only with
more evidence: a name that was offered, or what must follow the marker.
"""

import re
from typing import Final

from mypy_extensions import i64

from unspool.parsing.characters import END, is_name_character, is_space
from unspool.parsing.markers import Marker
from unspool.parsing.scanner import MAX_NAME_LENGTH, MISSPELT, MalformedCall, Reading, Scanner

_MAX_SURPLUS_SIGNS: Final = 2  # in one gap


def match_near(scanner: Scanner, marker: Marker) -> Reading[bool]:
    """Take a near miss of the marker and note the repair; or else leave the cursor where it was."""
    if (yield from match_unprefixed(scanner, marker)):
        return True
    if not marker.stems or not marker.gaps[0] or not marker.gaps[-1]:
        return False
    bookmark = scanner.bookmark()
    scanner.clear_holes()
    while scanner.skip_space():
        yield
    start = scanner.offset()
    gaps = yield from _read_punctuation(scanner, marker)
    # With no difference at all, it is the marker's look-alike in ordinary tokens (rule 9).
    if gaps is None or gaps == marker.gaps:
        scanner.restore(bookmark)
        return False
    scanner.last_tag = None
    scanner.repaired(start, MISSPELT)
    return True


def match_unprefixed(scanner: Scanner, closer: Marker) -> Reading[bool]:
    """Take a closer that lacks the format's prefix, such as `</parameter>` for `</ns:parameter>`, and note it."""
    start = scanner.offset()
    if closer.unprefixed is None or not (yield from scanner.match(closer.unprefixed)):
        return False
    scanner.last_tag = None
    scanner.repaired(start, MISSPELT)
    return True


def refuse_broken_closer(scanner: Scanner, start: int, closer: Marker, key: str) -> None:
    """Raise if the value from `start`, which ends here without its closer, ends in what is left of one."""
    text = scanner.slice(max(start, scanner.offset() - MAX_NAME_LENGTH), scanner.offset())
    stems = [re.escape(key if stem == "{key}" else stem) for stem in closer.stems]
    if stems and re.search(r"[^\w\s]" + r"[\W_]{0,8}".join(stems) + r"\W{0,8}\Z", text):
        raise MalformedCall("a value's closer is broken")


def _read_punctuation(scanner: Scanner, marker: Marker) -> Reading[list[str] | None]:
    """Read the marker's stems, and return the gaps that stand around them; None if the text is something else."""
    first = ord(marker.gaps[0][0])
    if scanner.peek() != first:
        return None
    gaps: list[str] = []
    for index in range(len(marker.stems)):
        usual = marker.gaps[index]
        gap = yield from _read_gap(scanner, usual)
        # The slash is all that tells many a closer from its opener.
        if ("/" in gap) != ("/" in usual) or not (yield from _read_stem(scanner, marker, index)):
            return None
        gaps.append(gap)
    ending = yield from _read_ending(scanner, marker.gaps[-1], first)
    if ending is None:
        return None
    return [*gaps, ending]


def _is_sign(char: i64) -> bool:
    return char > 32 and chr(char) != "{" and not chr(char).isalnum()


def _read_gap(scanner: Scanner, usual: str) -> Reading[str]:
    """Read the signs before a stem, without the whitespace among them."""
    gap = ""
    while True:
        while scanner.skip_space():
            yield
        if len(gap) == len(usual) + _MAX_SURPLUS_SIGNS or not _is_sign(scanner.peek()):
            return gap
        gap += scanner.take(1)


def _read_stem(scanner: Scanner, marker: Marker, index: int) -> Reading[bool]:
    """Take one of the marker's stems: its letters, or the name that fills its hole."""
    stem = marker.stems[index]
    is_hole = stem[0] == "{"
    start = scanner.offset()
    while True:
        while scanner.waiting():
            yield
        char = scanner.peek()
        length = scanner.offset() - start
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
    """Read the last signs: up to the usual last one, a space or the next marker, or as many as stand in for them."""
    gap = ""
    while not gap.endswith(usual[-1]):
        while scanner.waiting():
            yield
        char = scanner.peek()
        if char == END and scanner.truncated:
            return None
        if char == END or is_space(char) or char == first:
            break
        if not _is_sign(char):
            if len(gap) > len(usual):
                return None
            break
        if len(gap) == len(usual) + _MAX_SURPLUS_SIGNS:
            return None
        gap += scanner.take(1)
    return gap
