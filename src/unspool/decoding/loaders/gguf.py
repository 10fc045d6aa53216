"""The vocabulary, end tokens and chat templates in a GGUF file."""

import re
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from unspool.decoding.loaders.decoder_chain import chain_rules
from unspool.decoding.loaders.gguf_roles import role_ids, settle_roles
from unspool.decoding.loaders.reading import Unreadable, cut_short, expect, optional
from unspool.decoding.loaders.sampling import sampling_from_gguf
from unspool.decoding.loaders.sentencepiece import Kind, without_first_mark
from unspool.decoding.loaders.settings import AddedToken, TokenizerSettings
from unspool.decoding.loaders.spelling import BYTE_TOKENS, SPACE_MARK, from_alphabet
from unspool.decoding.rules import DecodingRules

_TEMPLATE = "tokenizer.chat_template"
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",
    "pad_token": "padding",
    "cls_token": "cls",
    "mask_token": "mask",
}
_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)


def read_gguf(path: Path, settings: TokenizerSettings) -> DecodingRules:
    """Read the vocabulary and settings in a GGUF file's metadata. The weights are not touched."""
    metadata = read_metadata(path)
    texts = token_texts(metadata)
    kinds = optional(metadata, "token_type", [int(Kind.NORMAL)] * len(texts))
    if len(kinds) != len(texts):
        raise Unreadable("its tokens should each have a type")
    roles = role_ids(metadata, texts)
    settings.end_ids |= settle_roles(roles, texts, kinds)
    settings.added_tokens = {
        id: AddedToken(texts[id], special=kind != Kind.USER_DEFINED) for id, kind in enumerate(kinds) if kind in _ADDED
    }
    settings.suggested_tokens = {name: texts[roles[role]] for name, role in _ROLES.items() if role in roles}
    settings.chat_templates = settings.chat_templates or _chat_templates(metadata)
    settings.model_type = settings.model_type or optional(metadata, "general.architecture", "")
    settings.sampling = sampling_from_gguf(metadata) | settings.sampling
    settings.vocab_size = len(texts)  # the converter pads the tokens to the size of the output layer
    return _rules(metadata, texts, kinds)


def token_texts(metadata: dict[str, Any]) -> list[str]:
    """List the tokens as the file spells them."""
    tokens = optional(metadata, "tokens", list[Any]())
    if not tokens:
        raise Unreadable("it has no vocabulary. Pass the language model's GGUF file, or the first of its parts")
    if type(tokens[0]) is not bytes:
        raise Unreadable("its tokens should be strings")
    return [token.decode(errors="replace") for token in tokens]


def _chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    return {
        key[len(_TEMPLATE) + 1 :] or "default": expect(source, str, "a chat template")
        for key, source in metadata.items()
        if key == _TEMPLATE or key.startswith(_TEMPLATE + ".")
    }


def _rules(metadata: dict[str, Any], texts: list[str], kinds: list[int]) -> DecodingRules:
    unused_ids = frozenset(id for id, kind in enumerate(kinds) if kind == Kind.UNUSED)
    model = optional(metadata, "model", "")
    if model == "bert":
        words = [_word_piece(text) if kind == Kind.NORMAL else text for text, kind in zip(texts, kinds, strict=True)]
        return replace(chain_rules(words, {"type": "WordPiece"}), unused_ids=unused_ids)
    spell = _spelling(model, texts)
    pieces = [_piece(text, kind, spell) for text, kind in zip(texts, kinds, strict=True)]
    adds_space = optional(metadata, "add_space_prefix", model == "llama") and spell is _from_marked
    return DecodingRules(
        pieces,
        first_pieces=without_first_mark(pieces, texts) if adds_space else None,
        first_until_text=optional(metadata, "remove_extra_whitespaces", False),
        unused_ids=unused_ids,
        replace_each_byte=Kind.BYTE in kinds,
    )


def _piece(text: str, kind: int, spell: Callable[[str], bytes]) -> bytes:
    if kind == Kind.NORMAL:
        return spell(text)
    if kind == Kind.BYTE and text in BYTE_TOKENS:
        return BYTE_TOKENS[text]
    return b"" if kind == Kind.UNUSED else text.encode()


def _spelling(model: str, texts: list[str]) -> Callable[[str], bytes]:
    """Choose the function that turns an ordinary token of this kind of vocabulary into its bytes."""
    match model:
        case "gpt2":
            # The name stands for any BPE, and some write spaces as SentencePiece does.
            initials = [text[:1] for text in texts]
            return _from_marked if initials.count(SPACE_MARK) > initials.count("Ġ") else from_alphabet
        case "llama" | "t5" | "gemma4":
            return _from_marked
        case "rwkv":
            return _from_escaped
        case "plamo2" | "plamo3":
            return str.encode
    raise Unreadable(f"its tokenizer model {model!r} is not one that unspool knows. Load its tokenizer.json instead")


def _from_marked(text: str) -> bytes:
    return text.replace(SPACE_MARK, " ").encode()


_ESCAPE = re.compile(rb"\\(?:x([0-9a-f]{2})|(.))", re.DOTALL)
_ESCAPED = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


def _from_escaped(text: str) -> bytes:
    """Undo the escapes with which RWKV's tokens are written."""
    return _ESCAPE.sub(_unescape, text.encode())


def _unescape(escape: re.Match[bytes]) -> bytes:
    code, letter = escape.groups()
    if code:
        return bytes([int(code, 16)])
    return _ESCAPED.get(letter, letter)


def _word_piece(text: str) -> str:
    """Undo the converter's change from marking where a word goes on to marking where one starts."""
    if text.startswith("[") and text.endswith("]"):
        return text
    return text[1:] if text.startswith(SPACE_MARK) else "##" + text


_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


def read_metadata(path: Path) -> dict[str, Any]:
    """Read a GGUF file's metadata.

    Keys lose "tokenizer.ggml.". Strings in arrays stay bytes, since a token need not be valid UTF-8.
    """
    with path.open("rb") as file:
        return _MetadataReader(file, path.stat().st_size).metadata()


class _MetadataReader:
    """Reads the keys and values at the start of a GGUF file, and never asks for more bytes than it has."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._left = size
        self._byte_order = "<"

    def metadata(self) -> dict[str, Any]:
        version = self._take(8)[4:]
        if version[:3] == bytes(3):
            self._byte_order = ">"
        (number,) = struct.unpack(self._byte_order + "I", version)
        if number not in (2, 3):
            raise Unreadable(f"it is GGUF version {number}, and unspool reads versions 2 and 3")
        _tensors, pairs = self._numbers("Q", 2)
        metadata = {}
        for _ in range(pairs):
            key = self._strings(1)[0].decode(errors="replace").removeprefix("tokenizer.ggml.")
            (value,) = self._values(self._numbers("I", 1)[0], 1)
            metadata[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return metadata

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._array() for _ in range(count)]
        if kind not in _NUMBERS:
            raise Unreadable(f"it is damaged: {kind} is not a type of value. Download or copy it again")
        return self._numbers(_NUMBERS[kind], count)

    def _array(self) -> list[Any]:
        (kind,) = self._numbers("I", 1)
        (count,) = self._numbers("Q", 1)
        return self._values(kind, count)

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(self._byte_order + code))
        return list(struct.unpack(f"{self._byte_order}{count}{code}", data))

    def _strings(self, count: int) -> list[bytes]:
        length = struct.Struct(self._byte_order + "Q")
        return [self._take(*length.unpack(self._take(8))) for _ in range(count)]

    def _take(self, size: int) -> bytes:
        if size > self._left:
            raise cut_short()
        self._left -= size
        return self._file.read(size)
