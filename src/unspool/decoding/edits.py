"""What tokenizers do to text as they decode it, as data.

An edit to single tokens is applied once, when the vocabulary loads. An edit to joined tokens has to be made while
they stream, by the filter of the same name in `filters`.
"""

import re
from typing import NamedTuple


class Replace(NamedTuple):
    old: str
    new: str

    def apply(self, texts: list[str]) -> list[str]:
        old, new = self
        return [text.replace(old, new) for text in texts]


class Strip(NamedTuple):
    """Removes up to `start` of `character` from the start, and up to `stop` from the end."""

    character: str
    start: int
    stop: int

    def apply(self, texts: list[str]) -> list[str]:
        character, start, stop = self
        texts = [text[:start].lstrip(character) + text[start:] for text in texts]
        return [text[:-stop] + text[-stop:].rstrip(character) for text in texts] if stop else texts


class Separate(NamedTuple):
    """Puts a space in front, unless `prefix` is there to say that the word goes on; then that is removed."""

    prefix: str

    def apply(self, texts: list[str]) -> list[str]:
        prefix = self.prefix
        return [text[len(prefix) :] if text.startswith(prefix) else " " + text for text in texts]


class Substitute(NamedTuple):
    """Replaces the matches of a regular expression. It has no filter: there is no knowing how much to hold."""

    pattern: re.Pattern[str]
    new: str

    def apply(self, texts: list[str]) -> list[str]:
        template = self.new.replace("\\", "\\\\")
        return [self.pattern.sub(template, text) for text in texts]


StreamEdit = Replace | Strip | Separate
Edit = StreamEdit | Substitute


def _closed_up(*texts: str) -> tuple[Replace, ...]:
    return tuple(Replace(text, text.strip()) for text in texts)


_PUNCTUATION = _closed_up(" .", " ?", " !", " ,", " ' ")

# The clean-up of the WordPiece and CTC decoders, and transformers' `clean_up_tokenization_spaces`. Order matters.
WORD_CLEAN_UP = (
    *_PUNCTUATION,
    *_closed_up(" n't", " 'm"),
    Replace(" do not", " don't"),
    *_closed_up(" 's", " 've", " 're"),
)
TEXT_CLEAN_UP = (*_PUNCTUATION, *_closed_up(" n't", " 'm", " 's", " 've", " 're"))
