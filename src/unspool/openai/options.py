"""The fields of a Chat Completions request that bear on the output."""

from collections.abc import Mapping
from typing import Any, Final, final

from unspool.errors import InputError, RequestError
from unspool.parsing.stops import as_stop_strings
from unspool.parsing.tools import Tools

MAX_CHOICES: Final = 128

_KINDS: Final[dict[type, str]] = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object"}


@final
class ChatOptions:
    def __init__(self, request: Any) -> None:
        if not isinstance(request, dict) and not isinstance(request, Mapping):
            raise RequestError(f"The request must be a dict, not {type(request).__name__}.")
        self.model: str = field(request, "model", str, "")
        self.n = choice_count(request)
        self.stops = stop_strings(request)
        self.include_usage = includes_usage(request)
        self.logprobs: bool = field(request, "logprobs", bool, False)
        self.top_logprobs: int = field(request, "top_logprobs", int, 0)
        if self.top_logprobs < 0:
            raise RequestError("top_logprobs cannot be negative.", "top_logprobs")
        self.max_calls = None if field(request, "parallel_tool_calls", bool, True) else 1
        self.tools = _offered_tools(request)
        self._messages = request.get("messages")

    def earlier_calls(self) -> int:
        messages = self._messages if isinstance(self._messages, list) else []
        lists = [message.get("tool_calls") for message in messages if isinstance(message, dict)]
        return sum([len(calls) for calls in lists if isinstance(calls, list)])


def field(request: Any, name: str, kind: type, default: Any, parent: str = "") -> Any:
    value = request.get(name)
    if value is None:
        return default
    if type(value) is not kind:
        raise RequestError(f"{parent}{name} must be {_KINDS[kind]}, not {value!r}.", parent + name)
    return value


def choice_count(request: Any) -> int:
    count: int = field(request, "n", int, 1)
    if not 1 <= count <= MAX_CHOICES:
        raise RequestError(f"n must be from 1 to {MAX_CHOICES}, not {count}.", "n")
    return count


def stop_strings(request: Any) -> list[str]:
    try:
        return as_stop_strings(request.get("stop"))
    except InputError as error:
        raise RequestError(str(error), "stop") from None


def includes_usage(request: Any) -> bool:
    return bool(field(field(request, "stream_options", dict, {}), "include_usage", bool, False, "stream_options."))


def _offered_tools(request: Any) -> Tools:
    choice = request.get("tool_choice")
    if not isinstance(choice, dict) and choice not in (None, "none", "auto", "required"):
        raise RequestError(f"tool_choice must be none, auto, required or an object, not {choice!r}.", "tool_choice")
    definitions = request.get("tools")
    try:
        return Tools([] if definitions is None or choice == "none" else definitions)
    except InputError as error:
        raise RequestError(str(error), "tools") from None
