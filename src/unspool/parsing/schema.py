"""What a tool's JSON Schema allows a value to be. A schema that makes no sense allows anything."""

from typing import Any, Final, final

STRING: Final = 1
INTEGER: Final = 2
FRACTION: Final = 4
BOOLEAN: Final = 8
NULL: Final = 16
ARRAY: Final = 32
OBJECT: Final = 64
ANY: Final = 127

_MAX_DEPTH: Final = 64

# JSON Schema's names, and the Python ones that tool authors write in their place.
_TYPES: Final = {
    "string": STRING,
    "str": STRING,
    "integer": INTEGER,
    "int": INTEGER,
    "number": INTEGER | FRACTION,
    "float": INTEGER | FRACTION,
    "boolean": BOOLEAN,
    "bool": BOOLEAN,
    "null": NULL,
    "nonetype": NULL,
    "array": ARRAY,
    "list": ARRAY,
    "tuple": ARRAY,
    "object": OBJECT,
    "dict": OBJECT,
}


@final
class Schema:
    """The schemas that may apply to one value; none if nothing is known of it."""

    def __init__(self, nodes: list[Any], root: Any) -> None:
        self._nodes = [node for node in nodes if isinstance(node, dict)]
        self._root = root

    def known(self) -> bool:
        return bool(self._nodes)

    def types(self) -> int:
        """The allowed types, as a set of bits."""
        allowed = 0
        for node in self._nodes:
            types = self._types(node, {}, 0)
            if types != ANY:
                allowed |= types
        return allowed or ANY

    def has_properties(self) -> bool:
        return any([bool(branch.get("properties")) for branch in self._branches()])

    def member(self, key: str) -> "Schema":
        branches = self._branches()
        tables = [branch.get("properties") for branch in branches]
        found = [table[key] for table in tables if isinstance(table, dict) and key in table]
        return Schema(found or [branch.get("additionalProperties") for branch in branches], self._root)

    def item(self, index: int) -> "Schema":
        found: list[Any] = []
        for branch in self._branches():
            listed = branch.get("prefixItems", branch.get("items"))
            found.append(listed[index] if isinstance(listed, list) and index < len(listed) else branch.get("items"))
        return Schema(found, self._root)

    def _branches(self) -> list[dict[Any, Any]]:
        branches: list[dict[Any, Any]] = []
        seen: set[int] = set()
        waiting: list[Any] = list(self._nodes)
        while waiting:
            node = waiting.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                branches.append(node)
                waiting.append(self._target(node))
                waiting += _listed(node, "anyOf") + _listed(node, "oneOf") + _listed(node, "allOf")
        return branches

    def _types(self, node: Any, known: dict[int, int], depth: int) -> int:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ANY
        if id(node) in known:
            return known[id(node)]
        known[id(node)] = 0  # a reference back to here adds nothing
        allowed = _own_types(node)
        for part in [self._target(node), *_listed(node, "allOf")]:
            allowed &= self._types(part, known, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            either = 0
            for part in _listed(node, keyword):
                either |= self._types(part, known, depth + 1)
            allowed &= either or ANY
        if node.get("nullable") is True:
            allowed |= NULL
        known[id(node)] = allowed
        return allowed

    def _target(self, node: dict[Any, Any]) -> Any:
        reference = node.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target = self._root
        for part in reference.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(part.replace("~1", "/").replace("~0", "~"))
        return target


def _listed(node: dict[Any, Any], keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _own_types(node: dict[Any, Any]) -> int:
    declared = 0
    if "type" in node:
        for name in _listed(node, "type") or [node["type"]]:
            declared |= _TYPES.get(name.lower(), ANY) if isinstance(name, str) else NULL if name is None else ANY
    elif "properties" in node:
        declared = OBJECT
    elif "items" in node:
        declared = ARRAY
    listed = 0
    for value in [node["const"]] if "const" in node else _listed(node, "enum"):
        listed |= _TYPES.get(type(value).__name__.lower(), ANY)
    return (declared or ANY) & (listed or ANY) or declared
