"""Finding a local Ollama, and the file behind one of its names for a model."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from unspool.engines.errors import error_in
from unspool.engines.http import Client
from unspool.errors import BackendError, LoadError
from unspool.model import Model, renderer_of

_HOST = re.compile(r"(?:(?P<scheme>\w+)://)?(?P<name>\[.*\]|[^:/]*)(?P<port>:\d+)?(?P<path>.*)")
_EVERY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
# The first such line names the language model. Whatever else an engine names is not ours to open.
_BLOB = re.compile(r"^FROM (.*sha256-[0-9a-f]{64})$", re.MULTILINE)
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
# Our names for a Modelfile's parameters.
_SAMPLING = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}
_SECONDS = 30.0


class _Shown(msgspec.Struct):
    modelfile: str = ""
    parameters: str = ""


class OllamaModel(NamedTuple):
    """The GGUF file of one of Ollama's models, and the sampling in its Modelfile."""

    file: Path
    sampling: dict[str, float]


def default_url() -> str:
    """Where Ollama's own commands would look for it: at OLLAMA_HOST, any part of which may be left out."""
    host = _HOST.match(os.environ.get("OLLAMA_HOST", "").strip().strip("\"'"))
    assert host
    name = _EVERY_ADDRESS.get(host["name"], host["name"])
    port = host["port"] or ("" if host["scheme"] else ":11434")
    return f"{host['scheme'] or 'http'}://{name}{port}{host['path']}"


def find_model(name: str, url: str, api_key: str | None) -> OllamaModel | None:
    """Ask Ollama for a model by its name. None means that the name is a path or a hub id, and none of Ollama's."""
    if os.path.exists(name):
        return None
    status, answer = asyncio.run(_show(name, url, api_key))
    if status != 200:
        if status in (400, 404) and b'"error"' in answer:
            if _HUB_ID.fullmatch(name):
                return None
            remedy = "`ollama list` shows those that it has, and `ollama pull` gets one."
            raise LoadError(f"Ollama has no model {name!r}. {remedy}")
        raise LoadError(f"Ollama does not describe {name!r}, and gives status {status}. {error_in(answer)[1]}")
    try:
        shown = msgspec.json.decode(answer, type=_Shown)
    except msgspec.DecodeError:
        raise LoadError("What listens at --engine-url is not Ollama.") from None
    blob = _BLOB.search(shown.modelfile)
    if blob is None or not os.access(blob[1], os.R_OK):
        cause = "it is on another machine, in a container, or another user's"
        raise LoadError(f"Ollama's file for {name!r} cannot be read here, as when {cause}. {_by_hub_id(name)}")
    return OllamaModel(Path(blob[1]), _sampling(shown.parameters))


def check_file(model: Model, name: str) -> None:
    """Refuse a model that was loaded from Ollama's file, if that lacks what Ollama itself does without."""
    if not model.vocabulary.checkpoint.chat_templates:
        raise LoadError(f"Ollama's file for {name!r} has no Jinja chat template. {_by_hub_id(name)}")
    try:
        _ = renderer_of(model).encoder
    except LoadError as error:
        cause = error.__cause__ or error
        raise LoadError(f"Cannot encode prompts with Ollama's file for {name!r}: {cause}. {_by_hub_id(name)}") from None


def _by_hub_id(name: str) -> str:
    return f"Give the model's hub id or folder as MODEL, and add --engine-model {name}."


async def _show(name: str, url: str, api_key: str | None) -> tuple[int, bytes]:
    client = Client(url, api_key, _SECONDS, reuses_connections=False)
    try:
        return await client.fetch("/api/show", msgspec.json.encode({"model": name}))
    except BackendError as error:
        raise LoadError(f"{error} Start it with `ollama serve`, or say where it is with --engine-url.") from None
    finally:
        await client.aclose()


def _sampling(parameters: str) -> dict[str, float]:
    """Read lines such as `top_k   20`."""
    sampling = {}
    for line in parameters.splitlines():
        name, _, value = line.partition(" ")
        if name in _SAMPLING:
            with suppress(msgspec.DecodeError):
                sampling[_SAMPLING[name]] = msgspec.json.decode(value)
    return sampling
