"""The three HTTP engines against scripted servers, for what the real engines cannot be made to show."""

import asyncio
import json
import tracemalloc
from contextlib import aclosing

import pytest

import unspool
from tests.engines.receiving import generate
from tests.support.chat_model import END_ID, encode
from tests.support.needs import need
from tests.support.serving import fetch, serving
from unspool.openai import BackendError

engines = need("tests.support.scripted_engines")
adapters = need("unspool.engines")
responses = need("starlette.responses")

TEXT = "Flamingo 🦩, 你好!"


def test_frames_that_arrive_in_pieces(each_server):
    each_server.engine.script = [*encode(TEXT), END_ID]
    each_server.engine.piece = 23
    reply = each_server.chat()
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (TEXT, len(encode(TEXT)) + 1)


def test_llamacpp_cut_inside_a_character(shared):
    server = shared("LlamaCpp")
    server.say("a🦩")
    reply = server.chat(max_tokens=2)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("a\ufffd", "length")
    assert reply.usage.completion_tokens == 2


def frame(kind, ids, count=1, **more):
    """`count` is how many tokens the engine says that it has made so far."""
    shapes = {
        "Vllm": {"choices": [{"token_ids": ids, **more}]},
        "Sglang": {"output_ids": ids, "meta_info": {"completion_tokens": count, **more}},
        "LlamaCpp": {"content": "a", "tokens": ids, "tokens_predicted": count, "stop": False, **more},
    }
    return json.dumps(shapes[kind]).encode()


def test_sglangs_frames_may_be_ahead_of_their_count(shared):
    server, ids = shared("Sglang"), encode("Good day")
    logprobs = [[-1, ids[0], None], [-2, ids[1], None]]
    server.engine.script = [frame("Sglang", ids, count, output_token_logprobs=logprobs) for count in (1, 2)]
    entries = server.chat(logprobs=True).choices[0].logprobs.content
    assert [(entry.token, entry.logprob) for entry in entries] == [("Good", -1), (" day", -2)]


@pytest.mark.parametrize("pause", [[], [0.02]], ids=["together", "apart"])
def test_a_token_without_text_is_dropped_only_if_llamacpp_stops_at_it(shared, pause):
    server, (token,) = shared("LlamaCpp"), encode("x")
    silent = [frame("LlamaCpp", [token], count, content="") for count in (1, 2)]
    for stop_type, text in [("eos", "x"), ("limit", "xx")]:
        last = frame("LlamaCpp", [], 2, content="", stop=True, stop_type=stop_type)
        server.engine.script = [silent[0], *pause, silent[1], *pause, last]
        reply = server.chat()
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (text, 2)


NESTED = b"[" * 100_000 + b"]" * 100_000
BAD_TOP = {"token_logprobs": [-1], "top_logprobs": [{"token_id:-1": -1}]}


@pytest.mark.parametrize("kind", ["Vllm", "Sglang", "LlamaCpp"])
def test_a_bad_frame_is_the_engines_fault(shared, kind):
    server = shared(kind)
    bad = [frame(kind, [-1]), frame(kind, [10**30]), frame(kind, ["5"]), NESTED, b'{"other": %b}' % NESTED]
    bad += [frame(kind, [5], count) for count in (10**30, -1) if kind != "Vllm"]
    bad += [frame(kind, [5], 2 * 10**9)] if kind == "LlamaCpp" else []
    # These are bad only as logprobs.
    unscored = [frame(kind, [5]), frame(kind, [5], logprobs=BAD_TOP)]
    for data in bad + unscored:
        server.engine.script = [data, engines.END]
        status, body = server.post(logprobs=data in unscored)
        assert status == 502 and "ended before" not in body["error"]["message"], data[:100]


def test_embeddings_have_unit_length_and_the_right_number(server, monkeypatch):
    data = [{"index": 1, "embedding": [0, 0]}, {"index": 0, "embedding": [3, -4]}]
    monkeypatch.setattr(server.engine, "embeddings", lambda body, vector: {"data": data})
    assert [item["embedding"] for item in server.post("embeddings", input=["a", "b"])[1]["data"]] == [
        [0.6, -0.8],
        [0, 0],
    ]
    assert server.post("embeddings", input="a")[0] == 502


def test_each_choice_has_a_seed_of_its_own(server):
    for _ in range(2):
        server.chat(n=3, seed=7)
    seeds = [body["seed"] for body in server.engine.bodies]
    assert 7 in seeds and len(set(seeds[:3])) == 3 and set(seeds[:3]) == set(seeds[3:])


NEUTRAL = {"temperature": 1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}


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
    ("fields", "window", "has_bias"),
    [
        ({}, 0, False),
        ({"repetition_penalty": 1.5}, 8192, False),
        ({"frequency_penalty": 1}, 8192, True),
        ({"presence_penalty": 1}, None, False),
        ({"frequency_penalty": 1, "repeat_penalty": 1.5}, None, False),
        ({"frequency_penalty": 1, "repeat_last_n": 32}, 32, False),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, 8192, False),
        ({"repeat_penalty": 1.5, "repeat_last_n": 2**31 - 1}, 8192, False),
    ],
)
def test_llamacpps_window_for_penalties(shared, fields, window, has_bias):
    body = sent(shared("LlamaCpp"), **fields)
    assert (body.get("repeat_last_n"), bool(body["logit_bias"])) == (window, has_bias)


def test_a_conversation_is_named_to_each_kind_of_router(server):
    def session(headers=None, **fields):
        fetch(f"{server.url}/v1/completions", {"prompt": "Hi", **fields}, headers)
        names = {server.engine.headers.get(name) for name in ("x-session-id", "x-smg-routing-key")}
        assert len(names) == 1
        return names.pop()

    assert session() is None
    assert session({"X-Session-Id": "one"}, user="a") == session({"X-Claude-Code-Session-Id": "one"}) == "one"
    keys = [session(**{name: key}) for key in ("Zoë\r\nX-A: 1", "b") for name in ("prompt_cache_key", "user")]
    assert keys[0] == keys[1] != keys[2] == keys[3] and keys[0].isalnum()


def test_only_the_headers_of_routers_and_tracers_are_passed_on(server):
    passed = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "x-request-id": "r1", "x-tenant-id": "t"}
    private = {"authorization": "Bearer mine", "cookie": "a=b", "x-override-rid": "1", "x-data-parallel-rank": "1"}
    fetch(f"{server.url}/v1/completions", {"prompt": "Hi"}, passed | private)
    assert {name: server.engine.headers[name] for name in {*passed, *private} & {*server.engine.headers}} == passed


def test_sglangs_outputs_each_have_one_version_of_the_weights(scripted):
    engine, url = scripted("Sglang")
    frames = [frame("Sglang", [5] * count, count, weight_version=version) for count, version in enumerate("aab", 1)]
    frames.append(frame("Sglang", [5] * 3, 3, weight_version="b", finish_reason={"type": "abort"}))
    engine.script = [b"\n\ndata: ".join(frames)]
    outputs = run(url, lambda adapter: drain(adapter, adapters.Sampling()), "sglang")
    assert [(len(each.token_ids), each.weight_version, each.finish_reason) for each in outputs] == [
        (2, "a", None),
        (1, "b", "abort"),
    ]


def test_a_top_p_of_zero_is_greedy(each_server):
    assert sent(each_server, top_p=0)["temperature"] == 0


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("LlamaCpp", {"min_tokens": 1}),
        ("LlamaCpp", {"cache_salt": "mine"}),
        ("LlamaCpp", {"regex": "a+"}),
        ("LlamaCpp", {"grammar": "root ::= ("}),
        # It would hang or abort on each of these.
        ("LlamaCpp", {"grammar": 'root ::= sign root "1" | "0"\nsign ::= "-"?'}),
        ("LlamaCpp", {"grammar": 'root ::= "a"{3,1}'}),
        ("LlamaCpp", {"grammar": r'root ::= "a\x00"'}),
        ("Sglang", {"bad_words": ["a"]}),
        ("Vllm", {"typical_p": 0.5}),
        ("Vllm", {"regex": "a+", "response_format": {"type": "json_object"}}),
    ],
)
def test_what_an_engine_cannot_honour_is_named(shared, kind, fields):
    status, body = shared(kind).post(stream=True, **fields)
    assert (status, body["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize(("name", "dialect"), [("llamacpp", "lark"), ("vllm", "gbnf"), ("sglang", "gbnf")])
def test_a_dialect_that_an_engine_cannot_take_is_refused(name, dialect):
    with pytest.raises(unspool.InputError, match=dialect):
        adapters.open_engine(name, "http://127.0.0.1:1", dialect=dialect)


def run(url, work, name="vllm", **options):
    async def main():
        async with aclosing(adapters.open_engine(name, url, **options)) as adapter:
            return await work(adapter)

    return asyncio.run(main())


async def drain(adapter, sampling):
    return await generate(adapter, [5], sampling)


def test_among_several_models_one_must_be_chosen(scripted, caplog):
    engine, url = scripted()
    engine.models = [{"id": "first", "max_model_len": 10}, {"id": "second", "max_model_len": 20}]
    run(url, lambda adapter: drain(adapter, adapters.Sampling()), model="second")
    with pytest.raises(BackendError, match="several models") as caught:
        run(url, lambda adapter: drain(adapter, adapters.Sampling()))
    assert [(body["model"], body["max_tokens"]) for body in engine.bodies] == [("second", 19)]
    assert "first" not in str(caught.value) and "'first', 'second'" in caplog.text


def test_an_engine_is_not_ready_until_it_has_the_model(scripted):
    engine, url = scripted()

    async def work(adapter):
        with pytest.raises(BackendError, match="no model or adapter 'late'") as caught:
            await adapter.check_health()
        engine.models = [{"id": "late"}]
        await adapter.check_health()
        return caught.value.status

    assert run(url, work, model="late") == 503


def test_choices_share_one_lookup_and_one_copy_of_a_large_constraint(scripted):
    engine, url = scripted()
    sampling = adapters.Sampling(json_schema={"description": "x" * 2**20})

    async def work(adapter):
        choices = [asyncio.create_task(drain(adapter, sampling)) for _ in range(16)]
        tracemalloc.start()
        # One turn of the loop, in which each choice begins, and none reaches the engine.
        await asyncio.sleep(0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        await asyncio.gather(*choices)
        return peak

    assert run(url, work) < 4 * 2**20
    assert [body["structured_outputs"] for body in engine.bodies] == [{"json": sampling.json_schema}] * 16
    assert engine.lookups == 1


def test_vllm_without_a_context_length_needs_max_tokens(start):
    with start(engine_key="upstream-key") as server:
        server.engine.context = None
        assert server.post()[1]["error"]["param"] == "max_tokens"
        assert server.post(max_tokens=5)[0] == 200
        assert server.engine.headers["authorization"] == "Bearer upstream-key"


@pytest.mark.parametrize(
    ("status", "page", "ours"),
    [
        (400, "<html>gpu-7</html>", 502),
        (404, "404 page not found", 502),
        (404, '{"message": "no Route matched gpu-7"}', 502),
        (501, "\ufeff<html>gpu-7</html>", 502),
        (500, "Request failed: gpu-7", 502),
        (503, "no healthy upstream", 503),
        (429, "<html>gpu-7</html>", 503),
        (413, "Payload Too Large", None),
    ],
)
def test_a_proxys_page_blames_the_request_only_for_its_size(status, page, ours):
    async def proxy(scope, receive, send):
        response = responses.Response(page, status)
        if scope["path"] == "/v1/models":
            response = responses.JSONResponse({"data": [{"id": "m", "max_model_len": 10}]})
        await response(scope, receive, send)

    with serving(proxy, lifespan="off") as url, pytest.raises(unspool.UnspoolError, match="proxy") as caught:
        run(url, lambda adapter: drain(adapter, adapters.Sampling()))
    assert "gpu-7" not in str(caught.value)
    assert caught.value.status == ours if ours else isinstance(caught.value, unspool.RequestError)
