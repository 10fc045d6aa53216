"""What a value may be, whatever the format. All that a schema says is either in these or listed as unenforced."""

from dataclasses import dataclass, field

from unspool.grammars.nodes import ANY_TEXT, Node
from unspool.grammars.numbers import number
from unspool.grammars.work import Unenforced
from unspool.parsing.schema import ARRAY, BOOLEAN, FRACTION, INTEGER, NULL, OBJECT, STRING


@dataclass(eq=False)
class Value:
    """One of its shapes. `tool` and `path` say where its schema is."""

    tool: str | None
    path: str
    shapes: list["Shape"] = field(default_factory=list)

    def unenforced(self, keyword: str) -> Unenforced:
        return Unenforced(self.tool, self.path, keyword)


@dataclass(eq=False)
class Constant:
    value: str | float | bool | None


@dataclass(eq=False)
class String:
    """`text` is of the characters themselves, before any escaping."""

    text: Node


@dataclass(eq=False)
class Number:
    digits: Node
    whole: bool


@dataclass(eq=False)
class Array:
    """The `first` items, and then any number of `rest`."""

    first: list[Value]
    rest: Value | None
    least: int = 0
    most: int | None = None


@dataclass(eq=False)
class Object:
    """`rest` is the value of a key that is not among the members, and `names` the texts that such a key can be."""

    members: dict[str, Value]
    required: frozenset[str] = frozenset()
    rest: Value | None = None
    names: Node | None = None
    may_be_empty: bool = True


Shape = Constant | String | Number | Array | Object

ANY_STRING = String(ANY_TEXT)
ANY_INTEGER = Number(number(None, None, True), True)
ANY_NUMBER = Number(number(None, None, False), False)
NONE, TRUE, FALSE = Constant(None), Constant(True), Constant(False)
ANYTHING = Value(None, "")
ANY_ARRAY, ANY_OBJECT = Array([], ANYTHING), Object({}, rest=ANYTHING)
ANYTHING.shapes += [ANY_STRING, ANY_NUMBER, TRUE, FALSE, NONE, ANY_ARRAY, ANY_OBJECT]

_TYPES = {str: STRING, bool: BOOLEAN, int: INTEGER, float: FRACTION, list: ARRAY, dict: OBJECT}


def type_of(value: object) -> int:
    """As the parser's bit for it."""
    return INTEGER if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), NULL)


def type_of_shape(shape: Shape) -> int:
    match shape:
        case Constant():
            return type_of(shape.value)
        case Number():
            return INTEGER if shape.whole else INTEGER | FRACTION
    return STRING if isinstance(shape, String) else ARRAY if isinstance(shape, Array) else OBJECT


def unrestricted_types(value: Value) -> int:
    """The types of which every value is allowed."""
    whole = [ANY_STRING, ANY_INTEGER, ANY_NUMBER, NONE, ANY_ARRAY, ANY_OBJECT]
    types = BOOLEAN if TRUE in value.shapes and FALSE in value.shapes else 0
    for shape in value.shapes:
        types |= type_of_shape(shape) if shape in whole else 0
    return types
