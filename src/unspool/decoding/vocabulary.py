"""A tokenizer's tokens, and the rules for turning them into text."""

import copy
import zlib
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from unspool.decoding.checkpoint import Checkpoint, FrozenMap
from unspool.decoding.decoder import Decoder, TokenTable
from unspool.decoding.ids import as_id
from unspool.decoding.rules import DecodingRules
from unspool.signatures import Ids


class Vocabulary:
    """A tokenizer's tokens and decoding rules. Get one from `load_vocabulary`.

    It is immutable: share it between threads, or pickle it for other processes.
    """

    def __init__(
        self,
        rules: DecodingRules,
        added_tokens: Mapping[str, int],
        end_ids: frozenset[int],
        checkpoint: Checkpoint,
        snapshot: bytes = b"",
    ) -> None:
        self._rules = rules
        self._table = TokenTable(rules)
        self._added_tokens = FrozenMap(added_tokens)
        self._end_ids = end_ids
        self._checkpoint = checkpoint
        self._snapshot = snapshot  # a tokenizer object's tokenizer.json, compressed

    def decode(self, ids: Ids, skip_special_tokens: bool = True) -> str:
        """The text of a whole sequence."""
        decoder = Decoder(self._table, bool(skip_special_tokens), frozenset())
        return decoder.feed(ids) + decoder.finish()

    def decoder(
        self, prompt: Ids = (), skip_special_tokens: bool = True, *, keep: frozenset[int] = frozenset()
    ) -> Decoder:
        """A decoder for the tokens that follow the ids of `prompt`. Special tokens in `keep` are never skipped."""
        decoder = Decoder(self._table, bool(skip_special_tokens), frozenset(keep))
        decoder.reset(prompt)
        return decoder

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes in mid-text, special or not. They may be part of a character. Empty past the vocabulary."""
        if type(token_id) is not int or token_id < 0:
            token_id = as_id(token_id)
        pieces = self._rules.pieces
        return pieces[token_id] if token_id < len(pieces) else b""

    @property
    def added_tokens(self) -> Mapping[str, int]:
        """The id of every added, user-defined or special token, by its spelling."""
        return self._added_tokens

    @property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` skips."""
        return self._rules.special_ids

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a generation, according to the model's files."""
        return self._end_ids

    @property
    def checkpoint(self) -> Checkpoint:
        """What the model's files say besides its tokens."""
        return self._checkpoint

    @cached_property
    def checksum(self) -> str:
        """A hex digest of all that decoding depends on, the same in every process and wherever the files lie."""
        import hashlib

        parts = [getattr(self._rules, field.name) for field in fields(self._rules)]
        parts += [sorted(self._added_tokens.items()), self._end_ids]
        digest = hashlib.sha256()
        for part in parts:
            if isinstance(part, frozenset):
                part = sorted(part)
            digest.update(ascii(part).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rules.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._rules, self._added_tokens, self._end_ids, self._checkpoint, self._snapshot)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens>"


def with_chat_templates(vocabulary: Vocabulary, sources: Mapping[str, str]) -> Vocabulary:
    """Copy a vocabulary with other chat templates. Its `response_template` described the old ones, and is dropped."""
    changed = copy.copy(vocabulary)
    checkpoint = replace(vocabulary.checkpoint, chat_templates=FrozenMap(sources), response_template=None)
    changed._checkpoint = checkpoint  # noqa: SLF001
    return changed


def live_tokenizer_json(vocabulary: Vocabulary) -> str | None:
    """The tokenizer.json of the tokenizer object that a vocabulary was loaded from, or None if it had none."""
    snapshot = vocabulary._snapshot  # noqa: SLF001
    if not snapshot:
        return None
    return zlib.decompress(snapshot).decode()
