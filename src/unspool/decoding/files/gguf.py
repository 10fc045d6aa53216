"""The vocabulary, end tokens and chat templates in a GGUF file."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from unspool.decoding.files.decoder_chain import chain_rules
from unspool.decoding.files.gguf_metadata import read_metadata
from unspool.decoding.files.reading import Unreadable, expect, optional
from unspool.decoding.files.sentencepiece import Kind, without_first_mark
from unspool.decoding.files.spelling import BYTE_TOKENS, SPACE_MARK, from_alphabet
from unspool.decoding.rules import Rules
from unspool.decoding.settings import AddedToken, Settings

_TEMPLATE = "tokenizer.chat_template"
_ROLES = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # the format's own spelling
    "pad_token": "padding_token_id",
    "cls_token": "cls_token_id",
    "mask_token": "mask_token_id",
}
_ENDS = ("eos_token_id", "eot_token_id", "eom_token_id")
_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)


def read_gguf(path: Path, settings: Settings) -> Rules:
    metadata = read_metadata(path)
    tokenizer = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = optional(tokenizer, "tokens", list[Any]())
    if not tokens:
        raise Unreadable("it has no vocabulary. Pass the language model's GGUF file, or the first of its parts")
    kinds = optional(tokenizer, "token_type", [int(Kind.NORMAL)] * len(tokens))
    if type(tokens[0]) is not bytes or len(kinds) != len(tokens):
        raise Unreadable("its tokens should be strings, with a type for each")
    texts = [token.decode(errors="replace") for token in tokens]
    _note_tokens(tokenizer, texts, kinds, settings)
    settings.chat_templates = settings.chat_templates or _chat_templates(metadata)
    settings.model_type = settings.model_type or optional(metadata, "general.architecture", "")
    return _rules(tokenizer, texts, kinds)


def _note_tokens(tokenizer: dict[str, Any], texts: list[str], kinds: list[int], settings: Settings) -> None:
    settings.added_tokens = {
        id: AddedToken(texts[id], special=kind != Kind.USER_DEFINED) for id, kind in enumerate(kinds) if kind in _ADDED
    }
    ids = {key: id for key in (*_ROLES.values(), *_ENDS) if 0 <= (id := optional(tokenizer, key, -1)) < len(texts)}
    settings.suggested_tokens = {role: texts[ids[key]] for role, key in _ROLES.items() if key in ids}
    settings.end_ids |= {ids[key] for key in _ENDS if key in ids}


def _chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    return {
        key[len(_TEMPLATE) + 1 :] or "default": expect(source, str, "a chat template")
        for key, source in metadata.items()
        if key == _TEMPLATE or key.startswith(_TEMPLATE + ".")
    }


def _rules(tokenizer: dict[str, Any], texts: list[str], kinds: list[int]) -> Rules:
    unused_ids = frozenset(id for id, kind in enumerate(kinds) if kind == Kind.UNUSED)
    model = optional(tokenizer, "model", "")
    if model == "bert":
        words = [_word_piece(text) if kind == Kind.NORMAL else text for text, kind in zip(texts, kinds, strict=True)]
        return replace(chain_rules(words, {"type": "WordPiece"}), unused_ids=unused_ids)
    spell = _spelling(model, texts)
    pieces = [_piece(text, kind, spell) for text, kind in zip(texts, kinds, strict=True)]
    adds_space = optional(tokenizer, "add_space_prefix", model == "llama") and spell is _from_marked
    return Rules(
        pieces,
        first_pieces=without_first_mark(pieces, texts) if adds_space else None,
        first_until_text=optional(tokenizer, "remove_extra_whitespaces", False),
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
    """How this kind of vocabulary writes its ordinary tokens."""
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
    return _ESCAPE.sub(lambda m: bytes([int(m[1], 16)]) if m[1] else _ESCAPED.get(m[2], m[2]), text.encode())


def _word_piece(text: str) -> str:
    """Undoes the converter's change from marking where a word goes on to marking where one starts."""
    if text.startswith("[") and text.endswith("]"):
        return text
    return text[1:] if text.startswith(SPACE_MARK) else "##" + text
