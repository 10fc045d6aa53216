"""Text without certain words, for notations that cannot subtract one language from another.

Unconstrained text is exact: it gets a rule for each state of a matcher for the words. Under a pattern or a count that
would multiply the rules. There the constraint holds up to the first character that starts a word, and any text without
the words may follow. This admits more than the schema does and never less, and `is_exact` says when.
"""

from collections.abc import Iterable

from unspool.grammars.markers import clipped, shortest
from unspool.grammars.nodes import (
    ANY_TEXT,
    EMPTY,
    NEVER,
    Character,
    Chars,
    Choice,
    Node,
    Repeat,
    Rule,
    Sequence,
    chars,
    choice,
    one_less,
    repeat,
    rule,
    sequence,
    walk,
)

# xgrammar tries its whole vocabulary at each position of a wide class, so it counts only this far.
SHORT_COUNT = 16
_WIDE = 1000  # characters in a class

Unit = Chars | Character
# For each start of a word, where some next characters lead. None is a whole word, and all others lead to "".
Moves = dict[str, dict[str, str | None]]


def is_exact(text: Node, words: tuple[str, ...]) -> bool:
    """Whether every engine is held to this tree of characters, and to no more, where it cannot hold the words."""
    firsts = _firsts(words)
    if text is ANY_TEXT:
        return True
    for node in walk(text):
        if isinstance(node, Chars) and _word_starts(node, firsts):
            return False
        if isinstance(node, Repeat) and _has_wide_class(node, firsts):
            longest = SHORT_COUNT if isinstance(node.item, Chars) else 1
            if max(node.least, node.most or 0) > longest:
                return False
    return True


def plain_of(unit: Unit) -> Chars:
    """The characters that stand for themselves."""
    return unit.plain if isinstance(unit, Character) else unit


def _firsts(words: Iterable[str]) -> str:
    return "".join(sorted({word[0] for word in words}))


def _word_starts(allowed: Chars, firsts: str) -> list[str]:
    """The characters of a class that could start a word. A pattern that asks for that very character just gets it."""
    return [first for first in firsts if first in allowed and allowed.count() > 1]


def _has_wide_class(node: Node, firsts: str) -> bool:
    classes = (plain_of(each) for each in walk(node) if isinstance(each, Chars | Character))
    return any(each.count() > _WIDE or _word_starts(each, firsts) for each in classes)


class TextRules:
    """Writes the rules for texts that have one `alphabet`, lack the same `words`, and are followed by the same `end`.

    Each method takes the node that comes `onward` from its own. Unconstrained text also lacks the `specials`.
    """

    def __init__(self, words: tuple[str, ...], specials: tuple[str, ...], alphabet: Unit, end: Node) -> None:
        self._words = words
        self._all_words = shortest([*words, *clipped(specials, words)])
        self._firsts = _firsts(words)
        self._alphabet = alphabet
        self._end = end
        self._states: dict[str, Node] = {}
        self._escapes: dict[tuple[Node, Node], Node] = {}

    def write(self, text: Node) -> Node:
        """The text, and then the end."""
        return self._then(text, self._end)

    def _then(self, node: Node, onward: Node) -> Node:
        if not _has_wide_class(node, self._firsts):
            return sequence(node, onward)
        match node:
            case Sequence():
                for item in reversed(node.items):
                    onward = self._then(item, onward)
                return onward
            case Choice():
                onward = self._shared(onward)
                return self._shared(choice(*(self._then(item, onward) for item in node.items)))
            case Repeat(item, least, None) if item == self._alphabet and least <= 1 and onward is self._end:
                rest = self._any_text("")
                return self._step(self._alphabet, rest) if least else rest
            case Repeat(Chars() | Character() as unit):
                return self._run(unit, node.least, node.most, self._shared(onward))
            case Repeat():
                return self._group(node, self._shared(onward))
        assert isinstance(node, Chars | Character)
        return self._step(node, self._shared(onward))

    def _shared(self, node: Node) -> Node:
        """The node in a form that can stand in several places."""
        if node is self._end or node is NEVER or isinstance(node, Rule):
            return node
        return self._rule(node)

    def _rule(self, body: Node = EMPTY) -> Rule:
        return Rule("text", body)

    def _group(self, node: Repeat, onward: Node) -> Node:
        """A repeat of more than one character. A count above one is dropped."""
        after_item = onward
        once = self._rule()
        if node.most != 1:
            after_item = self._rule(choice(onward, once))
        once.body = self._then(node.item, after_item)
        return once if node.least else self._rule(choice(onward, once))

    def _step(self, unit: Unit, onward: Node) -> Node:
        """One character."""
        return self._rule(self._ways(unit, onward))

    def _ways(self, unit: Unit, onward: Node) -> Node:
        return choice(sequence(self._safe(unit), onward), self._escaped(unit, onward), *self._near_words(unit))

    def _safe(self, unit: Unit) -> Chars:
        """The characters that stand for themselves and start no word."""
        return plain_of(unit) - chars(_word_starts(plain_of(unit), self._firsts))

    def _escaped(self, unit: Unit, onward: Node) -> Node:
        if not isinstance(unit, Character):
            return NEVER
        key = (unit.escape, onward)
        if key not in self._escapes:
            ways = unit.escape.items if isinstance(unit.escape, Choice) else (unit.escape,)
            self._escapes[key] = sequence("\\", self._shared(choice(*(sequence(way, onward) for way in ways))))
        return self._escapes[key]

    def _near_words(self, unit: Unit) -> list[Node]:
        """Each character that starts a word, and then any text in which it does not become one."""
        return [sequence(first, self._any_text(first)) for first in _word_starts(plain_of(unit), self._firsts)]

    def _run(self, unit: Unit, least: int, most: int | None, onward: Node) -> Node:
        """A counted run of single characters."""
        safe = rule("char", choice(self._safe(unit), self._escaped(unit, EMPTY)))
        whole = sequence(repeat(safe, least, most), onward)
        broken_off = sequence(repeat(safe, 0, one_less(most)), choice(*self._near_words(unit)))
        return self._shared(choice(whole, broken_off))

    def _any_text(self, begun: str) -> Node:
        """Unconstrained text and then the end, after text that has `begun` a word."""
        if not self._states:
            self._add_states(word_matcher(self._all_words))
        return self._states.get(begun, NEVER)

    def _add_states(self, moves: Moves) -> None:
        """Give each state of a matcher its rule, unless it has one."""
        new = {start: self._rule() for start in moves if start not in self._states}
        self._states |= new
        plain, anew = plain_of(self._alphabet), self._states[""]
        for start, state in new.items():
            ways = [self._end, sequence(plain - chars(moves[start]), anew), self._escaped(self._alphabet, anew)]
            ways += [sequence(char, self._states[to]) for char, to in moves[start].items() if to and char in plain]
            state.body = choice(*ways)


def word_matcher(words: tuple[str, ...]) -> Moves:
    """Aho and Corasick's automaton for words of which none starts with another."""
    children: Moves = {}
    for word in words:
        for size in range(len(word)):
            is_last = size + 1 == len(word)
            children.setdefault(word[:size], {})[word[size]] = None if is_last else word[: size + 1]
    moves: Moves = {}
    waiting = [("", "")]  # each state, and the longest other one that it ends in
    for start, shorter in waiting:
        inherited = moves[shorter] if start else {}
        moves[start] = dict(inherited)
        for char, target in children.get(start, {}).items():
            suffix = inherited.get(char, "")
            moves[start][char] = None if suffix is None else target
            if target is not None and suffix is not None:
                waiting.append((target, suffix))
    return moves
