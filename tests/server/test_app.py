"""Routes, the API key, metrics, and requests that are wrong."""

import json
import math

import openai
import pytest

import unspool
from tests.support.chat_model import WEATHER, WEATHER_CALL, decode, encode
from tests.support.needs import need
from tests.support.serving import fetch, metric, serving, wait_for
from unspool.errors import BackendError

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("org/other")
    status, body = server.post(model="other")
    assert (status, body["error"]["param"], body["error"]["code"]) == (404, "model", "model_not_found")


@pytest.mark.parametrize(("path", "status"), [("/v1/nothing", 404), ("/", 404), ("/v1/completions", 405)])
def test_a_wrong_route_has_openais_shape(server, path, status):
    got, text = fetch(server.url + path)
    assert got == status and json.loads(text)["error"].keys() == {"message", "type", "param", "code"}


def test_the_key_guards_v1_only(start):
    with start(api_key="sesame") as server:
        assert server.chat().object == "chat.completion"
        for header in ["", "Bearer wrong", "Bearer sésame", "Basic sesame", "sesame"]:
            for path, body in [("models", None), ("chat/completions", {}), ("embeddings", {}), ("nothing", None)]:
                status, text = fetch(f"{server.url}/v1/{path}", body, {"Authorization": header})
                assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
        assert [fetch(f"{server.url}/{path}")[0] for path in ("health", "metrics")] == [200, 200]
        assert "authorization" not in server.engine.headers


def test_an_empty_key_does_not_open_the_server(start):
    with pytest.raises(unspool.UnspoolError, match="empty"), start(api_key=""):
        pass


def test_metrics(start):
    with start() as server:
        server.say(WEATHER_CALL)
        reply = server.chat(tools=[WEATHER], max_tokens=20, n=2)
        list(server.chat(tools=[WEATHER], stream=True))
        server.post(n=0)
        wait_for(lambda: metric(server.url, "active_requests") == 0)
        assert metric(server.url, "prompt_tokens_total") == 2 * reply.usage.prompt_tokens
        assert metric(server.url, "completion_tokens_total") == 40 + len(encode(WEATHER_CALL))
        assert metric(server.url, "time_to_first_token_seconds_count") == 3
        assert metric(server.url, 'parse_problems_total{kind="truncated"}') == 2
        assert metric(server.url, 'requests_total{endpoint="chat",status="200"}') == 2
        assert metric(server.url, 'requests_total{endpoint="chat",status="400"}') == 1


def test_several_prompts_with_several_choices(server):
    server.engine.script = lambda body: body["prompt"]
    reply = server.client.completions.create(model="tiny", prompt=["one", " two"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == ["oneone", "oneone", " two two", " two two"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 4)


def test_no_tokens_need_no_generation(server):
    reply = server.client.completions.create(model="tiny", prompt=encode("Hello there"), max_tokens=0, echo=True)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello there", "length")
    assert server.engine.bodies == []


def test_nulls_and_bookkeeping_fields_are_accepted(server):
    assert server.post(temperature=None, tools=None, audio=None, user="u", store=False, metadata={})[0] == 200


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


CHAT_FAULTS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
    (user(None), "messages[0]"),
    (user(7), "messages[0].content"),
    (user([{"type": "text"}]), "messages[0].content[0].text"),
    (user([{"type": "text", "text": "See"}, IMAGE]), "messages[0].content[1]"),
    (user([AUDIO]), "messages[0].content[0]"),
    (user("word " * 9000), "messages"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "messages[0].tool_calls[0].function"),
    ({"modalities": ["text", "audio"]}, "modalities[1]"),
    ({"temperature": 3}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"stream": "yes"}, "stream"),
    ({"n": 0}, "n"),
    ({"n": True}, "n"),
    ({"n": 129}, "n"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"stop": "a" * 257}, "stop"),
    ({"stop": [1]}, "stop[0]"),
    ({"seed": 2**63}, "seed"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"logit_bias": {"49152": 1}}, "logit_bias"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"add_special_tokens": True}, "add_special_tokens"),
    ({"thinking": {"type": "maybe"}}, "thinking.type"),
    ({"functions": [WEATHER["function"]], "tools": [WEATHER]}, "functions"),
    ({"stop_token_ids": [49152]}, "stop_token_ids"),
    ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    ({"continue_final_message": True}, "messages[0]"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": "always"}, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "grammar": "g"}, "grammar"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(300)}}}, None),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": nested(600)}, None),
]
OTHER_FAULTS = [
    ("completions", {}, "prompt"),
    ("completions", {"prompt": ""}, "prompt"),
    ("completions", {"prompt": []}, "prompt"),
    ("completions", {"prompt": [[]]}, "prompt"),
    ("completions", {"prompt": [-1]}, "prompt"),
    ("completions", {"prompt": [49152]}, "prompt"),
    ("completions", {"prompt": [1, "a"]}, "prompt"),
    ("completions", {"prompt": [None]}, "prompt"),
    ("completions", {"prompt": [5] * 8192}, "prompt"),
    ("completions", {"prompt": ["a"] * 129}, "prompt"),
    ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
    ("completions", {"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ("embeddings", {"input": ""}, "input"),
    ("embeddings", {"input": ["a"] * 2049}, "input"),
    ("embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
]


@pytest.mark.parametrize(
    ("route", "fields", "param"), [*(("chat/completions", *fault) for fault in CHAT_FAULTS), *OTHER_FAULTS]
)
def test_a_wrong_field_is_named_and_reaches_no_engine(server, route, fields, param):
    status, body = server.post(route, **fields)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert server.engine.bodies == []


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
@pytest.mark.parametrize(("least", "text"), [(0, "one"), (1, "one"), (2, "one, two"), (6, "one, two, three, four")])
def test_a_stop_string_waits_for_min_tokens(server, route, least, text):
    server.engine.script = encode("one, two, three, four")
    fields = {"prompt": "Count:"} if route == "completions" else {}
    (choice,) = server.post(route, stop=",", min_tokens=least, **fields)[1]["choices"]
    assert (choice.get("text") or choice["message"]["content"]) == text


def test_an_image_is_refused_in_plain_words(server):
    assert "takes only text" in server.post(**user([IMAGE]))[1]["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"n": NaN}'])
def test_a_body_that_is_no_json_object(server, body):
    status, text = fetch(f"{server.url}/v1/chat/completions", body)
    assert status == 400 and "JSON" in json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    ("escaped", "text"),
    [(r"a\ud83d b", "a\ufffd b"), (r"\udc00\ud83d\ude00", "\ufffd😀"), (r"\\ud83d \uD83D", "\\ud83d \ufffd")],
)
def test_half_a_surrogate_pair_becomes_a_replacement_character(server, escaped, text):
    body = b'{"messages": [{"role": "user", "content": "%b"}]}' % escaped.encode()
    assert fetch(f"{server.url}/v1/chat/completions", b"\xef\xbb\xbf" + body)[0] == 200
    assert f"user\n{text}<|im_end|>" in decode(server.engine.prompts[0])


def test_brackets_and_quotes_inside_strings_are_no_nesting(server):
    assert server.post(metadata={"a": '\\"[' * 500 + "\\", "b": "[" * 500, "c": nested(150)})[0] == 200
    status, body = server.post(metadata={"a": "]" * 500, "c": nested(250)})
    assert status == 400 and "200 levels" in body["error"]["message"]


def test_a_users_middleware_sees_the_route_of_a_post(scripted, chat_model):
    from unspool.server import create_app, open_engine

    routed = []

    def observing(app):
        async def observe(scope, receive, send):
            await app(scope, receive, send)
            routed.append("endpoint" in scope)

        return observe

    app = create_app(chat_model, open_engine("vllm", scripted()[1]), name="tiny")
    app.add_middleware(observing)
    with serving(app) as url:
        assert fetch(f"{url}/v1/completions", {"prompt": "Hi"})[0] == 200
        assert wait_for(lambda: routed) == [True]


def test_a_users_engine_may_give_numpys_values(chat_model):
    numpy = need("numpy")

    class Engine:
        async def context_length(self):
            return math.inf

        async def embed(self, inputs):
            return numpy.array([[0.5, 0.25]] * len(inputs), dtype="float32")

        async def generate(self, prompt, sampling, index):
            raise BackendError("It is busy.", numpy.int64(503))
            yield

        async def aclose(self):
            pass

    with serving(need("unspool.server").create_app(chat_model, Engine(), name="tiny")) as url:
        status, text = fetch(f"{url}/v1/embeddings", {"input": ["a", "b"]})
        assert status == 200 and [item["embedding"] for item in json.loads(text)["data"]] == [[0.5, 0.25]] * 2
        assert fetch(f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})[0] == 503
