"""A schema's `pattern` or `format` as nodes. Python's parser reads it, so it means what it does to the validator."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from unspool.grammars.nodes import (
    ANY,
    ANY_TEXT,
    ASCII,
    EMPTY,
    MAX_REPEAT,
    NEVER,
    Chars,
    Choice,
    Node,
    Repeat,
    Sequence,
    chars,
    choice,
    code_points,
    items_of,
    repeat,
    sequence,
    walk,
)

MAX_LENGTH = 2048
_MAX_DEPTH = 24
_FEW_RANGES = 8
_UNROLLED = 4  # a counted class may be printed for each position
_parser: Any = import_module("re._parser")

_DAY = "(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8])"
_YEAR = "[1-9][0-9]{3}|0([1-9][0-9]{2}|0([1-9][0-9]|0[1-9]))"
_FOURTH = "0[48]|[2468][048]|[13579][26]"
_DATE = f"(({_YEAR})-({_DAY})|([0-9]{{2}}({_FOURTH})|({_FOURTH})00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_AMOUNT = "[0-9]+([.,][0-9]+)?"
_BEYOND_ASCII = "\x80-\U0010ffff"
_LABEL = f"[A-Za-z0-9_{_BEYOND_ASCII}-]+"
_DOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{_BEYOND_ASCII}-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_EXACT_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
# Validators differ on these, so each pattern has all that any of them takes.
_LOOSE_FORMATS = {
    "duration": f"-?P(({_AMOUNT}[YMWD])+|({_AMOUNT}[YMWD])*T({_AMOUNT}[HMS])+)",
    "email": rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*")@({_DOMAIN}|\[[0-9A-Za-z:.]+\])',
    "hostname": rf"{_DOMAIN}\.?",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-~{_BEYOND_ASCII}]*",
}

_ASCII_WORD = chars("_", "az", "AZ", "09")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_ECMASCRIPT_GROUP_NAME = re.compile(r"(?<!\\)\(\?<(?=\w)")


@dataclass(frozen=True)
class Regex:
    """The texts in which a pattern is found. Unless it `is_exact`, there are some others among them."""

    node: Node
    is_exact: bool

    def large_ranges(self) -> int:
        """About how many ranges of characters a grammar prints for the classes that have many, such as `\\d`."""
        total = 0
        for node in walk(self.node):
            is_run = isinstance(node, Repeat) and max(node.least, node.most or 0) > 1
            item = node.item if isinstance(node, Repeat) and is_run else node
            if isinstance(item, Chars) and len(item.ranges) > _FEW_RANGES:
                total += len(item.ranges) * (_UNROLLED if is_run else 1)
        return total

    def within(self, least: int, most: int | None) -> Node:
        """Those of the texts that have such a length; NEVER if that takes more than a change to one count."""
        own_least, own_most = _lengths(self.node)
        if least <= own_least and (most is None or (own_most is not None and own_most <= most)):
            return self.node
        items = items_of(self.node)
        varying = [item for item in items if len(set(_lengths(item))) > 1]
        if len(varying) != 1:
            return NEVER
        run = varying[0]
        if not isinstance(run, Repeat) or _lengths(run.item) != (1, 1):
            return NEVER
        fixed = own_least - run.least
        limits = [] if run.most is None else [run.most]
        if most is not None:
            limits.append(most - fixed)
        counted = repeat(run.item, max(run.least, least - fixed), min(limits, default=None))
        return sequence(*(counted if item is run else item for item in items))


class _Unsupported(Exception):
    pass


@lru_cache(maxsize=1024)
def regex(pattern: str) -> Regex | None:
    """Read a `pattern`. Give None if a grammar cannot follow it at all."""
    if len(pattern) > MAX_LENGTH or _POSIX_CLASS.search(pattern):
        return None
    reader = _Reader()
    try:
        parsed = _parser.parse(_ECMASCRIPT_GROUP_NAME.sub("(?P<", pattern))
        node = reader.items(list(parsed), open_start=True, open_end=True, depth=0)
    except (re.error, OverflowError, RecursionError, _Unsupported):
        return None
    if node is NEVER or parsed.state.flags != re.UNICODE:
        return None
    return Regex(node, reader.is_exact)


def format_regex(name: str) -> Regex | None:
    """The texts of a `format`, or None if it is not known."""
    pattern = _EXACT_FORMATS.get(name) or _LOOSE_FORMATS.get(name)
    found = regex(f"^({pattern})$") if pattern else None
    return found and Regex(found.node, is_exact=name in _EXACT_FORMATS)


class _Reader:
    """Turns Python's parse of a pattern into nodes.

    An open end is an end of the whole pattern. Any text may be beyond it, unless an anchor stands there.
    """

    def __init__(self) -> None:
        self.is_exact = True

    def items(self, items: list[Any], open_start: bool, open_end: bool, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise _Unsupported
        if open_start and items and str(items[0][1]).startswith("AT_BEGINNING"):
            items, open_start = items[1:], False
        if open_end and items and str(items[-1][1]).startswith("AT_END"):
            items, open_end = items[:-1], False
        if not items:
            return ANY_TEXT if open_start or open_end else EMPTY
        nodes = []
        for index, item in enumerate(items):
            nodes.append(self._item(item, open_start and index == 0, open_end and index == len(items) - 1, depth))
        return sequence(*nodes)

    def _item(self, parsed: Any, open_start: bool, open_end: bool, depth: int) -> Node:
        operator, argument = parsed
        node: Node
        match str(operator):
            case "BRANCH":
                return choice(*(self.items(list(each), open_start, open_end, depth + 1) for each in argument[1]))
            case "SUBPATTERN" if not argument[1]:  # it sets no flags
                return self.items(list(argument[3]), open_start, open_end, depth + 1)
            case "MAX_REPEAT" | "MIN_REPEAT":
                node = self._repeat(argument, depth)
            case "LITERAL":
                node = ANY & chars(chr(argument))
            case "NOT_LITERAL":
                node = ~chars(chr(argument))
            case "ANY":
                node = ~chars("\n")
            case "IN":
                node = self._set(argument)
            case "ASSERT" | "ASSERT_NOT" | "AT":
                self.is_exact = False
                node = EMPTY
            case _:
                raise _Unsupported
        return sequence(ANY_TEXT if open_start else EMPTY, node, ANY_TEXT if open_end else EMPTY)

    def _repeat(self, argument: Any, depth: int) -> Node:
        least, most, inside = argument
        if most is _parser.MAXREPEAT:
            most = None
        item = self.items(list(inside), open_start=False, open_end=False, depth=depth + 1)
        may_be_empty = not _lengths(item)[0]
        if max(least, most or 0) > MAX_REPEAT or (may_be_empty and most != 1):
            raise _Unsupported
        return repeat(item, least, most)

    def _set(self, members: list[Any]) -> Chars:
        is_negated = str(members[0][0]) == "NEGATE"
        found = chars()
        for operator, argument in members:
            match str(operator):
                case "CATEGORY":
                    found |= self._category(str(argument), is_negated)
                case "RANGE":
                    found |= code_points([argument])
                case "LITERAL":
                    found |= chars(chr(argument))
        return ~found if is_negated else ANY & found

    def _category(self, name: str, is_negated: bool) -> Chars:
        """The characters of a class such as `\\d`, in a set that may be negated as a whole."""
        is_complement = "_NOT_" in name
        if name.endswith("WORD"):
            # The letters of Unicode are some 700 ranges. Whichever way the set is negated, it gets them all and more.
            self.is_exact = False
            members = _ASCII_WORD | ~ASCII if is_complement == is_negated else _ASCII_WORD
        else:
            members = _unicode_class(r"\d" if name.endswith("DIGIT") else r"\s")
        return ~members if is_complement else members


@cache
def _unicode_class(pattern: str) -> Chars:
    """What a class matches in Python. Digits and spaces are all in the first two planes."""
    text = "".join(map(chr, range(0x20000)))
    return code_points((run.start(), run.end() - 1) for run in re.finditer(f"{pattern}+", text))


def _lengths(node: Node) -> tuple[int, int | None]:
    """The lengths of a node's shortest and longest text."""
    if isinstance(node, Repeat):
        least, most = _lengths(node.item)
        if most is None or node.most is None:
            return least * node.least, None
        return least * node.least, most * node.most
    if not isinstance(node, Sequence | Choice):
        return 1, 1
    lengths = [_lengths(item) for item in node.items] or [(0, 0)]
    leasts = [least for least, _ in lengths]
    mosts = [most for _, most in lengths if most is not None]
    is_bounded = len(mosts) == len(lengths)
    if isinstance(node, Sequence):
        return sum(leasts), sum(mosts) if is_bounded else None
    return min(leasts), max(mosts) if is_bounded else None
