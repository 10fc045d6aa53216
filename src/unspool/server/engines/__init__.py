"""The engines: one adapter each, behind the protocol `Engine`."""

from unspool.errors import InputError
from unspool.server.engines.llamacpp import LlamaCppEngine
from unspool.server.engines.protocol import Dialect, Engine, Sampling
from unspool.server.engines.remote import RemoteEngine
from unspool.server.engines.sglang import SglangEngine
from unspool.server.engines.vllm import VllmEngine

__all__ = ["Engine", "Sampling", "open_engine"]

_REMOTE: dict[str, type[RemoteEngine]] = {"llamacpp": LlamaCppEngine, "vllm": VllmEngine, "sglang": SglangEngine}


def open_engine(
    name: str,
    location: str,
    *,
    api_key: str | None = None,
    timeout: float = 300.0,
    model: str | None = None,
    dialect: Dialect | None = None,
) -> Engine:
    """The engine `llamacpp`, `vllm` or `sglang` at a URL, or `transformers` on a hub id or folder.

    `timeout` is how many seconds a remote engine may be silent, before its first token or between two.
    """
    if name in _REMOTE:
        return _REMOTE[name](location, api_key=api_key, timeout=timeout)
    if name != "transformers":
        raise InputError(f"There is no engine {name!r}. Choose one of transformers, {', '.join(_REMOTE)}.")
    try:
        from unspool.server.engines.local.engine import TransformersEngine
    except ModuleNotFoundError as error:
        raise InputError(
            f"The embedded engine needs {error.name}. Install the extra `local`, or choose another with --engine."
        ) from error
    return TransformersEngine(location)
