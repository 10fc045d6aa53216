"""Checks a client's GBNF for llama.cpp, some builds of which ignore a grammar that they cannot parse."""

import re
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from unspool.errors import RequestError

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


@lru_cache(16)
def check_gbnf(grammar: str) -> None:
    """Raise a `RequestError` for a fault of syntax, a rule that is not defined, or one that begins with itself."""
    used = {"root"}
    beginnings: dict[str, set[str]] = {}  # for each rule, those that its alternatives begin with
    current: set[str] = set()
    at_start = True
    groups_at_start: list[bool] = []
    for kind, text in _tokens(grammar):
        if kind == "definition":
            current = beginnings[text] = set()
            at_start = True
        elif kind == "open":
            groups_at_start.append(at_start)
        elif kind == "bar":
            at_start = groups_at_start[-1] if groups_at_start else True
        else:
            if kind == "close":
                groups_at_start.pop()
            elif kind == "reference":
                used.add(text)
                if at_start:
                    current.add(text)
            at_start = False

    if missing := used - beginnings.keys():
        raise RequestError(f"grammar is not valid GBNF: it has no rule {min(missing):.80}.", "grammar")
    try:
        TopologicalSorter(beginnings).prepare()
    except CycleError as cycle:
        rule = cycle.args[1][0]
        raise RequestError(f"llama.cpp cannot follow the left-recursive rule {rule:.80}.", "grammar") from None


def _tokens(grammar: str) -> Iterator[tuple[str, str]]:
    """Each token's kind and text, as long as they come in an order that the syntax allows."""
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
