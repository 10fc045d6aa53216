"""What is left of a grammar once the prompt has written its start, such as half a marker or the head of a call."""

from unspool.grammars.nodes import (
    EMPTY,
    NEVER,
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
from unspool.interrupts import pause


def after(node: Node, text: str) -> Node:
    """What can follow the text, or NEVER if the grammar does not start with it."""
    ways = [node]
    for end in range(1, len(text) + 1):
        pause()
        ways = list({_identity(rest): rest for way in ways for rest in _rests(way, text[:end])}.values())
    return choice(*ways)


def _identity(node: Node) -> tuple[object, ...]:
    """A key that is equal for ways that differ only in what came before."""
    match node:
        case Sequence():
            return tuple(map(_identity, node.items))
        case Lexeme() | Without():
            return type(node), _identity(node.item)
        case Repeat():
            return id(node.item), node.least, node.most
    return (node.text if isinstance(node, Text) else id(node),)


def _rests(node: Node, seen: str) -> list[Node]:
    """The ways to go on, if the node starts with the last character seen."""
    match node:
        case Chars():
            return [EMPTY] if seen[-1] in node else []
        case Text(text) | Token(_, text):
            return [sequence(text[1:])] if text[0] == seen[-1] else []
        case Choice():
            return [rest for item in node.items for rest in _rests(item, seen)]
        case Repeat():
            return [sequence(rest, after_one(node)) for rest in _rests(node.item, seen)]
        case Rule():
            return _rests(node.body, seen)
        case Without():
            if seen.endswith(node.words):
                return []
            return [Without(rest, node.words, node.alphabet) for rest in _rests(node.item, seen)]
        case Lexeme():
            return [lexeme(rest, node.until) for rest in _rests(node.item, seen)]
        case Sequence():
            return _sequence_rests(node, seen)


def _sequence_rests(node: Sequence, seen: str) -> list[Node]:
    found: list[Node] = []
    for index, item in enumerate(node.items):
        found += [sequence(rest, *node.items[index + 1 :]) for rest in _rests(item, seen)]
        if not _may_be_empty(item):
            break
    return [each for each in found if each is not NEVER]


def _may_be_empty(node: Node) -> bool:
    match node:
        case Sequence():
            return all(map(_may_be_empty, node.items))
        case Choice():
            return any(map(_may_be_empty, node.items))
        case Repeat():
            return not node.least
        case Rule(_, item) | Without(item) | Lexeme(item):
            return _may_be_empty(item)
    return False
