"""The tools that a request offers."""

from collections.abc import Mapping
from typing import Any, final

from unspool.errors import InputError
from unspool.parsing.schema import Schema


@final
class Tools:
    """OpenAI tool definitions. Most streams call no tool, so nothing is built until one is looked up."""

    def __init__(self, tools: Any) -> None:
        self.known = tools is not None
        self._definitions: Any = tools or ()
        self._parameters: dict[str, Any] | None = None
        self._any = not self.known
        if tools is not None and not isinstance(tools, (list, tuple)):
            raise InputError(f"tools must be a list of OpenAI tool definitions or None, not {type(tools).__name__}")
        for index, tool in enumerate(self._definitions):
            if _function(tool) is not None:
                self._any = True
            elif not _is_mapping(tool) or tool.get("type", "function") == "function":
                example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise InputError(f"tools[{index}] has no function name; a tool looks like {example}")

    def any(self) -> bool:
        return self._any

    def offers(self, name: str) -> bool:
        return name in self._by_name()

    def allows(self, name: str) -> bool:
        return not self.known or self.offers(name)

    def schema(self, name: str) -> Schema:
        parameters = self._by_name().get(name)
        return Schema([parameters], parameters)

    def _by_name(self) -> dict[str, Any]:
        if self._parameters is None:
            functions = [_function(tool) for tool in self._definitions]
            self._parameters = {function["name"]: function.get("parameters") for function in functions if function}
        return self._parameters


def _function(tool: Any) -> Any:
    """A tool's function, with or without its wrapper; None if it has none with a name."""
    function = tool.get("function", tool) if _is_mapping(tool) else None
    name = function.get("name") if function is not None and _is_mapping(function) else None
    return function if isinstance(name, str) and name else None


def _is_mapping(value: object) -> bool:
    return isinstance(value, dict) or isinstance(value, Mapping)  # noqa: SIM101 - the first test is much cheaper
