"""Rule 25: the model sees every tool, and all of each schema.

Some templates print a tool in a notation of their own, and leave out what that lacks. To see what, the tool is rendered
once with a unique number, a tracer, in the place of each name and value. Those that do not come out are written into
its description. A tool of which nothing is left out stays as it is.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from unspool.formats import Format
from unspool.formats.writing import write_turn
from unspool.interrupts import pause
from unspool.prompts.notations import to_json
from unspool.prompts.probes import CONTENT, KEYS, NAMES
from unspool.prompts.schemas import (
    DEFINITIONS,
    NAMED_SCHEMAS,
    SUBSCHEMAS,
    UNIONS,
    in_outline,
    simplified,
    with_defaults,
    with_function,
    without_default_values,
)
from unspool.signatures import Json

# Keywords that tell a model nothing, or that no tracer can stand for.
_UNTRACED = frozenset({"$comment", "$id", "$schema", "title", "required", "nullable", "type", "$ref"})
_FIRST_TRACER = 735190000000000
_TRACER = re.compile(r"73519\d{10}")
_NOTE = "More about the parameters, in JSON Schema:"
# For a template that breaks on a tool. Each keeps less of it than the one before.
_REDUCTIONS: tuple[Callable[[Json], Json], ...] = (lambda tool: tool, with_defaults, without_default_values, in_outline)
# It has one of each kind of thing that some template leaves out.
_RICH_SCHEMA: Json = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "A value.", "enum": ["a"], "pattern": "a"},
        "list": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer", "maximum": 1}}}},
        "union": {"anyOf": [{"$ref": "#/$defs/Part"}, {"type": "null"}], "default": "a"},
        "part": {"$ref": "#/$defs/Whole"},
    },
    "$defs": {
        "Part": {"type": "string", "description": "A value."},
        "Whole": {"properties": {"whole": {"$ref": "#/$defs/Whole"}}},
    },
}
_SCHEMA_WITHOUT_PROPERTIES: Json = {"type": "object", "properties": {}, "anyOf": [_RICH_SCHEMA]}


def tool_list(tools: Sequence[Json], format: Format) -> str:
    """A paragraph for the system prompt, where the template never shows tools."""
    name, arguments = "tool_name", {"parameter": "value"}
    if format.reads_calls:
        example = write_turn(format, calls=[(name, arguments)]).strip()
    else:
        example = to_json({"name": name, "arguments": arguments})
    listed = "\n".join([to_json(tool["function"]) for tool in tools])
    return f"You can call these tools:\n\n{listed}\n\nWrite a call in this form:\n\n{example}"


class _Trace(NamedTuple):
    """A value with tracers in it. `lost` takes those that were shown, and gives what was not; None if nothing."""

    value: Any
    lost: Callable[[set[str]], Any]


class ToolFitter:
    """Fits tools to one template. `render` gives the prompt with one tool, or "" if the template refuses it.

    `template_strings` are the strings in its source.
    """

    def __init__(self, render: Callable[[Json], str], template_strings: Sequence[str]) -> None:
        self._render = render
        self._template_strings = frozenset(template_strings)
        self._skipped_names: dict[tuple[str, bool], bool] = {}
        self._numbers = count(_FIRST_TRACER)

    def shows_everything(self) -> bool:
        """Whether the template prints a schema whole, whatever is in it."""
        tools = map(_probe_tool, (_RICH_SCHEMA, _SCHEMA_WITHOUT_PROPERTIES))
        return all(self._render(tool) and self._lost(tool) is None for tool in tools)

    def fitted(self, tool: Json) -> Json:
        """The tool in a form that the template takes, and of which it shows everything."""
        if self._render(tool) and self._lost(tool) is None:
            return tool
        schema = tool["function"].get("parameters") or {}
        plainer = with_function(tool, parameters=simplified(schema)) if schema else tool
        for reduce in _REDUCTIONS:
            if self._render(reduced := reduce(plainer)):
                return _noted(reduced, self._lost(plainer, reduce))
        return _noted(with_defaults(with_function(tool, parameters=None)), schema or None)

    def _lost(self, tool: Json, reduce: Callable[[Json], Json] = _REDUCTIONS[0]) -> Any:
        """The part of the tool's schema that is not shown, once `reduce` and the template have had it."""
        schema = tool["function"].get("parameters")
        if not schema:
            return None
        trace = self._schema(schema, depth=0)
        prompt = self._render(reduce(with_function(tool, parameters=trace.value)))
        return trace.lost(set(_TRACER.findall(prompt)))

    def _schema(self, schema: object, depth: int) -> _Trace:
        """Trace a schema, or a list of them."""
        pause()
        if isinstance(schema, list):
            options = [self._schema(each, depth) for each in schema]
            return _all_or_nothing(schema, [each.value for each in options], options)
        if not isinstance(schema, Mapping):
            return _untraced(schema)
        return _each({key: self._keyword(key, value, depth) for key, value in schema.items()})

    def _keyword(self, key: str, value: object, depth: int) -> _Trace:
        is_choice = (key in UNIONS or key == "type") and isinstance(value, list)
        if (is_choice or key == "$ref") and key not in self._shown_keywords:
            return _Trace(value, lambda shown: value)
        if key in _UNTRACED:
            return _untraced(value)
        if key in SUBSCHEMAS:
            return self._schema(value, depth + 1)
        if key in DEFINITIONS and isinstance(value, Mapping):  # references need their names
            return _each({name: self._schema(schema, depth + 1) for name, schema in value.items()})
        if key in NAMED_SCHEMAS and isinstance(value, Mapping):
            return self._members(value, depth)
        return self._value(value)

    def _members(self, members: Json, depth: int) -> _Trace:
        """Trace named schemas, and their names."""
        names = {name: self._tracer() for name in members}
        schemas = {name: self._schema(schema, depth + 1) for name, schema in members.items()}

        def lost_of(name: str, shown: set[str]) -> Any:
            if names[name] not in shown or self._is_skipped(name, is_nested=depth > 0):
                return members[name]
            return schemas[name].lost(shown)

        return _Trace(
            {names[name]: trace.value for name, trace in schemas.items()},
            lambda shown: _unless_empty({name: lost_of(name, shown) for name in members}),
        )

    def _value(self, value: object) -> _Trace:
        """Trace a keyword's value, such as a description or a bound."""
        if isinstance(value, list):
            # A template shows all of a list or none of it, so one tracer is enough.
            first = [self._value(each) for each in value[:1]]
            return _all_or_nothing(value, [*(each.value for each in first), *value[1:]], first)
        if isinstance(value, bool) or value in (None, "", {}):
            return _untraced(value)
        tracer = self._tracer()
        stand_in: object = tracer
        if isinstance(value, int | float):
            stand_in = int(tracer)
        elif isinstance(value, Mapping):
            stand_in = {**value, tracer: 0}
        return _Trace(stand_in, lambda shown: None if tracer in shown else value)

    def _tracer(self) -> str:
        return str(next(self._numbers))

    def _is_skipped(self, name: str, is_nested: bool) -> bool:
        """Whether the template takes a property of this name for a keyword, and leaves it out."""
        if name not in self._template_strings:
            return False
        if (name, is_nested) not in self._skipped_names:
            prompts = []
            for key in (name, KEYS[1]):
                schema = {"type": "object", "properties": {key: {"type": "string", "description": CONTENT}}}
                if is_nested:
                    schema = {"type": "object", "properties": {KEYS[0]: schema}}
                prompts.append(self._render(with_defaults(_probe_tool(schema))))
            self._skipped_names[name, is_nested] = prompts[0].count(CONTENT) < prompts[1].count(CONTENT)
        return self._skipped_names[name, is_nested]

    @cached_property
    def _shown_keywords(self) -> set[str]:
        """Which of the keywords that name a type are shown. No tracer can stand for a type."""

        def prompt(key: str, kind: str) -> str:
            values = {"type": ["boolean", kind], "$ref": f"#/$defs/{kind}"}
            value = values.get(key, [{"type": "boolean"}, {"type": kind}])
            definitions = {each: {"type": each} for each in ("string", "number")}
            schema = {"type": "object", "properties": {KEYS[0]: {key: value}}, "$defs": definitions}
            return self._render(_probe_tool(schema))

        return {key for key in ("type", "$ref", *UNIONS) if prompt(key, "string") != prompt(key, "number")}


def _probe_tool(schema: Json) -> Json:
    return {"type": "function", "function": {"name": NAMES[0], "description": "A tool.", "parameters": schema}}


def _noted(tool: Json, lost: object) -> Json:
    """The tool with what was lost of its schema at the end of its description."""
    if lost is None:
        return tool
    description = tool["function"].get("description") or ""
    return with_function(tool, description=f"{description} {_NOTE} {to_json(lost)}".lstrip())


def _untraced(value: object) -> _Trace:
    return _Trace(value, lambda shown: None)


def _each(members: dict[str, _Trace]) -> _Trace:
    return _Trace(
        {key: trace.value for key, trace in members.items()},
        lambda shown: _unless_empty({key: trace.lost(shown) for key, trace in members.items()}),
    )


def _all_or_nothing(whole: object, value: object, parts: list[_Trace]) -> _Trace:
    """The trace of a list, which counts as lost as a whole if any part is."""
    return _Trace(value, lambda shown: whole if any(each.lost(shown) is not None for each in parts) else None)


def _unless_empty(lost: dict[str, Any]) -> dict[str, Any] | None:
    return {key: value for key, value in lost.items() if value is not None} or None
