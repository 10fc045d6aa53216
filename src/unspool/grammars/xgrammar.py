"""Printing a grammar as xgrammar's EBNF, which is GBNF arranged for the way that xgrammar makes a mask.

When it compiles a grammar, xgrammar tries the vocabulary at each position of each rule. A token that runs past the end
of the rule is left undecided, and is tried again at every step that comes to that position. So a mask is quick if few
tokens can leave the rule. Each rule here goes on to what follows it, or else has a look-ahead that says what can.
"""

from dataclasses import dataclass

from unspool.grammars.gbnf import Gbnf, class_ranges, literal
from unspool.grammars.markers import SPACE, WORD, WORD_CHARACTERS, shortest
from unspool.grammars.nodes import (
    ASCII,
    EMPTY,
    Character,
    Chars,
    Node,
    Padding,
    Repeat,
    Rule,
    Text,
    Token,
    Without,
    chars,
    choice,
    one_less,
    repeat,
    rule,
    sequence,
)
from unspool.grammars.texts import SHORT_COUNT, TextRules, Unit, plain_of, word_matcher

_AFTER_STRING = SPACE | chars(",:]})")


@dataclass(eq=False, slots=True)
class _Followed(Rule):
    """A rule with a look-ahead. Only its last character may allow more than can really follow."""

    follow: Node


@dataclass(eq=False, slots=True)
class _Dispatch(_Followed):
    """xgrammar's own free text, which lacks the `excluded` words."""

    excluded: tuple[str, ...]


class _TextRules(TextRules):
    """Texts as chains of rules, each of which takes one character and then goes on to the next."""

    def __init__(self, words: tuple[str, ...], specials: tuple[str, ...], alphabet: Unit, end: Node) -> None:
        super().__init__(words, specials, alphabet, end)
        self._chains: dict[tuple[Unit, int, int | None, Node], Node] = {}

    def _rule(self, body: Node = EMPTY) -> Rule:
        if self._end is not EMPTY or not self._words:
            return Rule("text", body)
        # Raw text is followed by a marker, which is one of its words, or by padding.
        return _Followed("text", body, SPACE | chars(self._firsts + "\t\r"))

    def _run(self, unit: Unit, least: int, most: int | None, onward: Node) -> Node:
        if max(least, most or 0) <= SHORT_COUNT:
            return self._chain(unit, least, most, onward)
        safe = self._safe(unit)
        is_countable = isinstance(onward, Text) and onward.text[0] not in safe and not ~safe - ASCII
        if not is_countable:
            return self._chain(unit, min(least, 1), None, onward)
        # xgrammar counts a run of one negated class quickly, if a character that is not in it follows at once.
        whole = sequence(repeat(safe, least, most), onward)
        before = repeat(safe, 0, one_less(most))
        escaped = sequence(before, self._escaped(unit, self._chain(unit, 0, None, onward)))
        near_words = [sequence(before, way) for way in self._near_words(unit)]
        return self._shared(choice(whole, escaped, *near_words))

    def _chain(self, unit: Unit, least: int, most: int | None, onward: Node) -> Node:
        """A rule for each position of a run. Runs of different lengths share those at their end."""
        if most == 0:
            return onward
        key = (unit, least, most, onward)
        if key not in self._chains:
            self._chains[key] = position = self._rule()
            ways = self._ways(unit, self._chain(unit, max(least - 1, 0), one_less(most), onward))
            position.body = ways if least else choice(onward, ways)
        return self._chains[key]

    def _any_text(self, begun: str) -> Node:
        if not self._states:
            self._states[""] = self._dispatched()
        if begun and begun not in self._states:
            self._add_states(word_matcher(shortest(self._words)))
        return super()._any_text(begun)

    def _dispatched(self) -> Node:
        """Runs of xgrammar's free text, with escapes between them."""
        plain = plain_of(self._alphabet)
        barred = [chr(code) for code in range(128) if chr(code) not in plain]
        excluded = shortest([*barred, *self._all_words, *_overlaps(self._all_words)])
        run = _Dispatch("text", EMPTY, follow=EMPTY, excluded=excluded)
        if not isinstance(self._alphabet, Character):
            return rule("text", sequence(run, self._end))
        text = Rule("text", EMPTY)
        escaped = self._escaped(self._alphabet, text)
        text.body = sequence(run, rule("text", choice(self._end, escaped)))
        run.follow = rule("follow", choice(sequence(self._end, _AFTER_STRING | chars(self._firsts)), escaped))
        return text


class XgrammarEbnf(Gbnf):
    """Prints one grammar."""

    def __init__(self, specials: tuple[str, ...]) -> None:
        super().__init__(specials)
        self._padded: dict[tuple[Node, ...], Node] = {}

    def _show(self, node: Node) -> str:
        if isinstance(node, Token):
            return f"Token({node.id})"
        if node is WORD:  # to count its letters would take a second to compile
            return self._show(repeat(WORD_CHARACTERS, 1))
        if isinstance(node, Chars) and node.ranges[-1][1] > 127:
            others = ~node
            if others and not others - ASCII:  # a class that names only ASCII is some fifty times as quick
                return f"[^{class_ranges(others)}]"
        return super()._show(node)

    def _body(self, node: Rule) -> str:
        if isinstance(node, _Dispatch):
            excluded = "".join(f"{literal(word)}, " for word in node.excluded)
            body = f"TagDispatch(loop_after_dispatch=false, excludes=({excluded}))"
        else:
            body = super()._body(node)
        if isinstance(node, _Followed) and node.follow is not EMPTY:
            return f"{body} (= {self._show(node.follow)})"
        return body

    def _sequence(self, items: tuple[Node, ...]) -> str:
        """Print padding in one rule with what follows it, since half of all tokens start with a space."""
        for index, item in enumerate(items[:-1]):
            if isinstance(item, Padding):
                return super()._sequence((*items[:index], self._after_padding(items[index:])))
        return super()._sequence(items)

    def _after_padding(self, items: tuple[Node, ...]) -> Node:
        if items not in self._padded:
            padding, *rest = items
            assert isinstance(padding, Padding) and isinstance(padding.body, Repeat) and padding.body.most
            onward = rule("padded", sequence(*rest))
            ways = [sequence(*[padding.body.item] * count, onward) for count in range(padding.body.most + 1)]
            self._padded[items] = rule("padded", choice(*ways))
        return self._padded[items]

    def _new_text_rules(self, node: Without, end: Node) -> TextRules:
        return _TextRules(node.words, self._specials, node.alphabet, end)

    def _counted(self, text: str) -> str:
        return text


def _overlaps(words: tuple[str, ...]) -> list[str]:
    """More words to exclude, since xgrammar misses one that starts inside what began as another."""
    signs = {word[0] for word in words if not word[0].isalnum()}
    begun = {word[:at]: word[at] for word in words for at in range(1, len(word) - 1) if word[at] in signs}
    return [start + word for start, sign in begun.items() for word in words if word[0] == sign]
