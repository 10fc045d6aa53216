"""What each token of a vocabulary means to a format. Worked out once per model."""

import re
from dataclasses import replace
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.decoding.vocabulary import Vocabulary
from unspool.formats import Format
from unspool.parsing.markers import token_starts
from unspool.parsing.rules import ParseRules

ORDINARY: Final = 0
MARKER: Final = 1  # all or part of one of the format's markers
SKIPPED: Final = 2  # some other special token
END: Final = 3
UNKNOWN: Final = 4  # past the vocabulary


@final
class TokenRoles:
    """The role of each token, and the format's `ParseRules` for this vocabulary."""

    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        self.vocabulary = vocabulary
        added = vocabulary.added_tokens
        # Whitespace around markers is free, so a token for it is no part of one.
        candidates = tuple([spelling for spelling in added if len(spelling.strip()) > 1])
        in_markers = _tokens_in(format.markers, candidates)
        in_ends = _tokens_in(format.end, candidates)
        self.spellings = {added[spelling]: spelling for spelling in in_markers | in_ends}

        # An end token that is also a marker is one after which the format goes on.
        ends = set(vocabulary.end_ids) | {added[pattern.strip()] for pattern in format.end if pattern.strip() in added}
        ends -= {added[spelling] for spelling in in_markers}
        self.end_ids = tuple(sorted(ends))
        self._roles: Final = _role_table(vocabulary, set(self.spellings), ends)
        self.kept = frozenset(self.spellings)  # these are decoded even if they are special

        # Where an engine gives text, an end token arrives as its spelling.
        spelled_ends = [spelling for spelling in candidates if added[spelling] in ends]
        going_on = [spelling for spelling in in_markers if added[spelling] in vocabulary.end_ids]
        format = replace(format, end=tuple(dict.fromkeys([*format.end, *spelled_ends, *going_on])))
        self.format = format
        self.grammars: Any = None  # the cache of `unspool.grammars`, which lives as long as the model
        tokens_in_format = tuple(in_markers | in_ends | set(spelled_ends))
        self._with_calls = ParseRules(format, True, tokens_in_format)
        self._without_calls = ParseRules(format, False, tokens_in_format)

        self.message_start = -1  # the token that starts a message's header
        if format.channels is not None:
            starts = token_starts(format.channels.start, candidates)
            if 0 in starts:
                self.message_start = added[starts[0]]
        self.context_token = _first_word(vocabulary)  # it stands for a prompt whose ids are unknown

        # If so, a marker that ends the turn is never in the text of ids.
        self.ends_are_tokens = all([added.get(end.strip()) in ends or end in going_on for end in format.end])
        self.pad_id = added.get(vocabulary.checkpoint.special_tokens.get("pad_token", ""), -1)
        self.padding = _any_of([each for each, token in added.items() if token in ends or token == self.pad_id])
        self._skipped: re.Pattern[str] | None = None

    def skipped_spellings(self) -> re.Pattern[str]:
        """A search for the spellings of the special tokens that are no part of the format. It is made on first use."""
        if self._skipped is None:
            added = self.vocabulary.added_tokens
            self._skipped = _any_of([each for each in added if each.strip() and self.role(added[each]) == SKIPPED])
        return self._skipped

    def special_tokens(self, texts: list[str]) -> dict[int, str] | None:
        """Pick the texts that spell a special token, by its id. None if there are none."""
        added, special = self.vocabulary.added_tokens, self.vocabulary.special_ids
        return {added[text]: text for text in texts if text in added and added[text] in special} or None

    def rules(self, calls: bool) -> ParseRules:
        return self._with_calls if calls else self._without_calls

    def role(self, token: int) -> i64:
        if token < len(self._roles):
            return self._roles[token]
        return UNKNOWN


def _role_table(vocabulary: Vocabulary, markers: set[int], ends: set[int]) -> bytes:
    """Make the table of each id's role. An end id may lie past the vocabulary."""
    roles = bytearray(max([len(vocabulary), *[token + 1 for token in ends]]))
    for token in vocabulary.special_ids:
        roles[token] = SKIPPED
    for token in markers:
        roles[token] = MARKER
    for token in ends:
        roles[token] = END
    return bytes(roles)


def _first_word(vocabulary: Vocabulary) -> int:
    for token in range(len(vocabulary)):
        if vocabulary.token_bytes(token).isalpha():
            return token
    return 0


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    """Compile a search for the spellings, longest first."""
    return re.compile("|".join([re.escape(each) for each in sorted(spellings, key=len, reverse=True)]) or "(?!)")


def _tokens_in(patterns: tuple[str, ...], candidates: tuple[str, ...]) -> set[str]:
    """Find the candidates that a tokenizer would cut out of these patterns."""
    text = "\0".join(patterns)
    return set(token_starts(text, candidates).values())
