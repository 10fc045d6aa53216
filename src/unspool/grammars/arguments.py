"""A call's arguments, as each of the parser's readers takes them."""

import json
import re
from collections.abc import Callable

from unspool.formats import Brace, HeaderJson, NestedXml, Pythonic, Spelling, Tagged
from unspool.grammars.lists import items, members, other_key
from unspool.grammars.literals import COMMA, KEY_CHARACTERS, Braces, Json, Python
from unspool.grammars.markers import Speller, shortest, stem
from unspool.grammars.nodes import EMPTY, NEVER, Node, Rule, Without, choice, lexeme, rule, sequence
from unspool.grammars.shapes import (
    ANYTHING,
    Array,
    Constant,
    Number,
    Object,
    Shape,
    String,
    Value,
    type_of_shape,
    unrestricted_types,
)
from unspool.grammars.work import Work
from unspool.parsing.arguments.untyped import TYPE_BY_FIRST_CHARACTER
from unspool.parsing.markers import Marker
from unspool.parsing.schema import ARRAY, BOOLEAN, FRACTION, INTEGER, NULL, OBJECT, STRING, Schema

# The parser's view of the schema goes along with each value, since that decides how raw text is typed.
Writer = Callable[[Object, Value, Schema], Node]

_KEYWORD = re.compile(r"[\w.:/@$#+?-]{1,256}")
_TAGGED_KEY = re.compile(r"[^\s<>]([^\n<>]{0,126}[^\s<>])?")
_TYPE_NAMES = {
    BOOLEAN: ["boolean"],
    INTEGER | FRACTION: ["number", "integer"],
    NULL: ["null"],
    ARRAY: ["array"],
    OBJECT: ["object"],
}


def arguments_writer(form: Spelling, speller: Speller, work: Work) -> Writer:
    match syntax := form.arguments:
        case HeaderJson():
            literals = Json(work)
            return lambda shape, value, schema: literals.any_of([shape], value)
        case Pythonic():
            return _Keywords(work).write
        case Brace():
            return _Braced(syntax, speller, work).write
        case Tagged():
            return _Tagged(syntax, form, speller, work).write
        case NestedXml():
            return _Nested(syntax, form, speller, work).write

    def nothing(shape: Object, value: Value, schema: Schema) -> Node:
        _writable(shape, value, lambda key: False, work)
        return EMPTY

    return nothing


def _writable(shape: Object, value: Value, fits: Callable[[str], object], work: Work) -> dict[str, Value]:
    """The members whose keys the format can write."""
    kept = {key: member for key, member in shape.members.items() if fits(key)}
    if not shape.required <= kept.keys():
        work.unenforced[value.unenforced("required")] = None
    return kept


def _free_key(shape: Object) -> Node:
    return lexeme(other_key(shape, KEY_CHARACTERS))


class _Keywords:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._literals = Python(work)

    def write(self, shape: Object, value: Value, schema: Schema) -> Node:
        kept = _writable(shape, value, _KEYWORD.fullmatch, self._work)
        declared = {key: sequence(key, "=", self._literals.value(member)) for key, member in kept.items()}
        free = sequence(_free_key(shape), "=", self._literals.value(shape.rest)) if shape.rest else NEVER
        return sequence("(", members(shape, declared, free, COMMA, self._work), ")")


class _Raw:
    """Values as raw text, which holds none of `words`: a string as it is, and all else as JSON."""

    def __init__(self, work: Work, words: tuple[str, ...], cdata: bool = False) -> None:
        self.words = words
        self.json = Json(work, words)
        self._work = work
        self._cdata = cdata
        self._scalars: dict[tuple[Value, int], Node] = {}
        self._containers: dict[Value, Node] = {}

    def write(self, value: Value, schema: Schema, closer: Node) -> Node:
        self.check(value, schema)
        if value not in self._containers:
            shapes: list[Shape] = [shape for shape in value.shapes if isinstance(shape, Array | Object)]
            self._containers[value] = rule("value", self.json.any_of(shapes, value))
        return choice(sequence(self.scalars(value), closer), sequence(self._containers[value], closer))

    def scalars(self, value: Value, types: int = ~0) -> Node:
        if (value, types) not in self._scalars:
            found = choice(*(self._scalar(shape, value) for shape in value.shapes if type_of_shape(shape) & types))
            self._scalars[value, types] = lexeme(rule("raw", found), self.words)
        return self._scalars[value, types]

    def check(self, value: Value, schema: Schema) -> None:
        """A string that looks like a literal is read as one (rule 18), which the schema may then not allow."""
        risky = schema.types() & ~STRING & ~unrestricted_types(value) if schema.known() else 0
        self._work.spend(len(value.shapes) // 16, value.tool)
        for shape in value.shapes if risky else ():
            text = shape.value if isinstance(shape, Constant) else None
            looks_like = TYPE_BY_FIRST_CHARACTER.get(text.lstrip()[:1], 0) if isinstance(text, str) else 0
            if isinstance(shape, String) or looks_like & risky:
                self._work.unenforced[value.unenforced("type")] = None

    def _scalar(self, shape: Shape, value: Value) -> Node:
        match shape:
            case Number():
                return shape.digits
            case Constant(str(text)):
                if any(word in text for word in self.words):
                    self._work.unenforced[value.unenforced("enum")] = None
                return choice(text, self._in_cdata(sequence(text)) if "]]>" not in text else NEVER)
            case Constant(constant):
                # Templates that print a value with no filter have taught their models Python's spelling.
                return choice(*dict.fromkeys([json.dumps(constant), repr(constant)]))
            case String(text):
                plain = Without(text, (*self.words, "<![CDATA[") if self._cdata else self.words)
                return choice(plain, self._in_cdata(Without(text, (*self.words, "]]>"))))
        return NEVER

    def _in_cdata(self, text: Node) -> Node:
        return sequence("<![CDATA[", text, "]]>") if self._cdata else NEVER


class _Braced:
    def __init__(self, syntax: Brace, speller: Speller, work: Work) -> None:
        self._quote = speller.marker(syntax.quote)
        self._literals = Braces(work, self._quote, (syntax.quote,))
        self._raw = _Raw(work, (syntax.quote,)) if syntax.quotes_all else None

    def write(self, shape: Object, value: Value, schema: Schema) -> Node:
        def member(key: str, value: Value) -> Node:
            if self._raw is None:
                return self._literals.value(value)
            bare: list[Shape] = [each for each in value.shapes if type_of_shape(each) != STRING]
            quoted = sequence(self._quote, self._raw.write(value, schema.member(key), self._quote))
            return choice(quoted, self._literals.any_of(bare, value))

        return sequence("{", self._literals.members(shape, member), "}")


class _Tags:
    """What the two syntaxes with tags share."""

    def __init__(self, syntax: Tagged | NestedXml, form: Spelling, speller: Speller, work: Work) -> None:
        ender = form.tail.strip() or form.close
        # Right after an opener its last tag would count as doubled.
        last = [word.text for word in Marker(syntax.open).words()[-1:] if word.is_tag]
        words = shortest([*last, *(stem(pattern) for pattern in (syntax.open, syntax.close, ender))])
        self._raw = _Raw(work, words, isinstance(syntax, Tagged) and syntax.cdata)
        self._speller = speller
        self._work = work
        # No key holds the sign that ends it, or makes a tag that is one of the call's own.
        self._after_key = syntax.open.partition("{key}")[2].strip()[:1]
        self._own_tags = {each.strip() for each in (form.open, form.tail, form.close)}
        self._tags = (syntax.open, syntax.close)

    def _fits(self, key: str) -> bool:
        is_own = any("{key}" in tag and tag.replace("{key}", key).strip() in self._own_tags for tag in self._tags)
        return bool(_TAGGED_KEY.fullmatch(key)) and self._after_key not in key and key[0] != "/" and not is_own


class _Tagged(_Tags):
    def __init__(self, syntax: Tagged, form: Spelling, speller: Speller, work: Work) -> None:
        super().__init__(syntax, form, speller, work)
        self._syntax = syntax

    def write(self, shape: Object, value: Value, schema: Schema) -> Node:
        kept = _writable(shape, value, lambda key: self._fits(self._escaped(key)), self._work)
        declared = {key: self._member(self._escaped(key), each, schema.member(key)) for key, each in kept.items()}
        free = self._member(_free_key(shape), shape.rest, schema.member("\0")) if shape.rest else NEVER
        return members(shape, declared, free, self._speller.marker(self._syntax.separator), self._work)

    def _escaped(self, key: str) -> str:
        return key.replace("&", "&amp;").replace('"', "&quot;") if self._syntax.escaped_keys else key

    def _member(self, key: Node | str, value: Value, schema: Schema) -> Node:
        syntax, raw = self._syntax, self._raw
        closer = sequence(syntax.padding, self._speller.marker(syntax.close.lstrip(), key=key))

        def opener(kind: Node | str = "") -> Node:
            return sequence(self._speller.marker(syntax.open.rstrip(), key=key, type=kind), syntax.padding)

        if not syntax.string_type:
            quoted = syntax.quoted_strings
            return sequence(
                opener(), sequence(raw.json.value(value), closer) if quoted else raw.write(value, schema, closer)
            )
        self._work.spend(len(value.shapes) // 16, value.tool)
        found = [sequence(opener(syntax.string_type), raw.scalars(value, STRING), closer)]
        for types, names in {~STRING: ["false"]}.items() if syntax.string_type == "true" else _TYPE_NAMES.items():
            if shapes := [shape for shape in value.shapes if type_of_shape(shape) & types]:
                found.append(sequence(opener(choice(*names)), raw.json.any_of(shapes, value), closer))
        return choice(*found)


class _Nested(_Tags):
    def __init__(self, syntax: NestedXml, form: Spelling, speller: Speller, work: Work) -> None:
        super().__init__(syntax, form, speller, work)
        self._syntax = syntax
        self._children: dict[Value, Node] = {}

    def write(self, shape: Object, value: Value, schema: Schema) -> Node:
        kept = _writable(shape, value, self._fits, self._work)
        declared = {key: self._element(key, each, schema.member(key)) for key, each in kept.items()}
        free = self._element(_free_key(shape), shape.rest, schema.member("\0")) if shape.rest else NEVER
        return members(shape, declared, free, EMPTY, self._work)

    def _element(self, key: Node | str, value: Value, schema: Schema) -> Node:
        self._raw.check(value, schema)
        opener, closer = (self._speller.marker(tag, key=key) for tag in self._tags)
        # Text may start here too, so the first child's tag has to be one piece for a lexer.
        children = sequence(lexeme(EMPTY, self._raw.words), self._nested(value, schema), closer)
        # As a rule of its own, the inside is not unrolled along with the opener when that is joined to a lexeme.
        inside = rule("inside", choice(sequence(self._raw.scalars(value), closer), children))
        return rule("element", sequence(opener, inside))

    def _nested(self, value: Value, schema: Schema) -> Node:
        def written(shape: Shape) -> Node:
            if isinstance(shape, Array):
                return items(
                    shape, lambda index, each: self._element(self._syntax.item, each, schema.item(index)), EMPTY
                )
            return self.write(shape, value, schema) if isinstance(shape, Object) else NEVER

        if value not in self._children:
            kinds = {type_of_shape(shape) for shape in value.shapes} & {ARRAY, OBJECT}
            self._children[value] = found = Rule("children", EMPTY) if kinds else NEVER
            if kinds:
                self._work.defer(lambda: setattr(found, "body", choice(*map(written, value.shapes))))
            # An element with nothing in it can be any of the three.
            if kinds and value is not ANYTHING and (schema.types() & (STRING | ARRAY | OBJECT)).bit_count() > 1:
                self._work.unenforced[value.unenforced("type")] = None
        return self._children[value]
