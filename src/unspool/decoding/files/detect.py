"""Tells tokenizer files apart by their content."""

from pathlib import Path

from unspool.decoding.files.reading import as_json, as_text
from unspool.decoding.files.tokenizer_json import read_tokenizer_json
from unspool.decoding.rules import Rules
from unspool.decoding.settings import Settings


def read_tokenizer(path: Path, settings: Settings) -> Rules:
    return read_tokenizer_json(as_json(as_text(path.read_bytes())), settings)
