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
    """The section that starts at the cursor, if any. Takes nothing."""
    for each in sections:
        # Rule 17: a call with no marker is too like other text to be looked for everywhere.
        if not each.marked and (
            router.in_reasoning or not (router.fresh() or (yield from _is_apart(scanner, each, tools)))
        ):
            continue
        if each.open.empty:
            if (yield from _head_follows(scanner, each, tools)):
                return each
        elif (yield from scanner.at_marker(each.open)):
            return each
    for each in sections:
        if not each.marked or not (yield from scanner.at_any(each.leads)):
            continue
        # Without its opener, a call may be an example: it has to name a tool on offer.
        if not each.open.empty and (yield from scanner.at_any(each.heads)):  # noqa: SIM102
            if (yield from _head_follows(scanner, each, tools)) and (not scanner.name or tools.allows(scanner.name)):
                return each
        if (yield from find_sibling(scanner, each, tools)) is not None:
            return each
    return None


def find_sibling(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[SectionRule | None]:
    """Another format's section that starts at the cursor, in this one's markers. Takes nothing."""
    for each in section.siblings():
        bookmark = scanner.bookmark()
        found = (yield from scanner.match(each.open)) and (yield from _head_follows(scanner, each, tools))
        scanner.restore(bookmark)
        if found and (not scanner.name or tools.allows(scanner.name)):
            return each
    return None


def match_head(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[CallRule | None]:
    """Take the head of one of the section's calls, and stop where its arguments start."""
    bookmark = scanner.bookmark()
    for rule in section.calls:
        if (yield from scanner.match(rule.head)):
            name, id = scanner.name, scanner.id
            if rule.rival is None or not (yield from scanner.at_marker(rule.rival)):
                scanner.name, scanner.id = name, id
                if not rule.must_follow or (yield from _arguments_follow(scanner, rule)):
                    return rule
            scanner.restore(bookmark)
    for rule in section.calls:
        if rule.named and (yield from match_near(scanner, rule.head)):
            if tools.allows(scanner.name) and (not rule.must_follow or (yield from _arguments_follow(scanner, rule))):
                return rule
            scanner.restore(bookmark)
    return None


def _arguments_follow(scanner: Scanner, rule: CallRule) -> Reading[bool]:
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


def _is_apart(scanner: Scanner, section: SectionRule, tools: Tools) -> Reading[bool]:
    """Whether a bracket that could start a call is next, and is no part of some JSON, code or word before it."""
    if not (yield from scanner.at_any(section.leads)):
        return False
    before = scanner.slice(scanner.offset() - _LOOK_BACK, scanner.offset())
    if before.endswith("`") or _INSIDE_DATA.search(before.rstrip()[-6:]):
        return False
    return tools.known or not _INSIDE_WORD.search(before[-1:])
