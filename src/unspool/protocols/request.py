"""Reading the fields of a request that bear on the output."""

from collections.abc import Mapping
from typing import Any, Final

from unspool.errors import InputError, RequestError
from unspool.formats.call_ids import index_after
from unspool.formats.format import Format
from unspool.parsing.options import Options, as_stop_strings
from unspool.parsing.tools import Tools, chosen_tools, tools_among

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
    max_calls = None if field(request, "parallel_tool_calls", bool, True) else 1
    index = index_after(format.call_id, request.get("messages"))
    wanted = request.get("response_format")
    is_json = isinstance(wanted, dict) and wanted.get("type") in ("json_object", "json_schema")
    tools, stops = _offered_tools(request), stop_strings(request)
    return Options(tools, prompt, stops, hold, False, None, max_calls, index, is_json, stop_ids(request))


def _offered_tools(request: Any) -> Tools:
    choice, definitions = request.get("tool_choice"), request.get("tools")
    if not isinstance(choice, dict) and choice not in (None, "none", "auto", "required"):
        raise RequestError(f"tool_choice must be none, auto, required or an object, not {choice!r}.", "tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools" and isinstance(definitions, (list, tuple)):
        definitions = tools_among(definitions, chosen_tools(choice)[1] or [])
    try:
        return Tools([] if definitions is None or choice == "none" else definitions, strict=True)
    except InputError as error:
        raise RequestError(str(error), "tools") from None
