"""What a grammar is made of. Build nodes with the functions here, which keep `EMPTY` and `NEVER` out of the graph."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# llama.cpp ignores a whole grammar that has a larger count.
MAX_REPEAT = 1999
_SURROGATES = (0xD800, 0xDFFF)


@dataclass(frozen=True, slots=True)
class Chars:
    """One of a set of characters, as sorted ranges of code points."""

    ranges: tuple[tuple[int, int], ...]

    def __or__(self, other: "Chars") -> "Chars":
        return code_points(self.ranges + other.ranges)

    def __invert__(self) -> "Chars":
        gaps = []
        start = 0
        for low, high in code_points((*self.ranges, _SURROGATES)).ranges:
            if start < low:
                gaps.append((start, low - 1))
            start = high + 1
        if start <= 0x10FFFF:
            gaps.append((start, 0x10FFFF))
        return Chars(tuple(gaps))

    def __sub__(self, other: "Chars") -> "Chars":
        return ~(~self | other)

    def __and__(self, other: "Chars") -> "Chars":
        return ~(~self | ~other)

    def __contains__(self, char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in self.ranges)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def count(self) -> int:
        return sum(high - low + 1 for low, high in self.ranges)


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
    """From `least` to `most` of an item. The item is never empty: llama.cpp would take that for left recursion."""

    item: "Node"
    least: int
    most: int | None


@dataclass(eq=False, slots=True)
class Rule:
    """A node that is printed once, under a name. Its body may be set later, and may lead back to it."""

    name: str
    body: "Node"


@dataclass(eq=False, slots=True)
class Character(Rule):
    """One character of a quoted string: one of `plain` as it is, or a backslash and then `escape`."""

    plain: Chars
    escape: "Node"


class Padding(Rule):
    """Whitespace that may be left out."""

    __slots__ = ()


class Regular(Rule):
    """A rule with no token and no recursion, which a lexer can take in one piece with the text before it."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Without:
    """Text that the model chooses: `item`, where it holds none of `words`. It stands only in a lexeme.

    `alphabet` is how any one character is written there. A lexer, which cannot follow two readings at once, does not
    let the text start with one of its `rivals`.
    """

    item: "Node"
    words: tuple[str, ...]
    alphabet: "Chars | Character"
    rivals: tuple[str, ...] = ()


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
    """A set of characters, as in `chars("_-", "az", "09")`."""
    ranges = [(ord(char), ord(char)) for char in singles]
    ranges += [(ord(span[0]), ord(span[1])) for span in spans]
    return code_points(ranges)


def code_points(ranges: Iterable[tuple[int, int]]) -> Chars:
    """A set of characters, from ranges that may overlap and come in any order."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return Chars(tuple(merged))


ANY = ~chars()
ASCII = chars("", "\0\x7f")
DIGIT = chars("", "09")
ANY_TEXT = Repeat(ANY, 0, None)


def _as_node(part: Node | str) -> Node:
    if isinstance(part, str):
        return Text(part) if part else EMPTY
    if isinstance(part, Chars) and not part:
        return NEVER
    return part


def sequence(*parts: Node | str) -> Node:
    """The parts, one after another."""
    items: list[Node] = []
    for part in map(_as_node, parts):
        if part is NEVER:
            return NEVER
        if isinstance(part, Sequence):
            items += part.items
        else:
            items.append(part)
    if len(items) > 1:
        return Sequence(tuple(items))
    return items[0] if items else EMPTY


def choice(*parts: Node | str) -> Node:
    """Any one of the parts."""
    items: list[Node] = []
    for part in map(_as_node, parts):
        if isinstance(part, Choice):
            items += part.items
        else:
            items.append(part)
    unique = tuple(dict.fromkeys(items))
    if len(unique) > 1:
        return Choice(unique)
    return unique[0] if unique else NEVER


def repeat(part: Node | str, least: int = 0, most: int | None = None) -> Node:
    """The part, from `least` to `most` times."""
    item = _as_node(part)
    if most is not None and most < least:
        return NEVER
    if item is NEVER:
        return NEVER if least else EMPTY
    if item is EMPTY or most == 0:
        return EMPTY
    if least == most == 1:
        return item
    return Repeat(item, least, most)


def optional(*parts: Node | str) -> Node:
    """All of the parts, or nothing."""
    return repeat(sequence(*parts), 0, 1)


def rule(name: str, body: Node) -> Node:
    """The body under a name, unless it needs none."""
    if body is NEVER or body is EMPTY or isinstance(body, Rule):
        return body
    return Rule(name, body)


def lexeme(item: Node, until: tuple[str, ...] = ()) -> Node:
    if item is NEVER or (item is EMPTY and not until):
        return item
    return Lexeme(item, until)


def raw_text(item: Node, words: tuple[str, ...], rivals: tuple[str, ...] = ()) -> Without:
    """Text that has no escapes, and none of the words."""
    return Without(item, words, ANY, rivals)


def items_of(node: Node) -> tuple[Node, ...]:
    """The node as a sequence."""
    return node.items if isinstance(node, Sequence) else (node,)


def after_one(node: Repeat) -> Node:
    """What is left of a repeat once its item has come."""
    return repeat(node.item, max(node.least - 1, 0), one_less(node.most))


def one_less(most: int | None) -> int | None:
    return None if most is None else most - 1


def walk(node: Node) -> Iterator[Node]:
    """A node and all that is inside it, without entering rules."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, Sequence | Choice):
            waiting += node.items
        elif isinstance(node, Repeat):
            waiting.append(node.item)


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
