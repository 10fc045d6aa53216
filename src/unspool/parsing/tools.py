"""The tools that a request offers."""

from collections.abc import Mapping
from typing import Any, final

from unspool.errors import InputError
from unspool.parsing.schema import Schema


@final
class Tools:
    """OpenAI tool definitions, by name. Schemas are looked into only when a call needs them."""

    def __init__(self, tools: object) -> None:
        self.known = tools is not None
        self._parameters: dict[str, Any] = {}
        if tools is None:
            return
        if not isinstance(tools, (list, tuple)):
            raise InputError(f"tools must be a list of OpenAI tool definitions or None, not {type(tools).__name__}")
        for index, tool in enumerate(tools):
            function = tool.get("function", tool) if _is_mapping(tool) else None
            name = function.get("name") if function is not None and _is_mapping(function) else None
            if function is not None and isinstance(name, str) and name:
                self._parameters[name] = function.get("parameters")
            elif not _is_mapping(tool) or tool.get("type", "function") == "function":
                example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise InputError(f"tools[{index}] has no function name; a tool looks like {example}")

    def any(self) -> bool:
        return not self.known or bool(self._parameters)

    def offers(self, name: str) -> bool:
        return name in self._parameters

    def allows(self, name: str) -> bool:
        return not self.known or name in self._parameters

    def schema(self, name: str) -> Schema:
        parameters = self._parameters.get(name)
        return Schema([parameters], parameters)


def _is_mapping(value: object) -> bool:
    return isinstance(value, dict) or isinstance(value, Mapping)  # noqa: SIM101 - the first test is 20 times cheaper
