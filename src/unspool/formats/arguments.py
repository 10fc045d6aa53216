"""The ways in which models write a call's arguments. Each has one reader under `parsing/arguments`."""

from dataclasses import dataclass, field
from typing import Literal

from unspool.formats import patterns
from unspool.formats.checks import check_pattern, check_patterns, check_types, format_error


@dataclass(frozen=True)
class JsonObject:
    """The whole call is one JSON object: `{"name": "f", "arguments": {...}}`.

    With an empty `name_key` the name is the object's only key: `{"f": {...}}`.
    """

    name_key: str = "name"
    arguments_keys: tuple[str, ...] = ("arguments", "parameters")
    id_key: str = "id"
    reader: Literal["json-object"] = field(default="json-object", repr=False, kw_only=True)

    def __post_init__(self) -> None:
        check_types(self)
        if not self.arguments_keys:
            raise format_error(self, "arguments_keys", "needs at least one key")


@dataclass(frozen=True)
class HeaderJson:
    """The head names the tool, and one JSON object follows it."""

    reader: Literal["header-json"] = field(default="header-json", repr=False, kw_only=True)


@dataclass(frozen=True)
class Tagged:
    """Each argument is raw text between `open`, which holds its `{key}`, and `close`.

    The schema gives a value's type, unless `open` has a `{type}`: then it is a string where that reads
    `string_type`, and a literal otherwise. `padding` is what the format adds on each side of a value.
    With `cdata` a string may stand in `<![CDATA[...]]>`; with `escaped_keys` a key has `&amp;` and `&quot;`;
    with `quoted_strings` every value is written as JSON.
    """

    open: str
    close: str
    separator: str = ""
    padding: str = ""
    string_type: str = ""
    cdata: bool = False
    escaped_keys: bool = False
    quoted_strings: bool = False
    reader: Literal["tagged"] = field(default="tagged", repr=False, kw_only=True)

    def __post_init__(self) -> None:
        check_types(self)
        check_pattern(self, "open", needs=["key"], allows=["type"])
        check_pattern(self, "close", marker=True, allows=["key"])
        check_patterns(self, "separator")
        if patterns.HOLE.fullmatch(patterns.pieces(self.open)[-1][1]):
            raise format_error(self, "open", f"must end with fixed text, but is {self.open!r}")
        if self.padding.strip():
            raise format_error(self, "padding", f"must be whitespace, but is {self.padding!r}")
        if ("type" in patterns.holes(self.open)) != bool(self.string_type):
            raise format_error(self, "string_type", "must be set exactly when `open` has a {type}")


@dataclass(frozen=True)
class NestedXml:
    """The tag is the key. Objects nest, a list's elements are called `item`, and leaves are raw text."""

    open: str = "<{key}>"
    close: str = "</{key}>"
    item: str = "item"
    reader: Literal["nested-xml"] = field(default="nested-xml", repr=False, kw_only=True)

    def __post_init__(self) -> None:
        check_types(self)
        for name in ("open", "close"):
            check_pattern(self, name, marker=True, needs=["key"])


@dataclass(frozen=True)
class Pythonic:
    """Keyword arguments in parentheses, with Python or JSON literals: `(city="Oban", days=3)`."""

    reader: Literal["pythonic"] = field(default="pythonic", repr=False, kw_only=True)


@dataclass(frozen=True)
class Brace:
    """Like JSON, but with bare keys, and with unescaped strings between two `quote`.

    With `quotes_all` any argument may stand in quotes, so the schema gives its type.
    """

    quote: str
    quotes_all: bool = False
    reader: Literal["brace"] = field(default="brace", repr=False, kw_only=True)

    def __post_init__(self) -> None:
        check_types(self)
        check_patterns(self, "quote", marker=True)
        if patterns.lead(self.quote) != self.quote:
            raise format_error(self, "quote", f"must be one word, but is {self.quote!r}")


@dataclass(frozen=True)
class NoArguments:
    """The head is the whole call, as in `<invoke name="f"/>`."""

    reader: Literal["none"] = field(default="none", repr=False, kw_only=True)


Arguments = JsonObject | HeaderJson | Tagged | NestedXml | Pythonic | Brace | NoArguments
