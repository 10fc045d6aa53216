"""Responses and Messages: for any cut, the events add up to the whole reply, and the official SDKs' types hold."""

import asyncio
import itertools
import json
import random

import pytest
from pydantic import TypeAdapter

import unspool
from tests.support.chat_model import WEATHER, WEATHER_CALL, encode
from tests.support.needs import need
from tests.support.vocabularies import SMOLLM, vocabulary_of
from unspool.anthropic import MessageStream
from unspool.formats.writing import write_turn
from unspool.openai import BackendOutput, Postprocessor, ResponseStream

SCHEMA = WEATHER["function"]["parameters"]
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
DEMO = {
    "type": "namespace",
    "name": "mcp__demo",
    "description": "A demo.",
    "tools": [{"type": "function", "name": "ping"}],
}
RESPONSES = {"model": "m", "input": "Hi", "tools": [FUNCTION, PATCH, DEMO, SEARCH, {"type": "web_search"}]}
MESSAGES = {"model": "m", "messages": [], "tools": [{"name": "weather", "input_schema": SCHEMA}]}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


PIECES = [
    *[
        'Snow "❄"\n',
        " and 🌊",
        "\n\n",
        "STOP",
        "</think>",
        "<tool_call>",
        WEATHER_CALL,
        call("weather", city="x " * 30),
    ],
    *[call("patch", input="a\n"), call("mcp__demo__ping"), call("tool_search", city="q"), call("unheard")],
    *['<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}} or so</tool_call>', WEATHER_CALL[:-20]],
]

# Calls that break off: with no arguments yet, in a function's, in a custom tool's and in a search's.
ENDINGS = ["", "", "", "", call("weather").partition("{}")[0] + " " * 40]
ENDINGS += [call(name, input="x " * 30)[:-20] for name in ("weather", "patch", "tool_search")]


@pytest.fixture(scope="module")
def model():
    return unspool.Model(vocabulary_of(SMOLLM), unspool.get_format("hermes", "think"))


def events_in(wire):
    frames = [frame.split("\n") for frame in wire.decode().split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def run(kind, model, request, text, reason="stop", chance=None, hold=512):
    stream, ids, wire = (
        kind(model, request, [1, 2, 3], hold=hold),
        list(encode(text) if isinstance(text, str) else text),
        b"",
    )
    while ids and not stream.done:
        count = chance.choice([1, 1, 2, 7, 500]) if chance else 1
        wire += stream.feed(ids[:count])
        del ids[:count]
    return events_in(wire + stream.finish(reason)), stream


def outputs(seed):
    chance = random.Random(seed)
    for _ in range(120):
        opening = chance.choice(["", "", "<think>Hm, é.</think>", "<think>Hm, é."])
        ids = encode(opening + "".join(chance.choices(PIECES, k=chance.randrange(5)) + chance.choices(ENDINGS)))
        is_cut = chance.random() < 0.3
        ids = ids[: chance.randint(len(ids) // 2, len(ids))] if is_cut else ids
        yield ids, "length" if is_cut else "stop", chance, chance.choice([0, 40, 512])


def without_ids(parts):
    return [{key: value for key, value in part.items() if key not in ("id", "call_id")} for part in parts]


def has_malformed_call(stream):
    """One that begins and breaks off in a single feed is never sent, so there the cut matters."""
    return any(problem.kind == "malformed" for problem in stream.message().problems)


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def test_a_responses_events_add_up_for_any_cut(model):
    types = TypeAdapter(need("openai.types.responses").ResponseStreamEvent)
    request, broken = {**RESPONSES, "stop": "STOP", "include": ["reasoning.encrypted_content"]}, 0
    for ids, reason, chance, hold in outputs(1):
        events, stream = run(ResponseStream, model, request, ids, reason, chance, hold)
        whole, added, texts, done = stream.response(), [], [], []
        for number, event in enumerate(events):
            assert types.validate_python(event).sequence_number == number
            if event["type"] == "response.output_item.added":
                added, texts = [*added, event["item"]["id"]], [*texts, ""]
            if "output_index" in event:
                assert event["output_index"] == len(done) == len(added) - 1
                assert event.get("item_id", added[-1]) == added[-1]
            texts[-1:] = [text + event.get("delta", "") for text in texts[-1:]]
            done += [event["item"]] if event["type"] == "response.output_item.done" else []
        assert (events[0]["type"], events[-1]["response"], done) == ("response.created", whole, whole["output"])
        for item, text in zip(done, texts, strict=True):
            filled = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
            assert text == filled or item["type"] == "tool_search_call"
            # Some clients go by the arguments, and not by the status.
            if "call_id" in item and item["status"] != "completed":
                assert item["type"] == "function_call" and text and not is_json(text)
            assert item["type"] != "function_call" or is_json(text) == (item["status"] == "completed")
        calls = [item["status"] for item in done if "call_id" in item]
        assert calls.count("completed") == len(stream.message().tool_calls)
        assert (
            "".join(text for item, text in zip(done, texts, strict=True) if "role" in item) == stream.message().content
        )
        uncut = run(ResponseStream, model, request, ids, reason, None, hold)[1].response()["output"]
        assert without_ids(done) == without_ids(uncut) or has_malformed_call(stream)
        assert ResponseStream.to_chat({"input": done})["messages"] or not done
        broken += "incomplete" in calls
    assert broken > 10


def test_a_messages_events_add_up_for_any_cut(model):
    types = TypeAdapter(need("anthropic.types").RawMessageStreamEvent)
    request, broken = {**MESSAGES, "stop_sequences": ["STOP"]}, 0
    for ids, reason, chance, hold in outputs(2):
        events, stream = run(MessageStream, model, request, ids, reason, chance, hold)
        whole, blocks, stopped = stream.response(), [], 0
        for event in [event for event in events if event["type"] != "ping"]:
            types.validate_python(event)
            assert event.get("index", stopped) == stopped
            blocks += [event["content_block"]] if event["type"] == "content_block_start" else []
            for key, text in event["delta"].items() if event["type"] == "content_block_delta" else ():
                blocks[-1][key] = blocks[-1].get(key, "") + text if key != "type" else blocks[-1][key]
            stopped += event["type"] == "content_block_stop"
        complete = [block for block in blocks if block["type"] != "tool_use" or is_json(block["partial_json"])]
        for block in complete:
            block.update({"input": json.loads(block.pop("partial_json"))} if "input" in block else {})
        *_, last, stop = events
        summed = {**events[0]["message"], "content": complete, **last["delta"], "usage": last["usage"], **stop}
        assert {**summed, "type": "message"} == whole and stopped == len(blocks)
        uncut = run(MessageStream, model, request, ids, reason, None, hold)[1].response()["content"]
        assert without_ids(complete) == without_ids(uncut) or has_malformed_call(stream)
        assert whole["stop_reason"] != "tool_use" or complete == blocks
        broken += complete != blocks
    assert broken > 10


@pytest.mark.parametrize(("kind", "request_"), [(ResponseStream, RESPONSES), (MessageStream, MESSAGES)])
def test_the_whole_reply_is_there_once_the_output_has_ended(model, kind, request_):
    stream = kind(model, request_)
    wire = stream.feed(encode("Hello<|im_end|>"))
    early = json.dumps(stream.response())
    events = events_in(wire + stream.finish())
    assert "Hello" in early and json.loads(early) == stream.response()
    assert [event.get("sequence_number", index) for index, event in enumerate(events)] == list(range(len(events)))


@pytest.mark.parametrize("formats", [("hermes", "think"), ("harmony",), ("qwen3_coder", "think"), ("pythonic",)])
def test_every_part_is_closed_wherever_the_output_ends(formats):
    model = unspool.Model(vocabulary_of(SMOLLM), unspool.get_format(*formats))
    text = write_turn(model.format, "Hm.", "See. STOP", [("weather", {"city": "Oslo"})])
    for end, reason, stop in itertools.product(range(len(text) + 1), ("stop", "length"), (None, ["STOP"])):
        stream = MessageStream(model, {**MESSAGES, "stop_sequences": stop}, hold=0)
        wire = b"".join(map(stream.feed_text, text[:end])) + stream.finish(reason)
        assert wire.count(b"event: content_block_start") == wire.count(b"event: content_block_stop")
        assert "".join(block.get("text", "") for block in stream.response()["content"]) == stream.message().content


def test_sequence_numbers_go_on_past_a_thousand(model):
    events, _ = run(ResponseStream, model, RESPONSES, encode(" a") * 2100)
    assert [event["sequence_number"] for event in events] == list(range(2108))


def test_each_kind_of_tool_comes_back_as_its_own(model):
    text = (
        "<think>Hm.</think>See." + call("mcp__demo__ping") + call("patch", text='"x"\n') + call("tool_search", city="q")
    )
    whole = run(ResponseStream, model, RESPONSES, text)[1].response()
    assert without_ids(whole["output"][2:]) == [
        {"type": "function_call", "name": "ping", "namespace": "mcp__demo", "arguments": "{}", "status": "completed"},
        {"type": "custom_tool_call", "name": "patch", "input": '"x"\n', "status": "completed"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"city": "q"}, "status": "completed"},
    ]
    (turn,) = ResponseStream.to_chat({"input": whole["output"]})["messages"]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", "See.")
    assert [each["function"]["name"] for each in turn["tool_calls"]] == ["mcp__demo__ping", "patch", "tool_search"]
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


def test_where_an_assistants_items_start_another_message():
    said, thought = {"role": "assistant", "content": "a"}, {"type": "reasoning", "summary": [{"text": "b"}]}
    called = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{"}
    for items, contents in (
        ([thought, said, thought, said], ["a", "a"]),
        ([said, said, called], ["a", "a"]),
        ([said, called, said, said, thought], ["aaa"]),
    ):
        assert [each["content"] for each in ResponseStream.to_chat({"input": items})["messages"]] == contents


def test_the_default_namespace_is_no_part_of_a_name(model):
    request = {"input": "Hi", "tools": [{**DEMO, "name": "functions"}]}
    (item,) = run(ResponseStream, model, request, call("ping"))[1].response()["output"]
    assert names(ResponseStream.to_chat(request)) == ["ping"] and item["namespace"] == "functions"


def test_system_text_and_messages():
    ask, effort = (
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": [], "output_config": {"effort": "low"}},
    )
    old, new = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("Old", "New"))
    request = {"system": "x-anthropic-billing-header: 1\nBe brief.", "output_config": {"effort": "high"}}
    chat = MessageStream.to_chat({**request, "messages": [ask, old, effort, ask, new]})
    assert [each["content"] for each in chat["messages"]] == ["Be brief.", "Hi", "Hi", "New"]
    assert chat["reasoning_effort"] == "low"


def names(chat):
    return [tool["function"]["name"] for tool in chat["tools"]]


def test_a_deferred_function_waits_until_it_is_found():
    deferred = {**FUNCTION, "defer_loading": True}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [deferred]}
    assert names(ResponseStream.to_chat({"input": "Hi", "tools": [deferred, SEARCH]})) == ["tool_search"]
    assert names(ResponseStream.to_chat({"input": [found], "tools": [SEARCH]})) == ["tool_search", "weather"]
    assert names(ResponseStream.to_chat({"input": "Hi", "tools": [deferred, {"type": "tool_search"}]})) == ["weather"]
    assert names(ResponseStream.to_chat({"input": [{"type": "additional_tools", "tools": [DEMO]}]})) == [
        "mcp__demo__ping"
    ]


def test_a_deferred_tool_waits_until_it_is_referred_to():
    tools = [{"name": name, "input_schema": SCHEMA, "defer_loading": name != "a"} for name in "abc"]
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "c"}]}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "user", "content": [found]},
        {"role": "system", "content": [removal]},
    ]
    shown = [names(MessageStream.to_chat({"messages": messages[:count], "tools": tools})) for count in (1, 2, 3)]
    assert shown == [["a"], ["a", "c"], ["c"]]


@pytest.mark.parametrize("fields", [{"include": ["reasoning.encrypted_content"]}, {"store": False}])
def test_reasoning_comes_back_from_its_encoded_form_alone(model, fields):
    request = {**RESPONSES, **fields}
    (item,) = run(ResponseStream, model, request, "<think>Hm, é.</think>")[1].response()["output"]
    assert (
        ResponseStream.to_chat({"input": [{**item, "content": None}]})["messages"][0]["reasoning_content"] == "Hm, é."
    )


@pytest.mark.parametrize(("value", "expected"), [("9" * 5000, "9" * 5000), ("1e999", "1e999"), ('"\\ud800"', "\ud800")])
def test_no_value_in_a_call_raises(model, value, expected):
    stream = run(MessageStream, model, MESSAGES, call("weather", city=7).replace("7", value))[1]
    assert stream.response()["content"][0]["input"] == {"city": expected}


@pytest.mark.parametrize("method", ["response", "message"])
def test_the_postprocessor_gives_no_broken_call_where_it_need_not(model, method):
    async def backend():
        yield BackendOutput(0, encode(call("weather", city="x " * 400))[:-9], finish_reason="length", cached_tokens=2)

    async def both(request):
        postprocessor = Postprocessor(model)
        wire = b"".join(
            [each async for each in getattr(postprocessor, f"stream_{method}")(backend(), request, [1, 2, 3])]
        )
        return wire, await getattr(postprocessor, method)(backend(), request, [1, 2, 3])

    wire, whole = asyncio.run(both(RESPONSES if method == "response" else MESSAGES))
    assert b'"weather"' in wire and whole.get("output", whole.get("content")) == []
    assert [problem["kind"] for problem in whole["problems"]] == ["truncated"]
    usage = whole["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == 2 if method == "response" else usage["input_tokens"] == 1


def damaged(value, chance):
    """The value with one part replaced by something of another type."""
    if not value or not isinstance(value, dict | list) or chance.random() < 0.1:
        return chance.choice([None, 1, True, "x", [], {}, [1], [{}], {"type": []}, [[]]])
    copy, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = damaged(value[key], chance)
    return copy


def test_a_wrong_request_is_a_request_error(model):
    items = run(ResponseStream, model, RESPONSES, "<think>a</think>b" + "".join(PIECES[8:11]))[1].response()["output"]
    items += [{"type": "tool_search_output", "tools": [DEMO]}, {"type": "function_call_output", "output": "x"}]
    blocks = run(MessageStream, model, MESSAGES, "<think>a</think>b" + WEATHER_CALL)[1].response()["content"]
    told = [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "c"}]}]
    told += [
        {"type": "tool_addition", "tool": {"definition": {"name": "d"}}},
        {"type": "document", "source": {"type": "text"}},
    ]
    format = {"format": {"type": "json_schema", "schema": SCHEMA}}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    requests = {
        ResponseStream: {**RESPONSES, "input": items, "text": format, "tool_choice": allowed, "include": ["a"]},
        MessageStream: {
            **MESSAGES,
            "messages": [{"role": "assistant", "content": blocks}, {"role": "user", "content": told}],
            "system": [{"type": "text", "text": "a"}],
            "output_config": format,
            "tool_choice": {"type": "tool", "name": "weather"},
        },
    }
    chance, refused = random.Random(3), 0
    for kind, request in list(requests.items()) * 1500:
        try:
            kind.to_chat(wrong := damaged(request, chance))
            kind(model, wrong).finish()
        except unspool.RequestError:
            refused += 1
    assert 1000 < refused < 3000
