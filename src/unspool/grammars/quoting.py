"""Characters in a quoted string, as they are and as JSON and Python escape them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from unspool.grammars.nodes import (
    ANY,
    NEVER,
    Character,
    Chars,
    Node,
    Repeat,
    Without,
    chars,
    choice,
    respelled,
    rule,
    sequence,
)
from unspool.grammars.numbers import digits_between

_CONTROLS = chars("", "\0\x1f")
_PRINTABLE = chars("", " ~")
_LATIN_1 = chars("", "\0\xff")
_BASIC_PLANE = chars("", "\0\uffff")
_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
_UNICODE_ESCAPE = re.compile(r"\\(?:u(....)|.)")


@dataclass(frozen=True)
class Quoting:
    """One kind of string. A Python one also has JSON's escapes, since the parser takes both."""

    quote: str
    is_python: bool = False

    def string(self, text: Node, words: tuple[str, ...]) -> Node:
        """A tree of characters between quotes, in which the words do not stand."""
        is_free = isinstance(text, Repeat) and text.item == ANY and text.most is None
        alphabet = _free_character(self) if is_free else _character(self, ANY)
        assert isinstance(alphabet, Character)
        inside = respelled(text, lambda allowed: alphabet if allowed == ANY else _character(self, allowed))
        return sequence(self.quote, Without(inside, words, alphabet), self.quote)


JSON_STRING = Quoting('"')
PYTHON_STRINGS = (Quoting('"', is_python=True), Quoting("'", is_python=True))


def json_spellings(text: str) -> list[str]:
    """A fixed string as JSON's writers spell it: with or without escapes beyond ASCII, and for a slash."""
    plain, escaped = json.dumps(text, ensure_ascii=False), json.dumps(text)
    capitals = _UNICODE_ESCAPE.sub(lambda found: f"\\u{found[1].upper()}" if found[1] else found[0], escaped)
    return list(dict.fromkeys([plain, escaped, capitals, plain.replace("/", "\\/"), escaped.replace("/", "\\/")]))


def python_spellings(text: str) -> list[str]:
    """A fixed string in either kind of quotes."""
    return list(dict.fromkeys([repr(text), json.dumps(text, ensure_ascii=False), json.dumps(text)]))


@lru_cache(maxsize=1024)
def _character(quoting: Quoting, allowed: Chars) -> Node:
    """One of these characters in a string. Nobody writes a printable one of ASCII by its code."""
    short = _SHORT_ESCAPES | ({"'": "'"} if quoting.is_python else {"/": "/"})
    letters = chars(letter for char, letter in short.items() if char in allowed)
    coded = allowed if allowed == ANY else allowed - _PRINTABLE
    return _with_escapes(quoting, allowed, _escape(letters, coded, quoting.is_python))


@lru_cache(maxsize=4)
def _free_character(quoting: Quoting) -> Node:
    """A character of a string that can be of any length. An escape that Python does not know keeps its backslash."""
    if not quoting.is_python:
        return _character(quoting, ANY)
    return _with_escapes(quoting, ANY, _escape(_PRINTABLE - chars("uUxN"), ANY, is_python=True))


def _with_escapes(quoting: Quoting, allowed: Chars, escape: Node) -> Node:
    plain = allowed - chars(quoting.quote + "\\")
    # Some templates escape nothing in a Python string, and the parser takes its line breaks as they come.
    if not quoting.is_python:
        plain -= _CONTROLS
    if escape is NEVER:
        return plain
    return Character("char", choice(plain, sequence("\\", escape)), plain, escape)


@lru_cache(maxsize=256)
def _escape(letters: Chars, coded: Chars, is_python: bool) -> Node:
    """What follows a backslash: one of the letters, or the code of a character."""
    return choice(letters, _codes(coded, is_python))


@lru_cache(maxsize=256)
def _codes(allowed: Chars, is_python: bool) -> Node:
    astral = allowed - _BASIC_PLANE
    ways = [sequence("u", choice(_hex(allowed & _BASIC_PLANE, 4), *_surrogate_pairs(astral)))]
    if is_python:
        ways += [sequence("x", _hex(allowed & _LATIN_1, 2)), sequence("U", _hex(astral, 8))]
    return rule("code", choice(*ways))


def _hex(allowed: Chars, width: int) -> Node:
    return choice(*(_hex_between(low, high, width) for low, high in allowed.ranges))


def _hex_between(low: int, high: int, width: int = 4) -> Node:
    if low > high:
        return NEVER
    return digits_between(f"{low:0{width}x}", f"{high:0{width}x}", 16)


def _surrogate_pairs(astral: Chars) -> Iterator[Node]:
    """The characters as UTF-16 has them, from after the first `\\u`."""

    def pairs(first: int, last: int, low: int = 0, high: int = 0x3FF) -> Node:
        return sequence(_hex_between(0xD800 + first, 0xD800 + last), "\\u", _hex_between(0xDC00 + low, 0xDC00 + high))

    for start, end in astral.ranges:
        first, low = divmod(start - 0x10000, 0x400)
        last, high = divmod(end - 0x10000, 0x400)
        if first == last or (low, high) == (0, 0x3FF):
            yield pairs(first, last, low, high)
        else:
            yield from (pairs(first, first, low=low), pairs(first + 1, last - 1), pairs(last, last, high=high))
