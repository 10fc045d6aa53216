"""Reading the fields of a request that bear on the output."""

from collections.abc import Mapping
from typing import Any, Final

from unspool.chat.request import callable_tools
from unspool.chat.tools import read_response_format, read_tool_choice, read_tools
from unspool.errors import InputError, RequestError
from unspool.formats.call_ids import index_after
from unspool.formats.format import Format
from unspool.parsing.options import Options, as_stop_strings
from unspool.parsing.tools import Tools

MAX_CHOICES: Final = 128

_KINDS: Final[dict[type, str]] = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object"}


def field(request: Any, name: str, kind: type, default: Any, parent: str = "") -> Any:
    if not isinstance(request, dict) and not isinstance(request, Mapping):
        raise RequestError(f"The request must be a dict, not {type(request).__name__}.")
    value = request.get(name)
    if value is None:
        return default
    if type(value) is not kind:
        raise RequestError(f"{parent}{name} must be {_KINDS[kind]}, not {value!r}.", parent + name)
    if type(value) is int and value < 0:
        raise RequestError(f"{name} cannot be negative.", name)
    return value


def choice_count(request: Any, most: int) -> int:
    count: int = field(request, "n", int, 1)
    if not 1 <= count <= most:
        raise RequestError(f"n must be from 1 to {most}, not {count}.", "n")
    return count


def stop_strings(request: Any) -> list[str]:
    try:
        return as_stop_strings(request.get("stop"))
    except InputError as error:
        raise RequestError(str(error), "stop") from None


def stop_ids(request: Any) -> list[int] | None:
    ids = request.get("stop_token_ids")
    if ids is not None and not (isinstance(ids, (list, tuple)) and all([type(each) is int for each in ids])):
        raise RequestError("stop_token_ids must be a list of token ids.", "stop_token_ids")
    return list(ids) if ids else None


def chat_options(format: Format, request: Any, prompt: Any, hold: Any) -> Options:
    """How to read the output of a Chat Completions request. The other protocols' requests are put in that shape."""
    choice = read_tool_choice(request.get("tool_choice"), field(request, "parallel_tool_calls", bool, True))
    tools = callable_tools(read_tools(request.get("tools")), choice)
    messages = request.get("messages") or ()
    ids = (str(call.get("id")) for each in messages if isinstance(each, dict) for call in each.get("tool_calls") or ())
    return Options(
        Tools({tool.name: tool.parameters for tool in tools}, strict=frozenset([t.name for t in tools if t.strict])),
        prompt=prompt,
        stop=stop_strings(request),
        hold=hold,
        json_answer=read_response_format(request.get("response_format")) is not None,
        max_calls=None if choice.parallel else 1,
        call_index=index_after(format.call_id, ids),
        stop_ids=stop_ids(request),
    )
