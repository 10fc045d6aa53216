"""Chat Completions' two rarer kinds of tool, custom tools and the older `functions`, as function tools and back."""

from typing import Any

from unspool.errors import RequestError
from unspool.protocols.custom_tools import custom_function, custom_input
from unspool.protocols.fields import named, objects, text
from unspool.protocols.request import field
from unspool.signatures import Json


class RarerTools:
    """`request` is the same request with function tools alone."""

    def __init__(self, request: Json) -> None:
        self._custom: set[str] = set()
        self._is_older = bool(request.get("functions"))
        if self._is_older and request.get("tools"):
            raise RequestError("Give either tools or functions, not both.", "functions")
        if self._is_older:
            tools = [{"type": "function", "function": each} for each, _ in objects(request["functions"], "functions")]
            choice = request.get("function_call") or "auto"
            choice = named(text(choice, "name", "function_call")) if isinstance(choice, dict) else choice
            self.request = {**request, "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        else:
            tools = [self._function(tool, param) for tool, param in objects(request.get("tools"), "tools")]
            self.request = {**request, "tools": tools, "tool_choice": _choice(request.get("tool_choice") or "auto")}

    def delta(self, index: int, id: str, name: str, arguments: str) -> dict[str, Any]:
        """For a whole call."""
        call = self._call({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        return {"function_call": call["function"]} if self._is_older else {"tool_calls": [{"index": index, **call}]}

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        if calls := [self._call(call) for call in message.pop("tool_calls", ())]:
            message |= {"function_call": calls[0]["function"]} if self._is_older else {"tool_calls": calls}
        return message

    def finish_reason(self, reason: str) -> str:
        return "function_call" if self._is_older and reason == "tool_calls" else reason

    def _function(self, tool: Json, param: str) -> Any:
        if tool.get("type") != "custom":
            return tool
        custom, param = field(tool, "custom", dict, {}, f"{param}."), f"{param}.custom"
        self._custom.add(name := text(custom, "name", param))
        syntax = field(custom, "format", dict, {}, f"{param}.").get("grammar")
        return custom_function(name, text(custom, "description", param, ""), syntax)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._custom:
            return call
        return {"id": call["id"], "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "custom", "custom": {"name": str(name)}}:
            return named(name)
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools)} as allowed}:
            return {**choice, "allowed_tools": {**allowed, "tools": [_choice(tool) for tool in tools]}}
    return choice
