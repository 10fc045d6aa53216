"""A call's arguments, as each of the parser's readers takes them."""

import re
from collections.abc import Callable
from typing import Protocol

from unspool.formats import Brace, CallSyntax, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged, patterns
from unspool.formats.arguments import Arguments
from unspool.grammars.lists import bare_free_key, items, members_in_any_order
from unspool.grammars.literals import ANY_KEY, COMMA, Braces, Json, Python, keyword_spellings, report_inexact
from unspool.grammars.markers import NAME, NAME_CHARACTERS, WHITESPACE, Speller, shortest
from unspool.grammars.nodes import (
    ANY_TEXT,
    ASCII,
    EMPTY,
    NEVER,
    Chars,
    Node,
    Rule,
    chars,
    choice,
    lexeme,
    raw_text,
    repeat,
    rule,
    sequence,
)
from unspool.grammars.shapes import (
    ANYTHING,
    NUMBER,
    Array,
    Constant,
    Keyword,
    Number,
    Object,
    Shape,
    String,
    Value,
    of_types,
    unrestricted_types,
)
from unspool.grammars.work import Work
from unspool.parsing.arguments.untyped import TYPE_BY_FIRST_CHARACTER
from unspool.parsing.schema import ANY, ARRAY, BOOLEAN, NULL, OBJECT, STRING, Schema

_TAGGED_KEY = re.compile(r"[^\s<>/]([^\n<>]{0,254}[^\s<>])?")
# A keyword may have any letter. These are the blocks of signs, in which there are next to none.
_SIGNS = chars("×÷", "\x80\xa9", "\u2000\u206f", "\u2190\u2bff", "\u3000\u3004", "\U0001f300\U0001faff")
_KEYWORD_CHARACTERS = NAME_CHARACTERS | (~ASCII - WHITESPACE - _SIGNS)
_TYPE_NAMES = {
    BOOLEAN: ["boolean"],
    NUMBER: ["number", "integer"],
    NULL: ["null"],
    ARRAY: ["array"],
    OBJECT: ["object"],
}
_CDATA_OPEN, _CDATA_CLOSE = "<![CDATA[", "]]>"


class ArgumentsWriter(Protocol):
    def write(self, shape: Object, schema: Schema) -> Node:
        """The arguments of one shape. The parser's view of the schema decides how it types raw text."""


def arguments_writer(arguments: Arguments, call: CallSyntax | None, speller: Speller, work: Work) -> ArgumentsWriter:
    """The writer for one syntax of arguments. Those with tags need to know the markers of their `call`."""
    match arguments, call:
        case HeaderJson() | JsonObject(), _:
            return _JsonArguments(work)
        case Pythonic(), _:
            return _Keywords(work)
        case Brace() as brace, _:
            return _Braced(brace, speller, work)
        case Tagged() as tagged, CallSyntax() as call:
            return _Tagged(tagged, call, speller, work)
        case NestedXml() as nested, CallSyntax() as call:
            return _Nested(nested, call, speller, work)
    return _NoArguments(work)


def _writable(shape: Object, fits: Callable[[str], object], work: Work) -> dict[str, Value]:
    """The members whose keys the format can write. The others are reported."""
    kept = {}
    for key, member in shape.members.items():
        if fits(key):
            kept[key] = member
        else:
            work.report(shape.place, "required" if key in shape.required else "properties")
    return kept


class _NoArguments:
    def __init__(self, work: Work) -> None:
        self._work = work

    def write(self, shape: Object, schema: Schema) -> Node:
        if shape.required:
            self._work.report(shape.place, "required")
        return EMPTY


class _JsonArguments:
    def __init__(self, work: Work) -> None:
        self._literals = Json(work)

    def write(self, shape: Object, schema: Schema) -> Node:
        return self._literals.any_of([shape])


class _Keywords:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._literals = Python(work)

    def write(self, shape: Object, schema: Schema) -> Node:
        kept = _writable(shape, NAME.fullmatch, self._work)
        declared = {key: self._member(key, value) for key, value in kept.items()}
        free = []
        for keys in shape.free:
            key = bare_free_key(shape, keys, _KEYWORD_CHARACTERS, _KEYWORD_CHARACTERS, self._work)
            free.append(self._member(key, keys.value))
        return sequence("(", members_in_any_order(shape, declared, choice(*free), COMMA, self._work), ")")

    def _member(self, key: Node | str, value: Value) -> Node:
        return sequence(key, "=", self._literals.value(value))


class _RawValues:
    """Values as raw text that holds none of `words`: a string as it is, and all else as JSON or Python."""

    def __init__(self, work: Work, words: tuple[str, ...], cdata: bool = False) -> None:
        self.words = words
        self.literals = Python(work, words)
        self._work = work
        self._cdata = cdata
        self._scalars: dict[tuple[Shape, ...], Node] = {}

    def closed(self, value: Value, schema: Schema, closer: Node) -> Node:
        """A value whose type only the schema tells, and its closer."""
        self.report_mistakable(value, schema)
        containers = self.literals.any_of(of_types(value, ARRAY | OBJECT))
        return choice(sequence(self.scalars(value), closer), sequence(containers, closer))

    def scalars(self, value: Value, types: int = ANY & ~ARRAY & ~OBJECT) -> Node:
        """The value's scalars of these types. A lexer needs to find the closer in the same sequence."""
        report_inexact(value, self.words, self._work)
        shapes = tuple(of_types(value, types))
        if shapes not in self._scalars:
            self._scalars[shapes] = lexeme(rule("raw", choice(*map(self._scalar, shapes))), self.words)
        return self._scalars[shapes]

    def report_mistakable(self, value: Value, schema: Schema) -> None:
        """Report a string that may look like a literal which the schema restricts, and is then read as one."""
        restricted = schema.types() & ~STRING & ~unrestricted_types(value)
        if not schema.known() or not restricted:
            return
        for shape in of_types(value, STRING):
            looks_like = ANY
            if isinstance(shape, Constant):
                looks_like = TYPE_BY_FIRST_CHARACTER.get(shape.text.lstrip()[:1], 0)
            if looks_like & restricted:
                self._work.report(value.place, "type")

    def _scalar(self, shape: Shape) -> Node:
        match shape:
            case Number():
                return shape.digits
            case Keyword():
                return keyword_spellings(shape)
            case Constant(text) if self._cdata:
                inside = text.replace(_CDATA_CLOSE, f"]]{_CDATA_CLOSE}{_CDATA_OPEN}>")
                return choice(text, _CDATA_OPEN + inside + _CDATA_CLOSE)
            case Constant(text):
                return sequence(text)
            case String(text) if self._cdata:
                section = rule(
                    "cdata", sequence(_CDATA_OPEN, raw_text(text, (*self.words, _CDATA_CLOSE)), _CDATA_CLOSE)
                )
                # XML spells `]]>` by closing the section inside it and opening another.
                sections = repeat(section, 1) if text is ANY_TEXT else section
                return choice(raw_text(text, (*self.words, _CDATA_OPEN)), sections)
            case String(text):
                return raw_text(text, self.words)
        return NEVER


class _Braced:
    def __init__(self, syntax: Brace, speller: Speller, work: Work) -> None:
        self._quote = speller.marker(syntax.quote)
        self._literals = Braces(work, self._quote, (syntax.quote,))
        self._raw = _RawValues(work, (syntax.quote,)) if syntax.quotes_all else None

    def write(self, shape: Object, schema: Schema) -> Node:
        def member(key: str, value: Value) -> Node:
            if self._raw is None:
                return self._literals.value(value)
            quoted = sequence(self._quote, self._raw.closed(value, schema.member(key), self._quote))
            return choice(quoted, self._literals.any_of(of_types(value, ~STRING)))

        return sequence("{", self._literals.members(shape, member), "}")


class _Tags:
    """What the two syntaxes with tags share."""

    def __init__(self, syntax: Tagged | NestedXml, call: CallSyntax, speller: Speller, work: Work) -> None:
        self._speller = speller
        self._work = work
        self._tags = (syntax.open, syntax.close)
        self._call_tags = {each.strip() for each in (call.open, call.tail, call.close)}
        self._after_key = syntax.open.partition("{key}")[2].strip()[:1]
        # Right after an opener, its last tag would count as doubled.
        words = re.findall(r"<[^<>{}]+>(?=\s*\Z)", syntax.open)
        for marker in (syntax.open, syntax.close, call.tail.strip() or call.close):
            words.append(_first_word(marker))
        self._raw = _RawValues(work, shortest(words), cdata=isinstance(syntax, Tagged) and syntax.cdata)

    def _fits(self, key: str) -> bool:
        """Whether a key can be written. It cannot hold the sign that ends it, or make one of the call's own tags."""
        tags = {tag.replace("{key}", key).strip() for tag in self._tags if "{key}" in tag}
        return bool(_TAGGED_KEY.fullmatch(key)) and self._after_key not in key and tags.isdisjoint(self._call_tags)

    def _free_members(self, shape: Object, write: Callable[[Node, Value], Node]) -> Node:
        alphabet: Chars = ~chars("\n<>" + self._after_key)
        start = alphabet - WHITESPACE - chars("/")
        members = []
        for keys in shape.free:
            key = bare_free_key(shape, keys, start, alphabet, self._work)
            members.append(write(key, keys.value))
        return choice(*members)


def _first_word(marker: str) -> str:
    """How a marker starts. `<parameter name=` starts with a word and a space, so `<parameters>` is not like it."""
    lead = patterns.lead(marker)
    if lead[-1:].isalnum() and marker.partition(lead)[2].startswith(" "):
        return lead + " "
    return lead


class _Tagged(_Tags):
    def __init__(self, syntax: Tagged, call: CallSyntax, speller: Speller, work: Work) -> None:
        super().__init__(syntax, call, speller, work)
        self._syntax = syntax
        self._separator = speller.marker(syntax.separator)
        self._values: dict[tuple[object, ...], Node] = {}

    def write(self, shape: Object, schema: Schema) -> Node:
        kept = _writable(shape, lambda key: self._fits(self._escaped(key)), self._work)
        declared = {key: self._member(self._escaped(key), each, schema.member(key)) for key, each in kept.items()}
        free = self._free_members(shape, lambda key, value: self._member(key, value, schema.member(ANY_KEY)))
        return members_in_any_order(shape, declared, free, self._separator, self._work)

    def _escaped(self, key: str) -> str:
        if self._syntax.escaped_keys:
            return key.replace("&", "&amp;").replace('"', "&quot;")
        return key

    def _member(self, key: Node | str, value: Value, schema: Schema) -> Node:
        syntax, raw = self._syntax, self._raw
        closer = self._closer(key)
        if syntax.quoted_strings:
            return sequence(self._opener(key), self._shared(value, closer, sequence(raw.literals.value(value), closer)))
        if not syntax.string_type:
            return sequence(self._opener(key), self._shared(value, closer, raw.closed(value, schema, closer)))

        string = self._shared(value, closer, sequence(raw.scalars(value, STRING), closer))
        ways = [sequence(self._opener(key, syntax.string_type), string)]
        type_names = {~STRING: ["false"]} if syntax.string_type == "true" else _TYPE_NAMES
        for types, names in type_names.items():
            if shapes := of_types(value, types):
                ways.append(sequence(self._opener(key, choice(*names)), raw.literals.any_of(shapes), closer))
        return choice(*ways)

    def _opener(self, key: Node | str, type_name: Node | str = "") -> Node:
        return sequence(self._speller.marker(self._syntax.open.rstrip(), key=key, type=type_name), self._syntax.padding)

    def _closer(self, key: Node | str) -> Node:
        which = (key,) if "{key}" in self._syntax.close else ()
        if which not in self._values:
            closer = self._speller.marker(self._syntax.close.lstrip(), key=key)
            self._values[which] = rule("closer", sequence(self._syntax.padding, closer))
        return self._values[which]

    def _shared(self, value: Value, closer: Node, closed: Node) -> Node:
        """One rule for all equal values with their closers."""
        return self._values.setdefault((closer, *value.shapes), rule("value", closed))


class _Nested(_Tags):
    def __init__(self, syntax: NestedXml, call: CallSyntax, speller: Speller, work: Work) -> None:
        super().__init__(syntax, call, speller, work)
        self._item_key = syntax.item
        self._children: dict[Value, Node] = {}

    def write(self, shape: Object, schema: Schema) -> Node:
        kept = _writable(shape, self._fits, self._work)
        declared = {key: self._element(key, each, schema.member(key)) for key, each in kept.items()}
        free = self._free_members(shape, lambda key, value: self._element(key, value, schema.member(ANY_KEY)))
        return members_in_any_order(shape, declared, free, EMPTY, self._work)

    def _element(self, key: Node | str, value: Value, schema: Schema) -> Node:
        self._raw.report_mistakable(value, schema)
        opener, closer = (self._speller.marker(tag, key=key) for tag in self._tags)
        # Text may start here too, so the first child's tag has to be one piece for a lexer.
        children = sequence(lexeme(EMPTY, self._raw.words), self._children_of(value, schema), closer)
        # As a rule of its own, the inside is not unrolled along with the opener when that is joined to a lexeme.
        inside = rule("inside", choice(sequence(self._raw.scalars(value), closer), children))
        return rule("element", sequence(opener, inside))

    def _children_of(self, value: Value, schema: Schema) -> Node:
        containers = [shape for shape in value.shapes if isinstance(shape, Array | Object)]
        if not containers:
            return NEVER
        if value not in self._children:
            self._children[value] = children = Rule("children", EMPTY)
            self._work.defer(lambda: self._fill(children, containers, schema))
            # An element with nothing in it can be any of the three.
            if value is not ANYTHING and (schema.types() & (STRING | ARRAY | OBJECT)).bit_count() > 1:
                self._work.report(value.place, "type")
        return self._children[value]

    def _fill(self, children: Rule, containers: list[Array | Object], schema: Schema) -> None:
        def item(index: int, value: Value) -> Node:
            return self._element(self._item_key, value, schema.item(index))

        ways = [
            items(each, item, EMPTY) if isinstance(each, Array) else self.write(each, schema) for each in containers
        ]
        children.body = choice(*ways)
