"""How an embedding model makes one vector of its tokens' vectors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

from unspool.errors import LoadError

Pool = Callable[[torch.Tensor], torch.Tensor]

# How the name of an architecture ends if it generates.
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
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
        if any(name.endswith(_GENERATING) for name in config.architectures or ()):
            return None
        return _POOLS["mean"]

    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if unknown := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise _unsupported(source, f"a {unknown[0]} module")
    mode = _mode_in(_read(source, revision, f"{paths.get('Pooling')}/config.json") or {})
    if mode not in _POOLS:
        raise _unsupported(source, f"{mode} pooling")
    return _POOLS[mode]


def _mode_in(settings: dict[str, Any]) -> str:
    """The mode in a Pooling module's settings. Older ones have a flag for each, as "pooling_mode_mean_tokens"."""
    if mode := settings.get("pooling_mode"):
        return str(mode)
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True and "_mode_" in key]
    return "+".join(flags).removesuffix("_tokens").removesuffix("_token") or "mean"


def _unsupported(source: str, needs: str) -> LoadError:
    return LoadError(f"{source} needs {needs}, which the embedded engine lacks. Choose another with --engine.")


def _read(source: str, revision: str | None, name: str) -> Any:
    """One of the model's JSON files, or None if it has none of that name."""
    try:
        path = cached_file(source, name, revision=revision)
    except OSError:
        return None
    return path and json.loads(Path(path).read_bytes())
