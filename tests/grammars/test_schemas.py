"""What a grammar makes of a JSON Schema, judged by `jsonschema` on random walks and on values that it must admit."""

import datetime
import enum
import json
import random
import uuid
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

import unspool
from tests.grammars.cases import EFFORT, violations
from tests.grammars.matchers import EOS, SPECIAL, LlamaCpp, Llguidance, World, each_engine, refusal, walk
from tests.support.turns import tool
from unspool.formats.writing import write_turn

FORMAT = unspool.get_format("hermes")
WORLD = World([FORMAT], True)
MODEL = WORLD.model(FORMAT)
WEIGHTS = WORLD.weights(FORMAT, specials=False)
TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "pup"]
    friend: "Dog | None" = None


class Home(BaseModel):
    id: uuid.UUID
    built: datetime.datetime
    doors: dict[Colour, bool]
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    at: tuple[float, Colour]
    sold: datetime.date | None = None


HOME = Home(
    id=uuid.UUID(int=7),
    built=datetime.datetime(2000, 2, 29, tzinfo=datetime.UTC),
    doors={Colour.GREEN: True},
    pets=[Cat(kind="cat", lives=9), Dog(kind="pup", friend=Dog(kind="dog"))],
    at=(-0.5, Colour.RED),
    sold=datetime.date(999, 1, 31),
)
# As zod writes a recursive object, with an integer and a tuple.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "n": INTEGER | {"minimum": -9007199254740991, "maximum": 9007199254740991},
        "pair": {"type": "array", "items": [TEXT, {"type": "boolean"}], "additionalItems": False},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["n"],
    "additionalProperties": False,
}


class Spelled(str):
    """JSON text, where the spelling of a value matters."""


def spelled(texts):
    return [Spelled(text) for text in texts.split()]


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


INNER = record(b={"$ref": "#/$defs/A"}) | {"$id": "urn:inner", "$defs": {"A": INTEGER}}
ODD_TEXT = '"\n\0\\ %llguidance\nroot ::= /x/ <[1]>'

# A schema that is enforced in full, values that are admitted, and values that are not.
ENFORCED = [
    (Home.model_json_schema(), [HOME.model_dump(mode="json")], [{}]),
    (ZOD, [{"n": -9007199254740991, "pair": ["a"], "next": {"n": 1, "next": None}}], [{"n": 9007199254740992}]),
    (record("a b", a=TEXT, b=INTEGER), [{"a": "", "b": 1}], [{"b": 1, "a": ""}, {"a": "", "b": 1, "c": 1}]),
    (INTEGER, [10**30, *spelled("5.0 1e3 -2E+04")], spelled("1.5 1e-3 01")),
    (INTEGER | {"minimum": 17, "maximum": 1203}, [17, 99, 100, 1199, 1203, *spelled("17.00 1e3 20e1")], [16, 1204]),
    (INTEGER | {"exclusiveMinimum": -3.5, "exclusiveMaximum": 0}, [-3, -1], [-4, 0]),
    (INTEGER | {"minimum": 3, "maximum": 40, "multipleOf": 15}, [15, 30, 30.0], [0, 16, 45]),
    (NUMBER, [1e308, -5e-324, -0.0], ["5"]),
    (
        NUMBER | {"exclusiveMinimum": 0},
        [5e-324, 1e-05, 1e22, *spelled("1e-5 25e-3 0.5E3")],
        spelled("0 0.0 0e1 1e-400"),
    ),
    (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [1e-09, 0.30000000000000004, 0.999], [0, 1, 1.0, 1e16]),
    (NUMBER | {"minimum": -2.05, "maximum": -0.5}, [-2.05, -2, -0.5, Spelled("-5e-1")], [-2.051, -0.49, 0]),
    (NUMBER | {"minimum": 0}, [0, 1e-07, 12.5], [-1]),
    (TEXT, ["a <| b <|> c <div> [x]", Spelled(r'"\u00B0\ud83e\udd80\/"')], [Spelled(r'"\ud83e"')]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["é🦀", "abc", '"\n\\', "<<<"], ["a", "abcd", "\n\n\n\n"]),
    (TEXT | {"minLength": 1}, ["a", "<b>\n"], [""]),
    (TEXT | {"pattern": "^[a-z]+$", "maxLength": 30}, ["abc"], ["a" * 31, "A"]),
    (TEXT | {"pattern": r"\d"}, ['a1"b'], ["ab"]),
    (TEXT | {"pattern": r"^\D+$"}, ["Zoë Müller", Spelled(r'"Zo\u00eb"')], ["R2", Spelled(r'"\u0663"')]),
    (TEXT | {"pattern": r"^a\\$|^(?:\S\s?)+,$"}, ["a\\", "é\nb,"], ["a"]),
    (TEXT | {"format": "ipv4"}, ["10.0.255.1"], ["10.0.256.1"]),
    (TEXT | {"format": "date"}, ["2400-02-29", "0004-02-29"], ["2100-02-29", "2023-04-31", "0000-01-01"]),
    ({"enum": ["a", 1, None, [1, {"b": True}]]}, ["a", 1, 1.0, None, [1, {"b": True}]], [True, [1]]),
    ({"enum": ["°C/s", 0.001]}, spelled(r'"°C/s" "\u00b0C/s" "\u00B0C/s" "°C\/s" 1e-3 0.0010'), [0.01]),
    (TEXT | {"enum": ["a", 1]}, ["a"], [1]),
    ({"enum": [1, 2], "const": 2.0}, [2], [1]),
    ({"enum": [ODD_TEXT]}, [ODD_TEXT], ["x"]),
    ({"allOf": [INTEGER | {"minimum": 2}, {"maximum": 4}, {"anyOf": [{"minimum": 4}, TEXT]}]}, [4], [3, 5, "a"]),
    ({"allOf": [record("a", a=TEXT), record(b=INTEGER)]}, [{"a": "", "b": 1}], [{"b": 1}]),
    ({"oneOf": [TEXT, INTEGER, {"type": "null"}]}, ["a", 1, None], [1.5]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
    ({"type": "array", "prefixItems": [TEXT], "items": INTEGER}, [[], ["a"], ["a", 1, 2]], [[1]]),
    (record(a=False, b=TEXT) | {"minProperties": 1}, [{"b": ""}], [{}, {"a": 1}]),
    (record(a={"enum": [2], "const": 1}), [{}], [{"a": 1}, {"a": 2}]),
    (record(title=TEXT, default=TEXT | {"description": "A key"}), [{"title": "", "default": ""}], [{"title": 1}]),
    ({"$defs": {"a/b": TEXT}, "$ref": "#/$defs/a~1b"}, ["a"], [1]),
    (record(a=INNER) | {"$defs": {"A": TEXT}}, [{"a": {"b": 1}}], [{"a": {"b": "s"}}]),
    (
        ZOD | {"properties": {"n": {"$ref": "#/definitions/N", "maximum": 1}}, "definitions": {"N": INTEGER}},
        [{"n": 5}],
        [{}],
    ),
]


def answer_grammar(schema):
    return MODEL.grammar(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def encoded(value):
    return list((value if isinstance(value, Spelled) else json.dumps(value, ensure_ascii=False)).encode())


@cache
def matcher_of(engine):
    return engine(WORLD)


@each_engine
@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_a_schema_is_enforced_in_full(engine, schema, good, bad):
    grammar = answer_grammar(schema)
    assert grammar.unenforced == []
    matcher, rng = matcher_of(engine).load(grammar), random.Random(1)
    assert [refusal(matcher, WORLD, encoded(value)) for value in good] == [None] * len(good)
    assert [value for value in bad if not refusal(matcher, WORLD, encoded(value))] == []
    walks = [walk(matcher, WORLD, WEIGHTS, rng) for _ in range(8 * EFFORT)]
    answers = [WORLD.text(ids[:-1]).removesuffix(EOS) for ids, finished in walks if finished]
    assert answers and [text for text in answers if violations(schema, text, ())] == []


def test_bounds_are_exact_on_random_ranges():
    rng, matcher = random.Random(3), matcher_of(Llguidance)
    for _ in range(30 * EFFORT):
        is_whole, is_exclusive = rng.random() < 0.3, rng.random() < 0.5
        unit = Decimal(10) ** rng.choice([0, 0, 3] if is_whole else [0, -1, -2, -6, 4])
        low, high = sorted(rng.sample(range(-1200, 1200, 2), 2))
        keywords = ("exclusiveMinimum", "exclusiveMaximum") if is_exclusive else ("minimum", "maximum")
        bounds = dict(zip(keywords, (float(low * unit), float(high * unit)), strict=True))
        matcher.load(answer_grammar((INTEGER if is_whole else NUMBER) | bounds))
        for count in [low - 1, low, low + 1, high, high + 1, *(rng.randint(-1300, 1300) for _ in range(8))]:
            is_inside = low < count < high if is_exclusive else low <= count <= high
            for style in "f" if is_whole or not count else "fe":
                text = Spelled(format(count * unit, style))
                assert (refusal(matcher, WORLD, encoded(text)) is None) == is_inside, (bounds, text)


FREE_KEYS = "additionalProperties"
TWO_LINES = ["Fix the crash when the config file is missing.\nUse the defaults.", '"a"\n' * 120, "x" * 500]
MENTIONED = {"if": record(a={"const": 1}), "then": record("b", b=TEXT), "dependentRequired": {"a": ["c"]}}


@each_engine
@pytest.mark.parametrize(
    ("schema", "keywords", "values"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, ["uniqueItems"], [["a"]]),
        (TEXT | {"maxLength": 500}, ["maxLength"], TWO_LINES),
        (TEXT | {"minLength": 20}, ["minLength"], TWO_LINES),
        (TEXT | {"maxLength": 2000}, ["maxLength"], ["a"]),
        (TEXT | {"pattern": r"^(a)\1$"}, ["pattern"], ["aa"]),
        (TEXT | {"pattern": r"^(a*)*$"}, ["pattern"], ["aa"]),
        (TEXT | {"pattern": r"^\p{L}+$"}, ["pattern"], ["é"]),
        (TEXT | {"pattern": r"^\w+\W$"}, ["pattern"], ["Zoë—"]),
        (TEXT | {"pattern": r"(?s)^a.b$"}, ["pattern"], ["a\nb"]),
        (TEXT | {"pattern": r"^(?!\.)[a-z.]+$", "format": "email"}, ["pattern", "format"], ["a.b"]),
        (TEXT | {"pattern": "^a+b+$", "minLength": 3}, ["minLength"], ["aab"]),
        (TEXT | {"format": "email"}, ["format"], ["o'neil@x.ie", "a@b", '"a b"@[10.0.0.1]', "zoë@müller.de"]),
        (TEXT | {"format": "uri"}, ["format"], ["HTTP://[::1]:80/a%20b?c=d#e", "https://x.de/Müller", "about:"]),
        (TEXT | {"format": "duration"}, ["format"], ["P3DT1H", "PT0.5S", "P2W"]),
        (TEXT | {"not": {"const": "a"}}, ["not"], ["b"]),
        (NUMBER | {"multipleOf": 0.25}, ["multipleOf"], [0.5]),
        (NUMBER | {"maximum": 1e308}, ["maximum"], [-5, 1e300]),
        (INTEGER | {"minimum": 5, "maximum": 4}, ["minimum", "maximum"], [1]),
        ({"oneOf": [INTEGER, NUMBER]}, ["oneOf"], [0.5]),
        ({"minimum": 1}, [FREE_KEYS], [1, "a", None, {"b": []}]),
        ({"type": "object", "properties": {}}, [FREE_KEYS], [{"a b": {"$c": 1}}]),
        (record(name=TEXT) | {FREE_KEYS: INTEGER}, [FREE_KEYS], [{"": 1, "nam": 1, "name": "", "names": 2, 'n"<': 3}]),
        ({"type": "object", "patternProperties": {"^a": TEXT}}, ["patternProperties", FREE_KEYS], [{"ab": "", "c": 1}]),
        (record(a=INTEGER) | MENTIONED, ["if", "dependentRequired"], [{"a": 1, "b": "", "c": [2]}]),
        ({"anyOf": [record("a", a=TEXT), record("b", b=TEXT)]}, [], [{"a": "", "b": ""}, {"a": "", "b": 1}]),
        ({"$ref": "other.json#/a"}, ["$ref", FREE_KEYS], [[1]]),
        ({"type": "dict-like"}, ["type", FREE_KEYS], [{}]),
    ],
)
def test_what_cannot_be_enforced_is_listed_and_refuses_nothing(engine, schema, keywords, values):
    grammar = MODEL.grammar([tool("f", {"x": schema})])
    assert [keyword for _, path, keyword in grammar.unenforced if path == "/properties/x"] == keywords
    matcher = matcher_of(engine).load(grammar)
    for value in values:
        assert refusal(matcher, WORLD, WORLD.encode(write_turn(FORMAT, calls=[("f", {"x": value})]))) is None


@each_engine
def test_a_length_holds_in_text_that_has_no_escape(engine):
    matcher = matcher_of(engine).load(answer_grammar(TEXT | {"minLength": 20, "maxLength": 500}))
    is_admitted = {size: not refusal(matcher, WORLD, encoded("é" * size)) for size in (19, 20, 500, 501)}
    assert is_admitted == {19: False, 20: True, 500: True, 501: False}


@each_engine
def test_raw_text_under_a_constraint_can_hold_tags_but_not_its_closer(engine):
    format = unspool.get_format("qwen3_coder")
    schemas = {
        "a": TEXT,
        "b": TEXT | {"maxLength": 500},
        "c": TEXT | {"pattern": "^[^#]+$"},
        "d": TEXT | {"minLength": 1},
    }
    grammar = WORLD.model(format).grammar([tool("f", schemas)])
    assert [keyword for _, _, keyword in grammar.unenforced] == ["maxLength", "pattern", "minLength"]
    matcher = matcher_of(engine).load(grammar)
    for key in schemas:
        for text, is_admitted in [
            ("<<parameters></parent> a </p", True),
            ("</parameter>x", False),
            ("a</function>", False),
        ]:
            ids = WORLD.encode(write_turn(format, calls=[("f", {key: text})]))
            assert (refusal(matcher, WORLD, ids) is None) == is_admitted, (key, text)


@each_engine
@pytest.mark.parametrize("name", ["gemma4", "glm45"])
def test_a_token_that_closes_a_raw_value_too_early_breaks_no_engine(engine, name):
    format = unspool.get_format(name)
    world = World([format], True)
    schemas = {"a": TEXT | {"minLength": 1}, "b": TEXT | {"pattern": "^.+[.]py$"}}
    matcher = engine(world).load(world.model(format).grammar([tool("f", schemas)]))
    for key in schemas:
        stop = refusal(matcher, world, world.encode(write_turn(format, calls=[("f", {key: ""})])))
        assert (stop is None) == (engine is LlamaCpp)


@each_engine
def test_free_text_holds_no_special_token(engine):
    matcher = matcher_of(engine).load(MODEL.grammar([tool("f", {"a": TEXT})]))
    for special in SPECIAL:
        for turn in (f"See {special}", write_turn(FORMAT, calls=[("f", {"a": f"a\n{special}"})])):
            assert refusal(matcher, WORLD, WORLD.encode(turn)).endswith(special)


@each_engine
def test_the_order_of_a_calls_keys(engine):
    def admitted(keys, required, *orders):
        grammar = MODEL.grammar([tool("f", dict.fromkeys(keys, INTEGER), required=list(required))])
        matcher = matcher_of(engine).load(grammar)
        calls = {order: ", ".join(f'"{key}": 1' for key in order) for order in orders}
        texts = {
            order: f'<tool_call>\n{{"name": "f", "arguments": {{{each}}}}}\n</tool_call>'
            for order, each in calls.items()
        }
        return [
            order for order in orders if not refusal(matcher, WORLD, WORLD.encode(texts[order]))
        ], grammar.unenforced

    assert admitted("abcdef", "be", "fedcba", "eb", "ab", "aabe") == (["fedcba", "eb"], [])
    assert admitted("abcdefgh", "be", "hebag", "hab", "beb") == (["hebag"], [("f", "", "properties")])
    assert admitted("hgfedcbaz", "abcdefgh", "hgzfedcba", "zabcdefgh", "hgfedcb")[0] == ["hgzfedcba", "zabcdefgh"]


def test_raw_text_that_may_be_read_as_another_type_is_listed():
    model = WORLD.model(unspool.get_format("qwen3_coder"))
    either = {"x": {"anyOf": [TEXT, INTEGER | {"minimum": 5}]}, "y": {"anyOf": [TEXT, INTEGER]}}
    assert model.grammar([tool("f", either)]).unenforced == [("f", "/properties/x", "type")]
    assert MODEL.grammar([tool("f", either)]).unenforced == []


def test_a_key_or_name_that_the_format_cannot_write_is_listed():
    tools = [tool("f", {"a b": TEXT}, required=["a b"]), tool("g(")]
    unenforced = WORLD.model(unspool.get_format("pythonic")).grammar(tools).unenforced
    assert sorted(unenforced) == [("f", "", "required"), ("g(", "", "name")]


KEYWORDS = """type enum const $ref allOf anyOf oneOf not items prefixItems additionalItems minItems maxItems uniqueItems
properties required additionalProperties patternProperties propertyNames minProperties maxProperties minLength maxLength
pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf nullable""".split()  # noqa: SIM905
ATOMS: list[Any] = [None, True, False, 0, 1, 3, -1, 2.5, 1e300, "", "a", "#", "#/properties/a", "^a+", "(", "date"]
ATOMS += ["string", "integer", "number", "array", "object", "null", ["a"], ["string", "object"]]


def nonsense(rng, depth):
    def value(keyword):
        if depth == 3 or rng.random() < (0.2 if keyword[-1] in "sf" else 0.8):
            return rng.choice(ATOMS)
        inner = [nonsense(rng, depth + 1) for _ in range(rng.randint(0, 2))]
        if keyword.endswith("roperties") and rng.random() < 0.8:
            return dict(zip("ab", inner, strict=False))
        return inner if keyword.endswith("Of") or rng.random() < 0.3 else nonsense(rng, depth + 1)

    return {keyword: value(keyword) for keyword in rng.sample(KEYWORDS, rng.randint(0, 4))}


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "minimax_m3", "gemma4"])
def test_no_schema_is_refused_and_every_grammar_loads(name):
    format, rng = unspool.get_format(name), random.Random(name)
    world = World([format], True)
    model, matcher = world.model(format), Llguidance(world)
    for _ in range(60):
        grammar = model.grammar([tool("f", {"a": nonsense(rng, 0), "b": nonsense(rng, 1)})], "required")
        matcher.load(grammar).reset()
        assert matcher.allowed().any()
