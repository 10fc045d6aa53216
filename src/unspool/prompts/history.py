"""OpenAI's messages and tools, checked and put in one shape.

A message of a `History` has a role of `ROLES` and text for content. Each call has an id, and each result names one.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NoReturn

from unspool.errors import RequestError
from unspool.message import Message
from unspool.prompts.hooks import Abandoned, pause
from unspool.prompts.notations import to_json

History = list[dict[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
LONGEST_NAME = 256
# How Mistral and DeepSeek, and Kimi, mark a last message as one to be continued.
PREFILL_FLAGS = ("prefix", "partial")

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEXTS = ("name", "tool_call_id", "refusal", "reasoning", "reasoning_content")
_READ = frozenset({"refusal", "function_call", "tool_calls", "reasoning", "reasoning_content"})


def read_messages(messages: object, before: History | None = None) -> History:
    """`before` is the history that these follow, for results that do not say which call they answer."""
    if not isinstance(messages, list | tuple) or not messages:
        refuse("messages", "it must be a list of at least one message")
    history: History = []
    unanswered = _ids_of(before[-1]) if before else OrderedDict()
    for index, given in enumerate(messages):
        place = len(before or ()) + index
        message = _message(given, f"messages[{index}]", place)
        if message["role"] != "tool":
            unanswered = _ids_of(message)
        else:
            unanswered.pop(message.setdefault("tool_call_id", next(iter(unanswered), f"call_{place}")), None)
        history.append(message)
    return history


def is_prefill(message: Mapping[str, Any]) -> bool:
    return any(message.get(flag) is True for flag in PREFILL_FLAGS)


def read_tools(tools: object) -> list[dict[str, Any]]:
    """Templates print tools as JSON, so their keys stay in the order given."""
    if not isinstance(tools, list | tuple | None):
        refuse("tools", "it must be a list")
    return [_tool(_object(tool, f"tools[{index}]"), f"tools[{index}]") for index, tool in enumerate(tools or ())]


def text_of(content: object, param: str, in_result: bool = False) -> str:
    """Text parts are joined, a line apart. A model may ask a tool for a picture by itself, so that is no error."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        refuse(param, "it must be a string or a list of parts")
    texts = []
    for position, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(kind, str) and (key := _TEXT_KEYS.get(kind)):
            if not isinstance(part.get(key), str):
                refuse(param, f"part {position} needs a string under {key!r}")
            texts.append(part[key])
        elif in_result and isinstance(kind, str):
            what = next((word for word in ("image", "audio", "video") if word in kind), "file")
            texts.append(f"[The tool's {what} is left out, since this model is given only text.]")
        else:
            refuse(param, f"the model takes only text here, but part {position} has the type {kind!r:.80}")
    return "\n".join(texts)


def refuse(param: str, reason: str) -> NoReturn:
    raise RequestError(f"Invalid {param}: {reason}.", param)


def _ids_of(message: Mapping[str, Any]) -> OrderedDict[str, None]:
    """Unlike a dict's, its first key is quick to find however many have been taken out."""
    return OrderedDict.fromkeys(call["id"] for call in message.get("tool_calls", ()))


def _message(given: object, param: str, index: int) -> dict[str, Any]:
    fields = _object(given, param)
    role = "tool" if fields.get("role") == "function" else fields.get("role")
    if role not in ROLES:
        refuse(f"{param}.role", f"it must be one of {', '.join(ROLES)}, not {role!r:.80}")
    if role == "user" and fields.get("content") is None:
        refuse(param, "a user message needs content")
    for key in _TEXTS:
        if key in fields and not isinstance(fields[key], (str, NoneType)):
            refuse(f"{param}.{key}", "it must be a string")

    message = {key: value for key, value in fields.items() if value is not None and key not in _READ}
    content = text_of(fields.get("content"), f"{param}.content", in_result=role == "tool")
    if refusal := fields.get("refusal"):
        content = f"{content}\n{refusal}" if content else refusal
    message["role"], message["content"] = role, content
    if reasoning := fields.get("reasoning_content") or fields.get("reasoning"):
        message["reasoning_content"] = reasoning
    calls = fields.get("tool_calls") or ([{"function": fields["function_call"]}] if fields.get("function_call") else [])
    if not calls:
        return message
    if not isinstance(calls, (list, Sequence)) or isinstance(calls, str):
        refuse(f"{param}.tool_calls", "it must be a list")
    if role != "assistant":
        refuse(f"{param}.tool_calls", "only an assistant makes calls")
    message["tool_calls"] = [
        _call(call, f"{param}.tool_calls[{number}]", f"call_{index}_{number}") for number, call in enumerate(calls)
    ]
    return message


def _call(given: object, param: str, spare_id: str) -> dict[str, Any]:
    call = _object(given, param)
    if call.get("type") == "custom":
        custom = _function(call.get("custom"), f"{param}.custom")
        call = {"id": call.get("id"), "function": {"name": custom["name"], "arguments": {"input": custom.get("input")}}}
    function = _function(call.get("function"), f"{param}.function")
    if not isinstance(call.get("id"), (str, NoneType)):
        refuse(f"{param}.id", "it must be a string")
    try:
        if not isinstance(function.get("arguments"), str):
            to_json(function.get("arguments"), default=dict)
    except Abandoned:
        raise
    except (TypeError, ValueError, RecursionError):
        refuse(f"{param}.function.arguments", "it must be a string, or a value that JSON can hold")
    return {**call, "id": call.get("id") or spare_id, "function": function}


def _tool(tool: Mapping[str, Any], param: str) -> dict[str, Any]:
    if tool.get("type", "function") != "function":
        refuse(f"{param}.type", f"only function tools are taken, not {tool['type']!r:.80}")
    if "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    function = _function(tool["function"], f"{param}.function")
    for key, kind, name in (("description", str, "a string"), ("parameters", (dict, Mapping), "an object")):
        if function.get(key) is not None and not isinstance(function[key], kind):
            refuse(f"{param}.function.{key}", f"it must be {name}")
    return {**({} if "type" in tool else {"type": "function"}), **tool, "function": function}


def _function(given: object, param: str) -> dict[str, Any]:
    function = _object(given, param)
    if not isinstance(name := function.get("name"), str) or not 0 < len(name) <= LONGEST_NAME:
        refuse(f"{param}.name", f"it must be a string of 1 to {LONGEST_NAME} characters")
    return dict(function)


def _object(value: Any, param: str) -> Mapping[str, Any]:
    """Loops append what they got back: our own message, or one of the openai client's."""
    pause()
    if type(value) is dict:
        return value
    if isinstance(value, Message):
        value = value.to_dict()
    elif hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        refuse(param, "it must be an object")
    return value
