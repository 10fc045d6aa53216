"""From whatever names a tokenizer to its `Vocabulary`."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unspool.decoding.loaders.chat_templates import given_templates
from unspool.decoding.loaders.configs import read_configs
from unspool.decoding.loaders.detect import find_tokenizer, prefer_tekken, read_tokenizer
from unspool.decoding.loaders.live import open_converted, read_live, read_openvino
from unspool.decoding.loaders.reading import reading
from unspool.decoding.loaders.settings import TokenizerSettings
from unspool.decoding.vocabulary import Vocabulary, with_chat_templates
from unspool.errors import InputError, LoadError

_ONLY_A_PATH = re.compile(r"^[./~]|[\\:]|/.*/|/$|\.(json|model|gguf|tiktoken)$")


def load_vocabulary(
    source: object, revision: str | None = None, chat_template: str | os.PathLike[str] | None = None
) -> Vocabulary:
    """Load a tokenizer's tokens and decoding rules, and what the files beside it say about the model.

    `source` is a Hugging Face Hub id, a model's folder, a tokenizer file (tokenizer.json, tekken.json, SentencePiece,
    tiktoken or GGUF), or a tokenizer of transformers, tokenizers, sentencepiece, tiktoken or OpenVINO GenAI.
    A `Vocabulary`, or a `Model`'s, is returned as it is. Weights are never downloaded or read.

    `revision` is a branch, tag or commit of a Hub id. `chat_template` replaces all of the model's templates: it is
    Jinja source, or the path of a .jinja file or a chat_template.json.
    """
    templates = None if chat_template is None else given_templates(chat_template)
    if revision is not None:
        _check_revision(source, revision)
    vocabulary = _load(source, revision)
    if templates:
        return with_chat_templates(vocabulary, templates)
    return vocabulary


def _check_revision(source: object, revision: object) -> None:
    if not isinstance(revision, str) or not revision.strip():
        raise InputError(f"revision must be the name of a branch or tag, or a commit's hash, not {revision!r}")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Only a Hub id has revisions, and the source is a {type(source).__name__}. Leave revision out."
        )
    if not _is_hub_id(source):
        raise InputError(f"Only a Hub id has revisions, and {os.fspath(source)!r} is a local path. Leave revision out.")


def _is_hub_id(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, str) and bool(source) and not _ONLY_A_PATH.search(source) and not os.path.exists(source)


def _load(source: object, revision: str | None) -> Vocabulary:
    """Load a source's vocabulary, with its own chat templates."""
    if isinstance(loaded := getattr(source, "vocabulary", source), Vocabulary):
        return loaded
    if not isinstance(source, str | os.PathLike):
        with reading(f"this {type(source).__name__}"), _collector_paused():
            settings = TokenizerSettings()
            return settings.vocabulary(read_live(source, settings), tokenizer_file=None)
    path = _locate(source, revision)
    settings = read_configs(path if path.is_dir() else path.parent)
    with reading(path), _collector_paused():
        if path.is_dir():
            return settings.vocabulary(read_openvino(open_converted(path), settings), None)
        return settings.vocabulary(read_tokenizer(path, settings), path.absolute())


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    A tokenizer.json is some 300,000 short-lived lists, and collecting among them takes longer than parsing them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _locate(source: str | os.PathLike[str], revision: str | None) -> Path:
    """Find the tokenizer file, or a folder that has its tokenizer only as OpenVINO converted it."""
    name = os.path.expanduser(os.fsdecode(source))
    if os.path.isfile(name):
        return Path(name)
    if os.path.isdir(name):
        if path := find_tokenizer(Path(name)):
            return prefer_tekken(path)
        if Path(name, "openvino_detokenizer.xml").is_file():
            return Path(name)
        raise LoadError(
            f"The folder {name} has no tokenizer.json, tekken.json, SentencePiece, tiktoken or GGUF file. "
            "Add the model's tokenizer.json, or pass a loaded tokenizer."
        )
    if not _is_hub_id(source):
        raise LoadError(f"There is no file or folder {name!r}. Pass an existing one, or a Hub id such as 'org/name'.")
    from unspool.decoding.loaders.hub import fetch_tokenizer  # the hub's client is slow to import

    return prefer_tekken(fetch_tokenizer(name, revision))
