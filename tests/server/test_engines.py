"""The three HTTP adapters, against scripted servers."""

import json

import pytest

from tests.support.chat_model import END_ID, WEATHER, WEATHER_CALL, encode
from tests.support.needs import need

engines = need("tests.support.scripted_engines")

TEXT = "Flamingo 🦩, 你好!"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def test_text_arrives_whole_and_streamed(each_server):
    each_server.engine.script = [*encode(TEXT), END_ID]
    whole = each_server.chat()
    chunks = list(each_server.chat(stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == TEXT
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == TEXT
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == len(encode(TEXT)) + 1
    assert whole.usage.prompt_tokens == len(each_server.engine.prompts[0])


def test_frames_that_arrive_in_pieces(each_server):
    each_server.say(TEXT)
    each_server.engine.piece = 23
    assert each_server.chat().choices[0].message.content == TEXT


def test_reasoning_and_calls(each_server):
    each_server.say(f"<think>\nCold? 🥶\n</think>\n\n{WEATHER_CALL}")
    choice = each_server.chat(tools=[WEATHER]).choices[0]
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Cold? 🥶", "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_a_cut_inside_a_character(each_server):
    each_server.say("a🦩")
    reply = each_server.chat(max_tokens=2)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("a\ufffd", "length")
    assert reply.usage.completion_tokens == 2


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 100_000}])
def test_only_the_context_limits_a_chat(each_server, fields):
    each_server.engine.script = encode(" la") * 200
    reply = each_server.chat(**fields)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (200, "stop")


@pytest.mark.parametrize("count", [0, 1, 2])
def test_logprobs(each_server, chat_model, count):
    each_server.say("Good day")
    entries = each_server.chat(logprobs=True, top_logprobs=count).choices[0].logprobs.content
    assert [(entry.token, entry.logprob) for entry in entries] == [("Good", engines.LOGPROB), (" day", engines.LOGPROB)]
    expected = [(chat_model.vocabulary.token_bytes(i), logprob) for i, logprob in engines.ALTERNATIVES[:count]]
    assert [(bytes(other.bytes), other.logprob) for other in entries[1].top_logprobs] == expected


def test_logprobs_cover_a_split_character(each_server):
    each_server.say(TEXT)
    entries = each_server.chat(logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TEXT


def test_embeddings(each_server):
    reply = each_server.client.embeddings.create(model="tiny", input=[[5], [5, 6]])
    assert [item.embedding for item in reply.data] == [pytest.approx([0.6, 0, 0.8]), [0, 1, 0]]
    assert reply.usage.prompt_tokens == 3


def test_each_choice_has_a_seed_of_its_own(server):
    for _ in range(2):
        server.chat(n=3, seed=7)
    seeds = [body["seed"] for body in server.engine.bodies]
    assert 7 in seeds and len(set(seeds[:3])) == 3 and set(seeds[:3]) == set(seeds[3:])


NEUTRAL = {"temperature": 1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
CHOSEN = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1}


def sent(server, **fields):
    assert server.post(**fields)[0] == 200
    body = server.engine.bodies[-1]
    return body.get("sampling_params", body)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("Vllm", {"top_k": 0, "repetition_penalty": 1}),
        ("Sglang", {"top_k": -1, "repetition_penalty": 1}),
        ("LlamaCpp", {"top_k": 0, "repeat_penalty": 1}),
    ],
)
def test_no_default_is_left_to_the_engine(shared, kind, expected):
    assert sent(shared(kind)).items() >= {**NEUTRAL, **expected}.items()


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("Vllm", {"seed": 3, "logit_bias": {"5": -1}, "repetition_penalty": 1.5, "presence_penalty": 1}, None),
        ("Vllm", {"grammar": "g"}, {"structured_outputs": {"grammar": "g"}}),
        ("Vllm", {"response_format": {"type": "json_object"}}, {"structured_outputs": {"json": {"type": "object"}}}),
        ("Sglang", {"logit_bias": {"5": -1}, "frequency_penalty": 1}, None),
        ("Sglang", {"seed": 3, "grammar": "g"}, {"sampling_seed": 3, "ebnf": "g"}),
        ("Sglang", {"response_format": {"type": "json_object"}}, {"json_schema": '{"type":"object"}'}),
        ("LlamaCpp", {"seed": 3, "grammar": "g"}, None),
        ("LlamaCpp", {"logit_bias": {"5": -1}}, {"logit_bias": [[5, -1]]}),
        ("LlamaCpp", {"repetition_penalty": 1.5}, {"repeat_penalty": 1.5, "repeat_last_n": -1}),
        (
            "LlamaCpp",
            {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
            {"json_schema": SCHEMA},
        ),
    ],
)
def test_parameters_reach_the_engine_under_its_names(shared, kind, fields, expected):
    assert sent(shared(kind), **CHOSEN, **fields).items() >= {**CHOSEN, **(expected or fields)}.items()


def test_a_top_p_of_zero_is_greedy(each_server):
    assert sent(each_server, top_p=0)["temperature"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("LlamaCpp", "presence_penalty"), ("LlamaCpp", "frequency_penalty"), ("Sglang", "repetition_penalty")],
)
def test_what_an_engine_cannot_honour_is_named(shared, kind, name, stream):
    status, body = shared(kind).post(stream=stream, **{name: 1.5})
    assert (status, body["error"]["param"]) == (400, name)


def test_a_refusal_inside_sglangs_stream_gets_its_own_status(shared):
    server = shared("Sglang")
    server.post()
    server.engine.context = 20
    status, body = server.post(stream=True, max_tokens=100)
    assert status == 400 and "maximum context length" in body["error"]["message"]


def test_vllm_without_a_context_length_needs_max_tokens(start):
    with start(engine_key="upstream-key") as server:
        server.engine.context = None
        assert server.post()[1]["error"]["param"] == "max_tokens"
        assert server.post(max_tokens=5)[0] == 200
        assert server.engine.headers["authorization"] == "Bearer upstream-key"
