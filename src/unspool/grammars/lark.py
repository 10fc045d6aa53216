"""llguidance's dialect of Lark. Rules are in lower case, and terminals, which its lexer takes whole, in upper case."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import TypeGuard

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
    after_one,
    choice,
    lexeme,
    sequence,
)
from unspool.grammars.printer import Printer, Show, alternatives, suffix

_ANYTHING = "/(?s:.*)/"


def print_lark(root: Node) -> str:
    printer = Printer(": ")

    def show(node: Node) -> str:
        match node:
            case Rule():
                return printer.name(node, node.name, lambda: alternatives(node.body, show))
            case Lexeme():
                return terminal(node.item)
            case Sequence() if any(map(_is_open, node.items[:-1])):
                return printer.name(node, "joined", lambda: joined(node.items))
        return _show(node, show)

    def joined(items: tuple[Node, ...]) -> str:
        index, text = next((index, item) for index, item in enumerate(items) if _is_open(item))
        endings: dict[str, list[Node]] = {}
        for ending, onward in _endings(items[index + 1 :], text.until):
            endings.setdefault(ending, []).append(onward)
        if list(endings) == [""]:
            endings[""] = [sequence(*items[index + 1 :])]
        ways = [sequence(lexeme(sequence(text.item, ending)), choice(*onward)) for ending, onward in endings.items()]
        return alternatives(sequence(*items[:index], choice(*ways)), show)

    def terminal(node: Node) -> str:
        body = alternatives(node, within)
        return printer.name(body, "T", lambda: body)

    def within(node: Node) -> str:
        match node:
            case Rule():
                return printer.name((node, "terminal"), node.name.upper(), lambda: alternatives(node.body, within))
            case Without(item, ()):
                return within(item)
            case Without(item, words):
                holding = printer.name(
                    words, "HOLDING", lambda: f"{_ANYTHING} ({' | '.join(map(_literal, words))}) {_ANYTHING}"
                )
                return printer.name((item, words), "TEXT", lambda: f"({within(item)}) & ~{holding}")
        return _show(node, within)

    return printer.print("start", lambda: alternatives(root, show))


def _is_open(node: Node) -> TypeGuard[Lexeme]:
    return isinstance(node, Lexeme) and bool(node.until)


def _show(node: Node, show: Show) -> str:
    match node:
        case Text():
            return _literal(node.text)
        case Sequence():
            return " ".join(map(show, node.items)) or '""'
        case Choice():
            return f"({alternatives(node, show)})"
        case Repeat():
            item = show(node.item)
            return (f"({item})" if isinstance(node.item, Sequence | Repeat | Without) else item) + suffix(node)
        case Chars():
            return _class(node)
        case Token():
            return f"<[{node.id}]>"
    raise TypeError(node)


def _endings(rest: tuple[Node, ...], words: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
    """Each way in which the nodes start: their fixed text up to the end of one of the words, and what comes after."""
    ending_in: dict[str, list[str]] = {}
    for word in words:
        ending_in.setdefault(word[-1], []).append(word)
    waiting = [("", rest)]
    while waiting:
        text, rest = waiting.pop()
        match rest[0] if rest else None:
            case Text(more):
                whole = text + more
                sizes = range(len(text) + 1, len(whole) + 1)
                cut = next(
                    (size for size in sizes if whole.endswith(tuple(ending_in.get(whole[size - 1], ())), 0, size)), 0
                )
                if cut:
                    yield whole[:cut], sequence(whole[cut:], *rest[1:])
                else:
                    waiting.append((whole, rest[1:]))
            case Sequence(items):
                waiting.append((text, items + rest[1:]))
            case Choice(items):
                waiting += [(text, (item, *rest[1:])) for item in reversed(items)]
            case Rule(_, body):
                waiting.append((text, (body, *rest[1:])))
            case Repeat(item, least) as node:
                waiting += [] if least else [(text, rest[1:])]
                waiting.append((text, (item, after_one(node), *rest[1:])))
            case _:
                yield text, sequence(*rest)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@lru_cache(maxsize=1024)
def _class(node: Chars) -> str:
    def end(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"

    return "/[" + "".join(end(low) if low == high else f"{end(low)}-{end(high)}" for low, high in node.ranges) + "]/"
