"""Responses and their events, judged by the types that Open Responses publishes."""

import json

import pytest

from tests.support.chat_model import WEATHER, WEATHER_CALL, encode
from tests.support.needs import need
from tests.support.serving import fetch

types = need("openresponses_types.types")

FUNCTION = {"type": "function", **WEATHER["function"]}
NAMED = {"type": "function", "name": "weather"}
# Where the schema contradicts OpenAI's own types, we follow OpenAI, whose names the clients read.
EVENT_NAMES = {
    "response.reasoning_text.delta": "response.reasoning.delta",
    "response.reasoning_text.done": "response.reasoning.done",
}
EVENTS = {
    next(iter(kind.model_fields["type"].annotation)).value: kind
    for name, kind in vars(types).items()
    if name.endswith("StreamingEvent")
}


def as_published(response):
    """The published type of a JSON Schema format admits only null as the schema, where OpenAI's demands it."""
    if response["text"]["format"]["type"] == "json_schema":
        assert response["text"]["format"]["schema"] == {"type": "object"}
        response["text"]["format"]["schema"] = None
    return response


@pytest.mark.parametrize(
    ("output", "fields"),
    [
        ("Hello", {}),
        ("Hello there", {"max_output_tokens": 1, "metadata": {"a": "b"}, "truncation": "auto", "text": {}}),
        ("<think>Hm.</think>Hi", {"reasoning": {"effort": "low"}, "store": False, "text": {"verbosity": "low"}}),
        (f"Wait.{WEATHER_CALL}", {"tools": [FUNCTION, {"name": "now"}, {"type": "web_search"}], "reasoning": {}}),
        (WEATHER_CALL, {"tools": [FUNCTION], "tool_choice": NAMED, "prompt_cache_key": "k", "max_tool_calls": 1}),
        (WEATHER_CALL, {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools", "tools": [NAMED]}}),
        (WEATHER_CALL.replace('Oslo"}}\n</tool_call>', "o " * 300), {"tools": [FUNCTION]}),
        ("{}", {"text": {"format": {"type": "json_object"}}}),
        ("{}", {"text": {"format": {"type": "json_schema", "name": "any", "schema": {"type": "object"}}}}),
    ],
)
def test_a_response_and_its_events_pass(server, output, fields):
    server.say(output)
    status, response = server.post("responses", input="Hi", **fields)
    assert status == 200
    if response["store"]:
        assert json.loads(fetch(f"{server.url}/v1/responses/{response['id']}")[1]) == response
    checked = types.ResponseResource.model_validate_json(json.dumps(as_published(response)), strict=True)
    assert (checked.completed_at is not None) == (checked.status == "completed")
    assert check_events(server, fields)[-1] == f"response.{checked.status}"


def test_a_stream_that_fails_passes(server):
    server.engine.script = [*encode("Hello"), 0.02, "fail"]
    assert check_events(server, {})[-1] == "response.failed"


def test_a_response_gives_the_sampling_that_was_used(start):
    with start(sampling={"temperature": 0.6, "top_p": 0.9}) as server:
        response = server.post("responses", input="Hi", top_p=0.5)[1]
        assert (response["temperature"], response["top_p"]) == (0.6, 0.5)


def check_events(server, fields):
    lines = server.post("responses", input="Hi", stream=True, **fields)[1].splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    for event in events:
        event["type"] = EVENT_NAMES.get(event["type"], event["type"])
        if "response" in event:
            as_published(event["response"])
        EVENTS[event["type"]].model_validate_json(json.dumps(event), strict=True)
    return [event["type"] for event in events]
