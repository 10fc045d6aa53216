"""Rewriting a tool's JSON Schema in the plainer terms that some templates need. Nothing here is ever enforced."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from unspool.interrupts import pause
from unspool.prompts.notations import to_json
from unspool.signatures import Json

UNIONS = ("anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
# Keywords whose value maps names to schemas, and those whose value is a schema or a list of them.
NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
SUBSCHEMAS = (
    *("items", "prefixItems", "additionalProperties", "unevaluatedProperties", "propertyNames", "contains"),
    *("allOf", "not", "if", "then", "else", *UNIONS),
)
# References can make a schema grow exponentially, so only so many characters are ever copied into place.
_MOST_COPIED = 2**16
_DEEPEST_COPY = 8


def with_function(tool: Json, **members: object) -> Json:
    """The tool with these members of its function replaced."""
    return {**tool, "function": {**tool["function"], **members}}


def with_defaults(tool: Json) -> Json:
    """The tool with a description, parameters, and one type for each of them, where it leaves those out."""
    function = tool.get("function")
    if not isinstance(function, Mapping):
        return tool
    parameters = _typed({"type": "object", **(function.get("parameters") or {})})
    return with_function(tool, description=function.get("description") or "", parameters=parameters)


def without_default_values(tool: Json) -> Json:
    """As `with_defaults`, and no parameter has a `default`. Some templates take each for a string."""
    return _with_keywords(with_defaults(tool), lambda keyword: keyword != "default")


def in_outline(tool: Json) -> Json:
    """As `with_defaults`, with only the type and the description of each parameter."""
    return with_defaults(_with_keywords(with_defaults(tool), lambda keyword: keyword in ("type", "description")))


def simplified(schema: Json) -> Json:
    """The schema with its references copied into place, and with `nullable` for a union of one schema and null."""
    return _Simplifier(schema).simplified()


def _with_keywords(tool: Json, keeps: Callable[[str], bool]) -> Json:
    schema = tool["function"]["parameters"]
    if schema["type"] != "object":
        return tool
    properties = {
        name: {keyword: value for keyword, value in parameter.items() if keeps(keyword)}
        for name, parameter in schema["properties"].items()
    }
    return with_function(tool, parameters={**schema, "properties": properties})


def _typed(given: object) -> dict[str, Any]:
    schema = dict(given) if isinstance(given, Mapping) else {}
    schema["type"] = _main_type(schema)
    if schema["type"] == "array":
        schema["items"] = _typed(schema.get("items"))
    elif schema["type"] == "object":
        members = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        schema["properties"] = {key: {"description": "", **_typed(each)} for key, each in members.items()}
        schema = {"required": [], "additionalProperties": {}, **schema}
    return schema


def _main_type(schema: Json) -> object:
    """The first type, other than null, that the schema or one of its options names."""
    options = [each for key in UNIONS if isinstance(schema.get(key), list) for each in schema[key]]
    for each in (schema, *options):
        named = each.get("type") if isinstance(each, Mapping) else None
        for kind in named if isinstance(named, list) else [named]:
            if kind and kind != "null":
                return kind
    return "object" if {"properties", "$ref"} & schema.keys() else "string"


class _Simplifier:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._room = _MOST_COPIED
        self._leaves_reference = False

    def simplified(self) -> Json:
        schema = self._schema({key: value for key, value in self._root.items() if key not in DEFINITIONS}, ("#",))
        if self._leaves_reference:
            return {**schema, **{key: self._root[key] for key in DEFINITIONS if key in self._root}}
        return dict(schema)

    def _schema(self, given: Any, references: tuple[str, ...]) -> Any:
        """`references` are those that led here."""
        pause()
        if isinstance(given, list):
            return [self._schema(each, references) for each in given]
        if not isinstance(given, Mapping):
            return given
        schema = {"type": "object", **given} if "properties" in given else dict(given)
        for key, value in given.items():
            if key in SUBSCHEMAS:
                schema[key] = self._schema(value, references)
            elif key in NAMED_SCHEMAS and isinstance(value, Mapping):
                schema[key] = {name: self._schema(each, references) for name, each in value.items()}
        if isinstance(reference := schema.get("$ref"), str):
            schema = self._with_target(schema, reference, references)
        return _without_null_option(schema)

    def _with_target(self, schema: dict[str, Any], reference: str, references: tuple[str, ...]) -> dict[str, Any]:
        may_copy = reference not in references and len(references) <= _DEEPEST_COPY and self._room > 0
        target = self._target(reference) if may_copy else None
        if target is not None:
            self._room -= len(to_json(target))
            own = {key: value for key, value in schema.items() if key != "$ref"}
            if merged := _merged(self._schema(target, (*references, reference)), own):
                return merged
        self._leaves_reference = True
        return schema

    def _target(self, reference: str) -> Json | None:
        if not reference.startswith("#/"):
            return None
        found: object = self._root
        for step in unquote(reference).split("/")[1:]:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
        return found if isinstance(found, Mapping) else None


def _without_null_option(schema: dict[str, Any]) -> dict[str, Any]:
    kinds = schema.get("type")
    if isinstance(kinds, list) and len(kinds) == 2 and kinds.count("null") == 1:
        schema = {**schema, "type": kinds[1 - kinds.index("null")], "nullable": True}
    for key in (*UNIONS, "allOf"):
        if not isinstance(options := schema.get(key), list):
            continue
        others = [each for each in options if each != {"type": "null"}]
        if len(others) == 1 and isinstance(others[0], Mapping):
            own = {name: value for name, value in schema.items() if name != key}
            if len(options) > 1:
                own["nullable"] = True
            schema = _merged(others[0], own) or schema
    return schema


def _merged(inner: Json, outer: Json) -> dict[str, Any] | None:
    """Two schemas of one value as one; None if one's keyword would replace the other's."""
    merged = {**inner, **outer}
    for key in inner.keys() & outer.keys():
        if key == "description" and inner[key] != outer[key]:
            merged[key] = f"{outer[key]} {inner[key]}"
        elif key != "title" and inner[key] != outer[key]:
            return None
    return merged
