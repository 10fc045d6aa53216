"""Checks a client's GBNF for llama.cpp, some builds of which ignore a grammar that they cannot parse."""

import re
from functools import lru_cache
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
    """Raise a `RequestError` for a fault of syntax, or for a rule that is used and not defined."""
    defined: set[str] = set()
    used = {"root"}
    position = depth = 0
    previous = None  # the last token's kind, or None between two rules
    while position < len(grammar):
        token = _TOKEN.match(grammar, position)
        if token is None:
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
            if kind == "definition":
                defined.add(token[kind])
            elif kind == "reference":
                used.add(token[kind])
            previous = kind
        position = token.end()
    if depth:
        raise RequestError("grammar is not valid GBNF: a parenthesis is not closed.", "grammar")
    if missing := used - defined:
        raise RequestError(f"grammar is not valid GBNF: it has no rule {min(missing):.80}.", "grammar")


def _refuse_at(grammar: str, position: int) -> NoReturn:
    line = grammar.count("\n", 0, position) + 1
    raise RequestError(
        f"grammar is not valid GBNF, in line {line} at {grammar[position : position + 20]!r}.", "grammar"
    )
