"""Which requests the server constrains, in front of a scripted llama.cpp; and the embedded engine, for real."""

import asyncio
import json
from contextlib import contextmanager

import pytest

import unspool
from tests.engines import receiving
from tests.grammars.cases import AS_JSON, TEXT, allowed, named
from tests.support.chat_model import END_ID, encode, write_chat_model
from tests.support.gguf_models import SMOLLM, checkpoint_folder
from tests.support.needs import need
from tests.support.serving import fetch, serving
from tests.support.turns import tool
from unspool.openai import ChatStream

LOOSE = tool("tag", {"tags": {"type": "array", "items": TEXT, "uniqueItems": True}})
STRICT = {"type": "function", "function": LOOSE["function"] | {"strict": True}}
HI = [{"role": "user", "content": "Hi"}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return unspool.load(write_chat_model(tmp_path_factory.mktemp("model")), unspool.get_format("hermes", "think"))


@pytest.fixture(scope="module")
def start(model):
    need("httptools")
    from unspool.server import create_app, open_engine

    engine = need("tests.support.scripted_engines").LlamaCpp(model.vocabulary)

    @contextmanager
    def start(constrain):
        with serving(create_app(model, open_engine("llamacpp", engine_url), name="tiny", constrain=constrain)) as url:

            def post(say="Hi", **fields):
                engine.reset()
                engine.script = encode(say)
                status, reply = fetch(f"{url}/v1/chat/completions", {"messages": HI, **fields})
                return status, json.loads(reply), engine.bodies

            yield post

    with serving(engine.app) as engine_url:
        yield start


@pytest.mark.parametrize(("constrain", "expected"), [("auto", "--++++-"), ("all", "-+++++-"), ("none", "-------")])
def test_which_requests_get_a_grammar(start, model, constrain, expected):
    requests = [
        {},
        {"tools": [LOOSE]},
        {"tools": [STRICT]},
        {"tools": [LOOSE], "tool_choice": "required"},
        {"tools": [LOOSE], "tool_choice": named("tag")},
        {"response_format": AS_JSON},
        {"tools": [STRICT], "tool_choice": "none"},
    ]
    with start(constrain) as post:
        for request, sign in zip(requests, expected, strict=True):
            status, _, (body,) = post('{"name": "Oban"}' if "response_format" in request else call("tag"), **request)
            grammar = model.grammar(**request, prompt=body["prompt"]).gbnf() if sign == "+" else None
            assert (status, body.get("grammar")) == (200, grammar)


def test_beside_tools_a_json_answer_that_holds_a_call_stays_an_answer(start):
    answer, request = json.dumps({"name": "<tool_call></tool_call></think>"}), {"response_format": AS_JSON}
    with start("auto") as post:
        assert post(answer, tools=[LOOSE], **request)[1]["choices"][0]["message"]["content"] == answer
        assert post(call("tag"), tools=[LOOSE], **request)[1]["choices"][0]["finish_reason"] == "tool_calls"
        status, reply, bodies = post(grammar="%llguidance {}\nstart: /a/")
        assert (status, reply["error"]["param"], bodies) == (400, "grammar", [])


def problems(model, text, **request):
    stream = ChatStream(model, request)
    stream.feed(encode(text))
    stream.finish()
    return [problem.kind for problem in stream.message().problems]


def test_calls_of_strict_tools_are_validated(model):
    assert problems(model, call("tag", tags=["a", "a"]), tools=[STRICT]) == ["invalid"]
    assert problems(model, call("tag", tags=["a", "b"]), tools=[STRICT]) == []
    assert problems(model, call("tag", tags=["a", "a"]), tools=[LOOSE]) == []
    unreadable = {"name": "tag", "strict": True, "parameters": {"type": "dict"}}
    assert problems(model, call("tag"), tools=[unreadable]) == ["invalid"]  # it says that it could not be checked


def test_validation_that_would_never_end_is_cut_short(model):
    need("regex")
    either = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    for schema in [{"pattern": "^(a|aa)+$"}, {"$ref": "#/$defs/0"}]:
        function = tool("tag", {"x": schema}, **{"$defs": either | {"40": False}})["function"] | {"strict": True}
        assert problems(model, call("tag", x="a" * 80 + "!"), tools=[function]) == ["invalid"]


def test_a_call_outside_allowed_tools_is_noted(model):
    request = {"tools": [LOOSE, tool("bell")], "tool_choice": allowed("auto", "bell")}
    assert problems(model, call("bell") + call("tag"), **request) == ["unknown_tool"]


@pytest.mark.slow
def test_the_embedded_engine_follows_a_grammar_stop_ids_and_min_tokens(model):
    for module in ("torch", "transformers", "llguidance"):
        need(module)
    from unspool.engines import Sampling
    from unspool.engines.local.engine import TransformersEngine

    engine = TransformersEngine(checkpoint_folder(SMOLLM))

    def generate(**fields):
        async def ids():
            outputs = await receiving.generate(engine, encode("Hi"), Sampling(temperature=0, max_tokens=48, **fields))
            return [token for output in outputs for token in output.token_ids]

        return asyncio.run(ids())

    tools = [tool("bell", {"times": {"const": 3}}, required=["times"])]
    grammar = unspool.Model(model.vocabulary, unspool.get_format("pythonic")).grammar(tools, named("bell"))
    ids = generate(constraint=grammar.lark(), min_tokens=40)
    assert (model.vocabulary.decode(ids).replace(" ", "").replace("\n", ""), ids[-1]) == ("[bell(times=3)]", END_ID)
    (stop,) = encode(" la")
    ids = generate(stop_token_ids=(stop,), logit_bias={stop: 100}, min_tokens=2)
    assert len(ids) == 3 and ids.index(stop) == 2
