"""A record's tools, as files and tables hold them."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from unspool.cli.records import RecordFile
from unspool.errors import InputError
from unspool.parsing.tools import Tools, as_tools


class OfferedTools:
    """OpenAI's `definitions`, or None if they are unknown. Records with the same tools share one of these."""

    def __init__(self, definitions: Any) -> None:
        self.definitions = definitions
        self._read: dict[bool, Tools] = {}

    def for_parser(self, validate: bool) -> Tools:
        if validate not in self._read:
            self._read[validate] = as_tools(self.definitions, validate)
        return self._read[validate]

    def __reduce__(self) -> tuple[Any, ...]:
        return OfferedTools, (self.definitions,)


def read_tools_file(file: str) -> list[Any]:
    """The tools in a file that has a list of them, one a line, or a request with its `tools`."""
    with RecordFile(file) as source:
        records = list(source.records(lambda record: record.read()))
    tools: list[Any] = []
    try:
        for record in records:
            fields = record.read()
            tools += fields["tools"] if isinstance(fields.get("tools"), list) else [fields]
        return list(offered_tools(tools).definitions)
    except InputError as error:
        raise InputError(f"Cannot read tools from {file}: {error}") from None


def offered_tools(value: Any) -> OfferedTools:
    """Read a record's tools, which may still be `msgspec.Raw`."""
    try:
        return _tools_in(msgspec.json.encode(value))
    except UnicodeError:
        raise InputError("tools holds half of a surrogate pair, which is not text") from None


@lru_cache(maxsize=256)
def _tools_in(text: bytes) -> OfferedTools:
    """Tables cannot hold a schema as it is: they store JSON text, or give each tool the others' keys, as nulls."""
    try:
        tools = decoded(json.loads(text))
    except ValueError:
        raise InputError("tools holds a number with too many digits") from None
    if isinstance(tools, list):
        tools = [_as_tool(decoded(tool)) for tool in tools]
    return OfferedTools(tools)


def _as_tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    function = tool.get("function") or tool
    if not isinstance(function, dict):
        return tool
    parameters = decoded(function.get("parameters"))
    if isinstance(parameters, str):
        raise InputError(f"the parameters of the tool {function.get('name')!r} are text that is not JSON")
    return {"type": tool.get("type") or "function", "function": without_nulls(function | {"parameters": parameters})}


def decoded(value: Any) -> Any:
    """What a string of JSON holds. Any other value is given back."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def without_nulls(value: Any) -> Any:
    """The value less its null members, but for that of the schema `{"const": null}`."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if not isinstance(value, dict) or value == {"const": None}:
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}
