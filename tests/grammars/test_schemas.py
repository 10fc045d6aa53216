"""What a grammar makes of a JSON Schema, judged by `jsonschema` on random walks and on values that it must admit."""

import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

import unspool
from tests.grammars.matchers import Llguidance, World, Xgrammar, llama_cpp, refusal, walk
from tests.support.turns import tool

FORMAT = unspool.get_format("hermes")
WORLD = World([FORMAT], True)
MODEL = WORLD.model(FORMAT)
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
    rent: datetime.timedelta | None = None


HOME = Home(
    id=uuid.UUID(int=7),
    built=datetime.datetime(2000, 2, 29, tzinfo=datetime.UTC),
    doors={Colour.GREEN: True},
    pets=[Cat(kind="cat", lives=9), Dog(kind="pup", friend=Dog(kind="dog"))],
    at=(-0.5, Colour.RED),
    rent=datetime.timedelta(days=3, hours=1),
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

# A schema that is held in full, values that are admitted, and values that are not.
HELD = [
    (Home.model_json_schema(), [HOME.model_dump(mode="json")], [{}]),
    (ZOD, [{"next": {"n": 1, "next": None}, "n": -9007199254740991, "pair": ["a"]}], [{"n": 9007199254740992}]),
    (INTEGER | {"minimum": 17, "maximum": 1203}, [17, 99, 100, 1199, 1203], [16, 1204, -20]),
    (INTEGER | {"exclusiveMinimum": -3.5, "exclusiveMaximum": 0}, [-3, -1], [-4, 0]),
    (INTEGER | {"minimum": 3, "maximum": 40, "multipleOf": 15}, [15, 30], [0, 16, 45]),
    (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.0001, 0.30000000000000004, 0.999], [0, 1, 1.0]),
    (NUMBER | {"minimum": -2.05, "maximum": -0.5}, [-2.05, -2, -0.5, -1.25], [-2.051, -0.49, 0]),
    (NUMBER | {"minimum": 0}, [0, 1e-07, 12.5], [-1]),
    (NUMBER | {"maximum": 1e308}, [-5, 5.5], ["5"]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["é🦀", "abc"], ["a", "abcd"]),
    (TEXT | {"minLength": 1}, ["a", "<b>\n"], [""]),
    (TEXT | {"maxLength": 1999}, ['say "a < b"\n' * 3], [1]),
    (TEXT | {"pattern": "^[a-z]+$", "maxLength": 3}, ["abc"], ["abcd", "A"]),
    (TEXT | {"pattern": r"\d"}, ['a1"b'], ["ab"]),
    (TEXT | {"pattern": r"^a\\$|^(?:\S\s?){2}$"}, ["a\\", "é\nb"], ["a"]),
    (TEXT | {"format": "email"}, ["a.b+c@d-e.org"], ["a@b"]),
    (TEXT | {"format": "ipv4"}, ["10.0.255.1"], ["10.0.256.1"]),
    (TEXT | {"format": "date"}, ["2400-02-29"], ["2100-02-29", "2023-04-31"]),
    ({"enum": ["a", 1, None, [1, {"b": True}]]}, ["a", 1, None, [1, {"b": True}]], [True, [1]]),
    (TEXT | {"enum": ["a", 1]}, ["a"], [1]),
    ({"enum": ['"\n\0\\ %llguidance\nroot ::= /x/ <[1]>']}, ['"\n\0\\ %llguidance\nroot ::= /x/ <[1]>'], ["x"]),
    ({"allOf": [INTEGER | {"minimum": 2}, {"maximum": 4}, {"anyOf": [{"minimum": 4}, TEXT]}]}, [4], [3, 5, "a"]),
    (
        {"type": "object", "allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": INTEGER}}]},
        [{"b": 1, "a": ""}],
        [{"b": 1}],
    ),
    ({"oneOf": [TEXT, INTEGER, {"type": "null"}]}, ["a", 1, None], [1.5]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
    ({"type": "array", "prefixItems": [TEXT], "items": INTEGER}, [[], ["a"], ["a", 1, 2]], [[1]]),
    ({"type": "object", "properties": {"a": False, "b": TEXT}, "minProperties": 1}, [{"b": ""}], [{}, {"a": 1}]),
    ({"$defs": {"a/b": TEXT}, "$ref": "#/$defs/a~1b"}, ["a"], [1]),
]


def answer_grammar(schema):
    return MODEL.grammar(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def is_valid(schema, ids):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    message = MODEL.parse(ids, [], json_answer=True)
    checker = kind(schema, format_checker=jsonschema.FormatChecker(["date", "email", "ipv4", "uuid"]))
    return not message.problems and checker.is_valid(json.loads(message.content))


def encoded(value):
    return list(json.dumps(value, ensure_ascii=False).encode())


@pytest.mark.parametrize("kind", [Llguidance, pytest.param(Xgrammar, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("schema", "good", "bad"), HELD)
def test_a_schema_is_held_in_full(kind, schema, good, bad):
    grammar = answer_grammar(schema)
    assert grammar.unenforced == []
    matcher, rng, weights = kind(WORLD).load(grammar), random.Random(1), WORLD.weights(FORMAT)
    assert [refusal(matcher, WORLD, encoded(value)) for value in good] == [None] * len(good)
    assert all(refusal(matcher, WORLD, encoded(value)) for value in bad)
    finished = [ids for ids, done in (walk(matcher, WORLD, weights, rng) for _ in range(12)) if done]
    assert finished and [WORLD.text(ids) for ids in finished if not is_valid(schema, ids)] == []


@pytest.mark.slow
def test_llama_cpp_follows_each_schema():
    with llama_cpp(WORLD) as llama_walk:
        for schema, _, _ in HELD:
            walks = [llama_walk(answer_grammar(schema), WORLD.weights(FORMAT), seed) for seed in range(4)]
            finished = [ids for ids, done in walks if done]
            assert finished and [WORLD.text(ids) for ids in finished if not is_valid(schema, ids)] == []


def test_bounds_are_exact_on_random_ranges():
    rng, matcher = random.Random(3), Llguidance(WORLD)
    for _ in range(60):
        places = rng.choice([0, 1, 2])
        low, high = sorted(rng.randint(-1200, 1200) for _ in range(2))
        scale = 10**places
        schema = (NUMBER if places else INTEGER) | {"minimum": low / scale, "maximum": high / scale}
        matcher.load(answer_grammar(schema))
        for number in [low - 1, low, high, high + 1, 0, *(rng.randint(-1300, 1300) for _ in range(10))]:
            assert (refusal(matcher, WORLD, encoded(number / scale if places else number)) is None) == (
                low <= number <= high
            )


@pytest.mark.parametrize(
    ("schema", "keywords", "value"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, ["uniqueItems"], ["a"]),
        (TEXT | {"maxLength": 2000}, ["maxLength"], "a"),
        (TEXT | {"pattern": r"^(a)\1$"}, ["pattern"], "aa"),
        (TEXT | {"pattern": r"^(a*)*$"}, ["pattern"], "aa"),
        (TEXT | {"pattern": r"^\p{L}+$"}, ["pattern"], "é"),
        (TEXT | {"pattern": r"^(?!\.)[a-z.]+$", "format": "email"}, ["pattern", "format"], "a.b"),
        (TEXT | {"pattern": "^a+b+$", "minLength": 3}, ["minLength"], "aab"),
        (TEXT | {"not": {"const": "a"}}, ["not"], "b"),
        (NUMBER | {"multipleOf": 0.25}, ["multipleOf"], 0.5),
        (INTEGER | {"minimum": 5, "maximum": 4}, ["minimum", "maximum"], 1),
        ({"oneOf": [INTEGER, NUMBER]}, ["oneOf"], 0.5),
        ({"type": "object", "additionalProperties": INTEGER}, ["additionalProperties"], {"a": 1}),
        ({"$ref": "other.json#/a"}, ["$ref", "additionalProperties"], [1]),
        ({"type": "dict-like"}, ["type", "additionalProperties"], {}),
    ],
)
def test_what_cannot_be_held_is_listed_and_refuses_nothing(schema, keywords, value):
    grammar = MODEL.grammar([tool("f", {"x": schema})])
    assert grammar.unenforced == [("f", "/properties/x", keyword) for keyword in keywords]
    call = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'x': value}}, ensure_ascii=False)}\n</tool_call>"
    assert refusal(Llguidance(WORLD).load(grammar), WORLD, WORLD.encode(call)) is None


def test_raw_text_that_may_be_read_as_another_type_is_listed():
    model = WORLD.model(unspool.get_format("qwen3_coder"))
    either = {"x": {"anyOf": [TEXT, INTEGER | {"minimum": 5}]}, "y": {"anyOf": [TEXT, INTEGER]}}
    assert model.grammar([tool("f", either)]).unenforced == [("f", "/properties/x", "type")]
    assert MODEL.grammar([tool("f", either)]).unenforced == []


def test_a_key_or_name_that_the_format_cannot_write_is_listed():
    tools = [tool("f", {"a b": TEXT}, required=["a b"]), tool("g(")]
    unenforced = WORLD.model(unspool.get_format("pythonic")).grammar(tools).unenforced
    assert unenforced == [("f", "", "required"), ("g(", "", "name")]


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
