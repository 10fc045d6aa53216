"""Built-in tools and other servers' items: what the model is shown, and what the official SDKs' types say of a call."""

import json

import pytest
from jsonschema import validate
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import unspool
from tests.protocols.test_protocols import call, events_in
from tests.support.needs import need
from tests.support.vocabularies import SMOLLM, vocabulary_of
from unspool.anthropic import MessageStream
from unspool.openai import ResponseStream

ASK = {"role": "user", "content": "Hi"}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def model():
    return unspool.Model(vocabulary_of(SMOLLM), unspool.get_format("hermes", "think"))


def reply(kind, model, request, text):
    stream = kind(model, request)
    return events_in(stream.feed_text(text) + stream.finish()), stream.response()


@pytest.mark.parametrize(
    ("name", "arguments", "result", "told"),
    [
        (
            "shell",
            {"commands": ["ls", "sleep 9"], "timeout_ms": 50},
            {
                "output": [
                    {"stdout": "a.txt", "stderr": "slow", "outcome": {"type": "exit", "exit_code": 2}},
                    {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
                ]
            },
            "a.txt\nstderr: slow\n[Exit code 2.]\n[Timed out.]",
        ),
        ("local_shell", {"command": ["ls", "-l"]}, {"output": "a.txt"}, "a.txt"),
        (
            "apply_patch",
            {"type": "create_file", "path": "a", "diff": "+b"},
            {"status": "completed"},
            "The patch was applied.",
        ),
        (
            "apply_patch",
            {"type": "delete_file", "path": "a"},
            {"status": "failed", "output": "No such file."},
            "Error: the patch was not applied.\nNo such file.",
        ),
    ],
)
def test_openais_client_tools_go_round(model, name, arguments, result, told):
    request = {"input": [ASK], "tools": [{"type": name}]}
    (tool,) = ResponseStream.to_chat(request)["tools"]
    validate(arguments, tool["function"]["parameters"])
    events, response = reply(ResponseStream, model, request, call(name, **arguments))
    for event in events:
        EVENT.validate_python(event)
    (item,) = Response.model_validate(response).output
    assert item.type == f"{name}_call" and "problems" not in response

    answer = {"type": f"{name}_call_output", "id" if name == "local_shell" else "call_id": item.call_id, **result}
    _, turn, message = ResponseStream.to_chat({"input": [ASK, item.model_dump(), answer]})["messages"]
    function = turn["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == (name, arguments)
    assert (message["tool_call_id"], message["content"]) == (item.call_id, told)


@pytest.mark.parametrize(
    ("name", "arguments"), [("shell", {"commands": "ls"}), ("apply_patch", {"type": "create_file", "path": "a"})]
)
def test_arguments_that_are_no_action_cannot_be_run(model, name, arguments):
    response = reply(ResponseStream, model, {"tools": [{"type": name}]}, call(name, **arguments))[1]
    (item,) = Response.model_validate(response).output
    assert (item.type, item.status) == ("function_call", "incomplete")
    assert [problem["kind"] for problem in response["problems"]] == ["invalid"]


def test_a_whole_number_may_have_a_point(model):
    text = call("shell", commands=["ls"], timeout_ms=1000.0)
    (item,) = reply(ResponseStream, model, {"tools": [{"type": "shell"}]}, text)[1]["output"]
    assert json.dumps(item["action"]["timeout_ms"]) == "1000"


def test_the_memory_tools_schema_has_every_command_of_the_sdk():
    commands = TypeAdapter(need("anthropic.types.beta").BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    request = {"messages": [ASK], "tools": [{"type": "memory_20250818", "name": "memory"}]}
    ours = MessageStream.to_chat(request)["tools"][0]["function"]["parameters"]["properties"]
    assert {each["properties"]["command"]["const"] for each in commands} == set(ours["command"]["enum"])
    assert {key for each in commands for key in each["properties"]} == set(ours)


def test_anthropics_client_tools_are_functions_under_the_clients_names(model):
    tools = [
        {"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "ls é"}]},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "text_editor_20250124", "name": "str_replace_editor"},
    ]
    bash, editor, older = (
        each["function"] for each in MessageStream.to_chat({"messages": [ASK], "tools": tools})["tools"]
    )
    assert '{"command": "ls é"}' in bash["description"]
    assert "undo_edit" in str(older) and "undo_edit" not in str(editor)
    (block,) = reply(MessageStream, model, {"tools": tools}, call("bash", command="ls"))[1]["content"]
    assert (block["type"], block["name"], block["input"]) == ("tool_use", "bash", {"command": "ls"})


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
def test_a_stored_item_with_a_tool_of_an_unknown_type_does_not_end_the_conversation(model, kind):
    request = {"input": [ASK, {"type": kind, "tools": [{"type": "computer"}, {"type": "function", "name": "f"}]}]}
    assert [tool["function"]["name"] for tool in ResponseStream.to_chat(request)["tools"]] == ["f"]
    assert reply(ResponseStream, model, request, "Hi")[1]["omitted_tools"] == ["computer"]


def test_a_reply_names_the_hosted_tools_that_were_left_out(model):
    hosted = [{"type": "web_search"}, {"type": "shell", "environment": {"type": "container_auto"}}]
    events, response = reply(ResponseStream, model, {"tools": [*hosted, {"type": "function", "name": "f"}]}, "Hi")
    assert response["omitted_tools"] == events[-1]["response"]["omitted_tools"] == ["web_search", "shell"]
    assert [(tool["name"], tool["strict"]) for tool in response["tools"]] == [("f", False)]
    events, message = reply(MessageStream, model, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "Hi")
    assert message["omitted_tools"] == events[-1]["omitted_tools"] == ["web_search_20250305"]


@pytest.mark.parametrize(
    ("item", "text"),
    [
        ({"type": "agent_message", "author": "/a", "content": [{"type": "input_text", "text": "Count."}]}, "Count."),
        ({"type": "compaction", "encrypted_content": "opaque"}, "compaction is left out"),
        ({"type": "web_search_call", "id": "ws_1"}, "web_search_call is left out"),
        ({"type": "mcp_call", "id": "m", "name": "f", "server_label": "s", "output": "Found it."}, "Found it."),
        ({"type": "of_tomorrow", "content": "Read me."}, "Read me."),
        ({"type": "of_tomorrow", "content": {"odd": 1}}, "of_tomorrow is left out"),
    ],
)
def test_no_item_ends_a_conversation(item, text):
    assert text in str(ResponseStream.to_chat({"input": [ASK, item]})["messages"][1:])


def test_a_configuration_update_holds_from_then_on():
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}}
    update["tools"] = {"add": [{"type": "function", "name": "b"}], "remove": [{"type": "function", "name": "a"}]}
    request = {"input": [ASK, update], "tools": [{"type": "function", "name": "a"}], "reasoning": {"effort": "high"}}
    chat = ResponseStream.to_chat({**request, "text": {"format": {"type": "json_object"}}})
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["b"]
    assert chat["reasoning_effort"] == "low" and "response_format" not in chat


def test_thinking_that_is_not_displayed_still_comes_back(model):
    request = {"thinking": {"type": "adaptive", "display": "omitted"}}
    events, message = reply(MessageStream, model, request, "<think>A secret.</think>Hi")
    assert "A secret." not in str([events, message])
    history = [ASK, {"role": "assistant", "content": message["content"]}, ASK]
    assert MessageStream.to_chat({"messages": history})["messages"][1]["reasoning_content"] == "A secret."
