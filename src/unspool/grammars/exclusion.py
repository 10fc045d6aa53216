"""Text without certain words, for notations that cannot subtract one language from another.

Plain text is exact. Under a count or a pattern that would multiply the rules, so there the first two characters of
each word are kept out instead.
"""

from collections.abc import Iterable
from typing import NamedTuple

from unspool.grammars.markers import shortest
from unspool.grammars.nodes import (
    ANY,
    ANY_TEXT,
    EMPTY,
    NEVER,
    Chars,
    Choice,
    Node,
    Repeat,
    Rule,
    Sequence,
    Without,
    chars,
    choice,
    optional,
    repeat,
    rule,
    sequence,
)

_ASCII = chars("", "\0\x7f")
_MOST_BREAKS = 7


class Dispatch(Without):
    """xgrammar's own free text."""


class _Unit(NamedTuple):
    """One character of text, as it stands (`plain`) or `escaped`.

    The `safe` ones start no word. A pair is one that does, and a second which shows that it is no word after all.
    """

    plain: Chars
    escaped: Node
    safe: Chars
    pairs: Node


class Exclusion:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = shortest(words)
        self._seconds: dict[str, set[str]] = {}
        for word in self._words:
            self._seconds.setdefault(word[0], set()).add(word[1:2])
        self._units: dict[Node, _Unit] = {}
        self._texts: dict[_Unit, Node] = {}

    def apply(self, node: Node) -> Node:
        if not isinstance(node, Repeat) or not (unit := self._unit(node.item)):
            return self._guarded(node)
        if node.most is None and not ANY - _ASCII - unit.plain and "<" in unit.plain and " " in unit.plain:
            return self._any_text(unit, node.least)
        # With nothing after it, the last character starts no word.
        last = sequence(
            self._counted(unit, max(node.least - 1, 0), node.most and node.most - 1), unit.plain - unit.safe
        )
        return choice(self._counted(unit, node.least, node.most), last if node.most != 1 else unit.plain - unit.safe)

    def _guarded(self, node: Node) -> Node:
        if unit := self._unit(node):
            return choice(unit.safe, unit.escaped)
        if isinstance(node, Repeat):
            unit = self._unit(node.item)
            if unit and node.most != 1:
                return self._counted(unit, node.least, node.most)
            return repeat(self._guarded(node.item), node.least, node.most)
        if isinstance(node, Sequence | Choice):
            return (sequence if isinstance(node, Sequence) else choice)(*map(self._guarded, node.items))
        return node

    def _unit(self, node: Node) -> _Unit | None:
        if node not in self._units:
            match node:
                case Chars():
                    plain, escaped = node, choice()
                case Rule(_, Choice((Chars() as plain, *escapes))):
                    escaped = rule("escape", choice(*escapes))
                case _:
                    return None
            safe = (plain - chars(self._seconds)) or plain  # a pattern that asks for the very character gets it
            firsts = [first for first in self._seconds if first in plain - safe and "" not in self._seconds[first]]
            pairs = choice(*(sequence(first, choice(safe - chars(self._seconds[first]), escaped)) for first in firsts))
            self._units[node] = _Unit(plain, escaped, safe, rule("pair", pairs))
        return self._units[node]

    def _counted(self, unit: _Unit, least: int, most: int | None) -> Node:
        """A pair counts as one, so text that has any can be only half as long."""
        single, either = choice(unit.safe, unit.escaped), choice(unit.safe, unit.escaped, unit.pairs)
        if most is None or unit.pairs is NEVER:
            return repeat(either, least, most)
        return choice(repeat(single, least, most), repeat(either, least, most // 2))

    def _any_text(self, unit: _Unit, least: int) -> Node:
        if unit not in self._texts:
            self._texts[unit] = self._automaton(unit)
        if not least:
            return optional(self._texts[unit])
        return sequence(repeat(choice(unit.safe, unit.escaped, unit.pairs), least - 1, least - 1), self._texts[unit])

    def _automaton(self, unit: _Unit) -> Node:
        """Text that is not empty, with a rule for each state of a matcher for the words."""
        moves = _moves(self._words)
        states = {start: Rule("text", EMPTY) for start in moves}

        def step(start: str) -> Node:
            onward = [sequence(char, states[to]) for char, to in moves[start].items() if to and char in unit.plain]
            return choice(*onward, sequence(choice(unit.plain - chars(moves[start]), unit.escaped), states[""]))

        for start, state in states.items():
            state.body = choice(EMPTY, step(start))
        return rule("text", step(""))


class RunsExclusion(Exclusion):
    """For xgrammar, which is quick only over a run of one character class, and over its own free text.

    A repeat of anything else takes it half a second for each token, and each state of an automaton a tenth to compile.
    """

    def _counted(self, unit: _Unit, least: int, most: int | None) -> Node:
        """Runs, with an escape or a pair between them. Under a limit these share it equally."""
        plain, between = repeat(unit.safe, least, most), choice(unit.escaped, unit.pairs)
        if most is None:
            onward = repeat(sequence(between, repeat(unit.safe)))
            start = repeat(choice(unit.safe, between), least, least) if least == 1 else repeat(unit.safe, least, least)
            return sequence(start, repeat(unit.safe), onward)
        breaks = min(most // 8 + 1, _MOST_BREAKS)
        length = (most - 2 * breaks) // (breaks + 1)
        onward = repeat(sequence(between, repeat(unit.safe, 0, length)), 1, breaks)
        return choice(plain, sequence(repeat(unit.safe, max(least - 1, 0), length), onward))

    def _any_text(self, unit: _Unit, least: int) -> Node:
        if unit not in self._texts:
            barred = [chr(code) for code in range(128) if chr(code) not in unit.plain]
            run = Dispatch(ANY_TEXT, shortest([*barred, *self._words, *_overlaps(self._words)]))
            self._texts[unit] = rule("text", sequence(run, repeat(sequence(unit.escaped, run))))
        start = repeat(choice(unit.safe, unit.escaped, unit.pairs), least, least) if least == 1 else EMPTY
        return sequence(start if least < 2 else self._counted(unit, least, least), self._texts[unit])


def _overlaps(words: tuple[str, ...]) -> list[str]:
    """xgrammar misses a word that starts inside what began as another."""
    signs = {word[0] for word in words if not word[0].isalnum()}
    begun = {word[:at]: word[at] for word in words for at in range(1, len(word) - 1) if word[at] in signs}
    return [start + word for start, sign in begun.items() for word in words if word[0] == sign]


def _moves(words: tuple[str, ...]) -> dict[str, dict[str, str | None]]:
    """Aho and Corasick's automaton. A state is the start of a word, and None is a whole one."""
    children: dict[str, dict[str, str | None]] = {}
    for word in words:
        for size in range(len(word)):
            children.setdefault(word[:size], {})[word[size]] = word[: size + 1] if size + 1 < len(word) else None
    moves: dict[str, dict[str, str | None]] = {}
    waiting: list[tuple[str, dict[str, str | None]]] = [("", {})]
    for start, inherited in waiting:
        moves[start] = dict(inherited)
        for char, target in children.get(start, {}).items():
            suffix = inherited.get(char, "")
            moves[start][char] = None if suffix is None else target
            if target is not None and suffix is not None:
                waiting.append((target, moves[suffix]))
    return moves
