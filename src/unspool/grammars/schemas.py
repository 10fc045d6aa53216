"""From a JSON Schema to shapes.

A value is described by several subschemas at once: its own, what that refers to, the parts of an `allOf`, and one
branch of each `anyOf`. Such a list is called `parts` here. Its keywords are merged type by type.

Shapes may allow less than the schema does: an object has only the keys that it declares, unless it says otherwise.
Where they allow more, the keyword is reported.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from unspool.errors import RequestError
from unspool.grammars import shapes
from unspool.grammars.nodes import ANY as ANY_CHARACTER
from unspool.grammars.nodes import MAX_REPEAT, NEVER, Node, choice, repeat
from unspool.grammars.numbers import inward, number
from unspool.grammars.regexes import FORMATS, regex
from unspool.grammars.shapes import ANYTHING, Array, Constant, Number, Object, Shape, String, Value, type_of
from unspool.grammars.work import Unenforced, Work
from unspool.parsing.schema import ANY, ARRAY, BOOLEAN, FRACTION, INTEGER, NULL, OBJECT, STRING, TYPES

Parts = tuple[dict[str, Any], ...]

_NUMBER = INTEGER | FRACTION
# The keywords of each type: those that shapes can hold, and those that they never do.
_HELD = {
    STRING: {"minLength", "maxLength", "pattern", "format"},
    _NUMBER: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    ARRAY: {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"},
    OBJECT: {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties"},
}
_NEVER_HELD = {
    ANY: {"not", "if", "$dynamicRef", "$recursiveRef"},
    ARRAY: {"contains", "unevaluatedItems"},
    OBJECT: {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"},
}
_ASSERTIONS = {"type", "enum", "const"}.union(*_HELD.values(), *_NEVER_HELD.values())
_KEYWORDS = _ASSERTIONS | {"$ref", "allOf", "anyOf", "oneOf"}
_MOST_MULTIPLES = 128
_LONGEST_PATH = 512


class SchemaReader:
    """Reads the schema of one `tool`, or with None that of the answer."""

    def __init__(self, root: Any, tool: str | None, work: Work) -> None:
        self._root = root
        self._tool = tool
        self._work = work
        self._paths: dict[int, tuple[str, Any]] = {}  # holding each subschema keeps its id its own
        self._values: dict[tuple[int, ...], Value | None] = {}

    def read(self) -> Value:
        value = self._value([self._at(self._root, "")])
        self._work.finish()
        return self._or_anything(value, "", "type")

    def _value(self, schemas: list[Any]) -> Value | None:
        """What all the schemas allow; None if that plainly is nothing."""
        if any(schema is False for schema in schemas):
            return None
        schemas = [self._resolved(each) for each in schemas if isinstance(each, dict) and each.keys() & _KEYWORDS]
        key = tuple(sorted({id(schema) for schema in schemas}))
        if not key:
            return ANYTHING
        if key not in self._values:
            branches = [parts for parts in self._branches(schemas) if self._types(parts)]
            value = Value(self._tool, self._path(schemas[0]))
            self._values[key] = value if branches else None
            self._work.defer(lambda: self._fill(value, branches))
        return self._values[key]

    def _or_anything(self, value: Value | None, path: str, keyword: str) -> Value:
        if value is None or value is ANYTHING:
            self._work.unenforced[Unenforced(self._tool, path, keyword if value is None else _FREE)] = None
        return value or ANYTHING

    def _fill(self, value: Value, branches: list[Parts]) -> None:
        value.shapes += dict.fromkeys(shape for parts in branches for shape in self._shapes(parts))
        if not value.shapes:
            value.shapes += self._or_anything(None, value.path, "enum").shapes

    # References and combinations

    def _branches(self, schemas: list[Any]) -> list[Parts]:
        """The schemas with every union multiplied out."""
        found: dict[frozenset[int], Parts] = {}
        waiting: list[tuple[dict[int, Any], list[Any]]] = [({}, schemas[::-1])]
        while waiting:
            parts, todo = waiting.pop()
            while todo and (each := todo.pop()) is not False:
                self._work.spend(1, self._tool)
                if isinstance(each, tuple):
                    self._work.spend(len(each) * (len(parts) + len(todo)) // 4, self._tool)
                    waiting += [(dict(parts), [*todo, branch]) for branch in reversed(each)]
                    break
                if isinstance(each, dict) and id(each) not in parts:
                    parts[id(each)] = each
                    todo += self._combined(each)
            else:
                if each is not False and (kept := tuple(part for part in parts.values() if part.keys() & _ASSERTIONS)):
                    found[frozenset(map(id, kept))] = kept
                elif each is not False:
                    found[frozenset()] = ()
        return list(found.values())

    def _combined(self, schema: dict[str, Any]) -> list[Any]:
        """What else applies where the schema does, last first. A tuple stands for a choice."""
        found: list[Any] = [tuple(self._listed(schema, key)) for key in ("anyOf", "oneOf") if schema.get(key)]
        if schema.get("oneOf") and not self._exclusive(self._listed(schema, "oneOf")):
            self._report([schema], "oneOf")
        found += reversed(self._listed(schema, "allOf"))
        return [*found, self._target(schema)] if "$ref" in schema else found

    def _resolved(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Past a bare reference, so that all uses of a definition share its rules."""
        target = self._target(schema) if schema.keys() & _KEYWORDS == {"$ref"} else None
        return target if isinstance(target, dict) else schema

    def _target(self, schema: dict[str, Any]) -> Any:
        reference, target = schema["$ref"], self._root
        try:
            base, pointer = unquote(reference).split("#")
            if base or pointer[:1] not in ("", "/"):
                raise LookupError
            for step in pointer.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError, AttributeError):
            self._report([schema], "$ref")
            return True
        return self._at(target, pointer)

    def _exclusive(self, branches: list[Any]) -> bool:
        """Whether no value fits two branches: they differ in type, in their constants, or in those of a required key."""
        by_type: dict[int, list[dict[str, Any]]] = {}
        for branch in branches:
            if not isinstance(branch, dict):
                return False
            branch = self._resolved(branch)
            self._work.spend(len(branch), self._tool)
            types = self._types((branch,), infer=False)
            for kind in (STRING, _NUMBER, BOOLEAN, NULL, ARRAY, OBJECT):
                by_type.setdefault(kind, []).extend([branch] if types & kind else [])
        objects = by_type.pop(OBJECT)
        tags = [self._tags(each) for each in objects]
        tagged = len(objects) < 2 or any(_disjoint([each.get(key, {}) for each in tags]) for key in tags[0])
        return tagged and all(len(group) < 2 or _disjoint(group) for group in by_type.values())

    def _tags(self, schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
        members, required = self._table(schema, "properties"), _names(schema)
        self._work.spend(len(members), self._tool)
        return {key: self._resolved(each) for key, each in members.items() if key in required and type(each) is dict}

    # Types

    def _types(self, parts: Parts, infer: bool = True) -> int:
        """With `infer`, a schema that names no type has those of its keywords."""
        allowed = ANY
        for part in parts:
            if "type" in part:
                names = part["type"] if isinstance(part["type"], list) else [part["type"]]
                allowed &= sum_bits(self._type(part, name) for name in names) | (NULL * (part.get("nullable") is True))
            if (constants := _constants(part)) is not None:
                self._work.spend(len(constants), self._tool)
                allowed &= sum_bits(map(type_of, constants))
        implied = sum_bits(kind for kind, keywords in _HELD.items() if any(part.keys() & keywords for part in parts))
        return implied if infer and allowed == ANY and implied else allowed

    def _type(self, part: dict[str, Any], name: object) -> int:
        if (bits := TYPES.get(name.lower()) if isinstance(name, str) else None) is not None:
            return bits
        if self._tool is None:
            raise RequestError(f"The schema of response_format has the type {name!r:.80}.", "response_format")
        self._report([part], "type")
        return ANY

    def _shapes(self, parts: Parts) -> list[Shape]:
        types = self._types(parts)
        for kind, keywords in _NEVER_HELD.items():
            self._report(parts, *sorted(keywords) if types & kind else ())
        lists = [constants for part in parts if (constants := _constants(part)) is not None]
        if lists:
            return self._constants(parts, lists, types)
        found: list[Shape] = [self._string(parts)] if types & STRING else []
        found += [self._number(parts, not types & FRACTION)] if types & _NUMBER else []
        found += [shapes.TRUE, shapes.FALSE] if types & BOOLEAN else []
        found += [shapes.NONE] if types & NULL else []
        found += [self._array(parts)] if types & ARRAY else []
        return [*found, self._object(parts)] if types & OBJECT else found

    def _constants(self, parts: Parts, lists: list[list[Any]], types: int) -> list[Shape]:
        for kind, keywords in _HELD.items():
            self._report(parts, *sorted(keywords - {"format"}) if types & kind else ())
        others = [set(map(_identity, each)) for each in lists[1:]]
        kept = [each for each in lists[0] if type_of(each) & types and all(_identity(each) in o for o in others)]
        path = self._path(parts[0])

        def shape(value: Any) -> Shape:
            self._work.spend(1 + (len(value) // 16 if isinstance(value, str) else 0), self._tool)
            if isinstance(value, list):
                return Array([Value(self._tool, path, [shape(item)]) for item in value], None, len(value), len(value))
            if isinstance(value, dict):
                members = {key: Value(self._tool, path, [shape(item)]) for key, item in value.items()}
                return Object(members, frozenset(value))
            shared = (each for each in (shapes.NONE, shapes.TRUE, shapes.FALSE) if each.value is value)
            return next(shared, Constant(value))

        return [shape(each) for each in kept]

    def _string(self, parts: Parts) -> Shape:
        least, most = self._counts(parts, "minLength", "maxLength")
        patterns = [(part, "pattern", part["pattern"]) for part in parts if "pattern" in part]
        patterns += [(part, "format", FORMATS.get(str(part["format"]))) for part in parts if "format" in part]
        text: Node | None = None
        for part, keyword, pattern in patterns:
            found = regex(pattern) if text is None and isinstance(pattern, str) else None
            if found is None or not found.exact:
                self._report([part], keyword)
            if found is not None:
                self._work.spend(len(pattern) // 4 if keyword == "pattern" else 1, self._tool)
                text = found.within(least, most)
                if text is None:
                    self._report(parts, "minLength", "maxLength")
                    text = found.node
        return _string_of(text) if text is not None else _string_between(least, most)

    def _number(self, parts: Parts, whole: bool) -> Shape:
        low = max(self._bounds(parts, "minimum", "exclusiveMinimum", 1), default=None)
        high = min(self._bounds(parts, "maximum", "exclusiveMaximum", -1), default=None)
        factors = [part["multipleOf"] for part in parts if "multipleOf" in part]
        step = math.lcm(*(int(each) for each in factors if type_of(each) == INTEGER and each > 0))
        if any(type_of(each) != INTEGER or each <= 0 for each in factors):
            self._report(parts, "multipleOf")
        elif factors:
            whole = True
        if step > 1 and low is not None and high is not None:
            first, last = math.ceil(low / step), math.floor(high / step)
            if 0 <= last - first < _MOST_MULTIPLES and self._work.affords((last - first) // 4):
                return Number(choice(*(str(each * step) for each in range(first, last + 1))), True)
        if step > 1:
            self._report(parts, "multipleOf")
        digits = number(low, high, whole)
        if digits is NEVER:
            self._report(parts, "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
        if digits is NEVER or low is high is None:
            return shapes.ANY_INTEGER if whole else shapes.ANY_NUMBER
        return _number_of(digits, whole)

    def _bounds(self, parts: Parts, inclusive: str, exclusive: str, direction: int) -> Iterator[Fraction]:
        for part in parts:
            for keyword in (inclusive, exclusive):
                if type_of(part.get(keyword)) & _NUMBER:
                    # In draft 4 the exclusive keyword is a flag for the other.
                    yield inward(part[keyword], keyword == exclusive or part.get(exclusive) is True, direction)

    def _counts(self, parts: Parts, lower: str, upper: str) -> tuple[int, int | None]:
        counts: dict[str, list[int]] = {lower: [], upper: []}
        for part in parts:
            for keyword in part.keys() & counts.keys():
                if type_of(part[keyword]) == INTEGER and 0 <= part[keyword] <= MAX_REPEAT:
                    counts[keyword].append(int(part[keyword]))
                else:
                    self._report([part], keyword)
        least, most = max(counts[lower], default=0), min(counts[upper], default=None)
        if most is not None and most < least:
            self._report(parts, upper)
            return least, None
        return least, most

    def _array(self, parts: Parts) -> Shape:
        least, most = self._counts(parts, "minItems", "maxItems")
        layouts = [self._layout(part) for part in parts]
        rest = self._value([each for _, each in layouts])
        first: list[Value] = []
        for index in range(max((len(listed) for listed, _ in layouts), default=0)):
            self._work.spend(len(layouts), self._tool)
            if (
                item := self._value([listed[index] if index < len(listed) else each for listed, each in layouts])
            ) is None:
                rest = None
                break
            first.append(item)
        if rest is None and least > len(first):
            self._report(parts, "minItems")
            least = len(first)
        if most is None or most > 1:
            self._report([part for part in parts if part.get("uniqueItems")], "uniqueItems")
        if ANYTHING in (*first[:most], rest if most is None or most > len(first) else None):
            self._or_anything(ANYTHING, self._path(parts[0]) if parts else "", "")
        if rest is ANYTHING and not first and (least, most) == (0, None):
            return shapes.ANY_ARRAY
        return Array(first[:most], rest, least, most)

    def _layout(self, part: dict[str, Any]) -> tuple[list[Any], Any]:
        """The schemas of the first items, and that of the rest. Before 2020, `items` could be the list."""
        if isinstance(part.get("items"), list):
            return self._listed(part, "items"), self._child(part, "additionalItems")
        return self._listed(part, "prefixItems"), self._child(part, "items")

    def _object(self, parts: Parts) -> Shape:
        path = self._path(parts[0]) if parts else ""
        tables = [self._table(part, "properties") for part in parts]
        others = [self._child(part, "additionalProperties") for part in parts]
        required = dict.fromkeys(key for part in parts for key in _names(part))
        declared = dict.fromkeys([*(key for table in tables for key in table), *required])
        is_open = not any("properties" in part for part in parts) or any(each not in (None, False) for each in others)
        rest, names, listed = self._free_keys(parts, others, bool(declared))
        members: dict[str, Value] = {}
        for key in [*declared, *listed]:
            self._work.spend(len(parts) + len(key) // 16, self._tool)
            value = self._value([table.get(key, other) for table, other in zip(tables, others, strict=True)])
            if value is not None or key in required:
                members[key] = self._or_anything(value, _step(path, "properties", key), "required")
        rest = rest if is_open or names is not None else None
        least, most = self._counts(parts, "minProperties", "maxProperties")
        if least > max(len(required), bool(members or rest)):
            self._report(parts, "minProperties")
        if most is not None and (rest or most < len(members)):
            self._report(parts, "maxProperties")
        if rest is not None:
            self._or_anything(ANYTHING, path, "")
        if rest is ANYTHING and not (members or least or names):
            return shapes.ANY_OBJECT
        return Object(members, frozenset(required), rest, names, not (least and (members or rest)))

    def _free_keys(
        self, parts: Parts, others: list[Any], declares: bool
    ) -> tuple[Value | None, Node | None, list[str]]:
        """For keys that are not declared: their value and a pattern for them, or else a list of all that there can be."""
        patterns = [each for part in parts for each in self._table(part, "patternProperties").items()]
        rules = [self._resolved(each) for part in parts if type(each := self._child(part, "propertyNames")) is dict]
        rules = [each for each in rules if each.keys() & _KEYWORDS - {"type"}]
        if len(patterns) + len(rules) == 1 and not declares:
            if rules and rules[0].keys() & _KEYWORDS <= {"type", "enum", "const"}:
                return None, None, [each for each in _constants(rules[0]) or () if isinstance(each, str)]
            pattern = patterns[0][0] if patterns else rules[0].get("pattern")
            found = regex(pattern) if isinstance(pattern, str) else None
            if found and found.exact and (patterns or rules[0].keys() & _KEYWORDS <= {"type", "pattern"}):
                self._work.spend(len(pattern) // 4, self._tool)
                return self._value([patterns[0][1]] if patterns else others), found.node, []
        self._report(parts, *["patternProperties"] * bool(patterns), *["propertyNames"] * bool(rules))
        return self._value(others), None, []

    # Places

    def _report(self, parts: Parts | list[dict[str, Any]], *keywords: str) -> None:
        for part in parts:
            for keyword in keywords:
                if keyword in part:
                    self._work.unenforced[Unenforced(self._tool, self._path(part), keyword)] = None

    def _at(self, schema: Any, path: str) -> Any:
        if isinstance(schema, dict):
            self._paths.setdefault(id(schema), (path[:_LONGEST_PATH], schema))
        return schema

    def _path(self, schema: dict[str, Any]) -> str:
        return self._paths[id(schema)][0]

    def _child(self, part: dict[str, Any], keyword: str) -> Any:
        return self._at(part.get(keyword), _step(self._path(part), keyword))

    def _listed(self, part: dict[str, Any], keyword: str) -> list[Any]:
        items, path = part.get(keyword), self._path(part)
        items = items if isinstance(items, list) else []
        self._work.spend(len(items) // 4, self._tool)
        return [self._at(each, _step(path, keyword, str(index))) for index, each in enumerate(items)]

    def _table(self, part: dict[str, Any], keyword: str) -> dict[str, Any]:
        table, path = part.get(keyword), self._path(part)
        table = table if isinstance(table, dict) else {}
        return {key: self._at(each, _step(path, keyword, key)) for key, each in table.items()}


# Under this keyword it is reported that a grammar cannot keep the model from writing a key of its own choice twice.
_FREE = "additionalProperties"


def sum_bits(bits: Iterator[int]) -> int:
    total = 0
    for each in bits:
        total |= each
    return total


def _step(path: str, *steps: str) -> str:
    return "/".join([path, *(step.replace("~", "~0").replace("/", "~1") for step in steps)])


def _names(part: dict[str, Any]) -> dict[str, None]:
    names = part.get("required")
    return {name: None for name in names if isinstance(name, str)} if isinstance(names, list) else {}


def _constants(part: dict[str, Any]) -> list[Any] | None:
    listed = part.get("enum")
    return [part["const"]] if "const" in part else listed if isinstance(listed, list) else None


def _identity(value: Any) -> tuple[int, Any]:
    """Equal for equal JSON values, which `1` and `True` are not."""
    return type_of(value), repr(value) if isinstance(value, list | dict) else value


def _disjoint(schemas: list[dict[str, Any]]) -> bool:
    lists = [_constants(schema) for schema in schemas]
    values = [_identity(value) for each in lists for value in each or ()]
    return None not in lists and len(values) == len(set(values))


# Equal shapes are one object, and so one rule.
_string_of = lru_cache(maxsize=256)(String)
_number_of = lru_cache(maxsize=256)(Number)


@lru_cache(maxsize=256)
def _string_between(least: int, most: int | None) -> String:
    return String(repeat(ANY_CHARACTER, least, most)) if (least, most) != (0, None) else shapes.ANY_STRING
