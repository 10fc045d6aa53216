"""Checks a client's GBNF for llama.cpp, some builds of which ignore a grammar that they cannot parse."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from unspool.errors import RequestError
from unspool.grammars.nodes import MAX_REPEAT

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trn\\\"\[\]]"
_TOKEN = re.compile(
    rf"""
      (?P<space>[ \t]+|\#[^\r\n]*)
    | (?P<newline>[\r\n]+)
    | (?P<definition>[A-Za-z0-9-]+)[ \t]*::=
    | (?P<reference>[A-Za-z0-9-]+)
    | (?P<empty>\"\")
    | (?P<terminal>"(?:{_CHARACTER}|[^"\\])*+"|\[(?:{_CHARACTER}|[^\]\\])*+\]|\.|!?<[^>]*>)
    | (?P<repeat>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
    | (?P<open>\() | (?P<close>\)) | (?P<bar>\|)
    """,
    re.VERBOSE,
)
# What can be repeated.
_ITEMS = ("reference", "terminal", "close", "repeat")
_OPERATORS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_RANGE = re.compile(rf"({_CHARACTER}|.)(?:-({_CHARACTER}|.))?", re.DOTALL)
_ESCAPED = {"t": "\t", "r": "\r", "n": "\n"}
_LAST_CODE = 0x10FFFF
# For each length in UTF-8: the first and the last code, and how many have a first byte in common.
_UTF8 = ((1, 0x7F, 1), (0x80, 0x7FF, 2**6), (0x800, 0xFFFF, 2**12), (0x10000, _LAST_CODE, 2**18))


@dataclass(eq=False, slots=True)
class _Rule:
    """A rule, or one that llama.cpp makes of a group or a repeat in the rule `name`. An item of None is a terminal."""

    name: str
    alternatives: list[list["_Rule | None"]] = field(default_factory=list)


@lru_cache(16)
def check_gbnf(grammar: str) -> frozenset[str]:
    """Raise a `RequestError` for a grammar that llama.cpp would ignore, hang on or abort on.

    Return the tokens that it names, as `<think>` or `<[100]>`, which only the vocabulary can confirm.
    """
    reader = _Reader()
    for kind, text in _tokens(grammar):
        reader.read(kind, text)
    if missing := [name for name, rule in reader.named.items() if not rule.alternatives]:
        raise RequestError(f"grammar is not valid GBNF: it has no rule {min(missing):.80}.", "grammar")
    _check_recursion(reader.rules)
    return frozenset(reader.model_tokens)


class _Reader:
    """Builds the rules from the grammar's tokens."""

    def __init__(self) -> None:
        self.rules: list[_Rule] = []
        self.named: dict[str, _Rule] = {}
        self.model_tokens: set[str] = set()
        self._open: list[tuple[_Rule, int]] = []  # the rule and its groups, each with the `_count` at its start
        self._count = 0  # llama.cpp's count of rules
        self._last_size = 1  # and of those in the last item
        self._rule_named("root")

    def read(self, kind: str, text: str) -> None:
        if kind == "definition":
            rule = self._rule_named(text)
            rule.alternatives = [[]]
            self._open = [(rule, self._count)]
            return
        rule, count_at_start = self._open[-1]
        items = rule.alternatives[-1]
        match kind:
            case "bar":
                rule.alternatives.append([])
            case "open":
                self._open.append((_Rule(rule.name, [[]]), self._count))
                self._count += 1
            case "close":
                self._open.pop()
                self.rules.append(rule)
                self._open[-1][0].alternatives[-1].append(rule)
                self._last_size = self._count - count_at_start
            case "reference":
                items.append(self._rule_named(text))
                self._last_size = 1
            case "terminal":
                self._check_terminal(text)
                items.append(None)
                self._last_size = 1
            case "repeat":
                self._repeat(rule.name, items, text)

    def _rule_named(self, name: str) -> _Rule:
        if name not in self.named:
            self.named[name] = _Rule(name)
            self.rules.append(self.named[name])
            self._count += 1
        return self.named[name]

    def _check_terminal(self, text: str) -> None:
        if text.endswith(">"):
            self.model_tokens.add(text.removeprefix("!"))
        elif text != "." and not _can_be_written(text):
            problem = "a NUL, a code past Unicode, or a class that leaves next to no character"
            raise RequestError(f"llama.cpp cannot write {text!r:.80}, which has {problem}.", "grammar")

    def _repeat(self, name: str, items: list[_Rule | None], operator: str) -> None:
        """Put a rule in the place of the last item. How many copies it has does not bear on recursion."""
        least, most = _bounds(operator)
        self._last_size *= most or least or 1
        if self._last_size > MAX_REPEAT or (most is not None and most < least):
            problem = f"llama.cpp cannot follow the repeat {operator:.40} in the rule {name:.80}"
            raise RequestError(
                f"{problem}. Bounds must rise, and nested ones multiply to {MAX_REPEAT} at most.", "grammar"
            )
        self._count += 1 if most is None else most - least
        item, repeated = items[-1], _Rule(name)
        if most != 0:
            repeated.alternatives.append([item, repeated] if most is None else [item])
        repeated.alternatives.append([item] if least else [])
        self.rules.append(repeated)
        items[-1] = repeated


def _can_be_written(terminal: str) -> bool:
    """Whether some tokens fit a string or a class of characters. llama.cpp aborts where none does."""
    inside = terminal[1:-1]
    if terminal.startswith('"'):
        return all(0 < _code(escape) <= _LAST_CODE for escape in re.findall(_CHARACTER, inside))
    ranges = [(_code(first), _code(last or first)) for first, last in _RANGE.findall(inside.removeprefix("^"))]
    if not inside.startswith("^"):
        return not ranges or any(max(first, 1) <= min(last, _LAST_CODE) for first, last in ranges)
    free = 0  # the first code that no range so far has
    for first, last in sorted(each for each in ranges if each[0] <= each[1]):
        if _has_all_of_a_first_byte(free, first - 1):
            return True
        free = max(free, last + 1)
    return _has_all_of_a_first_byte(free, _LAST_CODE)


def _has_all_of_a_first_byte(first: int, last: int) -> bool:
    """Whether a range of codes has all the characters that begin with some byte in UTF-8.

    In a negated class, llama.cpp begins a character only with a byte that no excluded one begins with.
    """
    for low, high, size in _UTF8:
        start = math.ceil(max(first, low) / size) * size
        if start + size - 1 <= min(last, high):
            return True
    return False


def _code(character: str) -> int:
    """The code of a character or of its escape."""
    if len(character) > 2:
        return int(character[2:], 16)
    if len(character) == 2:
        return ord(_ESCAPED.get(character[1], character[1]))
    return ord(character)


def _bounds(operator: str) -> tuple[int, int | None]:
    """The least and the most times of a repeat."""
    if operator in _OPERATORS:
        return _OPERATORS[operator]
    # Longer numbers are past the limit either way, and Python would refuse the longest.
    numbers = [int(digits.lstrip("0")[:9] or 0) for digits in re.findall(r"\d+", operator)]
    return numbers[0], None if "," in operator and len(numbers) == 1 else numbers[-1]


def _check_recursion(rules: list[_Rule]) -> None:
    """Refuse a rule that can begin with itself, also after items that may be empty."""
    may_be_empty = _that_may_be_empty(rules)
    plainly_empty = {rule for rule in rules if [] in rule.alternatives}
    beginnings: dict[_Rule, set[_Rule]] = {rule: set() for rule in rules}
    for rule in rules:
        for items in rule.alternatives:
            is_plain = True
            for place, item in enumerate(items, 1):
                if item is None:
                    break
                # llama.cpp can follow a mere loop, as in `("a"*)*`, where it does not take it for recursion.
                if is_plain or item is not rule or place < len(items):
                    beginnings[rule].add(item)
                if item not in may_be_empty:
                    break
                is_plain = is_plain and item in plainly_empty
    try:
        TopologicalSorter(beginnings).prepare()
    except CycleError as cycle:
        problem = f"the rule {cycle.args[1][0].name:.80}, which is left-recursive or repeats what may be empty"
        raise RequestError(f"llama.cpp cannot follow {problem}.", "grammar") from None


def _that_may_be_empty(rules: list[_Rule]) -> set[_Rule]:
    waiting: dict[_Rule | None, list[tuple[_Rule, set[_Rule | None]]]] = defaultdict(list)
    for rule in rules:
        for items in rule.alternatives:
            undecided = set(items)
            for item in undecided:
                waiting[item].append((rule, undecided))
    found = [rule for rule in rules if [] in rule.alternatives]
    for empty in found:  # which grows
        for rule, undecided in waiting.pop(empty, ()):
            undecided.remove(empty)
            if not undecided:
                found.append(rule)
    return set(found)


def _tokens(grammar: str) -> Iterator[tuple[str, str]]:
    """Each token's kind and text, as long as they come in an order that the syntax allows."""
    if "\0" in grammar:  # llama.cpp would read no further
        _refuse_at(grammar, grammar.index("\0"))
    position = depth = 0
    previous = None  # the last token's kind, or None between two rules
    while position < len(grammar):
        token = _TOKEN.match(grammar, position)
        if token is None or token.lastgroup is None:
            _refuse_at(grammar, position)
        kind = token.lastgroup
        if kind == "newline":
            if depth == 0 and previous not in ("definition", "bar"):
                previous = None
        elif kind != "space":
            depth += (kind == "open") - (kind == "close")
            is_misplaced = (kind == "definition") != (previous is None) or (kind == "repeat" and previous not in _ITEMS)
            if is_misplaced or depth < 0:
                _refuse_at(grammar, position)
            yield kind, token[kind]
            previous = kind
        position = token.end()
    if depth:
        raise RequestError("grammar is not valid GBNF: a parenthesis is not closed.", "grammar")


def _refuse_at(grammar: str, position: int) -> NoReturn:
    line = grammar.count("\n", 0, position) + 1
    raise RequestError(
        f"grammar is not valid GBNF, in line {line} at {grammar[position : position + 20]!r}.", "grammar"
    )
