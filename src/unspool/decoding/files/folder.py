"""Which file of a model's folder is its tokenizer."""

import re
from pathlib import Path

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
    for pattern in TOKENIZER_NAMES:
        if paths := sorted(path for path in folder.glob(pattern) if path.is_file()):
            return paths[0]
    models = sorted(path for path in folder.glob("*.gguf") if not _AUXILIARY_GGUF.search(path.name))
    if len(models) > 1:
        raise LoadError(f"{folder} has {len(models)} GGUF models. Pass one of them, such as {models[0]}.")
    return models[0] if models else None
