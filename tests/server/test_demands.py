"""Rule 28: what the client demanded is checked. The engine is scripted, and ignores the grammars that it is sent."""

import json
import threading
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.chat_model import WEATHER_CALL, encode
from unspool.openai import ChatStream

ASK = {"role": "user", "content": "Hi"}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "multipleOf": 5}, "note": {"type": "string"}},
    "required": ["n"],
}
ROUTES = ["chat/completions", "responses", "messages"]
ENDS_WELL = {"chat/completions": "[DONE]", "responses": "response.completed", "messages": "message_stop"}
FAILS = {"chat/completions": 'data: {"error"', "responses": "event: response.failed", "messages": "event: error"}


def call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'count', 'arguments': arguments})}\n</tool_call>"


def body(route, strict=False, forced=False, schema=None):
    if route == "chat/completions":
        tool = {"type": "function", "function": {"name": "count", "parameters": SCHEMA, "strict": strict}}
        answer = schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
        return {
            "messages": [ASK],
            "tools": [tool],
            "tool_choice": "required" if forced else None,
            "response_format": answer,
        }
    if route == "responses":
        tool = {"type": "function", "name": "count", "parameters": SCHEMA, "strict": strict}
        text = schema and {"format": {"type": "json_schema", "name": "a", "schema": schema, "strict": True}}
        return {"input": "Hi", "tools": [tool], "tool_choice": "required" if forced else None, "text": text}
    return {
        "messages": [ASK],
        "tools": [{"name": "count", "input_schema": SCHEMA, "strict": strict}],
        "tool_choice": {"type": "any"} if forced else None,
        "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
    }


CASES = [
    ({"strict": True}, call(n=10), call(n=7)),
    ({"strict": True}, "No call is needed.", call(n=10)[:-14] + " oops</tool_call>"),
    ({"forced": True}, call(n=7), "Sure, here you go."),
    ({"forced": True}, call(n=7), WEATHER_CALL),
    ({"schema": SCHEMA}, '{"n": 10}', '{"n": 7}'),
    ({"schema": SCHEMA}, call(n=7), "Sure, here you go."),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("demand", "good", "bad"), CASES)
def test_a_reply_in_breach_is_an_error(server, route, demand, good, bad):
    fields = body(route, **demand)
    server.say(good)
    assert server.post(route, **fields)[0] == 200
    assert ENDS_WELL[route] in server.post(route, stream=True, **fields)[1]

    server.say(bad)
    status, reply = server.post(route, **fields)
    assert status == 502 and "demand" in reply["error"]["message"]
    wire = server.post(route, stream=True, **fields)[1]
    assert FAILS[route] in wire and ENDS_WELL[route] not in wire and '"finish_reason":"' not in wire


@pytest.mark.parametrize("route", ROUTES)
def test_a_long_call_in_breach_is_never_completed(server, route):
    ids, has_streamed = encode(call(note="word " * 200, n=7)), threading.Event()
    server.engine.script = [*ids[:180], has_streamed, *ids[180:]]
    data, wire = json.dumps({**body(route, strict=True), "stream": True}).encode(), ""
    with build_opener(ProxyHandler({})).open(f"{server.url}/v1/{route}", data, timeout=60) as response:
        for line in response:
            wire += line.decode()
            if b"word" in line:
                has_streamed.set()
    assert FAILS[route] in wire
    assert " 7}" not in wire and '"}"' not in wire and "arguments.done" not in wire


def test_an_output_that_the_client_cut_short_is_no_breach(server):
    fields = body("chat/completions", schema=SCHEMA)
    server.say('{"n": 10, "note": "long"}')
    assert server.post(max_tokens=3, **fields)[1]["choices"][0]["finish_reason"] == "length"
    assert server.post(stop="note", **fields)[1]["choices"][0]["stop_reason"] == "note"


def test_a_schema_that_is_not_strict_demands_only_json(server):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
    server.say('{"n": 7}')
    assert [each["kind"] for each in server.post(**fields)[1]["choices"][0]["problems"]] == ["invalid"]
    server.say("Seven.")
    assert server.post(**fields)[0] == server.post("completions", prompt="Hi", **fields)[0] == 502


def test_without_grammars_and_in_the_library_a_breach_is_a_problem(steered, chat_model):
    fields = body("chat/completions", strict=True)
    steered.say(call(n=7))
    stream = ChatStream(chat_model, fields)
    stream.feed(encode(call(n=7)))
    stream.finish()
    for reply in (steered.post(**fields)[1], stream.response()):
        choice = reply["choices"][0]
        assert (choice["finish_reason"], choice["problems"][0]["kind"]) == ("tool_calls", "invalid")
