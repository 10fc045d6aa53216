"""What is peculiar to `--engine vllm-core`, on vLLM's real engine core. Only the model is a script.

`test_vllm_and_sglang.py` puts it through all that engines have in common. Run these with `.ci/engines`.
"""

import asyncio
import json
import math
import os
import signal
from contextlib import aclosing, suppress

import openai
import pytest

from tests.engines.harness.script import AGAIN, ALTERNATIVES, KILL, LOGPROB, RAISE
from tests.engines.harness.servers import EMBEDDING_MODEL, in_front_of
from tests.engines.receiving import Inbox, generate
from tests.engines.vllm_sglang.test_vllm_and_sglang import END, TEXT, encode, say, tokenizer
from tests.support.needs import need
from tests.support.serving import fetch, wait_for
from unspool.errors import BackendError, RequestError

engines = need("unspool.engines")

pytestmark = pytest.mark.slow

CONTEXT = 2048
# A chat shows the model its schema, and a deep one is long.
LONG_CONTEXT = 32768


@pytest.fixture(scope="module")
def server(launcher):
    with launcher.start("vllm-core", "--max-model-len", LONG_CONTEXT) as core, in_front_of(core) as server:
        yield server


def health(server):
    return fetch(f"{server.url}/health")[0]


def answers(server):
    say(server, TEXT)
    return server.chat().choices[0].message.content == TEXT


def asking_for(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def complete(server, schema):
    return server.post("completions", prompt="Hi", **asking_for(schema))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "integer"}


def chained(length):
    links = [{"type": "object", "properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)]
    return {"$ref": "#/$defs/0", "$defs": {str(n): link for n, link in enumerate([*links, {}])}}


def test_the_context_is_the_cores(server):
    assert [model.max_model_len for model in server.client.models.list()] == [LONG_CONTEXT]


@pytest.mark.parametrize(
    ("schema", "script", "expected"),
    [
        ({"type": "number", "multipleOf": 5}, ["7", END, "5"], 75),
        ({"allOf": [{"type": "string"}, {"enum": ["yes"]}]}, ["42", END, '"', "yes", '"'], "yes"),
        ({"type": "string", "pattern": "^a+$", "minLength": 2}, ['"', "a", '"', "a", '"'], "aa"),
    ],
)
def test_a_schema_that_xgrammar_would_pass_over_is_enforced(server, schema, script, expected):
    say(server, *script)
    status, reply = complete(server, schema)
    assert (status, json.loads(reply["choices"][0]["text"])) == (200, expected)


def test_a_schema_that_cannot_be_enforced_is_refused(server):
    status, reply = complete(server, {"type": "array", "uniqueItems": True})
    assert status == 400 and "uniqueItems" in reply["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": [10**6]},
        {"prompt": [5] * LONG_CONTEXT},
        {"stop_token_ids": list(range(200))},
        {"logit_bias": {"1000000": 1}},
        {"grammar": " "},
        {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"grammar": "start: R0\n" + "".join(f'R{n}: "a" R{n + 1} | "b"\n' for n in range(50_000)) + 'R50000: "a"'},
        asking_for(nested(200)),
        asking_for(chained(2000)),
        asking_for({"description": "a" * 2**18}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_request_leaves_the_core_at_work(server, fields):
    assert server.post("completions", **{"prompt": "Hi"} | fields)[0] == 400
    assert answers(server)


def test_deep_schemas_that_are_taken(server):
    say(server, "[", "]")
    assert server.chat(**asking_for(nested(120))).choices[0].message.content == "[]"
    say(server, "{", "}")
    assert server.chat(**asking_for(chained(1000))).choices[0].message.content == "{}"
    assert complete(server, chained(399))[1]["choices"][0]["text"] == "{}"


async def ready(adapter):
    async with asyncio.timeout(120):
        while True:
            with suppress(BackendError):
                return await adapter.check_health()
            await asyncio.sleep(0.02)


async def outputs_of(adapter, prompt=(5,), **sampling):
    return await generate(adapter, prompt, engines.Sampling(**sampling))


def test_the_adapter_alone(launcher):
    """No server checks the requests first."""
    size, stop = tokenizer().get_vocab_size(), encode("<|end_of_role|>")
    bad = [("temperature", 2.5), ("temperature", math.nan), ("top_p", 0), ("top_k", -2), ("top_k", 1.5), ("min_p", 2)]
    bad += [("presence_penalty", 3), ("frequency_penalty", -3), ("repetition_penalty", 0), ("max_tokens", 0)]
    bad += [("repetition_penalty", math.inf), ("min_tokens", -1), ("logprobs", 100), ("logprobs", -2), ("seed", "1")]
    bad += [("logit_bias", {size: 1}), ("logit_bias", {-1: 1}), ("logit_bias", dict.fromkeys(range(1025), 1))]
    bad += [("logit_bias", {1: math.nan}), ("stop_token_ids", (size,)), ("stop_token_ids", tuple(range(129)))]
    bad += [("cache_salt", "../a"), ("cache_salt", "a" * 129)]
    bad += [("prompt", prompt) for prompt in ([], [-1], [size], [1.5], [5] * CONTEXT)]
    extreme = {"temperature": 2, "top_p": 1e-300, "top_k": 2**31 - 1, "min_p": 1, "seed": -(2**70), "logprobs": 20}
    extreme |= {"logit_bias": dict.fromkeys(range(1024), -100), "min_tokens": 10**6, "max_tokens": 2**70}

    async def run(core):
        async with aclosing(engines.open_engine(core.name, core.url, vocabulary_size=size)) as adapter:
            await ready(adapter)
            for name, value in bad:
                with pytest.raises(RequestError) as refusal:
                    await outputs_of(adapter, **{name: value})
                assert refusal.value.param == name
            with pytest.raises(RequestError, match="cannot be sent"):
                await outputs_of(adapter, grammar='root ::= "\ud800"')

            core.stage.set([6, *stop, 7])
            outputs = await outputs_of(adapter, stop_token_ids=(*range(1000, 1127), *stop), **extreme)
            assert [token for output in outputs for token in output.token_ids] == [6, *stop]
            assert outputs[-1].finish_reason == "stop"

            # In a batch, each gets as many alternatives as the one that asks for most.
            core.stage.set([6, AGAIN], pause=0.001)
            batch = await asyncio.gather(*(outputs_of(adapter, logprobs=count, max_tokens=20) for count in range(3)))
            for count, outputs in enumerate(batch):
                assert [each for output in outputs for each in output.logprobs] == [
                    (LOGPROB, ALTERNATIVES[:count])
                ] * 20

            core.stage.set([6, AGAIN], pause=0.05)
            await adapter.start([5], engines.Sampling(), 0, unfinished := Inbox())
            await asyncio.to_thread(wait_for, lambda: unfinished.outputs)
        wait_for(lambda: core.stage.running == 0)
        with pytest.raises(BackendError, match="closed"):
            await unfinished.result()

    with launcher.start("vllm-core", "--max-model-len", CONTEXT) as core:
        asyncio.run(run(core))


def test_data_parallel_ranks_share_the_work(launcher):
    async def run(core):
        async with aclosing(engines.open_engine(core.name, core.url)) as adapter:
            await ready(adapter)
            # Each rank has a prefix cache of its own, so a prompt is new twice.
            core.stage.set([6, AGAIN], pause=0.01)
            await outputs_of(adapter, [5] * 100, max_tokens=1)
            async with asyncio.timeout(60):
                while True:
                    pair = await asyncio.gather(*(outputs_of(adapter, [5] * 100, max_tokens=3) for _ in range(2)))
                    if sorted(outputs[0].cached_tokens for outputs in pair) == [0, 96]:
                        break

    with launcher.start("vllm-core", "--data-parallel-size", 2) as core:
        asyncio.run(run(core))


def test_a_model_that_only_embeds_is_refused(launcher):
    async def run(core):
        async with aclosing(engines.open_engine(core.name, core.url)) as adapter, asyncio.timeout(120):
            while True:
                try:
                    await asyncio.sleep(0.02)
                    await adapter.check_health()
                except BackendError as error:
                    if "does not generate text" in str(error):
                        break

    with launcher.start("vllm-core", "--runner", "pooling", model=EMBEDDING_MODEL) as core:
        asyncio.run(run(core))


def test_a_core_that_stalls_dies_and_is_restarted(launcher):
    with launcher.start("vllm-core") as first, in_front_of(first, "--engine-timeout", 2) as server:
        os.killpg(first.group, signal.SIGSTOP)
        assert server.post()[0] == 504
        os.killpg(first.group, signal.SIGCONT)
        assert answers(server)

        def dies(fault):
            server.engine.stage.set([*encode("Hello there") * 10, fault], pause=0.02)
            text = ""
            with pytest.raises(openai.APIError, match="engine"):
                for chunk in server.chat(stream=True):
                    assert chunk.choices[0].finish_reason is None
                    text += chunk.choices[0].delta.content or ""
            assert text and ("Hello there" * 10).startswith(text)
            wait_for(lambda: health(server) == 503)
            assert server.post()[0] == 503

        dies(KILL)
        with launcher.start("vllm-core", port=int(first.url.rpartition(":")[2])) as server.engine:
            wait_for(lambda: health(server) == 200, 120)
            assert answers(server)
            dies(RAISE)
