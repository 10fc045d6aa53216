"""From whatever names a tokenizer to its `Vocabulary`."""

import os
from pathlib import Path

from unspool.decoding.vocabulary import Vocabulary


def load_vocabulary(source: object) -> Vocabulary:
    """Loads a hub id, a folder or a tokenizer file."""
    from unspool.decoding.files.configs import CONFIG_READERS, read_configs
    from unspool.decoding.files.detect import read_tokenizer
    from unspool.decoding.files.reading import reading

    if isinstance(source, Vocabulary):
        return source
    assert isinstance(source, str | os.PathLike)
    path = Path(source)
    if not path.exists():
        from huggingface_hub import snapshot_download

        patterns = ["tokenizer.json", "*.jinja", *CONFIG_READERS]
        path = Path(snapshot_download(str(source), allow_patterns=patterns))
    if path.is_dir():
        path /= "tokenizer.json"
    settings = read_configs(path.parent)
    with reading(path):
        return settings.vocabulary(read_tokenizer(path, settings), path.absolute())
