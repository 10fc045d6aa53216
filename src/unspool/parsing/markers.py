"""A format's patterns, prepared for matching."""

import re
from typing import Final, final

from mypy_extensions import i64

from unspool.formats import patterns

_TAG: Final = r"(?:<[^<>]+>|\[/?[A-Z_]+\])"
_STEM: Final = re.compile(r"(\{(?:name|id|key|type|_)\}|[^\W_]+)")
_TAG_AND_TEXT: Final = re.compile(rf"({_TAG})([^<>]+)|([^<>]+)({_TAG})")


@final
class Word:
    """Fixed text. `tokens` are the offsets in it at which one of the vocabulary's marker tokens must start."""

    def __init__(self, text: str, tokens: list[int] | None = None) -> None:
        self.text: Final = text
        self.first: Final[i64] = ord(text[0])
        self.tokens: Final = tokens or []
        self.is_tag = len(text) > 2 and text[0] in "<[]" and text[-1] in ">]"


@final
class Step:
    """One part of a marker: a word, or else a hole, which runs at most to the word `until`."""

    def __init__(self, word: Word | None, hole: str = "") -> None:
        self.word = word
        self.hole = hole
        self.until: Word | None = None
        self.takes_any_text = False


@final
class Marker:
    """A pattern as steps. `tokens` are the spellings of the vocabulary's tokens that are parts of markers."""

    def __init__(self, pattern: str, tokens: tuple[str, ...] = ()) -> None:
        self.pattern = pattern
        starts = token_starts(pattern, tokens)
        self.steps: list[Step] = []
        for offset, piece in patterns.pieces(pattern):
            if patterns.HOLE.fullmatch(piece):
                self.steps.append(Step(None, piece[1:-1]))
                continue
            for text in _split_off_tag(piece):
                self.steps.append(Step(Word(text, [at - offset for at in starts if 0 <= at - offset < len(text)])))
                offset += len(text)
        for index in range(len(self.steps) - 1):
            step, until = self.steps[index], self.steps[index + 1].word
            if step.hole and until is not None:
                step.until = until
                # Text that is delimited on both sides can be anything; a bare name has to look like one.
                quoted_name = step.hole == "name" and until.text[0] in "\"'"
                step.takes_any_text = index > 0 and (step.hole == "key" or quoted_name)
        self.empty = not self.steps
        self.lead = self.steps[0].word if self.steps else None
        self.last = self.steps[-1].word if self.steps else None
        # For near misses: its words and holes, and the punctuation before, between and after them.
        parts = _STEM.split(pattern)
        self.stems: list[str] = parts[1::2]
        self.gaps = ["".join(gap.split()) for gap in parts[::2]]
        # `>>>all\n` must not match the start of `>>>allocate`.
        self.ends_word = pattern[-1:].isspace() and pattern.rstrip()[-1:].isalnum()

    def words(self) -> list[Word]:
        return [step.word for step in self.steps if step.word is not None]

    def find_all(self, text: str, start: int, end: int) -> list[re.Match[str]]:
        """Where the marker is spelled in text that has been read."""
        if self.lead is None or text.find(self.lead.text, start, end) < 0:
            return []
        parts = [r"\w+" if step.word is None else re.escape(step.word.text) for step in self.steps]
        return list(re.compile(r"\s*".join(parts)).finditer(text, start, end))


@final
class MarkerStarts:
    """The words at which a stretch of plain text has to stop; with `any_text`, it stops at all but whitespace."""

    def __init__(self, words: list[Word | None], any_text: bool = False) -> None:
        self.words: Final = list({word.text: word for word in words if word is not None}.values())
        self.any_text = any_text
        firsts = {ord("\n"), *[word.first & 0xFF for word in self.words]}
        # Indexed by a character's low byte, so that nearly every character is passed with one look-up.
        self.first_bytes: Final = bytes([any_text or low in firsts for low in range(256)])


def token_starts(pattern: str, tokens: tuple[str, ...]) -> dict[int, str]:
    """Where a tokenizer would cut `tokens` out of the pattern: leftmost first, then longest."""
    blanked = patterns.HOLE.sub(lambda hole: "\0" * len(hole[0]), pattern)
    present = sorted([token for token in tokens if token in blanked], key=len, reverse=True)
    if not present:
        return {}
    return {found.start(): found[0] for found in re.finditer("|".join(map(re.escape, present)), blanked)}


def _split_off_tag(word: str) -> list[str]:
    """`<|call>call:` is a tag and a word: whitespace may part them, and the tag may be doubled."""
    parts = _TAG_AND_TEXT.fullmatch(word)
    return [word] if parts is None else [part for part in parts.groups() if part]
