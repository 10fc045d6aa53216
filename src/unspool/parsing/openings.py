"""Telling where a run of calls starts, and where each call in it does."""

import re
from typing import Final

from unspool.parsing.characters import END
from unspool.parsing.grammar import CallRule, RunRule
from unspool.parsing.markers import Word
from unspool.parsing.scanner import Reading, Scanner
from unspool.parsing.tools import Tools

# After these a bracket is part of some JSON or code, and not the start of a call with no marker.
_INSIDE_DATA: Final = re.compile(r"""(?:[\[(=]|":|(?:["'\d\]}]|null|true|false),)\Z""")
_INSIDE_WORD: Final = re.compile(r"[\w\])]\Z")
_LOOK_BACK: Final = 32


def find_run(
    scanner: Scanner, runs: list[RunRule], tools: Tools, in_reasoning: bool, fresh: bool
) -> Reading[RunRule | None]:
    """The run that starts at the cursor, if any. Takes nothing. `fresh`: no text has come since the last marker."""
    for run in runs:
        if not run.marked and (in_reasoning or not (fresh or (yield from _may_start_unmarked(scanner, run, tools)))):
            continue
        if (yield from scanner.follows(run.open)) or (run.open.empty and (yield from _head_follows(scanner, run))):
            return run
    for run in runs:
        heads = [rule.head.lead for rule in run.calls if rule.marked]
        if not run.open.empty and (yield from sees_any(scanner, heads)) and (yield from _head_follows(scanner, run)):
            return run
    return None


def match_head(scanner: Scanner, run: RunRule) -> Reading[CallRule | None]:
    """Take the head of one of the run's calls, and stop where its arguments start."""
    for rule in run.calls:
        mark = scanner.mark()
        if (yield from scanner.match(rule.head)):
            if not rule.sequels or (yield from _sequel_follows(scanner, rule)):
                return rule
            scanner.restore(mark)
    return None


def sees_any(scanner: Scanner, words: list[Word | None]) -> Reading[bool]:
    for word in words:
        if (yield from scanner.sees(word)):
            return True
    return False


def _sequel_follows(scanner: Scanner, rule: CallRule) -> Reading[bool]:
    while True:
        while scanner.skip_space():
            yield
        if scanner.peek() == END:
            return not rule.head.empty
        for word in rule.sequels:
            if (yield from scanner.sees(word)):
                return True
        if not (yield from scanner.skip_echo()):
            return False


def _head_follows(scanner: Scanner, run: RunRule) -> Reading[bool]:
    mark = scanner.mark()
    found = (yield from match_head(scanner, run)) is not None
    scanner.restore(mark)
    return found


def _may_start_unmarked(scanner: Scanner, run: RunRule, tools: Tools) -> Reading[bool]:
    if not (yield from sees_any(scanner, run.leads)):
        return False
    before = scanner.slice(scanner.offset() - _LOOK_BACK, scanner.offset())
    if before.endswith("`") or _INSIDE_DATA.search(before.rstrip()[-6:]):
        return False
    return tools.known or not _INSIDE_WORD.search(before[-1:])
