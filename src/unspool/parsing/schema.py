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
_OTHER_MEMBERS: Final = -1  # the place of the one child that all undeclared keys share

# JSON Schema's names, and the Python ones that tool authors write in their place.
TYPES: Final = {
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
    """The schemas that may apply to one value; none if nothing is known of it. Each answer is worked out once."""

    def __init__(self, nodes: list[Any], root: Any, node_types: dict[int, int]) -> None:
        self._nodes = [node for node in nodes if isinstance(node, dict)]
        self._root = root
        self._node_types = node_types  # of the root's nodes, by their ids
        self._allowed = 0
        self._tables: list[dict[Any, Any]] | None = None
        self._children: dict[str | int, Schema] = {}
        self._listed_items = -1

    def known(self) -> bool:
        """Whether there is any schema for the value."""
        return bool(self._nodes)

    def types(self) -> int:
        """The allowed types, as a set of bits."""
        if not self._allowed:
            for node in self._nodes:
                types = self._types(node, 0)
                if types != ANY:
                    self._allowed |= types
            self._allowed = self._allowed or ANY
        return self._allowed

    def has_properties(self) -> bool:
        return bool(self._properties())

    def declares(self, key: str) -> bool:
        return any([key in table for table in self._properties()])

    def keys_starting_with(self, prefix: str) -> list[str]:
        """The declared keys that start like this, the longest first."""
        keys = [key for table in self._properties() for key in table if isinstance(key, str) and key.startswith(prefix)]
        return sorted(keys, key=len, reverse=True)

    def declares_more(self, keys: set[str]) -> bool:
        """Whether it has a property besides these."""
        return any([not table.keys() <= keys for table in self._properties()])

    def member(self, key: str) -> "Schema":
        """The schema of an object's member."""
        if key in self._children:
            return self._children[key]
        found = [table[key] for table in self._properties() if key in table]
        place = key if found else _OTHER_MEMBERS
        if place not in self._children:
            nodes = found or [branch.get("additionalProperties") for branch in self._branches()]
            self._children[place] = Schema(nodes, self._root, self._node_types)
        return self._children[place]

    def item(self, index: int) -> "Schema":
        """The schema of an array's item."""
        if self._listed_items < 0:
            self._listed_items = max([len(_listed_items(branch)) for branch in self._branches()], default=0)
        index = min(index, self._listed_items)
        if index not in self._children:
            nodes = [_item_node(branch, index) for branch in self._branches()]
            self._children[index] = Schema(nodes, self._root, self._node_types)
        return self._children[index]

    def _properties(self) -> list[dict[Any, Any]]:
        """List the `properties` of every branch that has any."""
        if self._tables is None:
            tables = [branch.get("properties") for branch in self._branches()]
            self._tables = [table for table in tables if isinstance(table, dict) and table]
        return self._tables

    def _branches(self) -> list[dict[Any, Any]]:
        """List the nodes, and all that they refer to or combine."""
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

    def _types(self, node: Any, depth: int) -> int:
        """Work out the types that a node allows, with all that it refers to or combines."""
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ANY
        if id(node) in self._node_types:
            return self._node_types[id(node)]
        self._node_types[id(node)] = 0  # a reference back to here adds nothing
        allowed = _own_types(node)
        for part in [self._target(node), *_listed(node, "allOf")]:
            allowed &= self._types(part, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            either = 0
            for part in _listed(node, keyword):
                either |= self._types(part, depth + 1)
            allowed &= either or ANY
        if node.get("nullable") is True:
            allowed |= NULL
        self._node_types[id(node)] = allowed
        return allowed

    def _target(self, node: dict[Any, Any]) -> Any:
        """Follow a node's local `$ref`. None if it has none, or that leads nowhere."""
        reference = node.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target = self._root
        for part in reference.split("/")[1:]:
            if isinstance(target, list) and part.isdecimal() and len(part) < 10 and int(part) < len(target):
                target = target[int(part)]
            elif isinstance(target, dict):
                target = target.get(part.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return target


def _listed(node: dict[Any, Any], keyword: str) -> list[Any]:
    """A keyword's list, or an empty one if it has some other value."""
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _listed_items(node: dict[Any, Any]) -> list[Any]:
    """The schemas of a tuple's items, as any draft writes them."""
    return _listed(node, "prefixItems") or _listed(node, "items")


def _item_node(node: dict[Any, Any], index: int) -> Any:
    listed = _listed_items(node)
    if index < len(listed):
        return listed[index]
    return node.get("items")


def _named_type(name: object) -> int:
    if isinstance(name, str):
        return TYPES.get(name.lower(), ANY)
    if name is None:  # as YAML reads an unquoted null
        return NULL
    return ANY


def _own_types(node: dict[Any, Any]) -> int:
    """Work out the types that a node's own keywords allow. Where they contradict each other, `type` wins."""
    declared = 0
    if "type" in node:
        for name in _listed(node, "type") or [node["type"]]:
            declared |= _named_type(name)
    elif "properties" in node:
        declared = OBJECT
    elif "items" in node:
        declared = ARRAY
    values = [node["const"]] if "const" in node else _listed(node, "enum")
    of_values = 0
    for value in values:
        of_values |= _named_type(type(value).__name__)
    both = (declared or ANY) & (of_values or ANY)
    return both or declared
