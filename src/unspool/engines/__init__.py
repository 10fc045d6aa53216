"""The engines: a client for each, behind the interface `EngineClient`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unspool.chat.engine_info import Dialect
from unspool.chat.sampling import Sampling
from unspool.engines.adapter import Engine
from unspool.engines.identity import ModelCheck
from unspool.engines.images import Respeller
from unspool.engines.interface import EngineClient
from unspool.engines.llamacpp import LlamaCppEngine
from unspool.engines.remote import RemoteEngine
from unspool.engines.sglang import SglangEngine
from unspool.engines.text.completions import CompletionsEngine
from unspool.engines.text.engine import TextEngine
from unspool.engines.text.ollama import OllamaEngine
from unspool.engines.vllm import VllmEngine
from unspool.errors import InputError
from unspool.model import Model

__all__ = ["Engine", "Sampling", "open_engine"]

_REMOTE: dict[str, type[RemoteEngine[Any]]] = {"llamacpp": LlamaCppEngine, "vllm": VllmEngine, "sglang": SglangEngine}
_TEXT: dict[str, type[TextEngine]] = {"ollama": OllamaEngine, "completions": CompletionsEngine}


def open_engine(
    name: str,
    location: str,
    *,
    api_key: str | None = None,
    timeout: float = 300.0,
    model: str | None = None,
    dialect: Dialect | None = None,
    revision: str | None = None,
    vocabulary_size: int | None = None,
    served: Model | None = None,
) -> EngineClient:
    """The engine `llamacpp`, `vllm`, `vllm-core`, `sglang` or `dynamo` at a URL, or `transformers` on a hub id or path.

    - `api_key` is the engine's own.
    - `timeout` is how many seconds a remote engine may be silent, before its first token or between two.
    - `model` is one of its models or LoRA adapters, and `dialect` the form in which it takes grammars.
    - `revision` is that of a hub id.
    - With the model that is `served`, an engine that runs another model is refused. `vocabulary_size` alone
      catches fewer. With either, `vllm-core` refuses the ids that its core would fail on.
    - The engines `ollama` and `completions` are at a URL too. They take text, for which they need the `served` model.
      `llamacpp`, `sglang` and `dynamo` need it to take images.
    """
    if name in _TEXT:
        if served is None:
            raise InputError(f"The engine {name} takes text, so it needs the model that is served: give served=model.")
        if dialect:
            raise InputError(f"The engine {name} takes no grammars. Leave out --grammar-dialect.")
        return _TEXT[name](location, served, api_key=api_key, timeout=timeout, model=model)
    vocabulary = served.vocabulary if served else None
    if vocabulary is not None:
        vocabulary_size = vocabulary_size or len(vocabulary)
    respeller = Respeller(served) if served else None
    if name in _REMOTE:
        check = ModelCheck(vocabulary, vocabulary_size)
        return _REMOTE[name](
            location, api_key=api_key, timeout=timeout, model=model, dialect=dialect, check=check, respeller=respeller
        )
    if name == "vllm-core":
        if api_key or model:
            raise InputError("vLLM's core has no key and one model. Leave out --engine-api-key and --engine-model.")
        with _extra("vllm-core", "The engine vllm-core"):
            from unspool.engines.vllm_core import VllmCoreEngine
        return VllmCoreEngine(location, timeout=timeout, dialect=dialect, vocabulary_size=vocabulary_size)
    if name == "dynamo":
        with _extra("dynamo", "The engine dynamo"):
            from unspool.engines.dynamo import DynamoEngine
        return DynamoEngine(location, timeout=timeout, model=model, dialect=dialect, respeller=respeller)
    if name != "transformers":
        names = ", ".join(["transformers", *_REMOTE, "dynamo", "vllm-core", *_TEXT])
        raise InputError(f"There is no engine {name!r}. Choose one of {names}.")
    if location.lower().endswith(".gguf"):
        remedy = f"Start `llama-server -m {location}`, and add --engine llamacpp --engine-url http://127.0.0.1:8080."
        raise InputError(f"The embedded engine does not run GGUF files. {remedy}")
    with _extra("local", "The embedded engine"):
        from unspool.engines.local.engine import TransformersEngine
    return TransformersEngine(location, revision)


@contextmanager
def _extra(name: str, engine: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"Install the extra `{name}`, or choose another with --engine."
        raise InputError(f"{engine} needs {error.name}. {remedy}") from error
