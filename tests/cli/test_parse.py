import json
import random
import sys
import tracemalloc

import pytest

from tests.support.cli import CALL, HERMES, calls_in, ids_of, json_lines, parse_lines, run
from tests.support.vocabularies import SMOLLM
from unspool.cli.records import Record, RecordFile

GOOD = {"text": "fine"}


def test_a_record_comes_back_with_its_message_and_its_other_keys():
    record = {"id": 7, "token_ids": ids_of("<think>Hm.</think>Yes 🎿<|im_end|>"), "meta": {"seed": [1, None]}}
    (parsed,), result = parse_lines(record)
    message = {"role": "assistant", "content": "Yes 🎿", "reasoning_content": "Hm."}
    assert parsed == {**record, "message": message, "finish_reason": "stop", "problems": []}
    assert (result.status, result.err) == (0, "Parsed 1 record. No problems.\n")


def test_problems_are_written_and_counted_by_kind():
    cut = {"text": CALL[:30], "finish_reason": "length"}
    unknown = {"text": CALL, "tools": [{"type": "function", "function": {"name": "other"}}]}
    parsed, result = parse_lines(cut, unknown, cut)
    assert parsed[0]["problems"] == [{"kind": "truncated", "raw": CALL[:30], "detail": "the length limit cut the call"}]
    assert [record["finish_reason"] for record in parsed] == ["length", "tool_calls", "length"]
    assert (result.status, result.err) == (0, "Parsed 3 records. Problems: 2 truncated, 1 unknown_tool.\n")


def test_absent_tools_are_unknown_and_an_empty_list_offers_none():
    (absent, null, empty), _ = parse_lines({"text": CALL}, {"text": CALL, "tools": None}, {"text": CALL, "tools": []})
    assert calls_in(absent) == calls_in(null) == [("weather", {"city": "Oslo"})]
    assert empty["message"] == {"role": "assistant", "content": CALL}


def test_a_schema_types_arguments_however_its_numbers_are_spelled():
    tools = '[{"function": {"name": "f", "parameters": {"properties": {"x": {"enum": [1.50]}, "y": {"enum": ["2"]}}}}}]'
    text = "<tool_call><function=f><parameter=x>1.5</parameter><parameter=y>2</parameter></function></tool_call>"
    line = f'{{"text": "{text}", "tools": {tools}}}'.encode()
    (parsed,), _ = parse_lines(line, flags=("--tool-call-parser", "qwen3_coder"))
    assert calls_in(parsed) == [("f", {"x": 1.5, "y": "2"})]


@pytest.mark.parametrize("output", ["text", "token_ids"])
@pytest.mark.parametrize("prompt", ["prompt", "prompt_token_ids"])
def test_the_prompt_says_where_the_output_starts(prompt, output):
    def spelled(key, text):
        return {key: ids_of(text) if key.endswith("ids") else text}

    (parsed,), _ = parse_lines(spelled(prompt, "<|im_start|>assistant\n<think>\n") | spelled(output, "Hm.</think>Yes."))
    assert parsed["message"] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


@pytest.mark.parametrize(
    ("record", "content"),
    [
        ({"token_ids": None, "text": "text", "prompt": None, "finish_reason": None}, "text"),
        ({"token_ids": [], "text": "text"}, "text"),
        ({"token_ids": [49], "text": "text"}, "A"),
        ({"token_ids": []}, ""),
        ({"text": ""}, ""),
        ({"token_ids": [10**30]}, ""),
        ({"text": "half \ud83d of one"}, "half \ud83d of one"),
        ({"text": "a\u2028b\x85c\x9bd\x1b"}, "a\u2028b\x85c\x9bd\x1b"),
    ],
)
def test_unusual_records_that_have_a_meaning(record, content):
    (parsed,), result = parse_lines(record)
    assert parsed["message"]["content"] == content
    assert result.out.rstrip("\n").isprintable()


def test_kept_numbers_keep_their_digits():
    kept = '"n": [1e999, 0.10000000000000000000001, 1.50, -0.0, 123456789012345678901234567890, {"p": -Infinity}]'
    _, result = parse_lines(f'{{"text": "", {kept}}}'.encode())
    assert kept in result.out


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"token_ids": [1, 2,', "not valid JSON"),
        (b"Traceback (most recent call last):", "not valid JSON"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b"[1, 2]", "must be an object"),
        (b'"text"', "must be an object"),
        (b"null", "must be an object"),
        (b"{}", "neither token_ids nor text"),
        (b'{"token_ids": null, "text": null}', "neither token_ids nor text"),
        (b'{"token_ids": "1 2"}', "token_ids must be a list"),
        (b'{"token_ids": 1}', "token_ids must be a list"),
        (b'{"token_ids": [1, -100, 1]}', "token_ids[1] must be an integer, 0 or more, not -100"),
        (b'{"token_ids": [1.5]}', "token_ids[0]"),
        (b'{"token_ids": [true]}', "token_ids[0]"),
        (b'{"token_ids": [[[1]]]}', "token_ids[0]"),
        (b'{"text": [1]}', "text must be a string"),
        (b'{"text": "", "prompt": 7}', "prompt must be a list of token ids or a string"),
        (b'{"text": "", "prompt_token_ids": [null]}', "prompt_token_ids[0]"),
        (b'{"text": "", "tools": {}}', "tools must be a list"),
        (b'{"text": "", "tools": [1]}', "tools[0]"),
        (b'{"text": "", "finish_reason": "bored"}', "finish_reason"),
        (b'{"text": "", "finish_reason": []}', "finish_reason"),
        pytest.param(b'{"token_ids": [' + b"9" * 5000 + b"]}", "digits", id="long number"),
        pytest.param(b'{"text": "", "n": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested", id="deep"),
    ],
)
def test_a_bad_line_gets_an_error_and_the_rest_still_runs(line, cause, first):
    parsed, result = parse_lines(*([b"", line, GOOD] if first else [GOOD, line, GOOD]))
    error = parsed.pop(0 if first else 1)
    assert error["line"] == 2
    assert cause in error["error"]
    assert [record["message"]["content"] for record in parsed] == ["fine"] * (1 if first else 2)
    assert result.status == 1
    assert "Could not read 1 record" in result.err


def test_no_depth_of_nesting_stops_the_rest():
    limit = sys.getrecursionlimit()
    depths = [*range(100, limit, 97), *range(limit - 150, limit + 5, 3)]
    lines = [b'{"text": "", "n": ' + b"[" * depth + b"1.50" + b"]" * depth + b"}" for depth in depths]
    assert run("parse", SMOLLM, *HERMES, stdin=json_lines(*lines)).out.count("\n") == len(lines)


def test_an_error_keeps_the_keys_that_could_be_read():
    (error,), _ = parse_lines({"id": "a"})
    assert error == {"id": "a", "error": "the record has neither token_ids nor text", "line": 1}


def test_the_output_can_be_fed_back():
    first, _ = parse_lines({"text": CALL}, {"text": CALL[:30], "finish_reason": "length"})
    second, result = parse_lines(*first)
    assert result.status == 0
    assert [record["finish_reason"] for record in second] == ["tool_calls", "length"]
    assert (calls_in(second[0]), second[1]) == (calls_in(first[0]), first[1])


RECORDS = [{"text": 'é🎿 "}], {\\', "n": [[], {"a": [{}]}]}, {"token_ids": [49, 50]}, {"text": "\\" * 70_000}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SPELLINGS = {
    "bom": LINES.encode("utf-8-sig"),
    "joined files with boms": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "blank lines": ("\n \n" + LINES.replace("\n", "\n\t\n\n")).encode(),
    "no last newline": LINES.rstrip().encode(),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + LINES).encode("utf-16-be"),
    "utf-16 without bom": LINES.encode("utf-16-le"),
    "array": json.dumps(RECORDS).encode(),
    "array one character on": b" " + json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2).encode(),
    "array in utf-16": json.dumps(RECORDS, indent=0, ensure_ascii=False).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_file_gives_the_same_result(spelling, tmp_path):
    (tmp_path / "input").write_bytes(SPELLINGS[spelling])
    clean = run("parse", SMOLLM, *HERMES, stdin=LINES)
    assert clean.out.count('"message"') == 3
    assert run("parse", SMOLLM, tmp_path / "input", *HERMES) == clean


def test_escapes_change_nothing_in_a_record_that_has_an_earlier_result():
    record = {"finish_reason": "stop", "text": "é \\u00e9 🎿", "extra": {"é": [1.50]}}
    lines = [json.dumps(record, ensure_ascii=escapes).replace("1.5", "1.50") for escapes in (False, True)]
    clean, escaped = (run("parse", SMOLLM, *HERMES, stdin=line) for line in lines)
    assert escaped == clean and '{"é": [1.50]}' in clean.out


def test_a_model_may_write_half_of_a_surrogate_pair_as_an_escape():
    output = '<tool_call>\n{"name": "\\ud800", "arguments": {}}\n</tool_call>'
    records, result = parse_lines({"text": output}, {"token_ids": ids_of(output)})
    assert result.status == 0 and [calls_in(record) for record in records] == [[("\ud800", {})]] * 2


@pytest.mark.parametrize("nothing", [b"", b"\n", b"[]", b"[\n]\n", b"\xef\xbb\xbf"])
def test_an_empty_input(nothing):
    result = run("parse", SMOLLM, *HERMES, stdin=nothing)
    assert (result.status, result.out, result.err) == (0, "", "Parsed 0 records. No problems.\n")


@pytest.mark.parametrize("item", ['{"text": oops},', '{"text": "a",', '{"a": [1},', '{"text": "a'])
def test_an_array_ends_at_broken_json_and_says_so(item):
    (good, error), result = parse_lines(b"[", b'{"text": "fine"},', item.encode(), b'{"text": "fine"}', b"]")
    assert (good["text"], error["line"], error["item"], result.status) == ("fine", 3, 2, 1)
    assert "nothing after it was read" in error["error"]


@pytest.mark.parametrize("layout", [("", "\n", ""), ("[", ",", "]")], ids=["lines", "array on one line"])
def test_memory_does_not_grow_with_the_file(layout, tmp_path):
    start, between, end = layout
    record = json.dumps({"text": "word " * 400})
    (tmp_path / "input").write_text(start + between.join([record] * 5000) + end)
    tracemalloc.start()
    with RecordFile(str(tmp_path / "input")) as file:
        count = sum(each.source == record for each in file.records(Record.read))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < 1_000_000) == (5000, True)  # of 10 MB


@pytest.mark.parametrize("item", ["7,", '"a, b",', "[1, 2],"])
def test_a_bad_item_of_an_array_spoils_no_other(item):
    parsed, _ = parse_lines(b"[", b'{"text": "fine"},', item.encode(), b'{"text": "fine"}', b"]")
    assert [record.get("text") for record in parsed] == ["fine", None, "fine"]
    assert (parsed[1]["line"], parsed[1]["item"]) == (3, 2)


@pytest.mark.parametrize("array", ['[{"text": "fine"}', '[{"text": "fine"},\n', '[{"text": "fine"}, {"text": "fi'])
def test_an_array_that_is_cut_short_is_an_error(array):
    result = run("parse", SMOLLM, *HERMES, stdin=array)
    first, last = map(json.loads, result.out.splitlines())
    assert (first["message"]["content"], "error" in last, result.status) == ("fine", True, 1)


def test_lines_after_an_array_are_read():
    parsed, _ = parse_lines([GOOD, GOOD], GOOD)
    assert [record["message"]["content"] for record in parsed] == ["fine"] * 3


def test_damaged_files_give_only_json_lines():
    rng = random.Random(0)
    for layout in (json_lines(*RECORDS[:2]), json.dumps(RECORDS[:2], indent=1).encode()):
        for _ in range(4):
            data = bytearray(layout * 50)
            for _ in range(100):
                data[rng.randrange(4, len(data))] = rng.choice(b'[]{}",:\\\n\xff\0')
            result = run("parse", SMOLLM, *HERMES, stdin=bytes(data))
            records = [json.loads(line) for line in result.out.splitlines()]
            assert records or result.err.startswith("error: Cannot read")
            assert all("error" in record or "message" in record for record in records)
