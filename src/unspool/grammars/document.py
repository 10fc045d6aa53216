"""A JSON Schema as a document: where each subschema is, and what it refers to. Nonsense in it counts as absent."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from unspool.errors import RequestError
from unspool.grammars.nodes import MAX_REPEAT
from unspool.grammars.regexes import Regex, regex
from unspool.grammars.shapes import NUMBER, type_of
from unspool.grammars.work import Place, Work
from unspool.parsing.schema import ANY, ARRAY, INTEGER, NULL, OBJECT, STRING, TYPES

Subschema = dict[str, Any]
# Subschemas that all apply to one value.
Parts = tuple[Subschema, ...]

# The keywords of each type: those that shapes can hold, and those that they never do.
SUPPORTED = {
    STRING: {"minLength", "maxLength", "pattern", "format"},
    NUMBER: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    ARRAY: {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"},
    OBJECT: {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties"},
}
UNSUPPORTED = {
    ANY: {"not", "if", "$dynamicRef", "$recursiveRef"},
    ARRAY: {"contains", "unevaluatedItems"},
    OBJECT: {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"},
}
ASSERTIONS = {"type", "enum", "const"}.union(*SUPPORTED.values(), *UNSUPPORTED.values())
KEYWORDS = ASSERTIONS | {"$ref", "allOf", "anyOf", "oneOf"}

_LONGEST_PATH = 512
_OLD_DRAFT = re.compile(r"json-schema\.org/draft-0\d/")


class _Location(NamedTuple):
    """`resource` is what `#` means in a subschema. Holding the subschema keeps its id its own."""

    path: str
    resource: Subschema
    subschema: Subschema


class Document:
    """The schema of one `tool`, or with None that of the answer."""

    def __init__(self, root: object, tool: str | None, work: Work) -> None:
        self.root = root
        self.tool = tool
        self.work = work
        self._locations: dict[int, _Location] = {}
        self._is_old_draft = False
        if isinstance(root, dict):
            self._locations[id(root)] = _Location("", root, root)
            self._is_old_draft = bool(_OLD_DRAFT.search(str(root.get("$schema"))))

    def spend(self, steps: int) -> None:
        self.work.spend(steps, self.tool)

    def place(self, part: Subschema) -> Place:
        return Place(self.tool, self._locations[id(part)].path)

    def having(self, parts: Iterable[Subschema], *keywords: str) -> list[tuple[Place, str]]:
        """Each of the keywords that a part has, with the part's place."""
        return [(self.place(part), keyword) for part in parts for keyword in keywords if keyword in part]

    def report(self, parts: Iterable[Subschema], *keywords: str) -> None:
        """List the keywords as unenforced, in each part that has them."""
        for place, keyword in self.having(parts, *keywords):
            self.work.report(place, keyword)

    # Subschemas

    def child(self, part: Subschema, keyword: str) -> object:
        """The subschema under a keyword, such as `items`."""
        return self._located(part.get(keyword), part, keyword)

    def listed(self, part: Subschema, keyword: str) -> list[object]:
        """The subschemas in a list, such as `anyOf`."""
        items = part.get(keyword)
        if not isinstance(items, list):
            return []
        self.spend(len(items) // 4)
        return [self._located(each, part, keyword, str(index)) for index, each in enumerate(items)]

    def table(self, part: Subschema, keyword: str) -> dict[str, object]:
        """The subschemas by name, such as `properties`."""
        table = part.get(keyword)
        if not isinstance(table, dict):
            return {}
        return {key: self._located(each, part, keyword, key) for key, each in table.items()}

    def _located(self, child: object, parent: Subschema, *steps: str) -> object:
        if isinstance(child, dict) and id(child) not in self._locations:
            path, resource, _ = self._locations[id(parent)]
            own_id = child.get("$id")
            if isinstance(own_id, str) and not own_id.startswith("#"):
                resource = child
            self._locations[id(child)] = _Location(pointer(path, *steps)[:_LONGEST_PATH], resource, child)
        return child

    # References

    def is_reference(self, part: Subschema) -> bool:
        """Whether a `$ref` is all that the part says. Before 2019, whatever stood beside one was ignored."""
        return "$ref" in part and (self._is_old_draft or len(part.keys() & KEYWORDS) == 1)

    def resolved(self, part: Subschema) -> Subschema:
        """What a bare reference refers to, so that all uses of a definition share its rules."""
        target = self.target(part) if self.is_reference(part) else None
        return target if isinstance(target, dict) else part

    def target(self, part: Subschema) -> object:
        """What the part's `$ref` refers to. One that is no pointer into its own resource allows anything."""
        try:
            base, fragment = unquote(part["$ref"]).split("#")
            if base or fragment[:1] not in ("", "/"):
                raise LookupError
            return self._follow(self._locations[id(part)].resource, fragment)
        except (LookupError, TypeError, ValueError, AttributeError):
            self.report([part], "$ref")
            return True

    def _follow(self, resource: Subschema, fragment: str) -> object:
        target: Any = resource
        parent = resource
        steps: list[str] = []
        for escaped in fragment.split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
            steps.append(step)
            if isinstance(target, dict):
                self._located(target, parent, *steps)
                parent, steps = target, []
        return target

    # Keywords

    def types(self, parts: Parts) -> int:
        """The types that all the parts allow, as the parser's bits."""
        allowed = ANY
        for part in parts:
            if "type" in part:
                allowed &= self._declared_types(part)
            if (values := constants(part)) is not None:
                self.spend(len(values))
                allowed &= sum({type_of(value) for value in values})
        return allowed

    def _declared_types(self, part: Subschema) -> int:
        types = NULL if part.get("nullable") is True else 0
        for name in part["type"] if isinstance(part["type"], list) else [part["type"]]:
            if isinstance(name, str) and name.lower() in TYPES:
                types |= TYPES[name.lower()]
            elif self.tool is None:
                param = self.work.answer_param
                raise RequestError(f"The schema of {param} has the type {name!r:.80}.", param)
            else:
                self.report([part], "type")
                types = ANY
        return types

    def regex(self, pattern: object) -> Regex | None:
        """A pattern as nodes, or None if a grammar cannot follow it or has no room for it."""
        if not isinstance(pattern, str):
            return None
        self.spend(len(pattern) // 4)
        found = regex(pattern)
        if found and self.work.for_classes.take_once(pattern, found.large_ranges()):
            return found
        return None

    def counts(self, parts: Parts, lower: str, upper: str) -> tuple[int, int | None]:
        """The tightest of a pair of limits, such as `minItems` and `maxItems`."""
        least = max(self._counts(parts, lower), default=0)
        most = min(self._counts(parts, upper), default=None)
        if most is not None and most < least:
            self.report(parts, upper)
            return least, None
        return least, most

    def _counts(self, parts: Parts, keyword: str) -> list[int]:
        counts = []
        for part in parts:
            if type_of(part.get(keyword)) == INTEGER and 0 <= part[keyword] <= MAX_REPEAT:
                counts.append(int(part[keyword]))
            else:
                self.report([part], keyword)
        return counts


def pointer(path: str, *steps: str) -> str:
    """A JSON pointer, some steps further."""
    return "/".join([path, *(step.replace("~", "~0").replace("/", "~1") for step in steps)])


def names_in(listed: object) -> list[str]:
    """The keys in a list such as `required`."""
    if not isinstance(listed, list):
        return []
    return [name for name in listed if isinstance(name, str)]


def constants(part: Subschema) -> list[object] | None:
    """The values that `enum` and `const` allow, or None if the part has neither."""
    listed = part.get("enum")
    if not isinstance(listed, list):
        return [part["const"]] if "const" in part else None
    if "const" not in part:
        return listed
    wanted = identity(part["const"])
    return [value for value in listed if identity(value) == wanted]


def identity(value: object) -> object:
    """A key that is equal for equal JSON values. `1` and `1.0` are equal, and `1` and `true` are not."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return type_of(value), value
