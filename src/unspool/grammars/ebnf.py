"""GBNF for llama.cpp, and xgrammar's EBNF, which differs in how it names a token and in its free text."""

import re
from functools import lru_cache

from unspool.grammars.exclusion import Dispatch, Exclusion, RunsExclusion
from unspool.grammars.nodes import Chars, Choice, Lexeme, Node, Repeat, Rule, Sequence, Text, Token, Without
from unspool.grammars.printer import Printer, alternatives, suffix

_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]')
_LONGEST_GROUP = 80


def print_ebnf(root: Node, specials: tuple[str, ...], xgrammar: bool) -> str:
    """Both engines match a special token by its spelling, so text must not hold the `specials`."""
    printer = Printer(" ::= ")
    exclusions: dict[tuple[str, ...], Exclusion] = {}

    def show(node: Node) -> str:
        match node:
            case Rule():
                return printer.name(node, node.name, lambda: alternatives(node.body, show))
            case Sequence():
                return " ".join(map(show, _with_texts_joined(node.items))) or '""'
            case Text():
                return _literal(node.text)
            case Choice():
                return f"({alternatives(node, show)})"
            case Repeat():
                return repeated(node)
            case Chars():
                return _class(node, xgrammar)
            case Token():
                return f"Token({node.id})" if xgrammar else f"<[{node.id}]>"
            case Lexeme():
                return show(node.item)
            case Dispatch(_, words):
                excludes = "".join(f"{_literal(word)}, " for word in words)
                return printer.name(
                    words, "text", lambda: f"TagDispatch(loop_after_dispatch=false, excludes=({excludes}))"
                )
            case Without():
                return printer.name((node.item, node.words), "text", lambda: without(node))

    def repeated(node: Repeat) -> str:
        """llama.cpp limits the rules that one repeat makes, with all those of the group before it."""
        item, count = show(node.item), suffix(node)
        if not isinstance(node.item, Rule | Chars | Text):
            is_small = len(count) == 1 and len(item) <= _LONGEST_GROUP
            body = item
            item = f"({item})" if is_small else printer.name(item, "group", lambda: body)
        return item + count if len(count) == 1 else printer.name(item + count, "repeat", lambda: item + count)

    def without(node: Without) -> str:
        if node.words not in exclusions:
            exclusions[node.words] = (RunsExclusion if xgrammar else Exclusion)([*node.words, *specials])
        return alternatives(exclusions[node.words].apply(node.item), show)

    return printer.print("root", lambda: alternatives(root, show))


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
    short = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
    return '"' + _NEEDS_ESCAPE.sub(lambda found: short.get(found[0]) or _escape(ord(found[0])), text) + '"'


@lru_cache(maxsize=1024)
def _class(node: Chars, xgrammar: bool) -> str:
    def end(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else _escape(code)

    # xgrammar is fifty times as quick with a class that names only ASCII. llama.cpp would let in what is no character.
    negated = xgrammar and ~node and (~node).ranges[-1][1] < 128
    ranges = (end(low) if low == high else f"{end(low)}-{end(high)}" for low, high in (~node if negated else node).ranges)
    return f"[{'^' if negated else ''}{''.join(ranges)}]"
