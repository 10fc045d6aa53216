"""What holds for every built-in format, on seeded random turns."""

import json
import random

import pytest

import unspool
from tests.support.turns import CANARY, FORMATS, check_rules, mutate, random_turn, reply, run, tool
from unspool.formats.writing import call_opener, write_turn

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@every_format
def test_random_messages_come_back_under_any_cut(format):
    rng = random.Random(1)
    for _ in range(25):
        text, tools, meant = random_turn(rng, format)
        message = check_rules(rng, text, format, tools)
        assert json.dumps(reply(message)) == json.dumps(meant), text
        assert message.problems == []
        assert message.finish_reason == ("tool_calls" if meant[2] else "stop")


@every_format
def test_a_cut_call_is_never_in_the_message(format):
    rng = random.Random(2)
    for _ in range(25):
        text, tools, (_, _, calls) = random_turn(rng, format)
        cut = text[: rng.randint(0, len(text))]
        message = check_rules(rng, cut, format, tools, finish_reason="length")
        assert reply(message)[2] == calls[: len(message.tool_calls)], cut
        assert message.finish_reason == "length"


@every_format
def test_mutated_outputs_lose_nothing_and_every_cut_agrees(format):
    rng = random.Random(3)
    for _ in range(40):
        text, tools, _ = random_turn(rng, format)
        text = mutate(rng, text, format)
        at = rng.randint(0, len(text))
        offered = rng.choice([tools, tools, None, []])
        check_rules(rng, text[:at] + CANARY + text[at:], format, offered, finish_reason=rng.choice(["stop", "length"]))


@every_format
def test_a_long_string_streams(format):
    body = 'line of "code" < 3\n' * 200
    text = write_turn(format, "Write it.", "", [("save", {"body": body})])
    parser = unspool.MessageParser(format, [tool("save", {"body": {"type": "string"}})])
    early = [event for start in range(0, len(text) // 2, 50) for event in parser.feed(text[start : start + 50])]
    assert len("".join(event.text for event in early if isinstance(event, unspool.CallArguments))) > len(body) // 3


@every_format
@pytest.mark.parametrize("name", [None, "tide"])
def test_a_prompt_can_start_the_call(format, name):
    opener = call_opener(format, name)
    whole = write_turn(format, calls=[("tide", {"port": "Oban"})])
    assert whole.startswith(opener)
    prompt = "<|im_start|>user\nWhen?<|im_end|>\n" + (format.channels.start if format.channels else "") + opener
    parser = unspool.MessageParser(format, [tool("tide")], prompt)
    run(parser, whole[len(opener) :])
    assert reply(parser.message) == ("", "", [("tide", {"port": "Oban"})])
    assert parser.message.problems == []


@every_format
def test_with_no_tools_offered_call_syntax_is_text(format):
    text = write_turn(format, "Hm.", calls=[("tide", {"port": "Oban"})])
    message = unspool.parse(text, format, tools=[])
    assert (message.reasoning, message.tool_calls, message.problems) == ("Hm.", [], [])
    assert "Oban" in message.content
