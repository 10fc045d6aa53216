"""A format's markers as nodes, and the words that free text must not hold lest the parser see a marker in it."""

import re
from collections.abc import Iterable

from unspool.formats import patterns
from unspool.grammars.nodes import Lexeme, Node, Token, chars, optional, repeat, sequence
from unspool.parsing.markers import Marker, token_starts
from unspool.parsing.rules import ParseRules
from unspool.stream.roles import END, SKIPPED, TokenRoles

# Where an answer and a call both start as JSON, a lexer must cut the two alike.
_PIECE = re.compile(r'"\{name\}"|"\w+"|\{(?:name|id|index|key|type|_)\}|\s+|\w+|.', re.DOTALL)
_WORD = Lexeme(repeat(chars("_", "az", "AZ", "09"), 1, 32))
_TELLING_START = re.compile(r"<[|｜].|\D{3,}\d")


class Speller:
    """Writes markers for one vocabulary. `specials` are starts of the spellings of tokens that no text may hold."""

    def __init__(self, roles: TokenRoles) -> None:
        self._ids = {spelling: token for token, spelling in roles.spellings.items()}
        added = roles.vocabulary.added_tokens
        specials = [spelling for spelling, token in added.items() if roles.role(token) in (SKIPPED, END)]
        # A vocabulary may have a thousand, such as `<|reserved_17|>`.
        starts = (start[0] if (start := _TELLING_START.match(each)) else each for each in specials if each.strip())
        self.specials = shortest(starts)

    def marker(self, pattern: str, **holes: Node | str) -> Node:
        """A marker that is a token counts only as that token. A line break can be left out, as the parser allows."""
        parts: list[Node | str] = []
        start = 0
        for offset, spelling in [*token_starts(pattern, tuple(self._ids)).items(), (len(pattern), "")]:
            for piece in _PIECE.finditer(pattern, start, offset):
                parts.append(_piece(piece, holes))
            parts += [Token(self._ids[spelling], spelling)] if spelling else []
            start = offset + len(spelling)
        return sequence(*parts)


def _piece(piece: re.Match[str], holes: dict[str, Node | str]) -> Node | str:
    text = piece[0]
    if text == '"{name}"':
        return f'"{holes["name"]}"'
    if len(text) > 1 and text[0] == "{":
        return holes.get(text[1:-1], _WORD)
    before, after = piece.string[: piece.start()][-1:], piece.string[piece.end() :][:1]
    parts_words = before.isalnum() or (before == "}" and (after.isalnum() or after == "{"))
    return optional(text) if "\n" in text and not parts_words else text


def shortest(words: Iterable[str]) -> tuple[str, ...]:
    """Without those that start with another."""
    kept: list[str] = []
    for word in sorted(set(words) - {""}):
        if not kept or not word.startswith(kept[-1]):
            kept.append(word)
    return tuple(kept)


def stem(pattern: str) -> str:
    """How a marker starts, up to where a near miss of it may differ."""
    lead = patterns.lead(pattern)
    return found[0] if (found := re.match(r"</?\w[^<>]*\w(?=\W*$)", lead)) else lead


def marker_words(rules: ParseRules, names: Iterable[str]) -> tuple[str, ...]:
    """Whatever the parser acts on or notes in reasoning and content, except calls that have no marker."""
    markers = [*rules.misplaced, *rules.content_open, *rules.noise, *rules.ends]
    if header := rules.header:
        markers += [header.start, header.body, header.channel]
    for section in rules.sections:
        markers += [section.open, *(call.head for call in section.calls if call.marked)] if section.marked else []
    words = [word for marker in markers for word in _telling(marker, names)]
    return shortest([*words, *(rules.leftovers.words if rules.leftovers else ())])


def _telling(marker: Marker, names: Iterable[str]) -> list[str]:
    """A marker that starts with an ordinary word is kept out only as a whole."""
    if marker.lead is None:
        return []
    text, *rest = patterns.HOLE.split(marker.pattern.strip())
    if marker.lead.is_tag or not (marker.lead.text[0].isalnum() or marker.lead.text.strip("[") != marker.lead.text):
        return [marker.lead.text]
    return [text + name for name in names] if rest[:1] == ["name"] and text[0].isalnum() else [text.rstrip()]
