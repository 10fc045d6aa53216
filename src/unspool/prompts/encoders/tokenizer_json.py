"""Encoding with a tokenizer.json.

`tokenizers` looks for its added tokens in the raw text, where the guard hides them, and only then normalizes. So a
first step of normalizing takes the guard out again.
"""

from collections.abc import Collection

import msgspec
from tokenizers import AddedToken, Encoding, Tokenizer, models, normalizers

from unspool.decoding.loaders.reading import Unreadable
from unspool.decoding.packed import pack, unpack
from unspool.decoding.vocabulary import Vocabulary
from unspool.interrupts import before_long_call
from unspool.prompts.encoders.shortcut import Shortcut, shortcut_for
from unspool.prompts.encoders.spellings import GUARD, LONG_TEXT

_FRAMING = ("post_processor", "padding", "truncation")


class JsonEncoder:
    """Encodes with `tokenizers`, or with a quicker library where that is sure to agree."""

    def __init__(self, document: str, vocabulary: Vocabulary, guarded: Collection[str]) -> None:
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(document)
        except Exception as error:  # the library raises nothing narrower
            raise Unreadable(f"the tokenizers library cannot read it ({error})") from error
        # Some files are saved with both turned on.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        # Tokens that only tokenizer_config.json declares are added in the order of their ids, as transformers does.
        for spelling in sorted(vocabulary.added_tokens, key=vocabulary.added_tokens.__getitem__):
            token = added.get(spelling)
            if token is None or (token.normalized and spelling in guarded):
                flags = {flag: getattr(token, flag, False) for flag in ("single_word", "lstrip", "rstrip", "special")}
                tokenizer.add_tokens([AddedToken(spelling, normalized=False, **flags)])
        self._frames = tokenizer.num_special_tokens_to_add(False) > 0
        self._shortcut = _shortcut(tokenizer, document)
        self.is_quick = self._shortcut is not None
        unguard = normalizers.Replace(GUARD, "")
        tokenizer.normalizer = normalizers.Sequence([unguard, *filter(None, [tokenizer.normalizer])])
        self._guarded = {vocabulary.added_tokens[spelling]: spelling for spelling in guarded}
        self._is_unigram = isinstance(tokenizer.model, models.Unigram)
        self._added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}

    def stands_alone(self, spelling: str) -> bool:
        """Whether this added token is found, and what comes before it is encoded, whatever stands on its other side."""
        token = self._added.get(spelling)
        return token is not None and not (token.normalized or token.lstrip or token.single_word)

    def token_string(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def encode(self, text: str, framed: bool) -> list[int]:
        if self._shortcut and not (framed and self._frames) and (quick := self._shortcut.encode(text)) is not None:
            return unpack(quick)
        return self._encode_exactly(text, framed)

    def encode_packed(self, text: str) -> bytes:
        """The ids, unframed."""
        if self._shortcut and (quick := self._shortcut.encode(text)) is not None:
            return quick
        return pack(self._encode_exactly(text, framed=False))

    def _encode_exactly(self, text: str, framed: bool) -> list[int]:
        if len(text) > LONG_TEXT:
            before_long_call()
        # Unlike `encode`, the batch methods let other threads run.
        if self._is_unigram or GUARD in text:
            return self._spelled_out(self._tokenizer.encode_batch([text], add_special_tokens=framed)[0], text)
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids

    def _spelled_out(self, encoding: Encoding, text: str) -> list[int]:
        """The ids, with ordinary pieces for each guarded token that the text does not spell as it stands.

        A Unigram model has its special tokens among its pieces too. It finds them again once the guard is out, and in
        any text that normalizes to their spelling.
        """
        ids = []
        for index, token_id in enumerate(encoding.ids):
            spelling = self._guarded.get(token_id, "")
            span = encoding.token_to_chars(index) if spelling else None
            if span and self._is_disguised(text[span[0] : span[1]], spelling):
                ids += [piece.id for character in spelling for piece in self._tokenizer.model.tokenize(character)]
            else:
                ids.append(token_id)
        return ids

    def _is_disguised(self, source: str, spelling: str) -> bool:
        """Whether the text from which a token came is its spelling only after normalizing, unlike an unknown letter."""
        return spelling not in source and spelling in self._tokenizer.normalizer.normalize_str(source)


def _shortcut(tokenizer: Tokenizer, document: str) -> Shortcut | None:
    """Only for the kinds of tokenizer on which the tests compare the two libraries."""
    normalizer, added = tokenizer.normalizer, tokenizer.get_added_tokens_decoder()
    is_byte_level = isinstance(tokenizer.model, models.BPE) and "ByteLevel(" in repr(tokenizer.pre_tokenizer)
    is_normalized = normalizer is not None and repr(normalizer) != "Sequence(normalizers=[])"
    if (
        not is_byte_level
        or tokenizer.model.dropout
        or (is_normalized and not isinstance(normalizer, normalizers.NFC))
        or any(token.lstrip or token.rstrip or token.single_word for token in added.values())
    ):
        return None

    def unframed() -> bytes:
        """The document with the tokens that were added since. To save the tokenizer takes five times as long."""
        parts = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
        tokens = [{"id": id, **token.__getstate__()} for id, token in sorted(added.items())]
        return msgspec.json.encode(parts | dict.fromkeys(_FRAMING) | {"added_tokens": tokens})

    spellings = [token.content for token in added.values()]
    return shortcut_for(unframed, spellings, lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
