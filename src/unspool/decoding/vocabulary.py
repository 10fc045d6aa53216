"""A tokenizer's tokens, and the rules for turning them into text."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from unspool.decoding.checkpoint import Checkpoint, FrozenMap
from unspool.decoding.decoder import Decoder, Table
from unspool.decoding.ids import as_id
from unspool.decoding.rules import Rules
from unspool.signatures import Ids


class Vocabulary:
    """Get one from `load_vocabulary`. It is immutable: share it between threads, or pickle it for other processes."""

    def __init__(
        self,
        rules: Rules,
        added_tokens: Mapping[str, int],
        end_ids: frozenset[int],
        checkpoint: Checkpoint,
        snapshot: bytes = b"",
    ) -> None:
        self._rules = rules
        self._table = Table(rules)
        self._added_tokens = FrozenMap(added_tokens)
        self._end_ids = end_ids
        self._checkpoint = checkpoint
        self._snapshot = snapshot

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
        return self._checkpoint

    @property
    def snapshot(self) -> bytes:
        """For unspool's own encoder: a live tokenizer's tokenizer.json, compressed. Empty if there is none."""
        return self._snapshot

    def with_chat_templates(self, sources: Mapping[str, str]) -> "Vocabulary":
        """For `load_vocabulary`. A `response_template` describes the templates that are replaced, so it goes too."""
        checkpoint = replace(self._checkpoint, chat_templates=FrozenMap(sources), response_template=None)
        return Vocabulary(self._rules, self._added_tokens, self._end_ids, checkpoint, self._snapshot)

    @cached_property
    def checksum(self) -> str:
        """A hex digest of all that decoding depends on, the same in every process and wherever the files lie."""
        import hashlib

        digest = hashlib.sha256()
        for field in fields(self._rules):
            # Leaving out what is not set keeps a digest valid when a rule is added for some other tokenizer.
            if value := getattr(self._rules, field.name):
                digest.update(ascii((field.name, sorted(value) if isinstance(value, frozenset) else value)).encode())
        digest.update(ascii((sorted(self._added_tokens.items()), sorted(self._end_ids))).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rules.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._rules, self._added_tokens, self._end_ids, self._checkpoint, self._snapshot)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens>"
