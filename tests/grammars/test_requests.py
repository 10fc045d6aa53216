"""A grammar's arguments: where the prompt leaves off, wrong ones, and the limits."""

import json

import pytest

import unspool
from tests.grammars.cases import AS_JSON, TEXT, allowed, named
from tests.grammars.matchers import Llguidance, World, refusal
from tests.support.turns import tool

FORMAT = unspool.get_format("hermes", "think")
WORLD = World([FORMAT], True)
TOOLS = [tool("tide", {"port": TEXT}), tool("bell")]
TIDE = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
BELL = '<tool_call>\n{"name": "bell", "arguments": {}}\n</tool_call>'


@pytest.fixture
def model():
    return WORLD.model(FORMAT)


@pytest.mark.parametrize(
    ("request_", "admitted", "refused"),
    [
        ({}, ["Hi", f"So. {TIDE}\n{BELL}", "<think>a</think>b"], ["<tool_call>x", "<think>a", "a</think>", "<image>"]),
        ({"tool_choice": "required"}, [BELL, f"<think>a</think>\n\n{TIDE}"], ["", "Hi", f"So. {TIDE}"]),
        ({"tool_choice": named("tide")}, [TIDE], [BELL, TIDE + TIDE]),
        ({"tool_choice": allowed("auto", "bell")}, ["Hi", BELL + BELL], [TIDE]),
        ({"tool_choice": allowed("required", "bell")}, [BELL], ["Hi"]),
        ({"parallel_tool_calls": False}, [TIDE], [TIDE + BELL]),
        ({"response_format": AS_JSON}, ['{"name": "a"}', '<think>a</think>{"name":""}', BELL], ["Hi", "{}"]),
        ({"response_format": {"type": "json_object"}, "tool_choice": "none"}, ['{"a": [1]}'], [BELL, "[]"]),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, ["{}"], ["1"]),
        ({"response_format": AS_JSON, "tool_choice": "required"}, [BELL], ['{"name": "a"}']),
        ({"prompt": "<think>\n"}, ["a</think>b"], ["a", "<think>a</think>b"]),
        ({"prompt": WORLD.encode("[INST]<think>\nSo far")}, [f" so good</think>{BELL}"], [BELL]),
        ({"prompt": "<think>\n\n</think>\n\n"}, ["a", BELL], ["<think>a</think>b"]),
        ({"prompt": WORLD.encode(TIDE[:52])}, [TIDE[52:]], ["Hi", BELL]),
    ],
)
def test_what_a_request_admits(model, request_, admitted, refused):
    matcher = Llguidance(WORLD).load(model.grammar(TOOLS, **request_))
    assert [text for text in admitted + refused if refusal(matcher, WORLD, WORLD.encode(text))] == refused


def test_markers_are_printed_as_ids(model):
    grammar, token = model.grammar(TOOLS, "required"), WORLD.added["<tool_call>"]
    assert f"<[{token}]>" in grammar.gbnf() and f"<[{token}]>" in grammar.lark()
    assert f"Token({token})" in json.loads(grammar.structural_tag())["format"]["grammar"]
    assert refusal(Llguidance(WORLD).load(grammar), WORLD, list(BELL.encode())) == "<"


def test_an_engines_end_token_is_never_needed_to_complete_a_call():
    """llama.cpp allows harmony's `<|call|>` only once the grammar is complete."""
    format = unspool.get_format("harmony")
    world = World([format], True)
    call = world.encode("<|channel|>commentary to=functions.bell <|constrain|>json<|message|>{}")
    ends = frozenset({world.added["<|call|>"]})
    model = unspool.Model(world.with_end_ids(ends), format)
    assert refusal(Llguidance(world).load(model.grammar(TOOLS)), world, call) is None
    assert refusal(Llguidance(world).load(world.model(format).grammar(TOOLS)), world, call)


def nested(depth):
    schema = TEXT
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice: it must be"),
        ({"tools": TOOLS, "tool_choice": named("gong")}, "'gong', which is not among"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": [{"type": "function"}]}, "name is required"),
        ({"tools": [{"name": "f", "parameters": "text"}]}, "parameters: expected an object"),
        ({"tools": [tool("f", {"a": object()})]}, "must be JSON"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "bogus"}}}}, "'bogus'"),
        ({"tools": TOOLS, "prompt": '<tool_call>\n{"name": "gong'}, "prompt ends in"),
        ({"tools": [tool("f", {"a": nested(130)})]}, "128 levels"),
        ({"tools": [tool("f", {"a": nested(5000)})]}, "128 levels"),
        ({"tools": [tool("f", {"a": {"const": "x" * 5_000_000}})]}, "4194304 bytes"),
        ({"tools": [tool("f", {"a": {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 40}})]}, "multiplied"),
    ],
)
def test_a_refusal_names_its_cause(model, request_, message):
    with pytest.raises(unspool.InputError, match=message):
        model.grammar(**request_)


def test_references_may_be_deeper_than_the_stack_and_shared_ones_are_printed_once(model):
    def pair(index):
        return {"type": "object", "properties": {key: {"$ref": f"#/$defs/{index + 1}"} for key in "ab"}}

    definitions = {str(index): pair(index) for index in range(1100)} | {"1100": TEXT}
    grammar = model.grammar([tool("f", {"a": {"$ref": "#/$defs/0"}}, **{"$defs": definitions})])
    assert grammar.unenforced == [] and len(grammar.gbnf()) < 1100 * 400


def test_the_cache_keeps_what_is_in_use_and_is_bounded(model):
    def large(index):
        return model.grammar([tool(f"f{index}", **{"x-notes": "x" * 600_000})])

    first, kept = large(0), model.grammar(TOOLS)
    assert large(0) is first
    for index in range(1, 9):
        large(index)
        assert model.grammar(json.loads(json.dumps(TOOLS)), prompt="Another question") is kept
    assert large(0) is not first
