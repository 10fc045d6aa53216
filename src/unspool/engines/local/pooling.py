"""How an embedding model makes one vector of its tokens' vectors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

from unspool.errors import LoadError

Pool = Callable[[torch.Tensor], torch.Tensor]

_POOLS: dict[str, Pool] = {
    "mean": lambda vectors: vectors.mean(0),
    "max": lambda vectors: vectors.amax(0),
    "cls": lambda vectors: vectors[0],
    "lasttoken": lambda vectors: vectors[-1],
}


def find_pooling(source: str, revision: str | None, config: Any) -> Pool | None:
    """What the model's sentence-transformers files say, or else the mean. None for a model that generates."""
    modules = _read(source, revision, "modules.json")
    if modules is None:
        generates = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        return None if any(name.endswith(generates) for name in config.architectures or ()) else _POOLS["mean"]
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    settings = _read(source, revision, f"{paths.get('Pooling')}/config.json") or {}
    # Older files have a flag for each mode, such as "pooling_mode_mean_tokens".
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True and "_mode_" in key]
    mode = settings.get("pooling_mode") or "+".join(flags).removesuffix("_tokens").removesuffix("_token") or "mean"
    unknown = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
    if unknown or str(mode) not in _POOLS:
        needs = f"a {unknown[0]} module" if unknown else f"{mode} pooling"
        raise LoadError(f"{source} needs {needs}, which the embedded engine lacks. Choose another with --engine.")
    return _POOLS[mode]


def _read(source: str, revision: str | None, name: str) -> Any:
    try:
        path = cached_file(source, name, revision=revision)
    except OSError:
        return None
    return path and json.loads(Path(path).read_bytes())
