"""Finding where calls start."""

import re
from typing import Final

from unspool.parsing.characters import END
from unspool.parsing.near_misses import match_near
from unspool.parsing.router import TextRouter
from unspool.parsing.rules import CallRule, SectionRule
from unspool.parsing.scanner import Reading, Scanner
from unspool.parsing.tools import Tools

_INSIDE_DATA: Final = re.compile(r"""(?:[\[(=]|":|(?:["'\d\]}]|null|true|false),)\Z""")
_INSIDE_WORD: Final = re.compile(r"[\w\])]\Z")
_LOOK_BACK: Final = 32


def find_section(
    scanner: Scanner, sections: list[SectionRule], tools: Tools, router: TextRouter
) -> Reading[SectionRule | None]:
    """Find the section of calls that starts at the cursor, if any. Takes nothing."""
    for section in sections:
        if not section.marked and not (yield from _may_start_unmarked(scanner, section, tools, router)):
            continue
        if section.open.empty:
            if (yield from _head_follows(scanner, section, tools)):
                return section
        elif (yield from scanner.at_marker(section.open)):
            return section
    for section in sections:
        if not section.marked or not (yield from scanner.at_any(section.leads)):
            continue
        # Without its opener, a call may be an example: it has to name a tool on offer.
        lacks_opener = not section.open.empty and (yield from scanner.at_any(section.heads))
        if lacks_opener and (yield from _head_follows(scanner, section, tools)) and _may_be_offered(scanner, tools):
            return section
        if (yield from find_sibling(scanner, section, tools)) is not None:
            return section
    return None


def find_sibling(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[SectionRule | None]:
    """Find another format's section that starts at the cursor, in this one's markers. Takes nothing."""
    for sibling in section.siblings():
        bookmark = scanner.bookmark()
        found = (yield from scanner.match(sibling.open)) and (yield from _head_follows(scanner, sibling, tools))
        scanner.restore(bookmark)
        if found and _may_be_offered(scanner, tools):
            return sibling
    return None


def match_head(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[CallRule | None]:
    """Take the head of one of the section's calls, and stop where its arguments start."""
    bookmark = scanner.bookmark()
    for rule in section.calls:
        if (yield from scanner.match(rule.head)):
            name, id = scanner.name, scanner.id
            if rule.rival is None or not (yield from scanner.at_marker(rule.rival)):
                scanner.name, scanner.id = name, id
                if (yield from _arguments_follow(scanner, rule)):
                    return rule
            scanner.restore(bookmark)
    for rule in section.calls:
        if rule.named and (yield from match_near(scanner, rule.head)):
            if tools.allows(scanner.name) and (yield from _arguments_follow(scanner, rule)):
                return rule
            scanner.restore(bookmark)
    return None


def _arguments_follow(scanner: Scanner, rule: CallRule) -> Reading[bool]:
    """After a head: move to what must follow it, and say whether that is there."""
    if not rule.must_follow:
        return True
    while True:
        while scanner.skip_space():
            yield
        if scanner.peek() == END:
            return not rule.head.empty
        for word in rule.must_follow:
            if (yield from scanner.at_word(word)):
                return True
        if not (yield from scanner.skip_doubled()):
            return False


def _head_follows(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[bool]:
    bookmark = scanner.bookmark()
    found = (yield from match_head(scanner, section, tools)) is not None
    scanner.restore(bookmark)
    return found


def _may_be_offered(scanner: Scanner, tools: Tools) -> bool:
    """Whether the head that was just read names a tool on offer, or leaves the name to the arguments."""
    return not scanner.name or tools.allows(scanner.name)


def _may_start_unmarked(scanner: Scanner, section: SectionRule, tools: Tools, router: TextRouter) -> Reading[bool]:
    """Whether to look here for a call that has no marker, and so is too like other text to look everywhere (rule 17).

    It counts at the start of the content, or at a bracket that is no part of some JSON, code or word before it.
    """
    if router.in_reasoning:
        return False
    if router.fresh():
        return True
    if not (yield from scanner.at_any(section.leads)):
        return False
    before = scanner.slice(scanner.offset() - _LOOK_BACK, scanner.offset())
    if before.endswith("`") or _INSIDE_DATA.search(before.rstrip()[-6:]):
        return False
    return tools.known or not _INSIDE_WORD.search(before[-1:])
