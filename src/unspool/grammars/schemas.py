"""From a JSON Schema to shapes.

Shapes allow every value that the schema does, with one exception: an object that declares some keys has only those
that the schema mentions, unless it says that there may be more. Where shapes allow more, the keyword is reported.
"""

from collections.abc import Iterable
from itertools import islice

from unspool.grammars import shapes
from unspool.grammars.document import (
    KEYWORDS,
    SUPPORTED,
    UNSUPPORTED,
    Document,
    Parts,
    Subschema,
    constants,
    identity,
    names_in,
    pointer,
)
from unspool.grammars.nodes import ANY_TEXT, Node
from unspool.grammars.scalars import constant_numbers, number_shape, string_shape
from unspool.grammars.shapes import ANYTHING, NUMBER, Array, Constant, FreeKeys, Keyword, Object, Shape, Value, type_of
from unspool.grammars.unions import Mentions, Unions
from unspool.grammars.work import Place, Work
from unspool.parsing.schema import ARRAY, BOOLEAN, FRACTION, NULL, OBJECT, STRING

_MOST_MENTIONED = 16  # with more keys that only conditions and other branches mention, an object takes any
_MAY_MENTION_KEYS = KEYWORDS - SUPPORTED[STRING] - SUPPORTED[NUMBER] - {"type", "enum", "const"}


def read_schema(schema: object, tool: str | None, work: Work) -> Value:
    """The shapes of one tool's parameters, or with None those of the answer."""
    return _SchemaReader(Document(schema, tool, work)).read()


class _SchemaReader:
    """A value `is_open` if some subschema that may apply to it is not among its parts, and may mention any key."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._unions = Unions(document)
        self._work = document.work
        self._values: dict[tuple[frozenset[int], bool], Value | None] = {}

    def read(self) -> Value:
        value = self._value([self._document.root], is_open=False)
        self._work.finish()
        return self._or_anything(value, Place(self._document.tool, ""), "type")

    def _value(self, schemas: Iterable[object], is_open: bool) -> Value | None:
        """What all the schemas allow, or None if that plainly is nothing. Its shapes are filled in later."""
        document = self._document
        telling = []
        for schema in schemas:
            if schema is False:
                return None
            if isinstance(schema, dict) and schema.keys() & KEYWORDS:
                telling.append(document.resolved(schema))
        if not telling:
            return ANYTHING
        key = (frozenset(map(id, telling)), is_open)
        if key not in self._values:
            branches = [parts for parts in self._unions.branches(telling) if document.types(parts)]
            value = Value(document.place(telling[0]))
            self._values[key] = value if branches else None
            if branches:
                self._work.defer(lambda: self._fill(value, branches, is_open))
        return self._values[key]

    def _or_anything(self, value: Value | None, place: Place, keyword: str) -> Value:
        """The value, for a place where there has to be one. If none is valid, the keyword is reported."""
        if value is None:
            self._work.report(place, keyword)
            return ANYTHING
        if value is ANYTHING:
            self._report_free_keys(place)
        return value

    def _report_free_keys(self, place: Place) -> None:
        """Report that the model chooses keys here. No grammar can keep it from writing one twice."""
        self._work.report(place, "additionalProperties")

    def _fill(self, value: Value, branches: list[Parts], is_open: bool) -> None:
        found = [shape for parts in branches for shape in self._shapes(parts, value.place, is_open)]
        value.shapes += dict.fromkeys(found or self._or_anything(None, value.place, "enum").shapes)

    def _shapes(self, parts: Parts, place: Place, is_open: bool) -> list[Shape]:
        document = self._document
        types = document.types(parts)
        for kind, keywords in UNSUPPORTED.items():
            if types & kind:
                document.report(parts, *sorted(keywords))
        lists = [values for part in parts if (values := constants(part)) is not None]
        if lists:
            return self._enum(parts, lists, types, place)

        found: list[Shape] = []
        if types & STRING:
            found.append(string_shape(document, parts))
        if types & NUMBER:
            found.append(number_shape(document, parts, is_whole=not types & FRACTION))
        if types & BOOLEAN:
            found += [shapes.TRUE, shapes.FALSE]
        if types & NULL:
            found.append(shapes.NONE)
        if types & ARRAY:
            found.append(self._array(parts, place, is_open))
        if types & OBJECT:
            found.append(self._object(parts, place, is_open))
        return found

    # Constants

    def _enum(self, parts: Parts, lists: list[list[object]], types: int, place: Place) -> list[Shape]:
        """The constants that are in all the lists. No other keyword is tried on them."""
        for kind, keywords in SUPPORTED.items():
            if types & kind:
                self._document.report(parts, *sorted(keywords - {"format"}))
        values = [value for value in lists[0] if type_of(value) & types]
        for other in lists[1:]:
            allowed = set(map(identity, other))
            values = [value for value in values if identity(value) in allowed]
        return self._constants(values, place)

    def _constants(self, values: list[object], place: Place) -> list[Shape]:
        found: list[Shape] = []
        numbers: list[float] = []
        for value in values:
            self._document.spend(1)
            match value:
                case str():
                    self._document.spend(len(value) // 16)
                    found.append(Constant(value))
                case bool() | None:
                    found.append(Keyword(value))
                case int() | float():
                    numbers.append(value)
                case list():
                    items = [Value(place, self._constants([item], place)) for item in value]
                    found.append(Array(items, None, len(items), len(items)))
                case dict():
                    members = {key: Value(place, self._constants([item], place)) for key, item in value.items()}
                    found.append(Object(place, members, frozenset(members)))
        return [*found, *constant_numbers(self._document, numbers)]

    # Arrays

    def _array(self, parts: Parts, place: Place, is_open: bool) -> Array:
        document = self._document
        least, most = document.counts(parts, "minItems", "maxItems")
        layouts = [self._layout(part) for part in parts]
        mentioned = [item for part in parts for item in (*self._unions.mentions(part).items, part.get("contains"))]
        is_open = is_open or _say_more(mentioned, [rest for _, rest in layouts])

        rest = self._value([rest for _, rest in layouts], is_open)
        first: list[Value] = []
        for index in range(max((len(listed) for listed, _ in layouts), default=0)):
            document.spend(len(layouts))
            item = self._value([listed[index] if index < len(listed) else rest for listed, rest in layouts], is_open)
            if item is None:
                rest = None
                break
            first.append(item)
        if most is not None and most <= len(first):
            first, rest = first[:most], None

        if rest is None and least > len(first):
            document.report(parts, "minItems")
            least = len(first)
        if most is None or most > 1:
            document.report([part for part in parts if part.get("uniqueItems")], "uniqueItems")
        if ANYTHING in (*first, rest):
            self._report_free_keys(place)
        if rest is ANYTHING and not first and (least, most) == (0, None):
            return shapes.ANY_ARRAY
        return Array(first, rest, least, most)

    def _layout(self, part: Subschema) -> tuple[list[object], object]:
        """The schemas of the first items, and that of the rest. Before 2020, `items` could be the list."""
        document = self._document
        if isinstance(part.get("items"), list):
            return document.listed(part, "items"), document.child(part, "additionalItems")
        return document.listed(part, "prefixItems"), document.child(part, "items")

    # Objects

    def _object(self, parts: Parts, place: Place, is_open: bool) -> Object:
        document = self._document
        tables = [document.table(part, "properties") for part in parts]
        mentions = [self._unions.mentions(part) for part in parts]
        required = dict.fromkeys(key for part in parts for key in names_in(part.get("required")))
        declared = dict.fromkeys(key for table in tables for key in table) | required
        undeclared = (key for each in mentions for key in each.keys if key not in declared)
        mentioned = list(islice(undeclared, _MOST_MENTIONED + 1))
        least, most = document.counts(parts, "minProperties", "maxProperties")

        takes_any_key = (
            is_open
            or not any(tables)
            or len(mentioned) > _MOST_MENTIONED
            or least > len(declared)
            or any(each.has_free_keys for each in mentions)
            or any(map(_asks_for_more_keys, parts))
        )
        listed = self._listed_keys(parts, declared)
        free = self._free_keys(parts, takes_any_key, bool(declared), is_open) if listed is None else ()
        keys = declared | dict.fromkeys(listed or mentioned)

        members: dict[str, Value] = {}
        for key in keys:
            value = self._member(key, parts, tables, mentions, is_open)
            if value is not None or key in required:
                key_place = Place(place.tool, pointer(place.path, "properties", key))
                members[key] = self._or_anything(value, key_place, "required")

        can_have_keys = bool(members or free)
        if least > max(len(required), int(can_have_keys)):
            document.report(parts, "minProperties")
        if most is not None and (free or most < len(members)):
            document.report(parts, "maxProperties")
        if free:
            self._report_free_keys(place)
        if free == shapes.ANY_OBJECT.free and not members and not least:
            return shapes.ANY_OBJECT
        return Object(place, members, frozenset(required), free, may_be_empty=not (least and can_have_keys))

    def _member(
        self, key: str, parts: Parts, tables: list[dict[str, object]], mentions: list[Mentions], is_open: bool
    ) -> Value | None:
        self._document.spend(len(parts) + len(key) // 16)
        schemas = []
        for part, table in zip(parts, tables, strict=True):
            if key in table:
                schemas.append(table[key])
            elif not part.get("patternProperties"):  # or else the key may be no additional one
                schemas.append(self._document.child(part, "additionalProperties"))
        mentioned = (schema for each in mentions for schema in each.keys.get(key, ()))
        return self._value(schemas, is_open or _say_more(mentioned, schemas))

    def _listed_keys(self, parts: Parts, declared: dict[str, None]) -> list[str] | None:
        """All the keys that there can be, if `propertyNames` lists them and nothing else bears on them."""
        rules = self._key_rules(parts)
        if len(rules) != 1 or any(part.get("patternProperties") for part in parts):
            return None
        values = constants(rules[0])
        if values is None or not rules[0].keys() & KEYWORDS <= {"type", "enum", "const"}:
            return None
        listed = names_in(values)
        return listed if declared.keys() <= set(listed) else None

    def _key_rules(self, parts: Parts) -> list[Subschema]:
        """The schemas under `propertyNames` that say more than that a key is a string."""
        children = [self._document.child(part, "propertyNames") for part in parts]
        rules = [self._document.resolved(each) for each in children if isinstance(each, dict)]
        return [each for each in rules if each.keys() & KEYWORDS - {"type"}]

    def _free_keys(self, parts: Parts, takes_any_key: bool, declares: bool, is_open: bool) -> tuple[FreeKeys, ...]:
        """The members that the model names itself: by `patternProperties`, and by `additionalProperties`."""
        document = self._document
        patterns = [each for part in parts for each in document.table(part, "patternProperties").items()]
        rules = self._key_rules(parts)
        free = []
        for pattern, schema in patterns:
            if value := self._value([schema], is_open):
                free.append(FreeKeys(value, self._names(pattern)))
        others = [document.child(part, "additionalProperties") for part in parts]
        additional = self._value(others, is_open) if takes_any_key else None
        if additional:
            free.append(FreeKeys(additional, self._names(rules[0].get("pattern") if rules else None)))

        # A key that matches a pattern could also be taken for a declared one, or for another pattern's.
        is_alone = len(patterns) + len(rules) == 1 and len(parts) == 1 and not declares
        if patterns and not (is_alone and not additional and self._follows_exactly(patterns[0][0])):
            document.report(parts, "patternProperties")
            document.report([part for part in parts if part.get("patternProperties")], "additionalProperties")
        if rules:
            has_only_pattern = rules[0].keys() & KEYWORDS <= {"type", "pattern"}
            if not (is_alone and has_only_pattern and self._follows_exactly(rules[0].get("pattern"))):
                document.report(parts, "propertyNames")
        document.report([part for part in parts if part.get("propertyNames") is False], "propertyNames")
        return tuple(free)

    def _names(self, pattern: object) -> Node:
        found = self._document.regex(pattern)
        return found.node if found else ANY_TEXT

    def _follows_exactly(self, pattern: object) -> bool:
        found = self._document.regex(pattern)
        return found is not None and found.is_exact


def _asks_for_more_keys(part: Subschema) -> bool:
    return any(part.get(keyword) not in (None, False) for keyword in ("additionalProperties", "unevaluatedProperties"))


def _say_more(mentioned: Iterable[object], applied: list[object]) -> bool:
    """Whether a schema that may apply to a value could mention keys inside it that those which do apply do not."""
    for schema in mentioned:
        may_mention = isinstance(schema, list) or (isinstance(schema, dict) and schema.keys() & _MAY_MENTION_KEYS)
        if may_mention and schema not in applied:
            return True
    return False
