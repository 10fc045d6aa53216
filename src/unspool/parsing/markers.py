"""A format's patterns, prepared for matching."""

import re
from typing import Final, final

from mypy_extensions import i64

from unspool.formats import patterns

_TAG: Final = r"(?:<[^<>]+>|\[/?[A-Z_]+\])"
_TAG_AND_TEXT: Final = re.compile(rf"({_TAG})([^<>]+)|([^<>]+)({_TAG})")
_STEM: Final = re.compile(r"(\{(?:name|id|key|type|_)\}|[^\W_]+)")
# What sets a closing tag apart from plain XML, in `ns[</tag>`, `</ns:tag>` and `</tag:{_}>`.
_NAMESPACE: Final = re.compile(r"^[^/\s]*\w[^/\s]*(?=</)|(?<=</)[^<>]*[:|｜] ?(?=\w+>)|:\{_\}(?=>)")


@final
class Word:
    """Fixed text in a marker. `tokens` are the offsets in it at which a marker token of the vocabulary must start."""

    def __init__(self, text: str, tokens: list[int] | None = None) -> None:
        self.text: Final = text
        self.first: Final[i64] = ord(text[0])
        self.tokens: Final = tokens or []
        self.is_tag = len(text) > 2 and text[0] in "<[]" and text[-1] in ">]"


@final
class MarkerPart:
    """One part of a marker: a word, or else a hole, which runs at most to the word `until`."""

    def __init__(self, word: Word | None, hole: str = "") -> None:
        self.word = word
        self.hole = hole
        self.until: Word | None = None
        self.takes_any_text = False


@final
class Marker:
    """A pattern, split into its words and holes. `tokens` are the spellings of the vocabulary's marker tokens."""

    def __init__(self, pattern: str, tokens: tuple[str, ...] = ()) -> None:
        self.pattern = pattern
        self.parts = _split(pattern, tokens)
        self.empty = not self.parts
        # Its first and last parts, if they are words.
        self.lead: Word | None = None
        self.last: Word | None = None
        if self.parts:
            self.lead = self.parts[0].word
            self.last = self.parts[-1].word
        # `>>>all\n` must not match the start of `>>>allocate`.
        self.ends_word = pattern[-1:].isspace() and pattern.rstrip()[-1:].isalnum()

        # For near misses: the runs of letters and the holes; the punctuation before, between and after them; and
        # a closer as plain XML would spell it.
        stems_and_gaps = _STEM.split(pattern)
        self.stems: list[str] = stems_and_gaps[1::2]
        self.gaps = ["".join(gap.split()) for gap in stems_and_gaps[::2]]
        self.unprefixed: Marker | None = None
        plain = _NAMESPACE.sub("", pattern)
        if plain != pattern and plain.startswith("</"):
            self.unprefixed = Marker(plain, tokens)

    def words(self) -> list[Word]:
        return [part.word for part in self.parts if part.word is not None]

    def find_all(self, text: str, start: int, end: int) -> list[re.Match[str]]:
        """Find where the marker is spelled in text that has been read."""
        if self.lead is None or text.find(self.lead.text, start, end) < 0:
            return []
        expressions = [r"\w+" if part.word is None else re.escape(part.word.text) for part in self.parts]
        return list(re.compile(r"\s*".join(expressions)).finditer(text, start, end))


@final
class MarkerStarts:
    """The words at which a stretch of plain text has to stop. With `any_text`, it stops at all but whitespace."""

    def __init__(self, words: list[Word | None], any_text: bool = False) -> None:
        self.words: Final = list({word.text: word for word in words if word is not None}.values())
        self.any_text = any_text
        firsts = {ord("\n"), *[word.first & 0xFF for word in self.words]}
        # Indexed by a character's low byte, so that nearly every character is passed with one look-up.
        self.first_bytes: Final = bytes([any_text or low in firsts for low in range(256)])


def token_starts(pattern: str, tokens: tuple[str, ...]) -> dict[int, str]:
    """Find the `tokens` in a pattern, by offset, as a tokenizer would: leftmost first, then longest."""
    blanked = patterns.HOLE.sub(lambda hole: "\0" * len(hole[0]), pattern)
    present = sorted([token for token in tokens if token in blanked], key=len, reverse=True)
    if not present:
        return {}
    return {found.start(): found[0] for found in re.finditer("|".join(map(re.escape, present)), blanked)}


def _split(pattern: str, tokens: tuple[str, ...]) -> list[MarkerPart]:
    """Split a pattern into its parts, and tell each hole where it ends."""
    starts = token_starts(pattern, tokens)
    parts: list[MarkerPart] = []
    for offset, piece in patterns.pieces(pattern):
        if patterns.HOLE.fullmatch(piece):
            parts.append(MarkerPart(None, hole=piece[1:-1]))
            continue
        for text in _split_off_tag(piece):
            starts_in_word = [start - offset for start in starts if 0 <= start - offset < len(text)]
            parts.append(MarkerPart(Word(text, starts_in_word)))
            offset += len(text)
    for index in range(len(parts) - 1):
        part, until = parts[index], parts[index + 1].word
        if part.hole and until is not None:
            part.until = until
            # Text that is delimited on both sides can be anything; a bare name has to look like one.
            is_quoted_name = part.hole == "name" and until.text[0] in "\"'"
            part.takes_any_text = index > 0 and (part.hole == "key" or is_quoted_name)
    return parts


def _split_off_tag(word: str) -> list[str]:
    """Split `<|call>call:` into a tag and a word, since whitespace may part them and the tag may be doubled."""
    found = _TAG_AND_TEXT.fullmatch(word)
    if found is None:
        return [word]
    return [group for group in found.groups() if group]
