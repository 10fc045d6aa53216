"""Text to ids, such that text from outside never turns into a control token.

Before a template sees a string, a guard is put inside each token's spelling in it. An encoder looks for its added
tokens in the raw text, where the guard hides them, and only then takes the guard out again. So a spelling is encoded
as the ordinary text that it is, and all other text exactly as usual.
"""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from unspool.decoding.loaders.detect import file_kind
from unspool.decoding.loaders.reading import Unreadable, as_json, as_text, reading
from unspool.decoding.packed import PackedIds, Piece, pack
from unspool.decoding.vocabulary import Vocabulary, live_tokenizer_json
from unspool.errors import LoadError
from unspool.interrupts import pause
from unspool.prompts.encoders.fragments import FragmentEncoder
from unspool.prompts.encoders.spellings import any_of, search
from unspool.prompts.piece_cache import PieceCache

if TYPE_CHECKING:
    from unspool.prompts.encoders.tokenizer_json import JsonEncoder

_CACHE_BYTES = 64 * 2**20
# In characters.
_SAMPLE = 2**15
# To remember less costs more than it saves.
_SHORTEST_PIECE = 256
_SHORTEST_QUICK_PIECE = 2048
_REMEDY = "Load the model from a hub id or a folder that has its tokenizer.json: the weights need not be there."


class Encoder:
    """Encodes as the model's own tokenizer does. `guarded` are the added tokens that a `Guard` may hide.

    An agent sends its whole history with every turn. So a prompt is cut before some of the `markers` at which that
    changes no id, and the ids of each piece are remembered.
    """

    def __init__(self, vocabulary: Vocabulary, guarded: Collection[str], markers: Collection[str] = ()) -> None:
        name = vocabulary.checkpoint.tokenizer_file or "this tokenizer"
        with reading(name):
            try:
                self._encoder = _encoder_for(vocabulary, frozenset(guarded))
            except Unreadable as error:
                raise LoadError(f"Cannot encode prompts with {name}: {error}. {_REMEDY}") from error
        cuts = [each for each in markers if self._encoder.stands_alone(each) and _is_whole(each, vocabulary)]
        self._cuts = re.compile(any_of(cuts) if cuts else "(?!)")
        self._longest_cut = max(map(len, cuts), default=0)
        self._shortest_piece = _SHORTEST_QUICK_PIECE if self._encoder.is_quick else _SHORTEST_PIECE
        self._pieces = PieceCache(_CACHE_BYTES)
        self._vocabulary = vocabulary
        self._start = self._encoder.start if isinstance(self._encoder, FragmentEncoder) else ()

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """With `framed`, the tokenizer adds what it puts around any text, such as a start token."""
        pause()
        return self._encoder.encode(_whole_characters(text), framed)

    def token_strings(self, ids: list[int]) -> list[str]:
        """Each token as tokenizer.json spells it, such as "Ġthe". For other files, its own text."""
        from unspool.prompts.encoders.tokenizer_json import JsonEncoder

        if isinstance(self._encoder, JsonEncoder):
            return [self._encoder.token_string(token) for token in ids]
        return [self._vocabulary.token_bytes(token).decode(errors="replace") for token in ids]

    def encode_prompt(self, text: str, limit: int | None = None) -> PackedIds | None:
        """The same ids, unframed. It may give None in their place if there are more than `limit`."""
        pieces: list[Piece] = []
        count = end = 0
        while len(text) - end > self._shortest_piece:
            start, end = end, search(self._cuts, text, end + self._shortest_piece, self._longest_cut)
            piece = self._pieces.get(part := text[start:end])
            if limit and (count > limit or (piece is None and self.exceeds(part, limit - count))):
                return None
            if piece is None:
                self._pieces.add(piece := Piece(self._packed(part), part))
            pieces.append(piece)
            count += len(piece.packed) // 4
        if end < len(text):
            pieces.append(Piece(self._packed(text[end:])))
        return PackedIds(pieces, len(self._vocabulary))

    def exceeds(self, text: str, limit: int) -> bool:
        """Whether the text is sure to have more tokens. One that is far too long is not encoded to its end."""
        # Few texts have more tokens than bytes. One that may be a little too long is quicker to encode just once.
        if len(text) * (1 if text.isascii() else 4) <= limit + 4 * _SAMPLE:
            return False
        for start in range(0, len(text), _SAMPLE):
            # To cut a text just anywhere adds a few tokens.
            limit -= len(self._packed(text[start : start + _SAMPLE])) // 4 - 64
            if limit < 0:
                return True
        return False

    def started(self, prompt: PackedIds) -> PackedIds:
        """A chat prompt with its start token. transformers leaves that to the template; llama.cpp sees to it."""
        if not self._start or tuple(prompt[: len(self._start)]) == self._start:
            return prompt
        return PackedIds([Piece(pack(self._start)), *prompt.pieces], prompt.limit)

    def _packed(self, text: str) -> bytes:
        pause()
        return self._encoder.encode_packed(_whole_characters(text))


def _whole_characters(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair, as where a JavaScript client cut it inside an emoji."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _is_whole(marker: str, vocabulary: Vocabulary) -> bool:
    """Whether no added token can begin before this one and reach into it, or begin with it and be longer."""
    # A space could be swallowed by the token before it, and a letter could make that token part of a word.
    return not re.match(r"[\s\w]", marker) and not any(
        (marker in other and other != marker)
        or any(other.endswith(marker[:size]) and len(other) > size for size in range(1, len(marker)))
        for other in vocabulary.added_tokens
        if marker[0] in other[1:] or other.startswith(marker)
    )


def _encoder_for(vocabulary: Vocabulary, guarded: Collection[str]) -> "JsonEncoder | FragmentEncoder":
    """The encoder for the kind of file or object that the vocabulary came from."""
    # These import `tokenizers`, which those who never encode do not need.
    from unspool.prompts.encoders.gguf import gguf_encoder
    from unspool.prompts.encoders.tekken import tekken_encoder
    from unspool.prompts.encoders.tokenizer_json import JsonEncoder

    if source := live_tokenizer_json(vocabulary):
        return JsonEncoder(source, vocabulary, guarded)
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
