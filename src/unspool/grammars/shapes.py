"""What a value may be, whatever the format. All that a schema says is either in these or listed as unenforced."""

from dataclasses import dataclass, field

from unspool.grammars.nodes import ANY_TEXT, Node
from unspool.grammars.numbers import Interval, number
from unspool.grammars.work import Place
from unspool.parsing.schema import ARRAY, BOOLEAN, FRACTION, INTEGER, NULL, OBJECT, STRING

NOWHERE = Place(None, "")


@dataclass(eq=False)
class Value:
    """One of several shapes."""

    place: Place
    shapes: list["Shape"] = field(default_factory=list)


@dataclass(frozen=True)
class Keyword:
    """`true`, `false` or `null`."""

    value: bool | None


@dataclass(frozen=True)
class Constant:
    """One fixed string."""

    text: str


@dataclass(frozen=True)
class String:
    """`text` is of the characters themselves, before any escaping. `keywords` are those that it was made from."""

    text: Node
    keywords: tuple[tuple[Place, str], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Number:
    digits: Node
    is_whole: bool


@dataclass(eq=False)
class Array:
    """The `first` items, and then any number of `rest`."""

    first: list[Value]
    rest: Value | None
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class FreeKeys:
    """Members whose keys the model chooses among `names`."""

    value: Value
    names: Node = ANY_TEXT


@dataclass(eq=False)
class Object:
    """The declared `members`, in the schema's order, and any number of `free` ones."""

    place: Place
    members: dict[str, Value]
    required: frozenset[str] = frozenset()
    free: tuple[FreeKeys, ...] = ()
    may_be_empty: bool = True


Shape = Keyword | Constant | String | Number | Array | Object

ANY_STRING = String(ANY_TEXT)
ANY_INTEGER = Number(number(Interval(), is_whole=True), is_whole=True)
ANY_NUMBER = Number(number(Interval(), is_whole=False), is_whole=False)
NONE, TRUE, FALSE = Keyword(None), Keyword(True), Keyword(False)
ANYTHING = Value(NOWHERE)
ANY_ARRAY = Array([], ANYTHING)
ANY_OBJECT = Object(NOWHERE, {}, free=(FreeKeys(ANYTHING),))
ANYTHING.shapes += [ANY_STRING, ANY_NUMBER, TRUE, FALSE, NONE, ANY_ARRAY, ANY_OBJECT]

NUMBER = INTEGER | FRACTION
_TYPES = {str: STRING, bool: BOOLEAN, int: INTEGER, float: FRACTION, list: ARRAY, dict: OBJECT}
_WHOLE_TYPES: set[Shape] = {ANY_STRING, ANY_INTEGER, ANY_NUMBER, NONE, ANY_ARRAY, ANY_OBJECT}


def type_of(value: object) -> int:
    """The parser's bit for the type of a JSON value."""
    if isinstance(value, float) and value.is_integer():
        return INTEGER
    return _TYPES.get(type(value), NULL)


def type_of_shape(shape: Shape) -> int:
    match shape:
        case Keyword():
            return type_of(shape.value)
        case Number():
            return INTEGER if shape.is_whole else NUMBER
        case Constant() | String():
            return STRING
        case Array():
            return ARRAY
        case Object():
            return OBJECT


def of_types(value: Value, types: int) -> list[Shape]:
    """Those of a value's shapes that have one of the types."""
    return [shape for shape in value.shapes if type_of_shape(shape) & types]


def unrestricted_types(value: Value) -> int:
    """The types of which every value is allowed."""
    types = BOOLEAN if TRUE in value.shapes and FALSE in value.shapes else 0
    for shape in _WHOLE_TYPES.intersection(value.shapes):
        types |= type_of_shape(shape)
    return types
