"""GBNF for llama.cpp, and xgrammar's EBNF, which differs only in how it names a token and in having free text built in."""

import re
from functools import lru_cache
from itertools import groupby

from unspool.grammars.exclusion import Exclusion
from unspool.grammars.markers import shortest
from unspool.grammars.nodes import ANY_TEXT, Chars, Choice, Lexeme, Node, Repeat, Rule, Sequence, Text, Token, Without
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
                runs = groupby(node.items, lambda item: isinstance(item, Text))
                shown = [_literal(_joined(run)) if is_text else " ".join(map(show, run)) for is_text, run in runs]
                return " ".join(shown) or '""'
            case Text():
                return _literal(node.text)
            case Choice():
                return f"({alternatives(node, show)})"
            case Repeat():
                return repeated(node)
            case Chars():
                return _class(node)
            case Token():
                return f"Token({node.id})" if xgrammar else f"<[{node.id}]>"
            case Lexeme():
                return show(node.item)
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
        words = shortest([*node.words, *specials])
        if not words:
            return show(node.item)
        if xgrammar and node.item is ANY_TEXT:
            return f"TagDispatch(loop_after_dispatch=false, excludes=({', '.join(map(_literal, words))},))"
        if words not in exclusions:
            exclusions[words] = Exclusion(words)
        return alternatives(exclusions[words].apply(node.item), show)

    return printer.print("root", lambda: alternatives(root, show))


def _joined(run: object) -> str:
    return "".join(item.text for item in run)  # type: ignore[attr-defined]


def _escape(code: int) -> str:
    # xgrammar's `\x` takes as many digits as follow.
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def _literal(text: str) -> str:
    short = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
    return '"' + _NEEDS_ESCAPE.sub(lambda found: short.get(found[0]) or _escape(ord(found[0])), text) + '"'


@lru_cache(maxsize=1024)
def _class(node: Chars) -> str:
    def end(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else _escape(code)

    return "[" + "".join(end(low) if low == high else f"{end(low)}-{end(high)}" for low, high in node.ranges) + "]"
