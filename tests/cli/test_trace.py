import json
import random
import re

import pytest

from tests.support.cli import CALL, HERMES, calls_in, ids_of, json_lines, parse_lines, run
from tests.support.vocabularies import SMOLLM


@pytest.fixture(autouse=True)
def plain_wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def trace(*records, flags=HERMES):
    return run("trace", SMOLLM, *flags, stdin=json_lines(*records)).out


def rows(record):
    return trace(record).splitlines()[3:]


def test_each_token_stands_beside_its_field():
    assert rows({"token_ids": ids_of("<think>So.</think>Hi 🌞<|im_end|>more")}) == [
        "     0 marker        <│think│>│",
        "     3 reasoning     So│.│",
        "     5 marker        </│think│>│",
        r"     8 content       Hi│ ‹\xf0\x9f›│‹\x8c›│‹\x9e›│",
        "                        ~~~~~~~~~~~ ~~~~~~",
        "    12 marker        <|im_end|>│",
        "    13 after end   ! more│",
        "                   ! stray: text follows the end of the turn",
        "",
        "     = reasoning     So.",
        "     = content       Hi 🌞",
        "     = finish_reason stop",
    ]


def test_what_could_have_been_a_marker_is_held():
    assert rows({"text": "a<tool!b"})[:2] == ["     0 content       a<tool!b", "                      ~~~~~"]


def test_a_short_call_is_held_until_its_last_token():
    text, marks = rows({"text": CALL})[:2]
    assert text == "     0 tool_call 0   " + CALL.replace("\n", "↵")
    assert marks.strip() == "~" * (len(CALL) - 1)


def test_a_long_call_is_held_only_until_it_streams():
    assert trace({"text": CALL.replace("Oslo", "x" * 2000)}).count("~") == 1 + 512  # one is in the legend


def test_a_rehearsed_call_is_held_until_the_reasoning_closes():
    text, marks = rows({"text": f"<think>a{CALL}b</think>"})[1:3]
    assert text.startswith("     7 reasoning     a<tool_call>")
    assert marks == " " * 22 + "~" * (len(CALL) + 1)


def test_a_problem_is_marked_at_its_tokens():
    assert rows({"token_ids": ids_of('Wait 🌞<tool_call>{"name'), "finish_reason": "length"})[2:4] == [
        '     4 problem     ! <│tool│_│call│>│{"│name│',
        "                   ! truncated: the length limit cut the call",
    ]


def test_a_problem_inside_content_gets_rows_of_its_own():
    shown = [row for row in rows({"text": "a <tool_call>oops</tool_call> b"}) if "~" not in row]
    assert shown[:2] == ["     0 content       a ", "     2 content     ! <tool_call>oops</tool_call>"]
    assert shown[2].startswith("                   ! malformed: ")
    assert shown[3] == "    29 content        b"


def test_a_call_that_breaks_off_in_mid_stream_is_named():
    record = {"text": CALL[:-18] + "x" * 600, "finish_reason": "length"}
    assert "! broke off: a streaming client has already been sent the start of the call to weather" in trace(record)


@pytest.mark.parametrize("key", ["text", "token_ids"])
def test_control_characters_are_shown_and_never_sent(key):
    text = "\x1b[2J\x07\r\x9b\u202e[red]:smile:\\n" + CALL.replace("Oslo", "\x9b").replace("weather", "a\x9b")
    output = trace({key: text if key == "text" else ids_of(text), "tools": [{"name": "b"}]}, {"text": "\ud83d"})
    assert output.replace("\n", "").isprintable()
    assert r"= content       ‹\x1b›[2J‹\x07\r\x9b\u202e›[red]:smile:\n" in output


def test_colour_adds_nothing_but_colour(monkeypatch):
    record = {"token_ids": ids_of("<think>So.</think>Hi" + CALL)}
    plain = trace(record)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = trace(record)
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == plain
    assert all(text in coloured for text in ("\x1b[35mSo", "\x1b[32mHi", "\x1b[36mweather"))


def test_rows_fit_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    token_rows = [row for row in rows({"token_ids": ids_of("word " * 100)}) if "│" in row]
    assert max(map(len, token_rows)) <= 50
    assert "".join(token_rows).count("word") == 100


def test_a_bad_line_is_reported_and_the_rest_still_runs():
    result = run("trace", SMOLLM, *HERMES, stdin=json_lines(b"{oops}", {"token_ids": []}, {"token_ids": [10**9]}))
    assert result.status == 1
    assert "line 1: error: not valid JSON" in result.out
    assert "line 2: 0 tokens" in result.out
    assert "‹id 1000000000›" in result.out


def test_any_output_is_shown_whole_and_adds_up_to_what_parse_gives():
    rng = random.Random(0)
    parts = ["<think>", "</think>", CALL, CALL[:20], CALL[11:], "</tool_call>", "```\n", " a", "\n", "🌞"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(7))) + rng.choice(["", "<|im_end|>"]) for _ in range(150)]
    records = [
        {**rng.choice([{"text": text}, {"token_ids": ids_of(text)}]), "finish_reason": rng.choice(["stop", "length"])}
        for text in texts
    ]
    blocks = trace(*records).split("\nline ")[1:]
    for record, parsed, block in zip(records, parse_lines(*records)[0], blocks, strict=True):
        shown = "".join(row[21:] for row in block.splitlines() if re.match(r" +\d+ ", row))
        if "text" in record:
            assert shown == record["text"].replace("\n", "↵")
        else:
            assert shown.count("│") == len(record["token_ids"])
        assert sorted(re.findall(r"^ +! (\w+):", block, re.M)) == sorted(each["kind"] for each in parsed["problems"])
        assert [
            (name, json.loads(text)) for name, text in re.findall(r"= tool_call \d+ +(\w+) (.*)", block)
        ] == calls_in(parsed)
        assert "".join(re.findall("= content {7}(.*)", block)) == (parsed["message"]["content"] or "").replace(
            "\n", "↵"
        )
