"""The items of an array and the members of an object, however each one is written."""

from collections.abc import Callable, Collection
from functools import cache

from unspool.grammars.nodes import (
    EMPTY,
    NEVER,
    Chars,
    Node,
    chars,
    choice,
    optional,
    repeat,
    respelled,
    rule,
    sequence,
)
from unspool.grammars.shapes import Array, Object, Value
from unspool.grammars.work import Work

# Any order takes a rule for each set of keys.
MOST_IN_ANY_ORDER = 6
_COMPARED = 12  # so many characters tell a free key from the declared ones
_LONGEST_REST = 64


def items(shape: Array, write: Callable[[int, Value], Node], separator: Node) -> Node:
    first = shape.first or ([shape.rest] if shape.rest and shape.most != 0 else [])
    rest: Node = EMPTY
    if shape.rest and first:
        most = None if shape.most is None else shape.most - len(first)
        rest = repeat(sequence(separator, write(len(first), shape.rest)), max(shape.least - len(first), 0), most)
    for index in reversed(range(len(first))):
        onward = sequence(separator if index else EMPTY, write(index, first[index]), rest)
        onward = onward if index < shape.least else optional(onward)
        rest = rule("items", onward) if index else onward
    return rest


def members(shape: Object, declared: dict[str, Node], free: Node, separator: Node, work: Work) -> Node:
    """Each of the `declared` at most once, and then any number of `free` ones.

    A model that has passed over a key in a fixed order cannot come back to it, so few keys can come in any order.
    """
    nodes = [rule("member", node) for node in declared.values()]
    needed = [key in shape.required for key in declared]
    free = rule("member", free)
    others = rule("members", sequence(free, repeat(sequence(separator, free))))

    def then(onward: Node, is_needed: bool) -> Node:
        return sequence(separator, onward) if is_needed else optional(separator, onward)

    @cache
    def one_of(left: tuple[int, ...]) -> Node:
        starts = [sequence(nodes[index], after(tuple(each for each in left if each != index))) for index in left]
        return rule("members", choice(*starts, NEVER if any(needed[index] for index in left) else others))

    @cache
    def after(left: tuple[int, ...]) -> Node:
        return then(one_of(left), any(needed[index] for index in left))

    if len(nodes) <= MOST_IN_ANY_ORDER and work.affords(1 << len(nodes)):
        found = one_of(tuple(range(len(nodes))))
    else:
        found, later = others, False
        for node, is_needed in zip(reversed(nodes), reversed(needed), strict=True):
            found = rule("members", choice(sequence(node, then(found, later)), NEVER if is_needed else found))
            later = later or is_needed
    return optional(found) if found is NEVER or (shape.may_be_empty and not any(needed)) else found


def other_key(shape: Object, alphabet: Chars) -> Node:
    """A key that the object does not declare."""
    if shape.names is not None:
        return respelled(shape.names, lambda allowed: allowed & alphabet)
    rest = rule("key", repeat(alphabet, 0, _LONGEST_REST))

    def unlike(keys: Collection[str], depth: int) -> Node:
        by_start: dict[str, list[str]] = {}
        for key in filter(None, keys):
            by_start.setdefault(key[0], []).append(key[1:])
        shared = [char for char in by_start if char in alphabet and depth < _COMPARED]
        return choice(
            sequence(alphabet - chars(by_start), rest),
            *(sequence(char, unlike(by_start[char], depth + 1)) for char in shared),
            EMPTY if depth and "" not in keys else NEVER,
        )

    return unlike(shape.members, 0)
