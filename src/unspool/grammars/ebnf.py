"""GBNF for llama.cpp, and xgrammar's EBNF, which differs in how it names a token and in what it is quick with."""

import re
from functools import lru_cache

from unspool.grammars.exclusion import Dispatch, Exclusion, RunsExclusion
from unspool.grammars.markers import clipped
from unspool.grammars.nodes import (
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
    choice,
    sequence,
)
from unspool.grammars.printer import Printer, alternatives, ranges, suffix

_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]')
_SHORT_ESCAPES = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
_LONGEST_GROUP = 80


class Gbnf:
    """Both engines match a special token by its spelling, so no text may hold the `specials`."""

    exclusion = Exclusion

    def __init__(self, specials: tuple[str, ...]) -> None:
        self._specials = specials
        self._printer = Printer(" ::= ")
        self._exclusions: dict[tuple[str, ...], Exclusion] = {}
        self._texts: dict[tuple[Node, tuple[str, ...]], Node] = {}

    def print(self, root: Node) -> str:
        return self._printer.print("root", lambda: alternatives(root, self._show))

    def _show(self, node: Node) -> str:
        match node:
            case Rule():
                return self._rule(node, node.name, node.body)
            case Sequence():
                return " ".join(map(self._show, _with_texts_joined(node.items))) or '""'
            case Text():
                return _literal(node.text)
            case Choice():
                return f"({alternatives(node, self._show)})"
            case Repeat():
                return self._repeat(node)
            case Chars():
                return f"[{_ranges(node)}]"
            case Token():
                return f"<[{node.id}]>"
            case Lexeme():
                return self._show(node.item)
            case Without():
                text = self._text(node)
                return self._show(text) if isinstance(text, Rule) else self._rule(text, "text", text)

    def _rule(self, key: object, stem: str, body: Node) -> str:
        return self._printer.name(key, stem, lambda: alternatives(body, self._show))

    def _text(self, node: Without) -> Node:
        if node.words not in self._exclusions:
            self._exclusions[node.words] = self.exclusion([*node.words, *clipped(self._specials, node.words)])
        if (node.item, node.words) not in self._texts:
            self._texts[node.item, node.words] = self._exclusions[node.words].apply(node.item)
        return self._texts[node.item, node.words]

    def _repeat(self, node: Repeat) -> str:
        """llama.cpp limits the rules that one repeat makes, together with all those of the group that it repeats."""
        body, count = self._show(node.item), suffix(node)
        if isinstance(node.item, Rule | Chars | Text | Token):
            item = body
        elif len(count) == 1 and len(body) <= _LONGEST_GROUP:
            item = body if isinstance(node.item, Choice) else f"({body})"
        else:
            item = self._printer.name(body, "group", lambda: body)
        return item + count if len(count) == 1 else self._counted(item + count)

    def _counted(self, text: str) -> str:
        return self._printer.name(text, "repeat", lambda: text)


class XgrammarEbnf(Gbnf):
    """xgrammar is some fifty times as quick with a class that names only ASCII, and with a counted run of one if the
    text that ends it stands in the same sequence.
    """

    exclusion = RunsExclusion

    def _show(self, node: Node) -> str:
        match node:
            case Token():
                return f"Token({node.id})"
            case Dispatch():
                excludes = "".join(f"{_literal(word)}, " for word in node.words)
                body = f"TagDispatch(loop_after_dispatch=false, excludes=({excludes}))"
                return self._printer.name(body, "text", lambda: body)
            case Chars() if node.ranges[-1][1] > 127 and (others := ~node) and others.ranges[-1][1] < 128:
                return f"[^{_ranges(others)}]"
            case Sequence(items):
                for index, item in enumerate(items[:-1]):
                    if not isinstance(item, Repeat) and any(map(_ends_in_run, ways := self._ways(item))):
                        ended = Rule("run", choice(*(sequence(way, items[index + 1]) for way in ways)))
                        return self._show(sequence(*items[:index], ended, *items[index + 2 :]))
        return super()._show(node)

    def _ways(self, node: Node) -> list[Node]:
        match node:
            case Choice():
                return [way for item in node.items for way in self._ways(item)]
            case Lexeme(item) | Rule("raw", item):
                return self._ways(item)
            case Without() if not isinstance(node, Dispatch):
                return self._ways(self._text(node))
        return [node]

    def _counted(self, text: str) -> str:
        return text


def _ends_in_run(node: Node) -> bool:
    last = node.items[-1] if isinstance(node, Sequence) and node.items else node
    is_wide = isinstance(last, Repeat) and isinstance(last.item, Chars) and last.item.ranges[-1][1] > 127
    return is_wide and isinstance(last, Repeat) and last.most is not None


def _with_texts_joined(items: tuple[Node, ...]) -> list[Node]:
    joined: list[Node] = []
    for item in items:
        if joined and isinstance(item, Text) and isinstance(last := joined[-1], Text):
            joined[-1] = Text(last.text + item.text)
        else:
            joined.append(item)
    return joined


def _escape(code: int) -> str:
    # xgrammar's `\x` takes as many digits as follow.
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def _literal(text: str) -> str:
    return '"' + _NEEDS_ESCAPE.sub(lambda found: _SHORT_ESCAPES.get(found[0]) or _escape(ord(found[0])), text) + '"'


@lru_cache(maxsize=1024)
def _ranges(node: Chars) -> str:
    return ranges(node, _escape)
