"""Each row of the plan's table, with an engine that takes our grammars and with one that does not."""

import json
import re
from dataclasses import replace

import pytest

import unspool
from tests.support.chat_model import WEATHER, decode, write_chat_model
from unspool import plan
from unspool.chat.engine_info import EngineInfo
from unspool.plan import plan_turn
from unspool.policy import make_policy
from unspool.protocols.chat_completions.reader import read_request
from unspool.protocols.responses.reader import read_request as read_responses_request

ASK = {"role": "user", "content": "Hi"}
BEGUN = {"messages": [ASK, {"role": "assistant", "content": '{"city":'}], "continue_final_message": True}
TOOLS = {"tools": [WEATHER]}
FORCED = {**TOOLS, "tool_choice": "required"}
JSON = {"response_format": {"type": "json_object"}}
OWN = {"grammar": 'root ::= "yes"'}
STRICT = {"tools": [{"type": "function", "function": {**WEATHER["function"], "strict": True}}]}
ALLOWED = {**TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER]}}}
CLOSED = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
WANTING = {"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": CLOSED}]}

# The requests of each row, by the row's words in the table.
ROWS = {
    "tools, for a format without calls": [{**TOOLS, "plain": True}],
    "a grammar of its own, and a demand": [OWN | FORCED, OWN | JSON],
    "a grammar of its own": [OWN, OWN | STRICT],
    "a forced call, in a message already begun": [FORCED | BEGUN, FORCED | {"add_generation_prompt": False}],
    "a forced call": [FORCED, FORCED | JSON, TOOLS | {"tool_choice": WEATHER}],
    "a demand for JSON, and a begun answer": [JSON | BEGUN],
    "a demand for JSON, in an episode": [{**JSON, "episode": True}, {**JSON, **TOOLS, "episode": True}],
    "a demand for JSON, and tools to call": [JSON | TOOLS],
    "a demand for JSON": [JSON, JSON | TOOLS | {"tool_choice": "none"}],
    "a strict tool, or a choice among tools": [STRICT, ALLOWED],
    'any tool, and `constrain` is "all"': [{**TOOLS, "constrain": "all"}],
    "a tool that only wants a grammar": [WANTING],
    "none of these": [{}, TOOLS, STRICT | {"tool_choice": "none"}, {"constrain": "all"}],
}
TABLE = {row[0]: row[1:] for row in re.findall(r"(?m)^    ([a-z].*?)  +(\w+)  +(\w+)$", plan.__doc__)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return unspool.load(write_chat_model(tmp_path_factory.mktemp("model")), unspool.get_format("hermes", "think"))


def planned(model, fields, dialect="lark", context=None, **settings):
    body = {"messages": [ASK], **fields}
    if body.pop("plain", False):
        model = unspool.Model(model.vocabulary, unspool.Format())
    settings.setdefault("constrain", body.pop("constrain", "auto"))
    policy = replace(make_policy(model, **settings), steers_answers=not body.pop("episode", False))
    request = read_responses_request(body) if "input" in body else read_request(body)
    return plan_turn(model, request, EngineInfo(dialect=dialect, context_length=context), policy)


def outcome(model, fields, **options):
    """The steering, as an engine would see it."""
    try:
        result = planned(model, fields, **options)
    except unspool.RequestError:
        return "400"
    signs = {
        "OWN_GRAMMAR": result.sampling.grammar,
        "GRAMMAR": result.sampling.constraint,
        "ENGINE_SCHEMA": result.sampling.json_schema,
        "CALL_PREFILL": "<tool_call>" in decode(result.prompt),
    }
    return " and ".join(name for name, sign in signs.items() if sign) or "FREE"


def test_every_row_of_the_table_has_requests():
    assert list(TABLE) == list(ROWS)


@pytest.mark.parametrize("row", ROWS)
def test_a_row(model, row):
    with_grammars, without = (each.removesuffix("_IF_POSSIBLE") for each in TABLE[row])
    for fields in ROWS[row]:
        assert outcome(model, fields) == with_grammars
        assert outcome(model, fields, dialect=None) == without
        assert outcome(model, fields, constrain="none") == without


def test_a_schema_past_the_grammars_limits_is_an_error_only_if_it_was_demanded(model):
    deep = {"type": "string"}
    for _ in range(80):
        deep = {**CLOSED, "properties": {"a": deep}}
    function = {"type": "function", "name": "f", "parameters": deep}
    assert outcome(model, {"input": "Hi", "tools": [function]}) == "FREE"
    assert outcome(model, {"input": "Hi", "tools": [{**function, "strict": True}]}) == "400"


def test_sampling_is_the_requests_then_the_operators_then_the_checkpoints(tmp_path):
    folder = write_chat_model(tmp_path)
    config = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 50}
    (folder / "generation_config.json").write_text(json.dumps(config))
    model = unspool.load(folder)

    def sampled(fields, **settings):
        sampling = planned(model, fields, **settings).sampling
        return sampling.temperature, sampling.top_p, sampling.top_k, sampling.max_tokens

    assert sampled({}) == (0.6, 0.95, 20, 50)
    assert sampled({}, sampling={"top_k": 0, "max_tokens": None}) == (0.6, 0.95, 0, None)
    assert sampled({}, sampling={"top_k": None, "temperature": None}) == (1, 0.95, 0, 50)
    assert sampled({"temperature": 0, "top_k": 5, "max_tokens": 90}, sampling={"top_k": 7}) == (0, 0.95, 5, 90)
    assert sampled({"max_tokens": 90}, context=100)[3] is None  # as many as fit


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sampling": {"temprature": 1}}, "temprature"),
        ({"sampling": {"top_p": 3}}, "sampling.top_p"),
        ({"sampling": [1]}, "sampling"),
        ({"chat_template_kwargs": "a"}, "chat_template_kwargs"),
        ({"thinking_budget": -2}, "thinking_budget"),
        ({"constrain": "some"}, "constrain"),
    ],
)
def test_a_wrong_setting_is_named(model, settings, cause):
    with pytest.raises(unspool.InputError, match=cause):
        make_policy(model, **settings)


def test_the_operators_template_variables_yield_to_the_requests(model):
    def thinks(fields):
        return decode(planned(model, fields, chat_template_kwargs={"always_think": True}).prompt).endswith("<think>\n")

    assert thinks({}) and not thinks({"chat_template_kwargs": {"always_think": False}})
