"""The tools of a Messages request, as they are in force at the end of its conversation."""

import json
from copy import copy
from typing import Any, Final, Self

from msgspec import Struct

from unspool.chat.fields import Name, as_object, objects, one_of, read, refuse
from unspool.chat.history import read_arguments
from unspool.chat.request import Tool, ToolChoice
from unspool.chat.shared import prefer_shared, shared_like
from unspool.chat.tools import function_tool, named_choice
from unspool.errors import RequestError
from unspool.interrupts import pause
from unspool.protocols.fields import paragraphs
from unspool.protocols.messages.client_tools import FAMILIES, client_tool
from unspool.signatures import Json

_HOSTED_SEARCH: Final = "tool_search_tool"
# The types of tool that Anthropic's own servers run start with one of these.
_HOSTED: Final = ("web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset", _HOSTED_SEARCH)


class _Tool(Struct):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Choice(Struct):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Toolbox:
    """Gathers the tools from a request's `tools` and from its blocks. `omitted` are the types of the hosted ones.

    With `skips_unknown`, a type that we cannot show to a model is passed over, and not refused.
    """

    def __init__(self, tools: object, *, skips_unknown: bool = False) -> None:
        self.omitted: list[str] = []
        self._skips_unknown = skips_unknown
        self._functions: dict[str, Tool] = {}
        self._deferred: set[str] = set()
        self._removed: set[str] = set()
        for tool, param in objects(tools, "tools"):
            self._add(tool, param)
        self._first_offer = shared_like(tools, self._shown())

    def copy(self) -> Self:
        """A toolbox that one request may change."""
        other: Self = copy(self)
        other.omitted, other._functions = self.omitted.copy(), self._functions.copy()
        other._deferred, other._removed = self._deferred.copy(), self._removed.copy()
        return other

    def reveal(self, name: str) -> None:
        """Offer this tool, even if it was deferred."""
        self._deferred.discard(name)

    def change(self, block: Json, param: str) -> None:
        """Apply a `tool_addition` or a `tool_removal`."""
        param += ".tool"
        tool = as_object(block.get("tool"), param)
        if tool.get("definition") is not None:
            param += ".definition"
            tool = as_object(tool["definition"], param)
            self._add(tool, param)
        name = read(tool.get("name"), str, f"{param}.name")
        self.reveal(name)
        if block["type"] == "tool_removal":
            self._removed.add(name)
        else:
            self._removed.discard(name)

    def choose(self, value: object) -> ToolChoice:
        """Check a `tool_choice`. The tool that it names is offered, even if it was deferred."""
        if value is None:
            return ToolChoice()
        choice = read(value, _Choice, "tool_choice")
        parallel = not choice.disable_parallel_tool_use
        match one_of(choice.type, ("auto", "any", "tool", "none"), "tool_choice.type"):
            case "auto":
                return ToolChoice("auto", parallel=parallel)
            case "any":
                return ToolChoice("required", parallel=parallel)
            case "none":
                return ToolChoice("none", parallel=parallel)
        if choice.name is None:
            raise RequestError("The field tool_choice.name is required.", "tool_choice.name")
        self.reveal(choice.name)
        return named_choice(choice.name)

    def offered(self) -> list[Tool]:
        """The functions that the model is shown. A deferred one waits for a search, unless that is a hosted one."""
        return prefer_shared(self._shown(), self._first_offer)

    def _shown(self) -> list[Tool]:
        hidden = set(self._removed)
        if not any(kind.startswith(_HOSTED_SEARCH) for kind in self.omitted):
            hidden |= self._deferred
        return [tool for name, tool in self._functions.items() if name not in hidden]

    def _add(self, given: Json, param: str) -> None:
        pause()
        tool = read(given, _Tool, param)
        kind = tool.type or "custom"
        if kind.startswith(_HOSTED):
            if kind not in self.omitted:
                self.omitted.append(kind[:64])
            return
        description: str | None
        parameters: Json | None
        if kind == "custom":
            description, parameters = tool.description, tool.input_schema
        elif built_in := client_tool(kind):
            description, parameters = built_in
        elif self._skips_unknown:
            return
        else:
            kinds = ", ".join(["custom", *(f"{family}_*" for family in FAMILIES)])
            refuse(f"{param}.type", f"a model here can be given {kinds}, but not {kind!r:.80}")

        if tool.name is None:
            raise RequestError(f"The field {param}.name is required.", f"{param}.name")
        if tool.input_examples:
            description = paragraphs(description, _examples(tool.input_examples, f"{param}.input_examples"))
        self._functions[tool.name] = function_tool(tool.name, description, parameters, bool(tool.strict))
        if tool.defer_loading:
            self._deferred.add(tool.name)


def _examples(examples: list[Any], param: str) -> str:
    """Templates have no place for examples, so they go into the description."""
    read_arguments(examples, param)
    return "\n".join(["Examples of its arguments:", *(json.dumps(each, ensure_ascii=False) for each in examples)])
