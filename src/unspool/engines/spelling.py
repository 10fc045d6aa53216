"""Between ids and the text that stands for them, for an engine that does its own tokenizing."""

import re
from collections.abc import Iterator
from itertools import groupby

from unspool.model import Model, renderer_of
from unspool.prompts.encoders.spellings import any_of

# Inside a token's spelling, it keeps the engine from reading that token.
ZERO_WIDTH_SPACE = "\u200b"
# Some vocabularies have added tokens for runs of these. They are text like any other.
_SPACING = " \t\r\n▁"


class Speller:
    """Spells one model's prompts, and finds its tokens in what comes back."""

    def __init__(self, model: Model) -> None:
        self._vocabulary = vocabulary = model.vocabulary
        self._encode = renderer_of(model).ids
        added = {text: id for text, id in vocabulary.added_tokens.items() if len(text.strip(_SPACING)) > 1}
        self._added = added
        self._spellings = {id: text for text, id in added.items()}
        self._start_of_spelling = re.compile(any_of(list(added)) if added else "(?!)")
        longest_first = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        self._whole_spelling = re.compile(f"({longest_first or '(?!)'})")
        self._ids = {vocabulary.token_bytes(id): id for id in reversed(range(len(vocabulary)))}
        # A SentencePiece tokenizer puts a space before a text, and some do after each added token.
        self._adds_space_at_start = self._adds_space_after("")
        self._adds_space_after_token = self._adds_space_after(next(iter(added), ""))

    def prompt(self, ids: list[int]) -> str:
        """The text from which the model's tokenizer makes these ids again.

        Where ordinary tokens spell an added one, as in a user's text, no text does that. The spelling is then broken.
        """
        parts: list[str] = []
        for is_added, run in groupby(ids, self._spellings.__contains__):
            if is_added:
                parts += map(self._spellings.__getitem__, run)
                continue
            text = b"".join(map(self._vocabulary.token_bytes, run)).decode(errors="replace")
            if self._adds_space_after_token if parts else self._adds_space_at_start:
                text = text.removeprefix(" ")
            parts.append(self._broken(text))
        return "".join(parts)

    def split(self, text: str) -> Iterator[int | str]:
        """The id of each added token in a piece of output, and the texts between them."""
        if not self._start_of_spelling.search(text):
            yield text
            return
        for part in self._whole_spelling.split(text):
            if part:
                yield self._added.get(part, part)

    def token(self, text: str) -> int | None:
        """The token that has just this text, if there is one."""
        return self._ids.get(text.encode())

    def count(self, text: str) -> int:
        """How many tokens a piece of output is likely to have been."""
        return 1 if text.encode() in self._ids else len(self._encode(text))

    def _broken(self, text: str) -> str:
        count = 1
        while count:  # one spelling may lie inside another
            text, count = self._start_of_spelling.subn(_with_break, text)
        return text

    def _adds_space_after(self, text: str) -> bool:
        return b"".join(map(self._vocabulary.token_bytes, self._encode(text + "a"))).endswith(b" a")


def _with_break(found: re.Match[str]) -> str:
    return found[0][0] + ZERO_WIDTH_SPACE + found[0][1:]
