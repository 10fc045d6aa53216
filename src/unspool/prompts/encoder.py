"""Text to ids, such that text from outside never turns into a control token.

Before a template sees a string, a guard is put inside each token's spelling in it. An encoder looks for its added
tokens in the raw text, where the guard hides them, and only then takes the guard out again. So a spelling is encoded
as the ordinary text that it is, and all other text exactly as usual.
"""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from unspool.decoding import Vocabulary
from unspool.decoding.loaders.detect import file_kind
from unspool.decoding.loaders.reading import Unreadable, as_json, as_text, reading
from unspool.errors import LoadError
from unspool.prompts.encoders.fragments import FragmentEncoder
from unspool.prompts.encoders.spellings import GUARD, starts

if TYPE_CHECKING:
    from unspool.prompts.encoders.tokenizer_json import JsonEncoder

# What a template makes of the guard by writing a value as ASCII JSON or in Python's notation.
_ESCAPED_GUARD = ascii(GUARD)[1:-1]
_REMEDY = "Load the model from a hub id or a folder that has its tokenizer.json: the weights need not be there."


class Guard:
    """Keeps some added tokens from being read out of a value's strings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(starts(spellings)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            # Unlike a replacement string, a function lets other threads run between matches.
            return self._pattern.sub(lambda start: start[0] + GUARD, value)
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, dict | Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return value


class Encoder:
    """Encodes as the model's own tokenizer does. `guarded` are the added tokens that a `Guard` may hide."""

    def __init__(self, vocabulary: Vocabulary, guarded: Collection[str]) -> None:
        name = vocabulary.checkpoint.tokenizer_file or "this tokenizer"
        with reading(name):
            try:
                self._encoder = _encoder_for(vocabulary, frozenset(guarded))
            except Unreadable as error:
                raise LoadError(f"Cannot encode prompts with {name}: {error}. {_REMEDY}") from error

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """With `framed`, the tokenizer adds what it puts around any text, such as a start token."""
        return self._encoder.encode(text.replace(_ESCAPED_GUARD, GUARD), framed)

    def started(self, prompt: list[int]) -> list[int]:
        """A chat prompt with its start token. transformers leaves that to the template; llama.cpp sees to it."""
        start = self._encoder.start if isinstance(self._encoder, FragmentEncoder) else ()
        return prompt if tuple(prompt[: len(start)]) == start else [*start, *prompt]


def _encoder_for(vocabulary: Vocabulary, guarded: Collection[str]) -> "JsonEncoder | FragmentEncoder":
    # These import `tokenizers`, which those who never encode do not need.
    from unspool.prompts.encoders.gguf import gguf_encoder
    from unspool.prompts.encoders.tekken import tekken_encoder
    from unspool.prompts.encoders.tokenizer_json import JsonEncoder

    if vocabulary.snapshot:
        return JsonEncoder(zlib.decompress(vocabulary.snapshot).decode(), vocabulary, guarded)
    if (path := vocabulary.checkpoint.tokenizer_file) is None:
        raise Unreadable("of tokenizer objects, only those that the tokenizers library backs tell how they encode")
    match file_kind(path):
        case "gguf":
            return gguf_encoder(path, vocabulary, guarded)
        case "sentencepiece":
            raise Unreadable("a SentencePiece model does not say whether a space follows a control token")
        case "ranks":
            raise Unreadable("a tiktoken rank file does not say how text is split into words")
    text = as_text(path.read_bytes())
    # A tokenizer.json is slow to parse, and this key rules out nearly all of them.
    if '"token_bytes"' in text and "model" not in (document := as_json(text)):
        return tekken_encoder(document, vocabulary)
    return JsonEncoder(text, vocabulary, guarded)
