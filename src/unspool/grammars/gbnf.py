"""Printing a grammar as GBNF, for llama.cpp."""

import re
from functools import lru_cache

from unspool.grammars.nodes import (
    EMPTY,
    Chars,
    Choice,
    Lexeme,
    Node,
    Repeat,
    Rule,
    Sequence,
    Text,
    Token,
    Without,
    sequence,
)
from unspool.grammars.printer import Printer, alternatives, ranges, suffix
from unspool.grammars.texts import TextRules, Unit

_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]')
_SHORT_ESCAPES = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
_LONGEST_GROUP = 80


class _TextBeforeToken(TextRules):
    """Raw text that a token may end, which can therefore end wherever a word can start.

    Where text can take the start of a token's spelling and then end, llama.cpp allows the token. Unless the text could
    have ended before it, llama.cpp then throws an exception.
    """

    def _near_words(self, unit: Unit) -> list[Node]:
        ways = super()._near_words(unit)
        return [*ways, self._end] if ways else ways


class Gbnf:
    """Prints one grammar. `tokens` are the spellings of the markers' tokens.

    The engine matches a special token by its spelling, so free text lacks the `specials`.
    """

    def __init__(self, specials: tuple[str, ...], tokens: tuple[str, ...] = ()) -> None:
        self._specials = specials
        self._tokens = tokens
        self._printer = Printer(" ::= ")
        self._text_rules: dict[tuple[tuple[str, ...], Unit, str], TextRules] = {}
        self._texts: dict[tuple[Node, TextRules], Node] = {}

    def print(self, root: Node) -> str:
        return self._printer.print("root", lambda: alternatives(root, self._show))

    def _show(self, node: Node) -> str:
        match node:
            case Rule():
                return self._printer.name(node, node.name, lambda: self._body(node))
            case Sequence():
                return self._sequence(node.items)
            case Text():
                return literal(node.text)
            case Choice():
                return f"({alternatives(node, self._show)})"
            case Repeat():
                return self._repeat(node)
            case Chars():
                return f"[{class_ranges(node)}]"
            case Token():
                return f"<[{node.id}]>"
            case Lexeme():
                return self._show(node.item)
            case Without():
                return self._show(self._text(node, ""))

    def _body(self, node: Rule) -> str:
        return alternatives(node.body, self._show)

    def _sequence(self, items: tuple[Node, ...]) -> str:
        """Print items in a row. Fixed text is joined to fixed text before it, and ends free text before it."""
        joined: list[Node] = []
        for item in items:
            match joined[-1:], item:
                case [Text(before)], Text(text):
                    joined[-1] = Text(before + text)
                case [Without() as before], Text(text):
                    joined[-1] = self._text(before, text)
                case _:
                    joined.append(item)
        return " ".join(map(self._show, joined)) or '""'

    def _text(self, node: Without, end: str) -> Node:
        """The rule for free text, together with the fixed text that ends it."""
        kind = (node.words, node.alphabet, end)
        if kind not in self._text_rules:
            self._text_rules[kind] = self._new_text_rules(node, sequence(end))
        rules = self._text_rules[kind]
        if (node.item, rules) not in self._texts:
            written = rules.write(node.item)
            self._texts[node.item, rules] = written if isinstance(written, Rule) else Rule("text", written)
        return self._texts[node.item, rules]

    def _new_text_rules(self, node: Without, end: Node) -> TextRules:
        if end is EMPTY and any(word.startswith(self._tokens) for word in node.words):
            return _TextBeforeToken(node.words, self._specials, node.alphabet, end)
        return TextRules(node.words, self._specials, node.alphabet, end)

    def _repeat(self, node: Repeat) -> str:
        """Print a repeat. llama.cpp limits the rules that one makes, with all those of the group that it repeats."""
        item, count = self._show(node.item), suffix(node)
        is_counted = count.startswith("{")
        if not isinstance(node.item, Rule | Chars | Text | Token):
            if is_counted or len(item) > _LONGEST_GROUP:
                item = self._named("group", item)
            elif not isinstance(node.item, Choice):
                item = f"({item})"
        return self._counted(item + count) if is_counted else item + count

    def _counted(self, text: str) -> str:
        return self._named("repeat", text)

    def _named(self, stem: str, body: str) -> str:
        return self._printer.name(body, stem, lambda: body)


def literal(text: str) -> str:
    """Fixed text, in quotes."""
    return '"' + _NEEDS_ESCAPE.sub(lambda found: _SHORT_ESCAPES.get(found[0]) or _escape(ord(found[0])), text) + '"'


@lru_cache(maxsize=1024)
def class_ranges(node: Chars) -> str:
    return ranges(node, _escape)


def _escape(code: int) -> str:
    # xgrammar's `\x` takes as many digits as follow.
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
