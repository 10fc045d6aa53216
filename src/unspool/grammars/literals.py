"""Shapes written as the parser's three dialects of nested value: JSON, Python and the brace syntax."""

import json
import re
from collections.abc import Callable, Hashable

from unspool.grammars.lists import bare_free_key, free_key, items, members_in_any_order, members_in_order
from unspool.grammars.markers import BLANK, WHITESPACE
from unspool.grammars.nodes import (
    ANY,
    ANY_TEXT,
    EMPTY,
    Node,
    Rule,
    chars,
    choice,
    lexeme,
    raw_text,
    rule,
    sequence,
)
from unspool.grammars.quoting import JSON_STRING, PYTHON_STRINGS, json_spellings, python_spellings
from unspool.grammars.shapes import ANY_STRING, Array, Constant, FreeKeys, Keyword, Number, Object, Shape, String, Value
from unspool.grammars.texts import is_exact
from unspool.grammars.work import Work

COMMA = sequence(",", BLANK)
COLON = sequence(":", BLANK)
# Stands for a key that the model chooses.
ANY_KEY = "\0"

_BARE_KEY = re.compile(r"(?!r?['\"])[^\s:,{}\[\]<]([^\n:,{}\[\]<]{0,254}[^\s:,{}\[\]<])?")
_BRACKETED_KEY = re.compile(r"[\w$@.-]{1,64}(\[[\w$@.-]{0,32}\][\w.-]{0,16}){1,3}")
_BARE_KEY_CHARACTERS = ~chars('\n:,{}[]<"')
_BARE_KEY_STARTS = _BARE_KEY_CHARACTERS - WHITESPACE - chars("'")


def report_inexact(value: Value, words: tuple[str, ...], work: Work) -> None:
    """Report what a value's strings are not held to, in a place where they cannot hold the words."""
    for shape in value.shapes:
        if isinstance(shape, Constant) and any(word in shape.text for word in words):
            work.report(value.place, "enum")
        elif isinstance(shape, String) and shape.keywords and not is_exact(shape.text, words):
            for place, keyword in shape.keywords:
                work.report(place, keyword)


def keyword_spellings(shape: Keyword) -> Node:
    """`true` and `True`. Templates that print a value with no filter have taught their models Python's spelling."""
    return choice(json.dumps(shape.value), repr(shape.value))


class Json:
    """Writes values as JSON. `words` may not stand in a string: JSON between tags is unquoted text to the parser.

    With `keeps_order`, an object's keys come in the schema's order.
    """

    def __init__(self, work: Work, words: tuple[str, ...] = (), keeps_order: bool = False) -> None:
        self._work = work
        self._words = words
        self._keeps_order = keeps_order
        # Equal values share their rules, also between tools.
        self._rules: dict[Hashable, Node] = {}

    def value(self, value: Value) -> Node:
        """The rule for a value."""
        report_inexact(value, self._words, self._work)
        return self.any_of(value.shapes)

    def any_of(self, shapes: list[Shape]) -> Node:
        """The rule for some of a value's shapes."""
        key = tuple(shapes)
        if key not in self._rules:
            texts = [shape.text for shape in shapes if isinstance(shape, Constant)]
            others = [self._shape(shape) for shape in shapes if not isinstance(shape, Constant)]
            self._rules[key] = rule("value", choice(self._constants(texts), *others))
        return self._rules[key]

    def _shape(self, shape: Keyword | String | Number | Array | Object) -> Node:
        key = _sharing_key(shape)
        if key not in self._rules:
            match shape:
                case Keyword():
                    self._rules[key] = self._keyword(shape)
                case String():
                    self._rules[key] = rule("string", self._string(shape.text))
                case Number():
                    self._rules[key] = rule("number", lexeme(shape.digits))
                case Array() | Object():
                    self._rules[key] = container = Rule("array" if isinstance(shape, Array) else "object", EMPTY)
                    self._work.defer(lambda: self._fill(container, shape))
        if isinstance(shape, Array) and shape.rest and key is not shape:
            report_inexact(shape.rest, self._words, self._work)
        return self._rules[key]

    def _fill(self, container: Rule, shape: Array | Object) -> None:
        if isinstance(shape, Array):
            container.body = sequence("[", items(shape, lambda index, item: self.value(item), COMMA), "]")
        else:
            container.body = sequence("{", self.members(shape, lambda key, member: self.value(member)), "}")

    def members(self, shape: Object, write: Callable[[str, Value], Node]) -> Node:
        """What stands between an object's braces. `write` gives the value for a key."""
        declared = {key: sequence(self._key(key), COLON, write(key, value)) for key, value in shape.members.items()}
        free = choice(
            *(sequence(self._free_key(shape, each), COLON, write(ANY_KEY, each.value)) for each in shape.free)
        )
        if self._keeps_order:
            return members_in_order(shape, declared, free, COMMA)
        return members_in_any_order(shape, declared, free, COMMA, self._work)

    def _key(self, key: str) -> Node:
        return self._constants([key])

    def _free_key(self, shape: Object, keys: FreeKeys) -> Node:
        if keys.names is ANY_TEXT and not shape.members:
            return self._shape(ANY_STRING)
        if not is_exact(keys.names, self._words):
            self._work.report(shape.place, "additionalProperties")
        names = free_key(shape, keys, ANY, ANY_TEXT, ANY, self._work)
        if keys.names is ANY_TEXT and "" not in shape.members:
            names = choice(names, EMPTY)
        return rule("key", self._string(names))

    def _keyword(self, shape: Keyword) -> Node:
        return sequence(json.dumps(shape.value))

    def _constants(self, texts: list[str]) -> Node:
        return _one_lexeme([spelling for text in texts for spelling in json_spellings(text)])

    def _string(self, text: Node) -> Node:
        return lexeme(JSON_STRING.string(text, self._words))


class Python(Json):
    """Writes values as Python. Models mix in JSON's spellings, and the parser takes both."""

    def _keyword(self, shape: Keyword) -> Node:
        return keyword_spellings(shape)

    def _constants(self, texts: list[str]) -> Node:
        return _one_lexeme([spelling for text in texts for spelling in python_spellings(text)])

    def _string(self, text: Node) -> Node:
        return lexeme(choice(*(quoting.string(text, self._words) for quoting in PYTHON_STRINGS)))


class Braces(Json):
    """Writes values in the brace syntax. Strings stand unescaped between two `quote`, and keys may do without."""

    def __init__(self, work: Work, quote: Node, words: tuple[str, ...]) -> None:
        super().__init__(work, words)
        self._quote = quote

    def _key(self, key: str) -> Node:
        if _BARE_KEY.fullmatch(key) or _BRACKETED_KEY.fullmatch(key):
            return choice(key, self._constants([key]))
        return self._constants([key])

    def _free_key(self, shape: Object, keys: FreeKeys) -> Node:
        bare = bare_free_key(shape, keys, _BARE_KEY_STARTS, _BARE_KEY_CHARACTERS, self._work)
        return rule("key", choice(bare, super()._free_key(shape, keys)))

    def _keyword(self, shape: Keyword) -> Node:
        return keyword_spellings(shape)

    def _constants(self, texts: list[str]) -> Node:
        return sequence(self._quote, lexeme(choice(*texts), self._words), self._quote)

    def _string(self, text: Node) -> Node:
        return sequence(self._quote, lexeme(raw_text(text, self._words), self._words), self._quote)


def _sharing_key(shape: Shape) -> Hashable:
    """A key that is equal for shapes that are written alike. A plain list of scalars is like any other such list."""
    if not isinstance(shape, Array) or shape.first or not shape.rest:
        return shape
    if any(isinstance(each, Array | Object) for each in shape.rest.shapes):
        return shape
    return Array, tuple(shape.rest.shapes), shape.least, shape.most


def _one_lexeme(spellings: list[str]) -> Node:
    found = choice(*spellings)
    return lexeme(found) if len(spellings) > 1 else found
