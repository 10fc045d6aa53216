"""The items of an array and the members of an object, however each one is written."""

from collections.abc import Callable, Collection
from functools import cache

from unspool.grammars.nodes import (
    ANY_TEXT,
    EMPTY,
    NEVER,
    Chars,
    Node,
    chars,
    choice,
    lexeme,
    optional,
    raw_text,
    repeat,
    respelled,
    rule,
    sequence,
)
from unspool.grammars.shapes import Array, FreeKeys, Object, Value
from unspool.grammars.work import Budget, Work
from unspool.parsing.scanner import MAX_NAME_LENGTH

# To know which keys have come takes a rule for each set of them.
MOST_TRACKED = 6
_ALWAYS_TRACKED = 2
_COMPARED = 32  # so many characters tell a free key from the declared ones


def items(shape: Array, write: Callable[[int, Value], Node], separator: Node) -> Node:
    """What stands between an array's brackets. `write` gives the item at an index."""
    first = shape.first
    rest: Node = EMPTY
    if shape.rest:
        first = first or [shape.rest]
        least = max(shape.least - len(first), 0)
        most = None if shape.most is None else shape.most - len(first)
        rest = repeat(sequence(separator, write(len(first), shape.rest)), least, most)
    for index in reversed(range(len(first))):
        rest = sequence(separator if index else EMPTY, write(index, first[index]), rest)
        if index >= shape.least:
            rest = optional(rest)
        if index:
            rest = rule("items", rest)
    return rest


def members_in_order(shape: Object, declared: dict[str, Node], free: Node, separator: Node) -> Node:
    """An answer's members: the `declared` ones in the schema's order, and then any number of `free` ones."""
    free = rule("member", free)
    found = rule("members", sequence(free, repeat(sequence(separator, free))))
    is_needed = False
    for key, member in reversed(declared.items()):
        onward = sequence(separator, found) if is_needed else optional(separator, found)
        skipped = NEVER if key in shape.required else found
        found = rule("members", choice(sequence(member, onward), skipped))
        is_needed = is_needed or key in shape.required
    return _or_none(found, shape, is_needed)


def members_in_any_order(shape: Object, declared: dict[str, Node], free: Node, separator: Node, work: Work) -> Node:
    """A call's members. A model that has passed over a key in a fixed order could never come back to it.

    With few keys, each comes at most once. With more, only the required ones are tracked, and the others may come
    anywhere and again. Many required keys come in the schema's order, or sorted, as some templates write them.
    """
    tracked = list(declared)
    if not _can_track(tracked, work.for_unique_keys):
        tracked = [key for key in declared if key in shape.required]
        if len(tracked) < len(declared):
            work.report(shape.place, "properties")
    nodes = {key: rule("member", declared[key]) for key in tracked}
    untracked = rule("member", choice(*(member for key, member in declared.items() if key not in nodes), free))
    any_untracked = rule("members", repeat(sequence(separator, untracked)))

    def then(next_tracked: Node, is_needed: bool) -> Node:
        """What follows a member."""
        onward = sequence(separator, next_tracked)
        if is_needed:
            return sequence(any_untracked, onward)
        return rule("members", choice(any_untracked, sequence(any_untracked, onward)))

    @cache
    def one_of(left: frozenset[str]) -> Node:
        return rule("members", choice(*(sequence(nodes[key], after(left - {key})) for key in nodes if key in left)))

    @cache
    def after(left: frozenset[str]) -> Node:
        return then(one_of(left), is_needed=bool(left & shape.required))

    def in_order(keys: tuple[str, ...]) -> Node:
        found: Node = NEVER
        for key in reversed(keys):
            found = rule("members", sequence(nodes[key], then(found, is_needed=found is not NEVER)))
        return found

    are_all_required = shape.required.issuperset(tracked)
    if not are_all_required or _can_track(tracked, work.for_required_keys):
        first = one_of(frozenset(tracked))
    else:
        orders = dict.fromkeys([tuple(tracked), tuple(sorted(tracked, key=str.lower))])
        first = rule("members", choice(*map(in_order, orders)))
    is_needed = not shape.required.isdisjoint(tracked)
    return _or_none(choice(first, sequence(untracked, then(first, is_needed))), shape, is_needed)


def _can_track(keys: list[str], budget: Budget) -> bool:
    return len(keys) <= _ALWAYS_TRACKED or (len(keys) <= MOST_TRACKED and budget.take(2 ** len(keys)))


def _or_none(members: Node, shape: Object, is_needed: bool) -> Node:
    if members is NEVER or (shape.may_be_empty and not is_needed):
        return optional(members)
    return members


def bare_free_key(shape: Object, keys: FreeKeys, start: Chars, alphabet: Chars, work: Work) -> Node:
    """A key without quotes that the object does not declare. The parser limits its length."""
    key = free_key(shape, keys, start, repeat(alphabet, 0, MAX_NAME_LENGTH - _COMPARED - 1), alphabet, work)
    return rule("key", lexeme(raw_text(key, ())))


def free_key(shape: Object, keys: FreeKeys, start: Chars, rest: Node, alphabet: Chars, work: Work) -> Node:
    """The characters of a key that the object does not declare.

    The first is in `start`, and the others in `alphabet`. Once it differs from all declared keys, `rest` follows.
    """
    if keys.names is not ANY_TEXT:
        return respelled(keys.names, lambda allowed: allowed & alphabet)
    starts = {key[:size] for key in shape.members for size in range(min(len(key), _COMPARED))}
    if not starts or not work.for_free_keys.take(len(starts)):
        return sequence(start, rest)

    def unlike(endings: Collection[str], allowed: Chars, depth: int) -> Node:
        """The rest of a key that has so far been the same as those with these endings."""
        if depth == _COMPARED:
            return rest
        by_first: dict[str, list[str]] = {}
        for ending in endings:
            if ending and ending[0] in allowed:
                by_first.setdefault(ending[0], []).append(ending[1:])
        ways = [sequence(allowed - chars(by_first), rest)]
        ways += [sequence(chars(char), unlike(later, alphabet, depth + 1)) for char, later in by_first.items()]
        if depth and "" not in endings:
            ways.append(EMPTY)
        return choice(*ways)

    return unlike(shape.members, start, 0)
