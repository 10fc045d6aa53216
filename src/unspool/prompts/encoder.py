"""Text to ids, such that text from outside never turns into a control token.

Before a template sees a string, a guard is put inside each token's spelling in it. The tokenizer looks
for its added tokens in the raw text, where the guard hides them, and only then normalizes, which takes the guard
out again. So a spelling is encoded as the ordinary text that it is, and all other text exactly as usual.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from unspool.decoding import Vocabulary
from unspool.decoding.loaders.reading import decode_file
from unspool.errors import LoadError

# Noncharacters, which Unicode sets aside for a program's internal use.
_GUARD = "\ufdd0\ufdef"
# What a template makes of it by writing a value as ASCII JSON or in Python's notation.
_ESCAPED_GUARD = ascii(_GUARD)[1:-1]


class Guard:
    """Keeps some added tokens from being read out of a value's strings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(_starts(spellings)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            # Unlike a replacement string, a function lets other threads run between matches.
            return self._pattern.sub(lambda start: start[0] + _GUARD, value)
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return value


class Encoder:
    """Encodes with the model's own `tokenizer.json`. `guarded` are the added tokens that a `Guard` may hide."""

    def __init__(self, vocabulary: Vocabulary, guarded: Collection[str]) -> None:
        self._tokenizer = tokenizer = _load(vocabulary)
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
        unguard = normalizers.Replace(_GUARD, "")
        tokenizer.normalizer = normalizers.Sequence([unguard, *filter(None, [tokenizer.normalizer])])
        self._guarded_ids = {vocabulary.added_tokens[spelling] for spelling in guarded}

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """With `framed`, the tokenizer adds what it puts around any text, such as a start token."""
        text = text.replace(_ESCAPED_GUARD, _GUARD)
        # Unlike `encode`, the batch methods let other threads run.
        if _GUARD in text:
            return self._spelled_out(self._tokenizer.encode_batch([text], add_special_tokens=framed)[0], text)
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids

    def _spelled_out(self, encoding: Encoding, text: str) -> list[int]:
        """A Unigram model has its special tokens among its pieces too, and would find them again."""
        ids = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._guarded_ids and _GUARD in text[start:end]:
                characters = text[start:end].replace(_GUARD, "")
                ids += [piece.id for character in characters for piece in self._tokenizer.model.tokenize(character)]
            else:
                ids.append(token_id)
        return ids


def _load(vocabulary: Vocabulary) -> Tokenizer:
    path = vocabulary.checkpoint.tokenizer_file
    remedy = "Give a hub id or a folder that has one: the engine's weights need not be there."
    if path is None or path.suffix != ".json":
        raise LoadError(f"The server needs the model's tokenizer.json to encode prompts. {remedy}")
    try:
        return Tokenizer.from_str(decode_file(path.read_bytes()))
    # tokenizers raises bare Exceptions.
    except Exception as error:
        raise LoadError(
            f"The server cannot encode with {path} ({error}). It needs a tokenizer.json. {remedy}"
        ) from error


def _starts(spellings: Iterable[str]) -> list[str]:
    """Patterns for the first character of a spelling, or of the start of one that the next string could complete."""
    return [
        f"{re.escape(first)}(?={_rest(rests, cut=not first.isalnum() and not first.isspace())})"
        for first, rests in _by_first(spelling for spelling in spellings if len(spelling) > 1).items()
    ]


def _rest(spellings: list[str], cut: bool) -> str:
    """The spellings as a tree of alternatives, so that a thousand of them cost no more to try than one."""
    if "" in spellings:
        return ""
    branches = [re.escape(first) + _rest(rests, cut) for first, rests in _by_first(spellings).items()]
    if cut:
        branches.append(r"\s*\Z")
    return f"(?:{'|'.join(branches)})"


def _by_first(spellings: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for spelling in spellings:
        groups.setdefault(spelling[0], []).append(spelling[1:])
    return groups
