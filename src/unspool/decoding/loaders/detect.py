"""Which file of a model's folder is its tokenizer, and of what kind by its content."""

import re
from pathlib import Path
from typing import Any, Literal

from unspool.decoding.loaders.configs import added_token
from unspool.decoding.loaders.gguf import read_gguf
from unspool.decoding.loaders.ranks import UNNAMED_CONTROL_TOKEN, control_tokens, read_ranks, read_tekken
from unspool.decoding.loaders.reading import (
    Unreadable,
    as_json,
    as_text,
    decode_file,
    optional,
    reading,
    refuse_lfs_pointer,
)
from unspool.decoding.loaders.sentencepiece import read_sentencepiece
from unspool.decoding.loaders.settings import TokenizerSettings
from unspool.decoding.loaders.tokenizer_json import read_tokenizer_json, without_merges
from unspool.decoding.rules import DecodingRules
from unspool.errors import LoadError

# In order of preference. A name only picks the file; its content says how to read it.
TOKENIZER_NAMES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "tiktoken.model",
    "tokenizer.model.v*",
    "*.tiktoken",
)
# A vision projector, or a later part of a split model: neither has a vocabulary.
_AUXILIARY_GGUF = re.compile(r"mmproj|-(?!00001)\d{5}-of-\d{5}")


def find_tokenizer(folder: Path) -> Path | None:
    """Find a folder's tokenizer file by its name, or else its only GGUF model."""
    for pattern in TOKENIZER_NAMES:
        if paths := sorted(path for path in folder.glob(pattern) if path.is_file()):
            return paths[0]
    models = sorted(path for path in folder.glob("*.gguf") if not _AUXILIARY_GGUF.search(path.name))
    if len(models) > 1:
        raise LoadError(f"{folder} has {len(models)} GGUF models. Pass one of them, such as {models[0]}.")
    return models[0] if models else None


_KINDS = "a tokenizer.json, a tekken.json, a SentencePiece model, a tiktoken rank file or a GGUF file"
_RANK_LINE = re.compile(r"[A-Za-z0-9+/]+=*[ \t]+[0-9]+[ \t]*(\r|\n|$)")


def prefer_tekken(path: Path) -> Path:
    """Return the tekken.json beside a tokenizer.json, or else the path itself.

    Mistral trains with its tekken.json, and some of its converted files split text differently. But a fine-tune may
    have added tokens to the tokenizer.json, and then that one is right.
    """
    tekken = path.with_name("tekken.json")
    if path.name != "tokenizer.json" or not tekken.is_file():
        return path
    with reading(path):
        added = optional(as_json(as_text(path.read_bytes())), "added_tokens", list[Any]())
        spellings = {added_token(entry).text for entry in added}
    try:
        known = control_tokens(as_json(as_text(tekken.read_bytes()))).values()
    except (Unreadable, OSError, UnicodeError, RecursionError):  # such as a Git LFS pointer that was never pulled
        return path
    if all(UNNAMED_CONTROL_TOKEN.fullmatch(spelling) for spelling in spellings.difference(known)):
        return tekken
    return path


def read_tokenizer(path: Path, settings: TokenizerSettings) -> DecodingRules:
    """Read a tokenizer file of any kind."""
    match file_kind(path):
        case "gguf":
            return read_gguf(path, settings)
        case "json":
            return _read_json(path, settings)
        case "ranks":
            return read_ranks(as_text(path.read_bytes()), settings)
        case "sentencepiece":
            return read_sentencepiece(path.read_bytes(), settings)


def file_kind(path: Path) -> Literal["gguf", "json", "ranks", "sentencepiece"]:
    """Tell a tokenizer file's kind from its first bytes."""
    with path.open("rb") as file:
        head = file.read(1024)
    if not head:
        raise Unreadable("it is empty. Download or copy it again")
    if head.startswith(b"GGUF"):
        return "gguf"
    start = decode_file(head, "ignore").lstrip()
    refuse_lfs_pointer(start)
    if start.startswith("{"):
        return "json"
    if _RANK_LINE.match(start):
        return "ranks"
    # Field 1 of the model, a length, and field 1 of its first piece.
    if head[0:3:2] == b"\n\n":
        return "sentencepiece"
    if start.lower().startswith(("<!doctype html", "<html")):
        raise Unreadable("it is a web page. Download the file itself, not the page that shows it")
    raise Unreadable(f"it is not {_KINDS}")


def _read_json(path: Path, settings: TokenizerSettings) -> DecodingRules:
    text = as_text(path.read_bytes())
    document = without_merges(text) or as_json(text)
    del text  # the tables that are built next can then have its memory
    if isinstance(document.get("model"), dict):
        return read_tokenizer_json(document, settings)
    if isinstance(document.get("config"), dict) and "vocab" in document:
        return read_tekken(document, settings)
    raise Unreadable(f"it is JSON, but not a tokenizer. Pass the model's folder, or {_KINDS}")
