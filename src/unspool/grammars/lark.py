"""Printing a grammar in llguidance's dialect of Lark.

Rules are in lower case, and terminals in upper case. The lexer takes a terminal whole, is greedy and never backs up. So
free text is one terminal together with the word that ends it.
"""

import json
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from unspool.grammars.nodes import (
    Chars,
    Choice,
    Lexeme,
    Node,
    Regular,
    Repeat,
    Rule,
    Sequence,
    Text,
    Token,
    Without,
    after_one,
    choice,
    lexeme,
    sequence,
)
from unspool.grammars.printer import Printer, Show, alternatives, ranges, suffix
from unspool.interrupts import pause

# The complement of nothing. llguidance sees at once that this is any text, where it has to prove it of `/(?s:.*)/`,
# and under a long count gives up and lets a lexeme run on past its end.
_ANYTHING = '(~("a" & "b"))'
_MOST_USES = 8
_BEFORE_A_WORD = 32  # as much as `[{"name": ` before the name of a tool


class Lark:
    """Prints one grammar."""

    def __init__(self) -> None:
        self._printer = Printer(": ")
        self._uses: Counter[str] = Counter()

    def print(self, root: Node) -> str:
        return self._printer.print("start", lambda: alternatives(root, self._in_rule))

    def _in_rule(self, node: Node) -> str:
        match node:
            case Rule():
                return self._printer.name(node, node.name, lambda: alternatives(node.body, self._in_rule))
            case Text():
                return self._shared(_literal(node.text))
            case Lexeme():
                body = alternatives(node.item, self._in_terminal)
                return self._shared(self._printer.name(body, "T", lambda: body))
            case Sequence():
                return _show(_with_free_text_joined(node), self._in_rule)
        return _show(node, self._in_rule)

    def _shared(self, terminal: str) -> str:
        """A terminal, or a rule for one that is used often. Each use of it would take one of llguidance's symbols."""
        self._uses[terminal] += 1
        if self._uses[terminal] <= _MOST_USES:
            return terminal
        return self._printer.name((terminal, "rule"), "t", lambda: terminal)

    def _in_terminal(self, node: Node) -> str:
        match node:
            case Rule():
                key = (node, "terminal")
                return self._printer.name(key, node.name.upper(), lambda: alternatives(node.body, self._in_terminal))
            case Without(item, ()) | Lexeme(item):
                return self._in_terminal(item)
            case Without(item, words, _, rivals):
                return self._printer.name((item, words, rivals), "TEXT", lambda: self._text(node))
        return _show(node, self._in_terminal)

    def _text(self, node: Without) -> str:
        holding = self._printer.name(node.words, "HOLDING", lambda: f"{_ANYTHING} {_any_of(node.words)} {_ANYTHING}")
        text = f"({self._in_terminal(node.item)}) & ~{holding}"
        if node.rivals:
            text += f" & ~(/[ \\n]*/ {_any_of(node.rivals)} {_ANYTHING})"
        return text


def _any_of(words: tuple[str, ...]) -> str:
    return f"({' | '.join(map(_literal, words))})"


def _show(node: Node, show: Show) -> str:
    """Print what is written alike in a rule and in a terminal."""
    match node:
        case Text():
            return _literal(node.text)
        case Sequence():
            return " ".join(map(show, node.items)) or '""'
        case Choice():
            return f"({alternatives(node, show)})"
        case Repeat(Sequence() | Repeat() | Without() | Lexeme()):
            return f"({show(node.item)}){suffix(node)}"
        case Repeat():
            return show(node.item) + suffix(node)
        case Chars():
            return _class(node)
        case Token():
            return f"<[{node.id}]>"
    return show(node)


class _Ending(NamedTuple):
    """What is joined to free text: the nodes that are `taken` as they are, and then fixed `text`."""

    taken: tuple[Node | str, ...] = ()
    text: str = ""


def _with_free_text_joined(node: Sequence) -> Node:
    """The sequence, in which the first lexeme of free text has taken in each way that the rest can start."""
    for index, item in enumerate(node.items[:-1]):
        if not isinstance(item, Lexeme) or not item.until:
            continue
        rest = node.items[index + 1 :]
        onwards: dict[_Ending, list[Node]] = {}
        for ending, onward in _endings(rest, item.until):
            onwards.setdefault(ending, []).append(onward)
        if list(onwards) == [_Ending()]:
            onwards[_Ending()] = [sequence(*rest)]
        ways = []
        for ending, onward_ways in onwards.items():
            ways.append(sequence(lexeme(sequence(item.item, *ending.taken, ending.text)), choice(*onward_ways)))
        return sequence(*node.items[:index], Rule("joined", choice(*ways)))
    return node


def _endings(rest: tuple[Node, ...], words: tuple[str, ...]) -> Iterator[tuple[_Ending, Node]]:
    """Each way in which the nodes start: their fixed text up to the end of one of the words, and what comes after."""
    whole_words = frozenset(words)
    lengths = {len(word) for word in words}
    # Where no word comes, the search must not go on through all that can follow.
    reach = max(lengths) + _BEFORE_A_WORD
    waiting = [(_Ending(), rest)]
    while waiting:
        pause()
        ending, rest = waiting.pop()
        if not rest or len(ending.text) >= reach:
            yield ending, sequence(*rest)
            continue
        first, later = rest[0], rest[1:]
        match first:
            case Text():
                text = ending.text + first.text
                for end in range(len(ending.text) + 1, len(text) + 1):
                    if any(text[end - length : end] in whole_words for length in lengths if length <= end):
                        yield _Ending(ending.taken, text[:end]), sequence(text[end:], *later)
                        break
                else:
                    waiting.append((_Ending(ending.taken, text), later))
            case Sequence():
                waiting.append((ending, first.items + later))
            case Choice():
                waiting += [(ending, (item, *later)) for item in reversed(first.items)]
            case Regular():
                waiting.append((_Ending((*ending.taken, ending.text, first)), later))
            case Rule() if not ending.taken:
                waiting.append((ending, (first.body, *later)))
            case Repeat(item, least, most) if least or most is not None:
                if not least:
                    waiting.append((ending, later))
                waiting.append((ending, (item, after_one(first), *later)))
            case _:
                yield ending, sequence(*rest)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@lru_cache(maxsize=1024)
def _class(node: Chars) -> str:
    return "/[" + ranges(node, "\\x{{{:x}}}".format) + "]/"
