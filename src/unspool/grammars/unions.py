"""Subschemas that apply to the same value: `$ref`, `allOf`, `anyOf`, `oneOf` and the conditional keywords.

A value is described by several at once: its own, what that refers to, the parts of an `allOf`, and one branch of each
union. Multiplying the unions out gives one list of such parts for each way in which the value can be valid.
"""

from dataclasses import dataclass, field

from unspool.grammars.document import ASSERTIONS, Document, Parts, Subschema, constants, identity, names_in
from unspool.grammars.shapes import NUMBER
from unspool.parsing.schema import ARRAY, BOOLEAN, NULL, OBJECT, STRING

_UNIONS = ("anyOf", "oneOf")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


@dataclass
class Mentions:
    """What subschemas say of a value without being sure to apply to it, as under `then` or in another branch.

    It holds their schemas for each of an object's `keys`, and for an array's `items`.
    """

    keys: dict[str, list[object]] = field(default_factory=dict)
    items: list[object] = field(default_factory=list)
    has_free_keys: bool = False


class Unions:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._overlaps: dict[tuple[int, str], bool] = {}
        self._mentions: dict[int, Mentions] = {}

    def branches(self, schemas: list[Subschema]) -> list[Parts]:
        """The ways to satisfy all the schemas, with every union multiplied out."""
        found: dict[frozenset[int], Parts] = {}
        waiting: list[tuple[dict[int, Subschema], list[object]]] = [({}, list(reversed(schemas)))]
        while waiting:
            parts, todo = waiting.pop()
            union = self._gather(parts, todo)
            if union is None:
                kept = tuple(part for part in parts.values() if self._bears_on_shapes(part))
                found[frozenset(map(id, kept))] = kept
            else:
                self._document.spend(len(union) * (len(parts) + len(todo)) // 4)
                waiting += [(dict(parts), [*todo, branch]) for branch in reversed(union)]
        return list(found.values())

    def _gather(self, parts: dict[int, Subschema], todo: list[object]) -> tuple[object, ...] | None:
        """Move subschemas from `todo` to `parts` as far as the next union, and give its branches. `false` has none."""
        while todo:
            self._document.spend(1)
            schema = todo.pop()
            if schema is False:
                return ()
            if isinstance(schema, tuple):
                return schema
            if isinstance(schema, dict) and id(schema) not in parts:
                parts[id(schema)] = schema
                todo += reversed(self._also_applying(schema))
        return None

    def _also_applying(self, schema: Subschema) -> list[object]:
        """What else applies where the schema does. A tuple stands for a union."""
        document = self._document
        found = [document.target(schema)] if "$ref" in schema else []
        if document.is_reference(schema):
            return found
        if self._overlap(schema, "oneOf"):
            document.report([schema], "oneOf")
        unions = [tuple(document.listed(schema, keyword)) for keyword in _UNIONS]
        return [*found, *document.listed(schema, "allOf"), *filter(None, unions)]

    def _bears_on_shapes(self, part: Subschema) -> bool:
        if self._document.is_reference(part):
            return False
        return bool(part.keys() & ASSERTIONS) or any(self._overlap(part, keyword) for keyword in _UNIONS)

    # Whether branches overlap

    def _overlap(self, schema: Subschema, keyword: str) -> bool:
        """Whether a value may fit two branches of the schema's union."""
        if keyword not in schema:
            return False
        key = (id(schema), keyword)
        if key not in self._overlaps:
            self._overlaps[key] = not self._are_exclusive(self._document.listed(schema, keyword))
        return self._overlaps[key]

    def _are_exclusive(self, branches: list[object]) -> bool:
        """Whether the branches differ in type, in their constants, or in the constants of a required key."""
        by_type: dict[int, list[Subschema]] = {kind: [] for kind in (STRING, NUMBER, BOOLEAN, NULL, ARRAY, OBJECT)}
        for branch in branches:
            if not isinstance(branch, dict):
                return False
            part = self._document.resolved(branch)
            self._document.spend(len(part))
            types = self._document.types((part,))
            for kind, group in by_type.items():
                if types & kind:
                    group.append(part)
        objects = by_type.pop(OBJECT)
        return self._are_tagged(objects) and all(len(group) < 2 or _are_disjoint(group) for group in by_type.values())

    def _are_tagged(self, objects: list[Subschema]) -> bool:
        if len(objects) < 2:
            return True
        members = [self._required_members(each) for each in objects]
        return any(_are_disjoint([each.get(key, {}) for each in members]) for key in members[0])

    def _required_members(self, schema: Subschema) -> dict[str, Subschema]:
        members = self._document.table(schema, "properties")
        self._document.spend(len(members))
        required = {key: members.get(key) for key in names_in(schema.get("required"))}
        return {key: self._document.resolved(each) for key, each in required.items() if isinstance(each, dict)}

    # What may apply

    def mentions(self, part: Subschema) -> Mentions:
        """All that the part's conditional keywords and overlapping unions say of keys and items."""
        if id(part) not in self._mentions:
            self._mentions[id(part)] = mentions = Mentions()
            self._note_dependencies(part, mentions)
            waiting = self._perhaps_applying(part)
            seen = {id(part)}
            while waiting:
                schema = waiting.pop()
                if isinstance(schema, tuple):
                    waiting += schema
                elif isinstance(schema, dict) and id(schema) not in seen:
                    seen.add(id(schema))
                    self._note(schema, mentions)
                    waiting += self._also_applying(schema) + self._perhaps_applying(schema)
        return self._mentions[id(part)]

    def _perhaps_applying(self, part: Subschema) -> list[object]:
        document = self._document
        found = [document.child(part, keyword) for keyword in ("else", "then", "if") if "if" in part]
        for keyword in _DEPENDENCIES:
            found += document.table(part, keyword).values()
        for keyword in _UNIONS:
            if self._overlap(part, keyword):
                found += reversed(document.listed(part, keyword))
        return found

    def _note(self, schema: Subschema, mentions: Mentions) -> None:
        members = self._document.table(schema, "properties")
        self._document.spend(1 + len(members) // 4)
        for key, member in members.items():
            mentions.keys.setdefault(key, []).append(member)
        for key in names_in(schema.get("required")):
            mentions.keys.setdefault(key, [])
        self._note_dependencies(schema, mentions)
        mentions.items += [schema[keyword] for keyword in ("items", "prefixItems", "contains") if keyword in schema]
        if schema.get("patternProperties") or schema.get("additionalProperties", False) is not False:
            mentions.has_free_keys = True

    def _note_dependencies(self, schema: Subschema, mentions: Mentions) -> None:
        for keyword in _DEPENDENCIES:
            for key, needed in self._document.table(schema, keyword).items():
                for name in (key, *names_in(needed)):
                    mentions.keys.setdefault(name, [])


def _are_disjoint(schemas: list[Subschema]) -> bool:
    """Whether each schema has constants, and no two have the same one."""
    lists = [constants(schema) for schema in schemas]
    values = [identity(value) for each in lists for value in each or ()]
    return None not in lists and len(values) == len(set(values))
