"""The tools that a request offers, and holding a call to them."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final, final

from unspool.errors import InputError, RequestError
from unspool.parsing.schema import Schema
from unspool.parsing.strict import Allowance, first_error

_UNKNOWN: Final = Schema([], None, {})


@final
class Tools:
    """OpenAI tool definitions. Most streams call no tool, so nothing is built until one is looked up.

    With `validate` every call is held to its schema, and with `strict` those of the tools that ask for it.
    """

    def __init__(self, tools: Any, validate: bool = False, strict: bool = False) -> None:
        self._strict = strict
        self.known = tools is not None
        self._definitions: Any = tools if isinstance(tools, (list, tuple)) else ()
        self._parameters: dict[str, Any] | None = None
        self._schemas: dict[str, Schema] | None = None
        self.callable = not self.known  # whether there is any to call
        if tools is not None and not isinstance(tools, (list, tuple)):
            raise InputError(f"tools must be a list of OpenAI tool definitions or None, not {type(tools).__name__}")
        for index, tool in enumerate(self._definitions):
            if _function(tool) is not None:
                self.callable = True
            elif not _is_mapping(tool) or tool.get("type", "function") == "function":
                example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise InputError(f"tools[{index}] has no function name; a tool looks like {example}")
        self._validators = (
            {name: validator(name, each) for name, each in self.parameters().items()} if validate else None
        )

    def offers(self, name: str) -> bool:
        return name in self.parameters()

    def have_argument(self, key: str) -> bool:
        return any([self.schema(name).declares(key) for name in self.parameters()])

    def named_in(self, text: str) -> bool:
        return any([name in text for name in self.parameters()])

    def named_at_end(self, text: str) -> bool:
        return any([text.endswith(name) and not text[: -len(name)][-1:].isalnum() for name in self.parameters()])

    def allows(self, name: str) -> bool:
        return not self.known or self.offers(name)

    def schema(self, name: str) -> Schema:
        parameters = self.parameters().get(name)
        if parameters is None:
            return _UNKNOWN
        if self._schemas is None:
            self._schemas = {}
        if name not in self._schemas:
            self._schemas[name] = Schema([parameters], parameters, {})
        return self._schemas[name]

    def fault(self, name: str, arguments: str, allowance: Allowance) -> str:
        """What is wrong with a complete call's arguments, or ""."""
        if arguments.count(":") > 1:
            try:
                _decode_strictly(arguments)
            except KeyError as repeated:
                return f"a key is repeated: {repeated}"
        if self._validators is not None:
            return violation(self._validators[name], arguments) if name in self._validators else ""
        for tool in self._definitions if self._strict else ():
            function = _function(tool)
            if function is not None and function["name"] == name and function.get("strict") is True:
                try:
                    return _described(first_error(function.get("parameters") or {}, arguments, allowance))
                except TimeoutError:
                    return "the arguments cannot be checked: it takes too long"
        return ""

    def parameters(self) -> dict[str, Any]:
        """Each tool's schema, by its name."""
        if self._parameters is None:
            functions = [_function(tool) for tool in self._definitions]
            self._parameters = {function["name"]: function.get("parameters") for function in functions if function}
        return self._parameters


def tools_among(tools: Any, names: list[str]) -> list[Any]:
    return [tool for tool in tools if (_function(tool) or {}).get("name") in names]


def chosen_tools(tool_choice: Any) -> tuple[str, list[str] | None]:
    """Whether calls are "none", "auto" or "required", and the names to which they are limited, if any."""
    if tool_choice is None or tool_choice in ("none", "auto", "required"):
        return tool_choice or "auto", None
    kind = tool_choice.get("type") if _is_mapping(tool_choice) else None
    allowed = {"mode": "required", "tools": [tool_choice]} if kind == "function" else None
    if kind == "allowed_tools":
        allowed = tool_choice.get("allowed_tools")
    if allowed is not None and _is_mapping(allowed) and isinstance(allowed.get("tools"), (list, tuple)):
        mode: Any = allowed.get("mode", "auto")
        functions = [_function(tool) for tool in allowed["tools"]]
        if mode in ("auto", "required") and None not in functions:
            return mode, [function["name"] for function in functions]
    raise RequestError(
        'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
        '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}.',
        "tool_choice",
    )


def _refuse_repeats(members: list[tuple[str, Any]]) -> None:
    seen: set[str] = set()
    for key, _ in members:
        if key in seen:
            raise KeyError(key)
        seen.add(key)


# Numbers are left as text, since Python refuses a very long one.
_decode_strictly: Final = json.JSONDecoder(object_pairs_hook=_refuse_repeats, parse_int=str, parse_float=str).raw_decode


def _function(tool: Any) -> Any:
    """A tool's function, with or without its wrapper; None if it has none with a name."""
    function = tool.get("function", tool) if _is_mapping(tool) else None
    name = function.get("name") if function is not None and _is_mapping(function) else None
    return function if isinstance(name, str) and name else None


def _is_mapping(value: object) -> bool:
    return isinstance(value, dict) or isinstance(value, Mapping)  # noqa: SIM101 - the first test is much cheaper


_LONGEST_MESSAGE = 200


def validator(name: str, schema: Any) -> Any:
    try:
        return _validator(json.dumps({} if schema is None else schema))
    except Exception as error:  # a SchemaError, or whatever `json` makes of an object that is not JSON
        reason = getattr(error, "message", error)
        raise InputError(f"The parameters of the tool {name!r} are not a JSON Schema: {reason}") from None


@lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(text)
    kind: Any = validator_for(schema, Draft202012Validator)
    kind.check_schema(schema)
    # The default registry would download a remote `$ref`.
    return kind(schema, registry=Registry())


def violation(checker: Any, arguments: str) -> str:
    """The first way in which the arguments break the schema, or ""."""
    try:
        error = next(checker.iter_errors(json.loads(arguments)), None)
    except Exception as failure:  # a `$ref` that leads outside the schema, or a number past Python's limits
        return f"the arguments cannot be checked: {failure}"[:_LONGEST_MESSAGE]
    return _described(error)


def _described(error: Any) -> str:
    if error is None:
        return ""
    return f"the arguments break the schema's {error.validator!r}: {error.json_path}: {error.message}"[
        :_LONGEST_MESSAGE
    ]
