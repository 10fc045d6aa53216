"""Shapes written as the parser's three dialects of nested value: JSON, Python and the brace syntax."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import ClassVar

from unspool.grammars.lists import items, members, other_key
from unspool.grammars.nodes import (
    ANY,
    EMPTY,
    NEVER,
    Chars,
    Lexeme,
    Node,
    Rule,
    Without,
    chars,
    choice,
    lexeme,
    optional,
    repeat,
    respelled,
    rule,
    sequence,
)
from unspool.grammars.shapes import ANY_STRING, Array, Constant, Number, Object, Shape, String, Value
from unspool.grammars.work import Work

# One space at most, since with more a model can fill its whole output.
COMMA = rule("comma", sequence(",", optional(" ")))
COLON = rule("colon", sequence(":", optional(" ")))
# What a key of the model's own choice is made of, where keys are not quoted.
KEY_CHARACTERS = chars("_-", "az", "AZ", "09", "ÀÖ", "Øö", "øɏ", "Ая", "ぁゖ", "一龥")

_CONTROLS = chars("", "\0\x1f")
_HEX = chars("", "09", "af", "AF")
_BASIC_PLANE = sequence(
    "u", choice(sequence(_HEX - chars("dD"), _HEX), sequence(chars("dD"), chars("", "07"))), _HEX, _HEX
)
_BARE_KEY = re.compile(r"(?!r?['\"])[^\s:,{}\[\]<=]([^\n:,{}\[\]<=]{0,254}[^\s:,{}\[\]<=])?")


class Json:
    """`words` may not stand in a string: JSON between tags is unquoted text to the parser."""

    quotes: ClassVar[str] = '"'
    escapes: ClassVar[dict[str, str]] = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
    any_escape: ClassVar[Node] = choice(
        _BASIC_PLANE,
        sequence("u", chars("dD"), chars("89abAB"), _HEX, _HEX, "\\u", chars("dD"), chars("", "cf", "CF"), _HEX, _HEX),
    )

    def __init__(self, work: Work, words: tuple[str, ...] = ()) -> None:
        self._work = work
        self._words = words
        self._nodes: dict[Value | Shape, Node] = {}

    def value(self, value: Value) -> Node:
        if value not in self._nodes:
            self._nodes[value] = found = Rule("value", EMPTY)
            self._work.defer(lambda: setattr(found, "body", self.any_of(value.shapes, value)))
        return self._nodes[value]

    def any_of(self, shapes: list[Shape], value: Value) -> Node:
        constants = [shape.value for shape in shapes if isinstance(shape, Constant)]
        texts = [each for each in constants if isinstance(each, str)]
        if any(word in text for text in texts for word in self._words):
            self._work.unenforced[value.unenforced("enum")] = None
        scalars = lexeme(choice(*(self._scalar(each) for each in constants if not isinstance(each, str))))
        others = (self._shape(shape) for shape in shapes if not isinstance(shape, Constant))
        return choice(self._texts(texts), scalars, *others)

    def _shape(self, shape: String | Number | Array | Object) -> Node:
        if shape not in self._nodes:
            match shape:
                case String():
                    node = rule("string", self._string(shape.text))
                case Number():
                    node = rule("number", Lexeme(shape.digits))
                case Array():
                    node = rule("array", sequence("[", items(shape, lambda _, item: self.value(item), COMMA), "]"))
                case Object():
                    node = rule("object", sequence("{", self.members(shape, lambda _, member: self.value(member)), "}"))
            self._nodes[shape] = node
        return self._nodes[shape]

    def members(self, shape: Object, write: Callable[[str, Value], Node]) -> Node:
        declared = {key: sequence(self._key(key), COLON, write(key, value)) for key, value in shape.members.items()}
        free = sequence(self._free_key(shape), COLON, write("\0", shape.rest)) if shape.rest else NEVER
        return members(shape, declared, free, COMMA, self._work)

    def _key(self, key: str) -> Node:
        return self._texts([key])

    def _free_key(self, shape: Object) -> Node:
        if shape.members:
            return self._string(other_key(shape, ~(_CONTROLS | chars("\"'\\<["))))
        return self._string(shape.names) if shape.names else self._shape(ANY_STRING)

    def _scalar(self, value: float | bool | None) -> Node:
        return sequence(json.dumps(value))

    def _texts(self, texts: list[str]) -> Node:
        found = choice(*(json.dumps(text, ensure_ascii=False) for text in texts))
        return lexeme(found) if len(texts) > 1 else found

    def _string(self, text: Node) -> Node:
        quoted = (
            sequence(quote, Without(respelled(text, _speller(type(self), quote)), self._words), quote)
            for quote in self.quotes
        )
        return lexeme(choice(*quoted))


class Python(Json):
    """Models mix in JSON's spellings, and the parser takes both."""

    quotes = "\"'"
    escapes: ClassVar[dict[str, str]] = dict(zip("\"'\\\b\f\n\r\t", "\"'\\bfnrt", strict=True))
    any_escape = choice(
        _BASIC_PLANE, sequence("x", _HEX, _HEX), sequence("U000", _HEX - chars("0"), repeat(_HEX, 4, 4))
    )

    def _scalar(self, value: float | bool | None) -> Node:
        return choice(*dict.fromkeys([repr(value), json.dumps(value)]))

    def _texts(self, texts: list[str]) -> Node:
        spellings = (each for text in texts for each in (repr(text), json.dumps(text, ensure_ascii=False)))
        return lexeme(choice(*dict.fromkeys(spellings)))


class Braces(Json):
    """Keys are bare, and strings stand unescaped between two `quote`, which is spelled `words[0]`."""

    def __init__(self, work: Work, quote: Node, words: tuple[str, ...]) -> None:
        super().__init__(work, words)
        self._quote = quote

    def _key(self, key: str) -> Node:
        return sequence(key) if _BARE_KEY.fullmatch(key) else self._texts([key])

    def _free_key(self, shape: Object) -> Node:
        return lexeme(other_key(shape, KEY_CHARACTERS))

    def _texts(self, texts: list[str]) -> Node:
        return sequence(self._quote, lexeme(choice(*texts), self._words), self._quote)

    def _string(self, text: Node) -> Node:
        return sequence(self._quote, lexeme(Without(text, self._words), self._words), self._quote)


@cache
def _speller(dialect: type[Json], quote: str) -> Callable[[Chars], Node]:
    @lru_cache(maxsize=1024)
    def spell(allowed: Chars) -> Node:
        """One of these characters in a string: as it is, or escaped."""
        plain = allowed - _CONTROLS - chars(quote + "\\")
        short = chars(letter for char, letter in dialect.escapes.items() if char in allowed and char not in plain)
        if allowed == ANY:
            return rule(
                "char", choice(plain, sequence("\\", choice(chars(dialect.escapes.values()), dialect.any_escape)))
            )
        escaped = sequence("\\", short if short or plain else f"u{allowed.ranges[0][0]:04x}")
        return plain if escaped is NEVER else rule("char", choice(plain, escaped))

    return spell
