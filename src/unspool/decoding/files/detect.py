"""Tells tokenizer files apart by their content."""

import re
from pathlib import Path

from unspool.decoding.files.gguf import read_gguf
from unspool.decoding.files.ranks import read_ranks
from unspool.decoding.files.reading import Unreadable, as_json, as_text, encoding_of, refuse_lfs_pointer
from unspool.decoding.files.sentencepiece import read_sentencepiece
from unspool.decoding.files.tekken import read_tekken
from unspool.decoding.files.tokenizer_json import read_tokenizer_json
from unspool.decoding.rules import Rules
from unspool.decoding.settings import Settings

_KINDS = "a tokenizer.json, a tekken.json, a SentencePiece model, a tiktoken rank file or a GGUF file"
_RANK_LINE = re.compile(r"[A-Za-z0-9+/]+=*[ \t]+[0-9]+[ \t]*(\r|\n|$)")


def read_tokenizer(path: Path, settings: Settings) -> Rules:
    with path.open("rb") as file:
        head = file.read(1024)
    if not head:
        raise Unreadable("it is empty. Download or copy it again")
    if head.startswith(b"GGUF"):
        return read_gguf(path, settings)
    start = head.decode(encoding_of(head), "ignore").lstrip()
    refuse_lfs_pointer(start)
    if start.startswith("{"):
        return _read_json(path, settings)
    if _RANK_LINE.match(start):
        return read_ranks(as_text(path.read_bytes()), settings)
    # Field 1 of the model, a length, and field 1 of its first piece.
    if head[0:3:2] == b"\n\n":
        return read_sentencepiece(path.read_bytes(), settings)
    if start.lower().startswith(("<!doctype html", "<html")):
        raise Unreadable("it is a web page. Download the file itself, not the page that shows it")
    raise Unreadable(f"it is not {_KINDS}")


def _read_json(path: Path, settings: Settings) -> Rules:
    document = as_json(as_text(path.read_bytes()))
    if isinstance(document.get("model"), dict):
        return read_tokenizer_json(document, settings)
    if isinstance(document.get("config"), dict) and "vocab" in document:
        return read_tekken(document, settings)
    raise Unreadable(f"it is JSON, but not a tokenizer. Pass the model's folder, or {_KINDS}")
