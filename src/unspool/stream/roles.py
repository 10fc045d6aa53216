"""What each token of a vocabulary means to a format. Worked out once per model."""

import re
from dataclasses import replace
from typing import Any, Final, final

from mypy_extensions import i64

from unspool.decoding import Vocabulary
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
        roles = bytearray(max([len(vocabulary), *[token + 1 for token in ends]]))
        for role, tokens in ((SKIPPED, set(vocabulary.special_ids)), (MARKER, set(self.spellings)), (END, ends)):
            for token in tokens:
                roles[token] = role
        self._roles: Final = bytes(roles)
        self.kept = frozenset(self.spellings)

        # Where an engine gives text, an end token arrives as its spelling.
        spelled_ends = [spelling for spelling in candidates if added[spelling] in ends]
        going_on = [spelling for spelling in in_markers if added[spelling] in vocabulary.end_ids]
        format = replace(format, end=tuple(dict.fromkeys([*format.end, *spelled_ends, *going_on])))
        self.format = format
        self.grammars: Any = None  # the cache of `unspool.grammars`, which lives as long as the model
        tokens_in_format = tuple(in_markers | in_ends | set(spelled_ends))
        self._with_calls = ParseRules(format, True, tokens_in_format)
        self._without_calls = ParseRules(format, False, tokens_in_format)

        starts = token_starts(format.channels.start, candidates) if format.channels else {}
        self.message_start = added[starts[0]] if 0 in starts else -1
        self.context_token = next((i for i in range(len(vocabulary)) if vocabulary.token_bytes(i).isalpha()), 0)

        # Then a marker that ends the turn is never in the text of ids.
        self.ends_are_tokens = all([added.get(end.strip()) in ends or end in going_on for end in format.end])
        self.pad_id = added.get(vocabulary.checkpoint.special_tokens.get("pad_token", ""), -1)
        self.padding = _any_of([each for each, token in added.items() if token in ends or token == self.pad_id])
        self._skipped: re.Pattern[str] | None = None

    def skipped_spellings(self) -> re.Pattern[str]:
        """Finds in text the special tokens that are no part of the format."""
        if self._skipped is None:
            added = self.vocabulary.added_tokens
            self._skipped = _any_of([each for each in added if each.strip() and self.role(added[each]) == SKIPPED])
        return self._skipped

    def special_tokens(self, texts: list[str]) -> dict[int, str] | None:
        """Those of the texts that spell a special token, by its id."""
        added, special = self.vocabulary.added_tokens, self.vocabulary.special_ids
        return {added[text]: text for text in texts if text in added and added[text] in special} or None

    def rules(self, calls: bool) -> ParseRules:
        return self._with_calls if calls else self._without_calls

    def role(self, token: int) -> i64:
        return self._roles[token] if token < len(self._roles) else UNKNOWN


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join([re.escape(each) for each in sorted(spellings, key=len, reverse=True)]) or "(?!)")


def _tokens_in(patterns: tuple[str, ...], candidates: tuple[str, ...]) -> set[str]:
    text = "\0".join(patterns)
    return set(token_starts(text, candidates).values())
