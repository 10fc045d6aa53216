"""The tools that an output may call, as the parser needs to know them."""

from collections.abc import Callable, Mapping
from typing import Any, Final, final

from unspool.errors import InputError
from unspool.parsing.schema import Schema
from unspool.parsing.validation import check_schema

_UNKNOWN: Final = Schema([], None, {})
_NO_NAMES: Final[frozenset[str]] = frozenset()


@final
class Tools:
    """The tools of one request.

    `parameters` has each tool's schema by its name, or is None if the tools are unknown. The calls of the `strict`
    tools are checked against their schemas, and with `validates` all calls are. `can_run` has a further check of
    the arguments, for those tools that have one.
    """

    def __init__(
        self,
        parameters: dict[str, Any] | None,
        *,
        strict: frozenset[str] = _NO_NAMES,
        validates: bool = False,
        can_run: dict[str, Callable[[str], bool]] | None = None,
    ) -> None:
        self.known: Final = parameters is not None
        self.parameters: Final[dict[str, Any]] = {} if parameters is None else parameters
        self.callable: Final = parameters is None or len(parameters) > 0  # whether there is any to call
        self.strict: Final = strict
        self.validates: Final = validates
        self.can_run: Final = can_run
        self._schemas: dict[str, Schema] | None = None  # most streams call no tool

    def offers(self, name: str) -> bool:
        return name in self.parameters

    def allows(self, name: str) -> bool:
        """Whether a tool was offered, or may have been."""
        return not self.known or self.offers(name)

    def have_argument(self, key: str) -> bool:
        """Whether any of the tools has an argument of this name."""
        return any([self.schema(name).declares(key) for name in self.parameters])

    def named_in(self, text: str) -> bool:
        """Whether any tool's name stands in the text."""
        return any([name in text for name in self.parameters])

    def named_at_end(self, text: str) -> bool:
        """Whether the text's last word is a tool's name."""
        return any([text.endswith(name) and not text[: -len(name)][-1:].isalnum() for name in self.parameters])

    def schema(self, name: str) -> Schema:
        parameters = self.parameters.get(name)
        if parameters is None:
            return _UNKNOWN
        if self._schemas is None:
            self._schemas = {}
        if name not in self._schemas:
            self._schemas[name] = Schema([parameters], parameters, {})
        return self._schemas[name]


UNKNOWN_TOOLS: Final = Tools(None)


def as_tools(definitions: object, validate: bool = False) -> Tools:
    """Read the `tools` argument of a stream or a parse. Tools of another type than `function` are passed over."""
    if definitions is None:
        return UNKNOWN_TOOLS
    if not isinstance(definitions, (list, tuple)):
        raise InputError(f"tools must be a list of OpenAI tool definitions or None, not {type(definitions).__name__}")
    parameters: dict[str, Any] = {}
    for index, tool in enumerate(definitions):
        function = _function(tool)
        if function is not None:
            parameters[function["name"]] = function.get("parameters")
        elif not _is_mapping(tool) or tool.get("type", "function") == "function":
            example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise InputError(f"tools[{index}] has no function name; a tool looks like {example}")
    if validate:
        for name, schema in parameters.items():
            check_schema(name, schema)
    return Tools(parameters, validates=validate)


def _function(tool: Any) -> Any:
    """Find a tool's function, with or without its wrapper; None if it has none with a name."""
    if not _is_mapping(tool):
        return None
    function = tool.get("function", tool)
    if not _is_mapping(function):
        return None
    name = function.get("name")
    return function if isinstance(name, str) and name else None


def _is_mapping(value: object) -> bool:
    return isinstance(value, dict) or isinstance(value, Mapping)  # noqa: SIM101 - the first test is much cheaper
