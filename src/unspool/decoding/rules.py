"""Everything that decoding depends on, as plain data. Every kind of tokenizer is loaded into this one form."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Replace(NamedTuple):
    """Replaces every `old` with `new`."""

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
        if not stop:
            return texts
        return [text[:-stop] + text[-stop:].rstrip(character) for text in texts]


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


# An edit to single tokens is applied as the vocabulary loads; one to joined tokens by its filter in `filters`.
StreamEdit = Replace | Strip | Separate
Edit = StreamEdit | Substitute


def _closed_up(*texts: str) -> tuple[Replace, ...]:
    """Make the edits that take the spaces from around each of these texts."""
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


@dataclass(frozen=True, slots=True, repr=False)
class DecodingRules:
    """How a tokenizer's ids become text.

    A text is the bytes of its tokens, joined, read as UTF-8 and then edited. The other fields are exceptions to that.
    """

    # The bytes of each token in mid-text, by id.
    pieces: list[bytes]
    special_ids: frozenset[int] = frozenset()
    # Edits to the whole text.
    edits: tuple[StreamEdit, ...] = ()

    # The bytes of each token as a text's first, last and only one, for tokenizers where that differs.
    first_pieces: list[bytes] | None = None
    last_pieces: list[bytes] | None = None
    only_pieces: list[bytes] | None = None
    # Tokens count as the first for as long as they leave the text empty.
    first_until_text: bool = False

    # Ids that have no token. They are passed over as skipped special tokens are.
    unused_ids: frozenset[int] = frozenset()
    # Tokens that no character may straddle, although they add no bytes or are skipped.
    barrier_ids: frozenset[int] = frozenset()
    # A character that breaks off becomes a U+FFFD for each byte, not one in all.
    replace_each_byte: bool = False

    # For CTC: a token in the same group as the one before is passed over, and then so are the blanks.
    repeat_groups: list[int] | None = None
    blank_ids: frozenset[int] = frozenset()

    # Edits to each run of byte tokens, for tokenizers that treat a run as one token, and to a run that starts the text.
    byte_ids: frozenset[int] = frozenset()
    run_edits: tuple[StreamEdit, ...] = ()
    first_run_edits: tuple[StreamEdit, ...] = ()
