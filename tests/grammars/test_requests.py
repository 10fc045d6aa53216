"""A grammar's arguments: where the prompt leaves off, wrong ones, and the limits."""

import json

import pytest

import unspool
from tests.grammars.cases import AS_JSON, FORMATS, TEXT, allowed, ended, named
from tests.grammars.matchers import ENGINES, Llguidance, World, refusal
from tests.support.turns import tool
from unspool.formats.writing import write_turn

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


def test_descriptions_count_toward_no_limit(model):
    said = {"description": "x" * 1_000_000, "examples": [nested(200)]}
    assert model.grammar([tool(f"f{index}", {"a": TEXT | said}) for index in range(6)]).unenforced == []


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "tokens"), [(Llguidance, False), *((engine, True) for engine in ENGINES)])
def test_a_turn_goes_on_from_reasoning_that_the_prompt_has_just_closed(engine, tokens):
    """The server closes the reasoning at its budget, and starts the choice again from there."""
    formats = [format for format in FORMATS.values() if format.reasoning or format.channels]
    formats = list({(format.reasoning, format.channels): format for format in formats}.values())
    for format in formats:
        world = World([format], tokens)
        matcher, model, channels = engine(world), world.model(format), format.channels
        call = ended(format, write_turn(format, "Hm", calls=[("tide", {"port": "Oban"})]))
        closer = channels.ends[0] + channels.start if channels else format.reasoning.close
        thought = call[: call.index(closer) + len(closer)]
        turns = [
            ({"tool_choice": "required"}, call),
            ({}, write_turn(format, "Hm", "High at six.")),
            ({"response_format": AS_JSON}, write_turn(format, "Hm", '{"name": "Oban"}')),
        ]
        for (request, turn), padding in zip(turns, ["", "\n\n", ""], strict=True):
            prompt = world.encode(f"[INST]{channels.start if channels else ''}{thought}{'' if channels else padding}")
            matcher.load(model.grammar(TOOLS, **request, prompt=prompt))
            assert refusal(matcher, world, world.encode(turn.removeprefix(thought))) is None
            assert refusal(matcher, world, world.encode(closer + turn.removeprefix(thought)))


def server_tools(count):
    """Tools of a real server's size, whose keys, constants and bounds are all their own."""

    def one(index):
        members = {
            "owner": TEXT,
            "repo": TEXT | {"minLength": 1},
            f"body_{index}": TEXT | {"maxLength": 100 + index % 9},
        }
        members[f"state_{index}"] = {"enum": ["open", f"closed_{index}"]}
        members[f"page_{index}"] = {"type": "integer", "minimum": 1, "maximum": 100 + index % 50}
        members[f"labels_{index}"] = {"type": "array", "items": TEXT}
        members[f"filter_{index}"] = {"type": "object", "properties": {"by": TEXT, f"to_{index}": {"type": "boolean"}}}
        members |= {f"option_{index}_{each}": TEXT for each in range(index % 4)}
        return tool(f"tool_{index}", members, required=list(members)[: index % 3 + 1])

    return [one(index) for index in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *((engine, "hermes") for engine in ENGINES),
        *((Llguidance, name) for name in ("qwen3_coder", "llama3_json", "xlam")),
    ],
)
def test_a_thousand_tools_compile(engine, name):
    format = FORMATS[name]
    world = World([format], True)
    matcher = engine(world).load(world.model(format).grammar(server_tools(1000)))
    arguments = {"option_999_1": "a", "filter_999": {"to_999": True}, "owner": "acme", "page_999": 7}
    assert refusal(matcher, world, world.encode(write_turn(format, "Hm", calls=[("tool_999", arguments)]))) is None
    assert refusal(matcher, world, world.encode(write_turn(format, calls=[("tool_998", arguments)])))
