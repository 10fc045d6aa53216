"""What the readers of the protocols share. Each puts its request in the shape of Chat Completions."""

from collections.abc import Iterator, Mapping
from typing import Any

from unspool.chat.history import read_content
from unspool.chat.request import ChatMessage
from unspool.errors import RequestError
from unspool.signatures import Json

# Every protocol takes these as Chat Completions does, whether or not its own specification has them.
SHARED = frozenset(
    {"model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "grammar", "min_tokens"}
    | {"presence_penalty", "frequency_penalty", "repetition_penalty", "stop", "stop_token_ids", "return_token_ids"}
    | {"chat_template_kwargs"}
)


def chat_request(request: Json, **fields: Any) -> dict[str, Any]:
    given = {name: request.get(name) for name in SHARED if name in request} | fields
    return {name: value for name, value in given.items() if value is not None}


def objects(value: object, param: str) -> Iterator[tuple[Json, str]]:
    """A list's objects, each with the path to it, one by one so that a refusal is quick. Null is an empty list."""
    if not isinstance(value, list | tuple | None):
        raise RequestError(f"{param} must be a list.", param)
    for index, item in enumerate(value or ()):
        if not isinstance(item, dict) and not isinstance(item, Mapping):
            raise RequestError(f"{param}[{index}] must be an object.", f"{param}[{index}]")
        yield item, f"{param}[{index}]"


def text(item: Json, name: str, param: str, default: str | None = None) -> str:
    """A string that is required, unless there is a default."""
    value = default if item.get(name) is None else item[name]
    if not isinstance(value, str):
        raise RequestError(f"{param}.{name} must be a string.", f"{param}.{name}")
    return value


def schema(tool: Json, name: str, param: str) -> Json | None:
    """Checked here, where an error can name the field as the client did."""
    if not isinstance(value := tool.get(name), Mapping | None):
        raise RequestError(f"{param}.{name} must be an object.", f"{param}.{name}")
    return value


def function_tool(name: str, description: object, parameters: object, strict: object) -> dict[str, Any]:
    members = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in members.items() if value is not None}}


def named(name: str) -> dict[str, Any]:
    """A `tool_choice`."""
    return {"type": "function", "function": {"name": name}}


def call(id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_of(content: object, param: str, in_result: bool = False) -> str:
    return ChatMessage("tool" if in_result else "user", read_content(content, param)).text
