"""Custom tools and the older `functions`: to the model they are function tools, and their calls are put back."""

from typing import Any, Final

from msgspec import Struct

from unspool.chat.fields import Name, objects, read
from unspool.chat.request import Tool, ToolChoice
from unspool.chat.shared import once, shared_like
from unspool.chat.tools import read_tool, read_tool_choice, usual_tools
from unspool.errors import RequestError
from unspool.protocols.custom_tools import custom_input, custom_tool
from unspool.signatures import Json


class _Grammar(Struct):
    definition: str | None = None


class _Format(Struct):
    grammar: _Grammar | None = None


class _Custom(Struct):
    name: Name
    description: str | None = None
    format: _Format | None = None


class _CustomTool(Struct):
    custom: _Custom


class ToolAdapter:
    """Puts complete calls in the shape that the request's kind of tool has."""

    def __init__(self, custom_names: frozenset[str] = frozenset(), *, uses_functions: bool = False) -> None:
        self._custom_names: Final = custom_names
        self._uses_functions: Final = uses_functions

    def delta(self, index: int, id: str, name: str, arguments: str) -> dict[str, Any]:
        """The delta of a frame that has one whole call."""
        call = self._call({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        if self._uses_functions:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": index, **call}]}

    def adapt_message(self, message: dict[str, Any]) -> None:
        calls = [self._call(call) for call in message.pop("tool_calls", ())]
        if calls and self._uses_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls

    def finish_reason(self, reason: str) -> str:
        if self._uses_functions and reason == "tool_calls":
            return "function_call"
        return reason

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._custom_names:
            return call
        return {"id": call["id"], "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


def read_chat_tools(
    body: Json, *, parallel: bool, output_only: bool
) -> tuple[list[Tool], ToolChoice, ToolAdapter | None]:
    """Check a request's tools and its choice among them. Function tools alone need no adapter."""
    if body.get("functions"):
        return _read_functions(body)
    tools: list[Tool]
    if body.get("tools") is None:
        tools, adapter = [], None
    elif output_only:
        tools, adapter = _read_tools(body["tools"], skips_unknown=True)
    else:
        tools, adapter = once(body["tools"], _read_tools)
    return tools, read_tool_choice(body.get("tool_choice"), parallel), adapter


def _read_tools(definitions: object, skips_unknown: bool = False) -> tuple[list[Tool], ToolAdapter | None]:
    if usual := usual_tools(definitions):
        return shared_like(definitions, usual), None
    tools: list[Tool] = []
    custom_names: set[str] = set()
    for given, param in objects(definitions, "tools"):
        kind = given.get("type", "function")
        if kind == "custom":
            custom = read(given, _CustomTool, param).custom
            custom_names.add(custom.name)
            tools.append(custom_tool(custom.name, custom.description, _grammar_of(custom)))
        elif kind == "function" or not skips_unknown:
            tools.append(read_tool(given, param))
    adapter = ToolAdapter(frozenset(custom_names)) if custom_names else None
    return shared_like(definitions, tools), adapter


def _read_functions(body: Json) -> tuple[list[Tool], ToolChoice, ToolAdapter]:
    if body.get("tools"):
        raise RequestError("Give either tools or functions, not both.", "functions")
    tools = [read_tool(function, param) for function, param in objects(body["functions"], "functions")]
    choice = read_tool_choice(body.get("function_call"), parallel=False, param="function_call")
    return tools, choice, ToolAdapter(uses_functions=True)


def _grammar_of(tool: _Custom) -> str | None:
    if tool.format is None or tool.format.grammar is None:
        return None
    return tool.format.grammar.definition
