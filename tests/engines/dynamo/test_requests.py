"""What reaches a worker through Dynamo's router, and what comes back. One replica and one scripted worker serve all."""

import asyncio
import json

import openai
import pytest

from tests.engines import receiving
from tests.engines.dynamo.fleet import ENDPOINT, Fleet, text_of
from tests.support.chat_model import END_ID, WEATHER, WEATHER_CALL, decode, encode
from tests.support.serving import metric, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(model_folder, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), model_folder) as fleet:
        fleet.add_scripted()
        yield (
            fleet,
            fleet.add_replica("--tool-call-parser", "hermes", "--reasoning-parser", "think", model=None).ready(),
        )


@pytest.fixture
def fleet(shared):
    shared[0].say("Hello there")
    return shared[0]


@pytest.fixture
def replica(shared):
    return shared[1]


def test_reasoning_calls_and_usage(fleet, replica):
    fleet.say(f"<think>Ask.</think>{WEATHER_CALL}")
    reply = replica.chat(tools=[WEATHER])
    choice, prompt = reply.choices[0], fleet.last_request()["token_ids"]
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Ask.", "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Oslo"}
    assert decode(prompt).endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (len(prompt), 4)


def test_choices_and_the_length_limit(fleet, replica):
    reply = replica.client.completions.create(model="tiny", prompt="Hi", n=3, max_tokens=1)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("Hello", "length")] * 3


def test_logprobs_are_best_first(fleet, replica):
    entry = replica.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content[0]
    assert (entry.token, entry.logprob) == ("Hello", -2)
    assert [(other.token, other.logprob) for other in entry.top_logprobs] == [(decode([49]), -0.5), ("Hello", -2)]


def test_no_default_is_left_to_the_worker(fleet, replica):
    replica.chat()
    request = fleet.last_request()
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert request["sampling_options"].items() >= {**neutral, "presence_penalty": 0, "frequency_penalty": 0}.items()
    assert request["stop_conditions"]["max_tokens"] == 512 - len(request["token_ids"])
    assert END_ID in request["stop_conditions"]["stop_token_ids_hidden"]


def test_every_sampling_field_arrives(fleet, replica):
    fields = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125, "seed": -(2**63)}
    fields |= {"presence_penalty": 0.25, "frequency_penalty": -0.5, "repetition_penalty": 1.5}
    replica.chat(extra_body={**fields, "min_tokens": 2, "max_tokens": 9})
    request = fleet.last_request()
    assert request["sampling_options"].items() >= fields.items()
    assert request["stop_conditions"].items() >= {"min_tokens": 2, "max_tokens": 9}.items()


def test_the_salt_and_the_priority_arrive_and_no_grammar_is_held_back(fleet, replica):
    replica.chat(extra_body={"cache_salt": "mine", "priority": 3})
    request = fleet.last_request()
    assert request["routing"].items() >= {"cache_salt": "mine", "priority": 3}.items()
    assert request["extra_args"].items() >= {"nvext": {"cache_salt": "mine"}, "reasoning_ended": True}.items()


TAG = '{"type": "structural_tag", "format": {"type": "const_string", "value": "é"}}'
SCHEMA = {"type": "object", "properties": {"z": {"const": None}, "a": {"maximum": 2**63}}}


@pytest.mark.parametrize(
    ("dialect", "fields", "guided"),
    [
        (None, {"constraint": TAG}, {"structural_tag": TAG}),
        ("lark", {"constraint": 'start: "a"'}, {"grammar": 'start: "a"'}),
        (None, {"grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        (None, {"native": {"regex": "a+"}}, {"regex": "a+"}),
        (None, {"json_schema": SCHEMA}, {"json": SCHEMA}),
    ],
)
def test_a_constraint_arrives_as_written(fleet, monkeypatch, dialect, fields, guided):
    from unspool.server import Sampling, open_engine

    for name, value in fleet.variables.items():
        monkeypatch.setenv(name, value)
    engine = open_engine("dynamo", ENDPOINT, dialect=dialect)

    async def generate():
        try:
            return await receiving.generate(engine, [7, 8], Sampling(**fields), 3)
        finally:
            await engine.aclose()

    outputs = asyncio.run(generate())
    assert [(output.index, *output.token_ids) for output in outputs] == [
        (3, i) for i in [*encode("Hello there"), END_ID]
    ]
    # As text, since the order of a schema's keys is the order of the answer's.
    assert json.dumps(fleet.last_request()["sampling_options"]["guided_decoding"]) == json.dumps(guided)


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": definition}}


@pytest.mark.parametrize(
    ("route", "fields", "param", "mention"),
    [
        ("chat/completions", {"logit_bias": {"5": 1}}, "logit_bias", "logit_bias"),
        ("completions", {"prompt": "a", "response_format": schema({"maximum": 10**30})}, "response_format", "range"),
        ("completions", {"prompt": [5] * 512}, "prompt", "512"),
        ("embeddings", {"input": "a"}, None, "embeddings"),
    ],
)
def test_what_cannot_be_honoured_is_named(fleet, replica, route, fields, param, mention):
    status, error = replica.post(route, **fields)
    assert (status, error["param"]) == (400, param) and mention in error["message"]
    assert fleet.events("request") == []


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("invalid", 400),
        ("value", 400),
        ("busy", 503),
        ("limited", 503),
        ("crash", 502),
        ("error: At 10.0.0.7", 502),
        ("cancelled", 502),
        ("silence", 502),
    ],
)
def test_a_workers_fault_has_its_status(fleet, replica, fault, status, at):
    fleet.say("Hello there", fault, at)
    got, error = replica.post()
    assert got == status and "10.0.0.7" not in error["message"]
    if fault != "value":  # Dynamo 1.7 keeps that one's message to itself
        assert ("That grammar is wrong." in error["message"]) == (status == 400)


def test_a_fault_in_mid_stream_is_an_error_frame(fleet, replica):
    fleet.say("Hello there", "crash", at=1)
    stream = replica.chat(stream=True)
    with pytest.raises(openai.APIError, match="The engine failed"):
        text_of(stream)


def test_a_client_that_leaves_stops_the_worker(fleet, replica):
    fleet.say("Hello there", "hang", at=1)
    with replica.chat(stream=True):
        assert fleet.events("cancelled") == []
    wait_for(lambda: fleet.events("cancelled"))
    wait_for(lambda: metric(replica.url, "active_requests") == 0)


def test_a_client_that_leaves_before_the_first_token_stops_the_worker(fleet, replica):
    fleet.say("Hello there", "hang")
    with pytest.raises(openai.APITimeoutError):
        replica.chat(timeout=1)
    wait_for(lambda: fleet.events("cancelled"))


def test_a_stop_string_stops_the_worker(fleet, replica):
    fleet.say("Hello there and more", "hang", at=3)
    assert replica.chat(stop=" and").choices[0].message.content == "Hello there"
    wait_for(lambda: fleet.events("cancelled"))
