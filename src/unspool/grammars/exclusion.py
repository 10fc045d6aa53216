"""Text without certain words, for notations that cannot subtract one language from another."""

from collections.abc import Iterable

from unspool.grammars.markers import shortest
from unspool.grammars.nodes import (
    ANY,
    EMPTY,
    NEVER,
    Chars,
    Choice,
    Node,
    Repeat,
    Rule,
    Sequence,
    chars,
    choice,
    optional,
    repeat,
    rule,
    sequence,
)


class Exclusion:
    """Plain text gets an automaton, which is exact. With a count or a pattern that would multiply the rules, so there
    the first two characters of each word are kept out instead.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self._words = shortest(words)
        self._firsts = chars(word[0] for word in self._words)
        self._automata: dict[Node, Node] = {}
        self._units: dict[Node, tuple[Node, Node]] = {}

    def apply(self, node: Node) -> Node:
        if isinstance(node, Repeat) and node.most is None and self._is_any(node.item):
            # It has at least one character, which makes up for one of the count.
            start = repeat(self._unit(node.item)[1], max(node.least - 1, 0), max(node.least - 1, 0))
            return sequence(start, self._automaton(node.item)) if node.least else optional(self._automaton(node.item))
        return self._guarded(node)

    def _is_any(self, node: Node) -> bool:
        found = _split(node)
        return found is not None and (found[0] == ANY or (len((ANY - found[0]).ranges) == 3 and isinstance(node, Rule)))

    def _guarded(self, node: Node) -> Node:
        if _split(node):
            return self._unit(node)[0]
        if isinstance(node, Repeat) and _split(node.item):
            single, double = self._unit(node.item)
            if node.most is None or single is double:
                return repeat(double, node.least, node.most)
            return choice(repeat(single, node.least, node.most), repeat(double, node.least, node.most // 2))
        if isinstance(node, Repeat):
            return repeat(self._guarded(node.item), node.least, node.most)
        if isinstance(node, Sequence | Choice):
            return (sequence if isinstance(node, Sequence) else choice)(*map(self._guarded, node.items))
        return node

    def _unit(self, node: Node) -> tuple[Node, Node]:
        """One character that starts no word; and either that, or two of which the second shows that the first does not."""
        if node not in self._units:
            plain, escaped = _split(node) or (ANY, NEVER)
            safe = plain - self._firsts
            # A pattern that asks for the very character gets it.
            single = double = node if safe == plain or not safe else rule("char", choice(safe, escaped))
            if single is not node:
                seconds: dict[str, set[str]] = {}
                for word in self._words:
                    seconds.setdefault(word[0], set()).add(word[1:2])
                pairs = [
                    sequence(first, choice(safe - chars(following), escaped))
                    for first, following in seconds.items()
                    if first in plain and "" not in following
                ]
                double = rule("chars", choice(single, *pairs))
            self._units[node] = single, double
        return self._units[node]

    def _automaton(self, unit: Node) -> Node:
        """Text that is not empty. There is a rule for each start of a word, which is the longest that the text ends in."""
        if unit in self._automata:
            return self._automata[unit]
        plain, escaped = _split(unit) or (ANY, NEVER)
        words = set(self._words)
        starts = sorted({word[:size] for word in words for size in range(len(word))} | {""}, key=lambda s: (len(s), s))
        states = {start: Rule("text", EMPTY) for start in starts}
        children: dict[str, dict[str, str | None]] = {start: {} for start in starts}
        for start in [*starts[1:], *self._words]:
            children[start[:-1]][start[-1]] = None if start in words else start
        moves: dict[str, dict[str, str | None]] = {}  # None is a whole word
        fallback = {"": ""}
        for start in starts:
            if start not in fallback:  # it holds a word, and is never reached
                continue
            inherited = moves[fallback[start]] if start else {}
            moves[start] = dict(inherited)
            for char, target in children[start].items():
                suffix = inherited.get(char, "")
                moves[start][char] = None if suffix is None else target
                if target is not None and suffix is not None:
                    fallback[target] = suffix

        def step(start: str) -> Node:
            onward = (sequence(char, states[to]) for char, to in moves[start].items() if to and char in plain)
            return choice(*onward)

        others = {start: choice(plain - chars(moves[start]), escaped) for start in moves}
        for start in moves:
            states[start].body = choice(EMPTY, step(start), sequence(others[start], states[""]))
        # Nearly all text stays in the first state, and engines are quickest with a plain repeat.
        states[""].body = sequence(
            repeat(plain - chars(moves[""])), optional(choice(step(""), sequence(escaped, states[""])))
        )
        self._automata[unit] = rule("text", choice(step(""), sequence(others[""], states[""])))
        return self._automata[unit]


def _split(node: Node) -> tuple[Chars, Node] | None:
    """Of one character of text: what it can be as it stands, and its escapes."""
    if isinstance(node, Chars):
        return node, NEVER
    if isinstance(node, Rule) and isinstance(node.body, Choice) and isinstance(node.body.items[0], Chars):
        return node.body.items[0], choice(*node.body.items[1:])
    return None
