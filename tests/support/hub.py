"""Files of a model on the hub."""

from contextlib import suppress
from pathlib import Path


def hub_folder(name, *patterns):
    from huggingface_hub import snapshot_download

    # Once more after a failure: a mirror may name a commit for a moment that it cannot serve.
    with suppress(OSError):
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    return Path(snapshot_download(name, allow_patterns=list(patterns)))
