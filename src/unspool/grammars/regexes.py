"""A schema's `pattern` or `format` as nodes. Python's own parser reads it, so it means what it does to the validator."""

import re
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any

from unspool.grammars.nodes import (
    ANY,
    ANY_TEXT,
    DIGIT,
    EMPTY,
    MAX_REPEAT,
    NEVER,
    Chars,
    Node,
    Repeat,
    Sequence,
    chars,
    choice,
    repeat,
    sequence,
)

MAX_LENGTH = 2048
_MAX_DEPTH = 24
_parser: Any = import_module("re._parser")

_DAY = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
_FOURTH = "[2468][048]|[13579][26]"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|([1-9]\d(0[48]|{_FOURTH})|({_FOURTH})00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": rf"P(\d+W|{_SPAN}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_SPAN})?)",
        "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
        "hostname": rf"{_LABEL}(\.{_LABEL})*",
        "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
        "uri": rf"[a-z][a-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}

_NOT_ASCII = ~chars("", "\0\x7f")
_WORD = chars("_", "az", "AZ", "09")
_SPACE = chars(" ", "\t\r")
# What surely is in a category, and what may be: Python and ECMAScript differ beyond ASCII.
_CATEGORIES = {
    "DIGIT": (DIGIT, DIGIT | _NOT_ASCII),
    "WORD": (_WORD, _WORD | _NOT_ASCII),
    "SPACE": (_SPACE, _SPACE | chars("\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff", "\x1c\x1f", "\u2000\u200a")),
}


@dataclass(frozen=True)
class Regex:
    """The texts in which a pattern is found, and their lengths. Unless it is `exact`, a condition was left out."""

    node: Node
    least: int
    most: int | None
    exact: bool

    def within(self, least: int, most: int | None) -> Node | None:
        """Those of the texts that have such a length; None if that takes more than a change to one count."""
        if least <= self.least and (most is None or (self.most is not None and self.most <= most)):
            return self.node
        items = self.node.items if isinstance(self.node, Sequence) else (self.node,)
        varying = [item for item in items if len(set(_lengths(item))) > 1]
        if len(varying) != 1 or not isinstance(run := varying[0], Repeat) or _lengths(run.item) != (1, 1):
            return None
        fixed = self.least - run.least
        limits = [limit for limit in (run.most, None if most is None else most - fixed) if limit is not None]
        counted = repeat(run.item, max(run.least, least - fixed), min(limits, default=None))
        return None if counted is NEVER else sequence(*(counted if item is run else item for item in items))


class _Unsupported(Exception):
    pass


@lru_cache(maxsize=256)
def regex(pattern: str) -> Regex | None:
    """None if a grammar cannot follow it at all."""
    if len(pattern) > MAX_LENGTH:
        return None
    reader = _Reader()
    try:
        # ECMAScript's named groups are written without the P.
        parsed = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
        node = reader.items(list(parsed), True, True, 0)
    except (re.error, OverflowError, RecursionError, _Unsupported):
        return None
    if node is NEVER or parsed.state.flags & re.IGNORECASE:
        return None
    return Regex(node, *_lengths(node), reader.exact)


class _Reader:
    def __init__(self) -> None:
        self.exact = True

    def items(self, items: list[Any], open_start: bool, open_end: bool, depth: int) -> Node:
        """Where an end is open, the items stand at that end of the pattern: any text may be beyond, but for an anchor."""
        if depth > _MAX_DEPTH:
            raise _Unsupported
        while open_start and items and str(items[0][1]).startswith("AT_BEGINNING"):
            items, open_start = items[1:], False
        while open_end and items and str(items[-1][1]).startswith("AT_END"):
            items, open_end = items[:-1], False
        last = len(items) - 1
        nodes = [
            self._item(*item, open_start and i == 0, open_end and i == last, depth) for i, item in enumerate(items)
        ]
        return sequence(*nodes) if items or not (open_start or open_end) else ANY_TEXT

    def _item(self, operator: Any, argument: Any, open_start: bool, open_end: bool, depth: int) -> Node:
        node: Node
        match str(operator):
            case "BRANCH":
                return choice(*(self.items(list(each), open_start, open_end, depth + 1) for each in argument[1]))
            case "SUBPATTERN" if not argument[1]:
                return self.items(list(argument[3]), open_start, open_end, depth + 1)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most = argument[0], None if argument[1] is _parser.MAXREPEAT else argument[1]
                item = self.items(list(argument[2]), False, False, depth + 1)
                if max(least, most or 0) > MAX_REPEAT or (most != 1 and not _lengths(item)[0]):
                    raise _Unsupported
                node = repeat(item, least, most)
            case "LITERAL" | "NOT_LITERAL":
                node = ANY & chars(chr(argument)) if str(operator) == "LITERAL" else ~chars(chr(argument))
            case "ANY":
                node = ~chars("\n\r\u2028\u2029")
            case "IN":
                node = _set(argument)
            case "ASSERT" | "ASSERT_NOT" | "AT":
                self.exact, node = False, EMPTY
            case _:
                raise _Unsupported
        return sequence(ANY_TEXT if open_start else EMPTY, node, ANY_TEXT if open_end else EMPTY)


def _set(members: list[Any]) -> Chars:
    negated = str(members[0][0]) == "NEGATE"
    found = chars()
    for operator, argument in members[negated:]:
        if str(operator) == "CATEGORY":
            sure, possible = _CATEGORIES[str(argument).rpartition("_")[2]]
            if "NOT" in str(argument):
                sure, possible = ~possible, ~sure
            found |= possible if negated else sure
        else:
            found |= Chars((argument if str(operator) == "RANGE" else (argument, argument),))
    return ~found if negated else ANY & found


def _lengths(node: Node) -> tuple[int, int | None]:
    if isinstance(node, Repeat):
        least, most = _lengths(node.item)
        return least * node.least, None if most is None or node.most is None else most * node.most
    if not hasattr(node, "items"):
        return 1, 1
    lengths = [_lengths(item) for item in node.items] or [(0, 0)]
    leasts, mosts = [least for least, _ in lengths], [most for _, most in lengths if most is not None]
    bounded = len(mosts) == len(lengths)
    if isinstance(node, Sequence):
        return sum(leasts), sum(mosts) if bounded else None
    return min(leasts), max(mosts) if bounded else None
