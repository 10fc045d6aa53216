"""The fields of its request that a response repeats. Open Responses wants each of them, and each of their members."""

from collections.abc import Mapping
from typing import Any, Final

from unspool.chat.fields import objects
from unspool.protocols.responses.tools import is_hosted
from unspool.signatures import Json

# What stands for a field that the request leaves out.
_DEFAULTS: Final[dict[str, Any]] = {
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "store": True,
    "text": {},
    "tool_choice": "auto",
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# These are so whatever the request says.
_FIXED: Final[dict[str, Any]] = {
    "background": False,
    "service_tier": "default",
    "top_logprobs": 0,
    "truncation": "disabled",
}
_SCHEMA_FORMAT: Final[dict[str, Any]] = {"name": "response", "description": None, "strict": False}
# A function that leaves `strict` out may get a grammar, but is promised nothing. The response says so.
_FUNCTION: Final[dict[str, Any]] = {"type": "function", "description": None, "parameters": None, "strict": False}


def echoed_fields(body: Json) -> dict[str, Any]:
    """For a request that has been checked."""
    echoed = _filled({name: body.get(name) for name in _DEFAULTS}, _DEFAULTS) | _FIXED
    echoed["text"] = text = _filled(echoed["text"], {"format": {"type": "text"}})
    if text["format"].get("type") == "json_schema":
        text["format"] = _filled(text["format"], _SCHEMA_FORMAT)
    if echoed["reasoning"] is not None:
        echoed["reasoning"] = _filled(echoed["reasoning"], {"effort": None, "summary": None})
    choice = echoed["tool_choice"]
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        echoed["tool_choice"] = _filled(choice, {"mode": "auto"})
    echoed["tools"] = [_tool(tool) for tool, _ in objects(body.get("tools"), "tools") if not is_hosted(tool)]
    return echoed


def _tool(tool: Json) -> Json:
    if tool.get("type") in ("function", None):
        return _filled(tool, _FUNCTION)
    return tool


def _filled(given: Json, defaults: Json) -> dict[str, Any]:
    """A copy in which each default stands in for a member that is missing or null."""
    return {**given, **{name: value for name, value in defaults.items() if given.get(name) is None}}
