"""`unspool serve` in front of vLLM's two frontends and its core, and of SGLang. Only the model is a script.

Run these with `.ci/engines`, which installs the engines and takes the network away.
"""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import cache

import openai
import pytest
from tokenizers import Tokenizer

import unspool
from tests.engines import receiving
from tests.engines.harness.script import AGAIN, ALTERNATIVES, KILL, LOGPROB, RAISE
from tests.engines.harness.servers import in_front_of, model_folder
from tests.support.chat_model import WEATHER, WEATHER_CALL
from tests.support.gguf_models import MINILM
from tests.support.needs import need
from tests.support.serving import fetch, free_port, metric, wait_for
from unspool.openai import BackendError

engines = need("unspool.engines")

pytestmark = pytest.mark.slow

CONTEXT = 2048
TEXT = "Flamingo 🦩, 你好!"
END = "<|end_of_text|>"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
STRICT_WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}

VLLM = ["--max-model-len", CONTEXT, "--enable-prompt-tokens-details", "--enable-lora", "--lora-modules", "pirate={}"]
# With the second of these, we can tell the first not to hold our grammars back.
VLLM += ["--reasoning-parser", "qwen3", "--enable-scale-out"]
# Its context is larger than its KV pool.
SGLANG = ["--max-total-tokens", CONTEXT, "--enable-lora", "--lora-paths", "pirate={}"]
SETUPS = {
    "vllm": ["vllm", *VLLM],
    "vllm-rs": ["vllm-rs", *VLLM],
    # No flag has to keep its reasoning parser from holding grammars back.
    "vllm-core": ["vllm-core", "--max-model-len", CONTEXT, "--reasoning-parser", "qwen3"],
    "vllm-core-0.35.0": ["vllm-core", "--max-model-len", CONTEXT],
    "sglang": ["sglang", *SGLANG],
    "sglang-incremental": ["sglang", *SGLANG, "--incremental-streaming-output"],
    "vllm-llguidance": ["vllm", "--structured-outputs-config.backend", "guidance"],
    "vllm-rs-llguidance": ["vllm-rs", "--structured-outputs-config.backend", "guidance"],
    "sglang-llguidance": ["sglang", "--grammar-backend", "llguidance"],
}
KINDS = ["vllm", "vllm-rs", "sglang"]


@cache
def tokenizer():
    return Tokenizer.from_file(str(model_folder() / "tokenizer.json"))


def encode(text):
    return tokenizer().encode(text).ids


def say(server, *texts, pause=0.0):
    """Each text is encoded apart, so that a grammar can turn down one and take the next."""
    server.engine.stage.set([token for text in texts for token in encode(text)], pause)


@pytest.fixture(scope="module")
def shared(launcher, tmp_path_factory):
    """From a name in `SETUPS` to its one server."""
    adapter = tmp_path_factory.mktemp("adapter")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}))
    with ExitStack() as stack:

        @cache
        def get(setup):
            arguments = [str(each).format(adapter) for each in SETUPS[setup]]
            release = "0.35.0" if setup.endswith("0.35.0") else None
            engine = stack.enter_context(launcher.start(*arguments, release=release))
            # SGLang tells which backend it has.
            flags = ["--grammar-dialect", "lark"] if setup.endswith("llguidance") and engine.name == "vllm" else []
            return stack.enter_context(in_front_of(engine, *flags))

        yield get


@pytest.fixture(params=[*KINDS, "vllm-core", "vllm-core-0.35.0", "sglang-incremental"])
def server(shared, request):
    return shared(request.param)


@pytest.fixture(params=[*KINDS, "vllm-core", *(f"{kind}-llguidance" for kind in KINDS)])
def each_backend(shared, request):
    return shared(request.param)


def test_text_arrives_whole_and_streamed(server):
    say(server, TEXT)
    whole = server.chat()
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == TEXT
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == last.usage.completion_tokens == len(encode(TEXT)) + 1
    assert whole.usage.prompt_tokens == len(server.engine.stage.requests[0]["prompt"])


def test_a_cut_inside_a_character(server):
    say(server, "a🦩")
    reply = server.chat(max_tokens=2)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("a\ufffd", "length")
    assert reply.usage.completion_tokens == 2


def test_calls_in_two_choices(server):
    say(server, f"{WEATHER_CALL}\n{WEATHER_CALL.replace('Oslo', 'Rome')}")
    choices = server.chat(tools=[WEATHER], n=2).choices
    assert [choice.finish_reason for choice in choices] == ["tool_calls"] * 2
    for choice in choices:
        assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == ["Oslo", "Rome"]


@pytest.mark.parametrize("count", [0, 2])
def test_logprobs(server, count):
    say(server, TEXT)
    entries = server.chat(logprobs=True, top_logprobs=count).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode().removesuffix(END) == TEXT
    assert {entry.logprob for entry in entries} == {LOGPROB}
    expected = [(tokenizer().decode([token]), logprob) for token, logprob in ALTERNATIVES[:count]]
    assert all([(other.token, other.logprob) for other in entry.top_logprobs] == expected for entry in entries)


def test_fast_chats_side_by_side_keep_their_tokens(server):
    """By default SGLang's frames then hold tokens that they do not count yet."""
    letters = "a b c d e f g h"
    say(server, letters, pause=0.0002)

    def chat(_):
        choice = server.post(logprobs=True, top_logprobs=1)[1]["choices"][0]
        tokens = "".join(entry["token"] for entry in choice["logprobs"]["content"])
        return choice["message"]["content"], tokens.removesuffix(END)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(chat, range(200))) == {(letters, letters)}


@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens(server, stream):
    def usage(ending):
        fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = server.chat(f"{stream} {'la ' * 200}{ending}", **fields)
        return (list(reply)[-1] if stream else reply).usage

    say(server, "Hello there", pause=0.002)
    first, second = usage("one"), usage("two")
    assert first.prompt_tokens_details.cached_tokens < 40
    assert 200 < second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_every_parameter_reaches_the_model(server):
    chosen = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125}
    chosen |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.5}
    chosen |= {"cache_salt": "mine", "priority": 3}
    is_vllm = server.engine.name != "sglang"
    names = ["seed", "min_tokens", "max_tokens"] if is_vllm else ["sampling_seed", "min_new_tokens", "max_new_tokens"]
    bias, grammar = {"logit_bias": {"5": -1}}, {"grammar": 'root ::= "Hello there"'}
    for more in bias, grammar, bias | grammar:  # to vLLM, they go by different routes
        say(server, "Hello there")
        status, reply = server.post(**chosen, **more, seed=-2, min_tokens=2, max_tokens=9)
        assert status == 200, reply
        assert server.engine.stage.requests[0]["logit_bias"] == more.get("logit_bias")
        (request,) = server.engine.stage.requests
        assert {name: request[name] for name in chosen} == chosen
        assert [request[name] for name in names] == [2**63 - 2, 2, 9]


@pytest.mark.parametrize("setup", ["vllm", "vllm-rs", "vllm-core"])
def test_tenants_with_different_salts_share_no_cache(shared, setup):
    def cached(salt):
        reply = shared(setup).chat("secret " * 100, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    say(shared(setup), "Hello there")
    assert [cached(salt) > 0 for salt in ("one", "two", "one")] == [False, False, True]


@pytest.mark.parametrize("setup", ["vllm", "vllm-rs", "vllm-core", "vllm-core-0.35.0"])
def test_a_gateways_headers_reach_vllms_scheduler(shared, setup):
    server = shared(setup)
    say(server, "Hello")
    server.chat(extra_headers={"X-Vllm-Priority": "-4", "X-Session-Id": "one"}, extra_body={"priority": 3})
    assert server.engine.stage.requests[0].items() >= {"priority": -4, "session_id": "one"}.items()


def test_choices_that_share_a_request_id(server):
    say(server, "Hello there", pause=0.01)
    reply = server.chat(n=3, extra_headers={"X-Request-Id": "same"})
    assert [choice.message.content for choice in reply.choices] == ["Hello there"] * 3


def test_logprobs_and_cached_tokens_under_a_grammar(server):
    say(server, "maybe", "no")
    fields = {"logprobs": True, "top_logprobs": 2, "extra_body": {"grammar": 'root ::= "yes" | "no"'}}
    reply = [server.chat("ho " * 100, **fields) for _ in range(2)][-1]
    entry = reply.choices[0].logprobs.content[0]
    assert (entry.token, entry.logprob) == ("no", LOGPROB)
    assert [other.logprob for other in entry.top_logprobs] == [logprob for _, logprob in ALTERNATIVES]
    assert reply.usage.prompt_tokens_details.cached_tokens > 50


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_that_runs_another_model_is_refused(shared, kind):
    engine, other = shared(kind).engine, unspool.load(model_folder(MINILM))

    async def check():
        async with aclosing(engines.open_engine(engine.name, engine.url, served=other)) as client:
            await client.check_health()

    with pytest.raises(BackendError, match="runs another model"):
        asyncio.run(check())


def generate(engine, **sampling):
    """The text that the adapter alone gives."""

    async def run():
        async with aclosing(engines.open_engine(engine.name, engine.url)) as adapter:
            outputs = await receiving.generate(adapter, encode("Hi"), engines.Sampling(max_tokens=50, **sampling))
            return [token for output in outputs for token in output.token_ids]

    return tokenizer().decode(asyncio.run(run()), skip_special_tokens=False)


@pytest.mark.parametrize("setup", [*KINDS, "sglang-incremental"])
def test_the_engine_stops_at_the_ids_that_it_is_given(shared, setup):
    server = shared(setup)
    say(server, "One<|end_of_role|>two")
    assert generate(server.engine, stop_token_ids=tuple(encode("<|end_of_role|>"))) == "One<|end_of_role|>"


@pytest.mark.parametrize("limit", [None, 1000, 100_000])
def test_an_output_runs_to_the_end_of_the_context(server, limit):
    server.engine.stage.set([*encode(" la"), AGAIN])
    status, reply = server.post(messages=[{"role": "user", "content": "la " * (CONTEXT - 100)}], max_tokens=limit)
    assert (status, reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (200, "length", CONTEXT)


def test_a_prompt_that_the_engine_cannot_hold(server):
    """SGLang keeps the last few places of its context from prompts."""
    length = CONTEXT - 3 if server.engine.name == "sglang" else CONTEXT
    status, reply = server.post("completions", prompt=[5] * length, stream=True)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_a_clients_grammar(each_backend):
    say(each_backend, "maybe", "no")
    assert each_backend.chat(extra_body={"grammar": 'root ::= "yes" | "no"'}).choices[0].message.content == "no"


@pytest.mark.parametrize("kind", ["vllm", "vllm-core", "sglang"])
def test_a_grammar_that_does_not_parse_is_the_clients_fault(shared, kind):
    assert shared(kind).post(grammar="root ::= (", stream=True)[0] == 400


def test_a_schema_for_a_completion(each_backend):
    say(each_backend, "Sure", '{"a": ', "seven", "7}")
    status, reply = each_backend.post("completions", prompt="Hi", response_format=RESPONSE_FORMAT)
    assert (status, json.loads(reply["choices"][0]["text"])) == (200, {"a": 7})


def calls_in(reply):
    calls = reply.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_a_strict_tool_gets_only_what_its_schema_allows(each_backend):
    start, end = WEATHER_CALL.split("Oslo")
    say(each_backend, "Wait.\n", start, "Paris", "Oslo", end)
    reply = each_backend.chat(tools=[STRICT_WEATHER])
    assert (reply.choices[0].message.content, calls_in(reply)) == ("Wait.", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=["any", "one"]
)
def test_a_forced_call(each_backend, choice):
    say(each_backend, "No", END, WEATHER_CALL)
    reply = each_backend.chat(tools=[WEATHER], tool_choice=choice)
    assert (reply.choices[0].message.content or "", calls_in(reply)) == ("", [("weather", {"city": "Oslo"})])


def test_a_response_format_beside_tools_admits_an_answer_or_a_call(each_backend):
    fields = {"tools": [WEATHER], "response_format": RESPONSE_FORMAT}
    say(each_backend, "Sure", '{"a": ', "seven", "7}")
    assert json.loads(each_backend.chat(**fields).choices[0].message.content) == {"a": 7}
    say(each_backend, "Sure", WEATHER_CALL)
    assert calls_in(each_backend.chat(**fields)) == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize("kind", KINDS)
def test_the_wrong_dialect_is_refused_and_not_ignored(shared, kind):
    with in_front_of(shared(f"{kind}-llguidance").engine, "--grammar-dialect", "structural_tag") as server:
        assert server.post(tools=[WEATHER], tool_choice="required")[0] in (400, 502)


def test_vllms_reasoning_parser_alone_holds_a_grammar_back(launcher):
    """It cannot be told otherwise, so the manual asks for a flag."""
    with launcher.start("vllm-rs", "--reasoning-parser", "qwen3") as engine:
        engine.stage.set(encode("maybe"))
        assert generate(engine, grammar='root ::= "yes" | "no"') == f"maybe{END}"


def test_vllms_core_runs_apart_from_its_frontend(launcher):
    flags = ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    with (
        launcher.start("vllm", "--headless", *flags) as core,
        launcher.start("vllm-rs", "--data-parallel-size-local", 0, *flags) as frontend,
    ):
        core.stage.set(encode(TEXT))
        assert generate(frontend) == TEXT + END


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_can_be_chosen(shared, kind):
    server = shared(kind)
    say(server, "Arr")
    with in_front_of(server.engine, "--engine-model", "pirate") as pirate:
        assert [each.chat().choices[0].message.content for each in (pirate, server)] == ["Arr", "Arr"]
        assert [each["lora"] for each in server.engine.stage.requests if len(each["prompt"]) > 1] == ["pirate", None]
        assert pirate.post("completions", prompt=[5] * CONTEXT)[1]["error"]["param"] == "prompt"


@pytest.mark.parametrize("how", ["leaves", "stop string"])
def test_a_generation_is_cancelled(server, how):
    stage = server.engine.stage
    stage.set([*encode("Hello there"), AGAIN], pause=0.05)  # it would take 100 s to fill the context
    with server.chat(stream=True, n=2, stop="thereHello" if how == "stop string" else None) as stream:
        if how == "leaves":
            wait_for(lambda: next(stream) and stage.running == 2)
        else:
            assert [chunk.choices[0].finish_reason for chunk in stream].count("stop") == 2
    wait_for(lambda: stage.running == 0 and metric(server.url, "active_requests") == 0)
    assert len(stage.requests) == 2


@pytest.mark.parametrize(("kind", "fault"), [("vllm", KILL), ("vllm", RAISE), ("vllm-rs", KILL), ("sglang", KILL)])
def test_an_engine_that_dies(launcher, kind, fault):
    with launcher.start(kind) as engine, in_front_of(engine) as server:
        engine.stage.set([*encode("Hello there") * 10, fault], pause=0.02)
        text = ""
        with pytest.raises(openai.APIError, match=r"engine|backend"):
            for chunk in server.chat(stream=True):
                assert chunk.choices[0].finish_reason is None
                text += chunk.choices[0].delta.content or ""
        assert text and ("Hello there" * 10).startswith(text)
        wait_for(lambda: fetch(f"{server.url}/health")[0] == 503)
        wait_for(lambda: server.post()[0] == 503)


def test_a_chat_model_makes_no_embeddings(server):
    status, reply = server.post("embeddings", input="Hi")
    assert status == 400 and "embedding" in reply["error"]["message"]


@pytest.mark.parametrize("setup", [("vllm", "--runner", "pooling"), ("sglang", "--is-embedding")], ids=lambda s: s[0])
def test_embeddings(launcher, setup):
    with launcher.start(*setup, model=MINILM) as engine, in_front_of(engine) as server:
        reply = server.client.embeddings.create(model="m", input=["One", "Two more"])
        assert [item.embedding for item in reply.data] == [pytest.approx([0.6, 0, 0.8])] * 2
        assert server.post("completions", prompt="Hi")[0] == 400


@pytest.mark.parametrize("setup", KINDS)
def test_the_engine_completions_on_their_route_for_text(shared, setup):
    engine = shared(setup).engine
    engine.stage.set([])
    with in_front_of(replace(engine, name="completions")) as server:
        say(server, TEXT, WEATHER_CALL)
        reply = server.chat("<|start_of_role|>", tools=[WEATHER], max_tokens=100)
        message, prompt = reply.choices[0].message, engine.stage.requests[-1]["prompt"]
    assert (message.content, message.tool_calls[0].function.name) == (TEXT, "weather")
    assert reply.usage.completion_tokens == len(encode(TEXT) + encode(WEATHER_CALL)) + 1
    assert prompt.count(*encode("<|start_of_role|>")) == 3  # the system's, the user's and the assistant's
