"""/v1/responses and /v1/messages through their official SDKs, and what all protocols share. The engine is scripted."""

import json
import logging

import pytest

from tests.support.chat_model import WEATHER, WEATHER_CALL, decode, encode
from tests.support.needs import need
from tests.support.serving import fetch

SCHEMA = WEATHER["function"]["parameters"]
FUNCTION, TOOL = (
    {"type": "function", "name": "weather", "parameters": SCHEMA},
    {"name": "weather", "input_schema": SCHEMA},
)
ASK = {"role": "user", "content": "Hi"}
BODIES = {
    "chat/completions": {"messages": [ASK], "tools": [WEATHER]},
    "responses": {"input": "Hi", "tools": [FUNCTION]},
    "messages": {"messages": [ASK], "tools": [TOOL], "max_tokens": 128000},
}
each_route = pytest.mark.parametrize("route", BODIES)


def anthropic_client(server, key="dummy"):
    return need("anthropic").Anthropic(base_url=server.url, api_key=key, max_retries=0)


def last_frames(text):
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: {")]
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_has_the_same_prompt_in_every_protocol(server, streams):
    def responses(**request):
        if not streams:
            return server.client.responses.create(model="tiny", **request)
        with server.client.responses.stream(model="tiny", **request) as stream:
            return stream.get_final_response()

    def messages(**request):
        if not streams:
            return anthropic_client(server).messages.create(model="tiny", max_tokens=99, **request)
        with anthropic_client(server).messages.stream(model="tiny", max_tokens=99, **request) as stream:
            return stream.get_final_message()

    server.say(f"<think>Ask.</think>One moment.{WEATHER_CALL}")
    system = {"role": "system", "content": "Be brief."}
    turn = server.chat(messages=[system, ASK], tools=[WEATHER]).choices[0].message
    server.chat(messages=[system, ASK, turn, {"role": "tool", "tool_call_id": "1", "content": "Snow"}], tools=[WEATHER])

    first = responses(instructions="Be brief.", input="Hi", tools=[FUNCTION])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    output = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Snow"}
    responses(instructions="Be brief.", input=[ASK, *first.output, output], tools=[FUNCTION], store=False)

    billing = {"type": "text", "text": "x-anthropic-billing-header: 1"}
    message = messages(system=[billing, {"type": "text", "text": "Be brief."}], messages=[ASK], tools=[TOOL])
    assert (message.stop_reason, message.content[2].input) == ("tool_use", {"city": "Oslo"})
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": message.content[2].id, "content": "Snow"}],
    }
    again = {"system": "Be brief.", "messages": [ASK, message.to_param(), result], "tools": [TOOL]}
    messages(**again)

    prompts = server.engine.prompts
    assert prompts == prompts[:2] * 3 and "Ask.\n</think>\n\nOne moment.<tool_call>" in decode(prompts[1])
    assert anthropic_client(server).messages.count_tokens(model="tiny", **again).input_tokens == len(prompts[1])


def test_a_last_assistant_message_is_continued(server):
    server.say(" snows.")
    reply = server.post("messages", messages=[ASK, {"role": "assistant", "content": "It"}])[1]
    assert decode(server.engine.prompts[0]).endswith("assistant\nIt") and reply["content"][0]["text"] == " snows."


@each_route
@pytest.mark.parametrize("streams", [False, True])
def test_a_reply_lists_its_problems_and_stop_string_and_the_log_has_no_text(server, route, streams, caplog):
    server.say('<tool_call>{"secret"}</tool_call> and STOP more')
    reply = server.post(route, **BODIES[route], stop=["STOP"], stream=streams)[1]
    last = last_frames(reply)[-1] if streams else reply
    last = last.get("response") or last.get("choices", [last])[0]
    assert [(each["kind"], "secret" in each["raw"]) for each in last["problems"]] == [("malformed", True)]
    assert last["stop_sequence" if route == "messages" else "stop_reason"] == "STOP"
    [line] = caplog.messages
    assert line.partition(" ")[2] == "The model wrote a broken call: malformed, at character 0 of choice 0."


@pytest.mark.parametrize("route", [*BODIES, "completions"])
@pytest.mark.parametrize("streams", [False, True])
def test_stop_token_ids_and_return_token_ids(server, route, streams):
    server.engine.script = ids = encode("One 🌊 two three")
    fields = {"stop_token_ids": ids[-2:-1], "return_token_ids": True, "stream": streams}
    reply = server.post(route, **BODIES.get(route, {"prompt": "Hi"}), **fields)[1]
    frames = [frame.get("response", frame) for frame in (last_frames(reply) if streams else [reply])]
    holders = [*frames, *(choice for frame in frames for choice in frame.get("choices", ()))]
    assert [token for each in holders for token in each.get("token_ids", ())] == ids[:-1]
    assert [each["prompt_token_ids"] for each in holders if "prompt_token_ids" in each] == server.engine.prompts
    assert "One" in json.dumps(frames) and "two" not in json.dumps(frames)


@each_route
def test_an_unknown_field_is_logged_once_and_only_so_many_are(start, route, caplog):
    with start() as server:
        for names in (["new\nfield"], ["new\nfield"], map("a{}".format, range(300)), map("b{}".format, range(300))):
            assert server.post(route, **BODIES[route], **dict.fromkeys(names, 1))[0] == 200
    assert caplog.text.count("'new\\nfield'") == 1 and len(caplog.messages) == 256


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("responses", {"input": None}, "input"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ("responses", {"input": [{"type": "compaction_trigger"}]}, "input[0]"),
        (
            "responses",
            {"instructions": "a", "input": [ASK, {"type": "function_call", "name": "x" * 300}]},
            "input[1].name",
        ),
        ("responses", {"tools": [{"type": "web_search"}, {"type": "fuction", "name": "f"}]}, "tools[1].type"),
        ("responses", {"tools": [{"type": "computer"}]}, "tools[0].type"),
        ("messages", {"tools": [{"type": "computer_20250124", "name": "computer"}]}, "tools[0].type"),
        ("messages", {"stop_sequences": [1]}, "stop_sequences[0]"),
        ("responses", {"input": "word " * 9000}, "input"),
        ("responses", {"tools": [{"type": "web_search"}, {**FUNCTION, "parameters": 1}]}, "tools[1].parameters"),
        ("responses", {"text": {"format": {"type": "yaml"}}}, "text.format.type"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"top_logprobs": 2}, "top_logprobs"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content"),
        ("messages", {"tools": [{**TOOL, "input_schema": 1}]}, "tools[0].input_schema"),
        ("messages", {"stop_sequences": ["a"] * 17}, "stop_sequences"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("messages", {"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ("messages/count_tokens", {"messages": []}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, route, fields, param):
    status, body = server.post(route, **{**BODIES[route.partition("/")[0]], **fields})
    assert (status, body["error"]["type"], server.engine.bodies) == (400, "invalid_request_error", [])
    assert param in body["error"]["message"]
    assert body["error"]["param"] == param if route == "responses" else body["type"] == "error"


def test_anthropics_key_limits_and_errors(start):
    from unspool.server import Limits

    anthropic = need("anthropic")
    with start(api_key="secret", limits=Limits(body_bytes=500)) as server:

        def error_type(key="secret", content="Hi", model="tiny"):
            with anthropic_client(server, key) as client, pytest.raises(anthropic.APIStatusError) as caught:
                client.messages.create(model=model, max_tokens=9, messages=[{**ASK, "content": content}])
            return caught.value.status_code, caught.value.body["error"]["type"]

        assert error_type(key="wrong") == (401, "authentication_error")
        assert error_type(content="a" * 500) == (413, "request_too_large")
        assert error_type(model="other") == (404, "not_found_error")
        server.engine.status = 503
        assert error_type() == (503, "overloaded_error")
        for route in ("responses", "messages/count_tokens"):
            assert fetch(f"{server.url}/v1/{route}", b" " * 501, {"x-api-key": "secret"})[0] == 413
        assert fetch(f"{server.url}/v1/responses/resp_1")[0] == 401


@pytest.mark.parametrize(
    ("route", "kinds"),
    [
        ("responses", ["response.created", "response.in_progress", "response.in_progress", "response.failed"]),
        ("messages", ["message_start", "ping", "ping", "error"]),
    ],
)
def test_keep_alives_and_a_failure_in_the_protocols_own_events(start, route, kinds):
    with start(keep_alive=0.02) as server:
        server.engine.script = [0.5, *encode("Hi"), "fail"]
        frames = last_frames(server.post(route, **BODIES[route], stream=True)[1])
    assert [frame["type"] for frame in (*frames[:3], frames[-1])] == kinds and "scripted failure" in str(frames[-1])
    assert [frame.get("sequence_number", index) for index, frame in enumerate(frames)] == list(range(len(frames)))


def test_several_names_or_any_and_the_context_length(scripted, chat_model, caplog):
    from tests.support.serving import serving
    from unspool.server import create_app, open_engine

    caplog.set_level(logging.INFO, "unspool")
    for names, unlisted in ((["a", "b"], 404), (["a", "b", "*"], 200)):
        with serving(create_app(chat_model, open_engine("vllm", scripted()[1]), name=names)) as url:
            cards = json.loads(fetch(f"{url}/v1/models")[1])["data"]
            assert [(card["id"], card["max_model_len"]) for card in cards] == [("a", 8192), ("b", 8192)]
            assert json.loads(fetch(f"{url}/v1/responses", {"model": "b", "input": "Hi"})[1])["model"] == "b"
            assert fetch(f"{url}/v1/messages", {"model": "claude", "messages": [ASK]})[0] == unlisted
    assert "<tool_call>" in caplog.messages[0]


@pytest.mark.parametrize("streams", [False, True])
def test_chats_older_functions_and_custom_tools(server, streams):
    def choice(messages, **fields):
        body = server.post(messages=messages, stream=streams, **fields)[1]
        choices = [frame["choices"][0] for frame in last_frames(body)] if streams else body["choices"]
        return choices[-2]["delta"] if streams else choices[0]["message"], choices[-1]["finish_reason"]

    server.say(WEATHER_CALL)
    said, reason = choice([ASK], functions=[WEATHER["function"]], function_call={"name": "weather"})
    assert (said["function_call"], reason) == ({"name": "weather", "arguments": '{"city": "Oslo"}'}, "function_call")
    assert "tool_calls" not in said and json.dumps(WEATHER["function"]) in decode(server.engine.prompts[0])

    custom = {"type": "custom", "custom": {"name": "weather"}}
    said, reason = choice([ASK], tools=[custom], tool_choice=custom)
    assert (said["tool_calls"][0]["custom"], reason) == ({"name": "weather", "input": "Oslo"}, "tool_calls")
    choice([ASK, {"role": "assistant", **said}, {"role": "tool", "content": "Snow"}], tools=[custom])
    assert '{"input": "Oslo"}' in decode(server.engine.prompts[-1])


def test_a_message_of_no_tokens_fills_the_cache(server):
    server.say("Hello there")
    status, reply = server.post("messages", messages=[ASK], max_tokens=0)
    assert (status, reply["content"], reply["stop_reason"]) == (200, [], "max_tokens")
    assert reply["usage"]["output_tokens"] == 0 and [body["max_tokens"] for body in server.engine.bodies] == [1]


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_can_leave_the_reasoning_out(server, fields, stream):
    server.say("<think>secret</think>Hello")
    reply = str(server.post(stream=stream, **fields)[1])
    assert "Hello" in reply and "secret" not in reply
