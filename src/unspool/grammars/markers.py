"""A format's markers as nodes, and the words that free text must not hold lest the parser see a marker in it."""

import re
from collections.abc import Iterable
from itertools import product

from unspool.formats import patterns
from unspool.grammars.nodes import Lexeme, Node, Padding, Token, chars, optional, repeat, sequence
from unspool.parsing.markers import Marker, token_starts
from unspool.parsing.rules import ParseRules
from unspool.stream.roles import END, SKIPPED, TokenRoles

SPACE = chars(" \n")
WHITESPACE = chars(" \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000", "\t\r", "\x1c\x1f", "\u2000\u200a")
# Between markers, and after a comma or a colon. With any more, a model can fill its whole output with whitespace.
GAP = Padding("gap", repeat(SPACE, 0, 2))
BLANK = Padding("blank", optional(" "))
# What the parser takes for a name or a keyword that is not quoted.
NAME = re.compile(r"[\w.:/@$#+?-]{1,256}")
NAME_CHARACTERS = chars("_.:/@$#+?-", "az", "AZ", "09")
WORD_CHARACTERS = chars("_.-", "az", "AZ", "09")
WORD = Lexeme(repeat(WORD_CHARACTERS, 1, 64))

# Where an answer and a call both start as JSON, a lexer must cut the two alike.
_PIECE = re.compile(r'"\{name\}"|"\w+"|\{(?:name|id|index|key|type|_)\}|\s+|\w+|.', re.DOTALL)
# A vocabulary may have a thousand special tokens, such as `<|reserved_17|>`, which start in only a few ways.
_TELLING_START = re.compile(r"<[|｜].{1,4}|\D{3,}\d")


class Speller:
    """Writes markers for one vocabulary.

    `tokens` are the spellings of the markers' tokens, and `specials` the starts of those that no text may hold.
    """

    def __init__(self, roles: TokenRoles) -> None:
        self._ids = {spelling: token for token, spelling in roles.spellings.items()}
        self.tokens = tuple(self._ids)
        starts = []
        for spelling, token in roles.vocabulary.added_tokens.items():
            if roles.role(token) in (SKIPPED, END) and spelling.strip():
                start = _TELLING_START.match(spelling)
                starts.append(start[0] if start else spelling)
        self.specials = shortest(starts)
        self._pieces: dict[str, list[Node | str]] = {}

    def marker(self, pattern: str, **holes: Node | str) -> Node:
        """A marker with its holes filled. `quoted_name` fills a `"{name}"`, and any word a hole that is not given.

        A marker that is a token counts only as that token. Whitespace can be left out, unless it parts two words.
        """
        if pattern not in self._pieces:
            self._pieces[pattern] = self._cut(pattern)
        return sequence(*(holes.get(each, WORD) if isinstance(each, str) else each for each in self._pieces[pattern]))

    def _cut(self, pattern: str) -> list[Node | str]:
        """A pattern as nodes, and the names of its holes."""
        pieces: list[Node | str] = []
        start = 0
        for offset, spelling in token_starts(pattern, self.tokens).items():
            pieces += map(_piece, _PIECE.finditer(pattern, start, offset))
            pieces.append(Token(self._ids[spelling], spelling))
            start = offset + len(spelling)
        return [*pieces, *map(_piece, _PIECE.finditer(pattern, start))]


def _piece(piece: re.Match[str]) -> Node | str:
    text = piece[0]
    if text == '"{name}"':
        return "quoted_name"
    if len(text) > 1 and text[0] == "{":
        return text[1:-1]
    if not text.isspace():
        return sequence(text)
    before, after = piece.string[: piece.start()][-1:], piece.string[piece.end() :][:1]
    parts_words = before.isalnum() or (before == "}" and (after.isalnum() or after == "{"))
    return sequence(*text) if parts_words else optional(*text)


def shortest(words: Iterable[str]) -> tuple[str, ...]:
    """The words, without those that start with another."""
    kept: list[str] = []
    for word in sorted(set(words) - {""}):
        if not kept or not word.startswith(kept[-1]):
            kept.append(word)
    return tuple(kept)


def marker_words(rules: ParseRules, names: Iterable[str]) -> tuple[str, ...]:
    """Whatever the parser acts on or notes in reasoning and content, except calls that have no marker."""
    markers = [*rules.misplaced, *rules.content_open, *rules.noise, *rules.ends]
    if header := rules.header:
        markers += [header.start, header.body, header.channel]
    for section in rules.sections:
        if section.marked:
            markers += [section.open, *(call.head for call in section.calls if call.marked)]
    words = [word for marker in markers for word in _telling_words(marker, names)]
    if rules.leftovers:
        words += rules.leftovers.tags
    return shortest(clipped(words, words))


def clipped(words: Iterable[str], markers: Iterable[str]) -> list[str]:
    """The words, without a last sign that starts a marker: `<think` would make a tag with a `>>>` after it."""
    signs = {marker[0] for marker in markers if not marker[0].isalnum()}
    return [word[:-1] if len(word) > 3 and word[-1] in signs else word for word in words]


def _telling_words(marker: Marker, names: Iterable[str]) -> list[str]:
    """The words that give a marker away. One that starts with an ordinary word is told only as a whole."""
    if marker.lead is None:
        return []
    lead = marker.lead.text
    is_ordinary = lead[0].isalnum() or lead.strip("[") != lead
    if marker.lead.is_tag or not is_ordinary:
        return [lead]
    text, *rest = patterns.HOLE.split(marker.pattern.strip())
    if rest[:1] == ["name"] and text[0].isalnum():
        return [text + name for name in names]
    parts = re.split(r"(\s+)", text.rstrip(), maxsplit=4)
    with_or_without_breaks = [(part, "") if "\n" in part else (part,) for part in parts]
    return ["".join(each) for each in product(*with_or_without_breaks)]
