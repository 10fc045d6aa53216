"""`unspool serve` in front of the engines' own routers, each with two workers. Only the model is a script."""

import json
from contextlib import ExitStack
from functools import cache
from itertools import chain

import pytest

from tests.engines.harness.script import AGAIN
from tests.engines.harness.servers import in_front_of
from tests.engines.vllm_sglang.test_vllm_and_sglang import CONTEXT, END, RESPONSE_FORMAT, calls_in, encode
from tests.support.chat_model import WEATHER, WEATHER_CALL
from tests.support.serving import wait_for

pytestmark = pytest.mark.slow

WORKERS = {
    "sglang": ["sglang", "--max-total-tokens", CONTEXT],
    "vllm": ["vllm-rs", "--max-model-len", CONTEXT, "--reasoning-parser", "qwen3", "--enable-scale-out"],
}
# Each router's workers, and its policy that goes by a conversation's name.
ROUTERS = {
    "smg": ("sglang", "consistent_hashing"),
    "sglang_router": ("sglang", "manual"),
    "vllm_router": ("vllm", "consistent_hash"),
}


@pytest.fixture(scope="module")
def workers_of(launcher):
    with ExitStack() as stack:
        yield cache(lambda kind: [stack.enter_context(launcher.start(*WORKERS[kind])) for _ in range(2)])


@pytest.fixture(scope="module", params=ROUTERS)
def server(launcher, workers_of, request):
    kind, policy = ROUTERS[request.param]
    with launcher.route(request.param, policy, workers_of(kind)) as router, in_front_of(router) as server:
        server.workers = workers_of(kind)
        yield server


def say(server, *steps, pause=0.0):
    script = [token for step in steps for token in ([step] if step == AGAIN else encode(step))]
    for worker in server.workers:
        worker.stage.set(script, pause)


def received(server):
    """Each worker's requests, but for the routers' health checks."""
    return [[each for each in worker.stage.requests if len(each["prompt"]) > 1] for worker in server.workers]


@pytest.mark.parametrize("limit", [None, 32_000])
def test_a_reply_runs_to_the_end_of_the_context(server, limit):
    say(server, " la", AGAIN)
    status, reply = server.post(messages=[{"role": "user", "content": "la " * (CONTEXT - 300)}], max_tokens=limit)
    assert (status, reply["usage"]["total_tokens"]) == (200, CONTEXT) and reply["usage"]["completion_tokens"] > 200


def test_grammars_hold(server):
    say(server, "Sure", '{"a": ', "seven", "7}")
    assert json.loads(server.chat(response_format=RESPONSE_FORMAT).choices[0].message.content) == {"a": 7}
    _, reply = server.post("completions", prompt="Hi", response_format=RESPONSE_FORMAT)
    assert json.loads(reply["choices"][0]["text"]) == {"a": 7}
    say(server, "No", END, WEATHER_CALL)
    assert calls_in(server.chat(tools=[WEATHER], tool_choice="required")) == [("weather", {"city": "Oslo"})]


def test_every_parameter_arrives_or_is_refused(server):
    chosen = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125, "priority": 3}
    chosen |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.5}
    say(server, "Hello there")
    assert server.post(**chosen, seed=-2, stop_token_ids=[7])[0] == 200
    (request,) = chain(*received(server))
    assert request.items() >= chosen.items() and 7 in request["stop_token_ids"]
    assert request.get("seed", request.get("sampling_seed")) == 2**63 - 2

    say(server, "Hello there")
    status, reply = server.post(logit_bias={"5": 1})
    if server.engine.name == "sglang":
        assert (status, reply["error"]["param"]) == (400, "logit_bias")
    else:
        assert [each["logit_bias"] for each in chain(*received(server))] == [{"5": 1}]


def test_salts_stay_apart(server):
    say(server, "Hello there")
    for salt in None, "one", "two":
        assert server.post(cache_salt=salt)[0] == 200
    assert len({(each["cache_salt"], each.get("extra_key")) for each in chain(*received(server))}) == 3


@pytest.mark.parametrize("named_by", ["header", "prompt_cache_key"])
def test_a_conversation_stays_on_one_worker(server, named_by):
    used = set()
    for conversation in range(16):
        name = f"{named_by}-{conversation}"
        fields = {"extra_headers": {"X-Session-Id": name}} if named_by == "header" else {"prompt_cache_key": name}
        say(server, "Hello")
        for turn in range(4):
            server.chat(f"{turn} " * 20, **fields)
        counts = tuple(map(len, received(server)))
        assert counts in [(4, 0), (0, 4)]
        used.add(counts)
    assert len(used) == 2


def test_a_client_that_leaves_stops_the_worker(server):
    say(server, " la", AGAIN, pause=0.05)
    with server.chat(stream=True) as stream:
        next(stream)
    assert sum(map(len, received(server))) == 1
    wait_for(lambda: not any(worker.stage.running for worker in server.workers))
