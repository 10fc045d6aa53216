"""What a grammar is made of. Build nodes with the functions here, which keep `EMPTY` and `NEVER` out of the graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

# llama.cpp ignores a whole grammar that has a larger count.
MAX_REPEAT = 1999


@dataclass(frozen=True, slots=True)
class Chars:
    """One of a set of characters, as sorted ranges of code points."""

    ranges: tuple[tuple[int, int], ...]

    def __or__(self, other: "Chars") -> "Chars":
        return _merged(self.ranges + other.ranges)

    def __invert__(self) -> "Chars":
        taken = _merged((*self.ranges, (0xD800, 0xDFFF))).ranges
        gaps = zip([0, *(high + 1 for _, high in taken)], [*(low - 1 for low, _ in taken), 0x10FFFF], strict=True)
        return Chars(tuple((low, high) for low, high in gaps if low <= high))

    def __sub__(self, other: "Chars") -> "Chars":
        return ~(~self | other)

    def __and__(self, other: "Chars") -> "Chars":
        return ~(~self | ~other)

    def __contains__(self, char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in self.ranges)

    def __bool__(self) -> bool:
        return bool(self.ranges)


@dataclass(eq=False, slots=True)
class Text:
    text: str


@dataclass(eq=False, slots=True)
class Token:
    id: int
    spelling: str


@dataclass(eq=False, slots=True)
class Sequence:
    items: tuple["Node", ...]


@dataclass(eq=False, slots=True)
class Choice:
    items: tuple["Node", ...]


@dataclass(eq=False, slots=True)
class Repeat:
    """`item` is never empty: llama.cpp would take that for left recursion."""

    item: "Node"
    least: int
    most: int | None


@dataclass(eq=False, slots=True)
class Rule:
    """A node that is printed once, under a name. Its body may be set later, and may lead back to it."""

    name: str
    body: "Node"


@dataclass(eq=False, slots=True)
class Without:
    """Text that the model chooses: `item`, where it holds none of `words` and no special token. Only in a lexeme."""

    item: "Node"
    words: tuple[str, ...]


@dataclass(eq=False, slots=True)
class Lexeme:
    """What a lexer must take in one piece. It has no token and no recursion.

    A greedy lexer would run on into the marker after free text. `until` are the words that such text cannot hold:
    the lexeme is joined with what follows it in its sequence, up to the first of them.
    """

    item: "Node"
    until: tuple[str, ...] = ()


Node = Chars | Text | Token | Sequence | Choice | Repeat | Rule | Without | Lexeme

EMPTY = Sequence(())
NEVER = Choice(())


def chars(singles: Iterable[str] = "", *spans: str) -> Chars:
    """As in `chars("_-", "az", "09")`."""
    return _merged([*((ord(char), ord(char)) for char in singles), *((ord(span[0]), ord(span[1])) for span in spans)])


def _merged(ranges: Iterable[tuple[int, int]]) -> Chars:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return Chars(tuple(merged))


ANY = ~chars()
DIGIT = chars("", "09")
ANY_TEXT = Repeat(ANY, 0, None)


def sequence(*parts: Node | str) -> Node:
    items: list[Node] = []
    for part in parts:
        if part is NEVER or not (part or isinstance(part, str)):
            return NEVER
        if isinstance(part, Sequence):
            items += part.items
        elif part:
            items.append(Text(part) if isinstance(part, str) else part)
    return Sequence(tuple(items)) if len(items) > 1 else items[0] if items else EMPTY


def choice(*parts: Node | str) -> Node:
    items: list[Node] = []
    for part in parts:
        if isinstance(part, Choice):
            items += part.items
        elif isinstance(part, str):
            items.append(sequence(part))
        elif part:
            items.append(part)
    unique = tuple(dict.fromkeys(items))
    return Choice(unique) if len(unique) > 1 else unique[0] if unique else NEVER


def repeat(part: Node | str, least: int = 0, most: int | None = None) -> Node:
    item = sequence(part)
    if most is not None and most < least:
        return NEVER
    if item is EMPTY or most == 0 or (item is NEVER and not least):
        return EMPTY
    return item if item is NEVER or least == most == 1 else Repeat(item, least, most)


def optional(*parts: Node | str) -> Node:
    return repeat(sequence(*parts), 0, 1)


def rule(name: str, body: Node) -> Node:
    return body if body is NEVER or body is EMPTY or isinstance(body, Rule) else Rule(name, body)


def lexeme(item: Node, until: tuple[str, ...] = ()) -> Node:
    return item if item is NEVER or (item is EMPTY and not until) else Lexeme(item, until)


def after_one(node: Repeat) -> Node:
    """What is left of a repeat once its item has come."""
    return repeat(node.item, max(node.least - 1, 0), None if node.most is None else node.most - 1)


def respelled(node: Node, spell: Callable[[Chars], Node]) -> Node:
    """A tree of characters, with each set of them replaced."""
    match node:
        case Chars():
            return spell(node)
        case Sequence():
            return sequence(*(respelled(item, spell) for item in node.items))
        case Choice():
            return choice(*(respelled(item, spell) for item in node.items))
        case Repeat():
            return repeat(respelled(node.item, spell), node.least, node.most)
    return node
