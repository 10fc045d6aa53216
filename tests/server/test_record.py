"""From a reply that came out wrong to its tokens: `--record`, `unspool trace`, and the routes for tokens."""

import json
import stat

import pytest

from tests.support.chat_model import WEATHER, WEATHER_CALL, decode, encode, tokenizer
from tests.support.cli import HERMES, run
from tests.support.serving import exchange, fetch
from unspool import InputError

HI = {"messages": [{"role": "user", "content": "Hi"}]}
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def recording(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "generations.jsonl"
    with start(record=path, api_key="sesame") as server:
        server.record = path
        yield server


def generate(server, id, route="chat/completions", **fields):
    return exchange(f"{server.url}/v1/{route}", fields, {"X-Request-Id": id, **KEY})


def records(server, id):
    lines = map(json.loads, server.record.read_text("utf-8").splitlines())
    return [record for record in lines if record["request_id"] == id]


def test_parse_gives_from_the_record_what_the_client_got(recording, chat_folder):
    recording.say(f"<think>Ask.</think>One moment 🌞{WEATHER_CALL}")
    choices = json.loads(generate(recording, "two", **HI, tools=[WEATHER], n=2).text)["choices"]
    assert [record["prompt_token_ids"] for record in records(recording, "two")] == recording.engine.prompts[-2:]
    lines = map(json.loads, run("parse", chat_folder, recording.record, *HERMES).out.splitlines())
    parsed = sorted((line for line in lines if line["request_id"] == "two"), key=lambda line: line["index"])
    for line, choice in zip(parsed, choices, strict=True):
        assert line["finish_reason"] == choice["finish_reason"] == "tool_calls"
        assert line["message"]["content"] == choice["message"]["content"] == "One moment 🌞"
        assert line["message"]["tool_calls"][0]["function"] == choice["message"]["tool_calls"][0]["function"]


def test_trace_picks_a_request_and_shows_the_token_at_fault(recording, chat_folder):
    recording.say(WEATHER_CALL.replace("weather", "wether"))
    generate(recording, "a/1", **HI, tools=[WEATHER], stream=True)
    recording.say("Fine, a/1.")
    generate(recording, "a/12", **HI)
    shown = run("trace", chat_folder, recording.record, *HERMES, "--request-id", "a/1", "--show-prompt").out
    assert "request a/1:" in shown and "unknown_tool" in shown and "  <|im_start|>user\n  Hi<|im_end|>\n" in shown
    assert "Fine" not in shown
    missing = run("trace", chat_folder, recording.record, *HERMES, "--request-id", "a/")
    assert missing.status == 1 and "X-Request-Id" in missing.err


@pytest.mark.parametrize(
    ("route", "body"),
    [("responses", {"input": "Hi"}), ("messages", {**HI, "max_tokens": 9}), ("completions", {"prompt": "Hi"})],
)
def test_a_generation_that_broke_off_is_recorded_as_far_as_it_came(recording, route, body):
    recording.engine.script = [*encode("Hello there"), 0.02, "fail"]
    assert generate(recording, route, route, **body).status == 502
    [record] = records(recording, route)
    assert (record["version"], record["finish_reason"], decode(record["token_ids"])) == (1, "abort", "Hello there")


def test_only_the_owner_can_read_the_file_whoever_made_it(start, tmp_path):
    path = tmp_path / "old.jsonl"
    path.write_text('{"token_ids": [1, ')
    path.chmod(0o644)
    with start(record=path) as server:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        server.chat()
        assert json.loads(path.read_text().splitlines()[1])["endpoint"] == "chat"
        path.rename(tmp_path / "rotated.jsonl")
        server.chat()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.read_text().count("\n") == 1


def test_a_file_that_cannot_be_written_stops_the_start_but_never_a_reply(start, tmp_path, caplog):
    path = tmp_path / "folder" / "generations.jsonl"
    with pytest.raises(InputError, match="Cannot record to"), start(record=path):
        pass
    path.parent.mkdir()
    with start(record=path) as server:
        path.parent.rename(tmp_path / "moved")
        assert server.chat().choices and "was not recorded" in caplog.text


def tokens(server, route, **fields):
    status, text = fetch(f"{server.url}/{route}", fields, KEY)
    return status, json.loads(text)


@pytest.mark.parametrize("text", ["Hi 🌞<|im_end|> there", "", "word " * 9000], ids=["mixed", "empty", "long"])
def test_a_text_becomes_the_tokenizers_ids_and_comes_back(recording, text):
    expected = tokenizer().encode(text)
    assert tokens(recording, "tokenize", prompt=text, return_token_strs=True)[1] == {
        "count": len(expected.ids),
        "max_model_len": 8192,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert tokens(recording, "detokenize", model="tiny", tokens=expected.ids) == (200, {"prompt": text})


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_a_text_may_say_whether_it_wants_special_tokens(recording, add_special_tokens):
    status, reply = tokens(recording, "tokenize", prompt="Hi", add_special_tokens=add_special_tokens)
    assert (status, reply["tokens"]) == (200, tokenizer().encode("Hi", add_special_tokens=add_special_tokens).ids)


@pytest.mark.parametrize(
    "fields", [{"tools": [WEATHER]}, {"add_generation_prompt": False}, {"chat_template_kwargs": {"always_think": True}}]
)
def test_a_chat_becomes_the_prompt_that_the_engine_would_get(recording, fields):
    recording.say("Hello")
    reply = tokens(recording, "tokenize", **HI, **fields)[1]
    generate(recording, "same", **HI, **fields)
    assert reply["tokens"] in recording.engine.prompts[-2:] and reply["token_strs"] is None


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("tokenize", {}, "prompt"),
        ("tokenize", {"prompt": "Hi", **HI}, "prompt"),
        ("tokenize", {"prompt": [1]}, "prompt"),
        ("tokenize", {"messages": [{"role": 7}]}, "messages[0].role"),
        ("tokenize", {**HI, "add_special_tokens": True}, "add_special_tokens"),
        ("detokenize", {}, "tokens"),
        ("detokenize", {"tokens": [1, "a"]}, "tokens[1]"),
        ("detokenize", {"tokens": [-1]}, "tokens"),
        ("detokenize", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_the_routes_for_tokens_want_the_key_and_name_a_wrong_field(recording, route, fields, param):
    assert fetch(f"{recording.url}/{route}", fields)[0] == 401
    status, reply = tokens(recording, route, **fields)
    assert (status, reply["error"]["param"]) == (400, param)
