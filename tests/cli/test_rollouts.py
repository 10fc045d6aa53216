"""`unspool parse` on records shaped as engines and trainers write them, and in bulk."""

import datetime
import gzip
import json
import pickle
from pathlib import Path

import pytest

import unspool
from tests.support.chat_model import END_ID, TEMPLATE
from tests.support.cli import CALL, calls_in, ids_of, json_lines, parse_lines, run
from tests.support.needs import need
from tests.support.real_templates import model_of, package_templates
from tests.support.turns import tool
from tests.support.vocabularies import GRANITE, vocabulary_of

ROLLOUTS = Path(__file__).parents[2] / "examples" / "rollouts.jsonl"
END = "<|end_of_text|>"
OPENED = "<|start_of_role|>assistant<|end_of_role|><think>"
WHOLE, CUT = f"Hm.</think>{CALL}", f"Hm.</think>{CALL[:30]}"
OSLO = [("weather", {"city": "Oslo"})]
WEATHER = tool("weather", {"city": {"type": "integer"}})


def ids(text):
    return ids_of(text, GRANITE)


def parse(*records, flags=()):
    return parse_lines(*records, flags=flags, model=GRANITE)[0]


def shapes(text, cut):
    """The same output as each writer has it. Where there are ids, the text has lost its markers."""
    output, prompt, reason = ids(text if cut else text + END), ids(OPENED), "length" if cut else "stop"
    choice = {"index": 0, "text": "lossy", "token_ids": output, "finish_reason": reason}
    sglang = {"text": "lossy", "output_ids": output, "meta_info": {"finish_reason": {"type": reason}}}
    return {
        "vllm": {"prompt": None, "prompt_token_ids": prompt, "outputs": [choice]},
        "vllm aborted": {"prompt": OPENED, "outputs": [choice | {"finish_reason": "abort" if cut else "stop"}]},
        "vllm completions": {"choices": [choice | {"prompt_token_ids": prompt}]},
        "vllm chat": {"prompt_token_ids": prompt, "choices": [{**choice, "text": None, "message": {"content": ""}}]},
        "sglang": {**sglang, "prompt_token_ids": prompt},
        "llama.cpp": {"content": "lossy", "tokens": output, "prompt": OPENED, "stop_type": "limit" if cut else "eos"},
        "llama.cpp text": {"content": text, "tokens": [], "prompt": OPENED, "stop_type": "limit" if cut else "word"},
        "verl": {"prompt_ids": prompt, "response_ids": output, "response_mask": [1] * len(output)},
        "verl batch": {"prompts": ids("<|pad|>") * 3 + prompt, "responses": output + ids("<|pad|>") * 3},
        "verl dump": {"input": OPENED, "output": text, "score": 0.0, "finish_reason": reason},
        "trl": {"prompt": [{"role": "user", "content": "Hi"}], "prompt_ids": prompt, "completion_ids": output},
        "trl text": {"prompt": OPENED, "completion": [{"role": "assistant", "content": text}], "finish_reason": reason},
        "padded": {
            "prompt_ids": [-100, *prompt],
            "completion_ids": [*output, -100],
            "text": None,
            "tools": float("nan"),
        },
    }


@pytest.mark.parametrize("writer", shapes("", False))
def test_records_as_their_writers_save_them(writer):
    whole, cut = parse(shapes(WHOLE, False)[writer], shapes(CUT, True)[writer])
    assert (calls_in(whole), whole["finish_reason"], whole["problems"]) == (OSLO, "tool_calls", [])
    assert (cut["finish_reason"], [each["kind"] for each in cut["problems"]]) == ("length", ["truncated"])
    assert whole["message"]["reasoning_content"] == cut["message"]["reasoning_content"] == "Hm."


@pytest.mark.parametrize(
    "record",
    [
        {"outputs": [{"text": "a"}, {"token_ids": [65]}]},
        {"choices": [{"message": {"content": "a"}}, {"message": {"content": "b"}}]},
        {"prompt_ids": [[1], [2]], "completion_ids": [[64], [65]]},
        {"prompt": [{"role": "user", "content": "Hi"}], "responses": ["a", "b"]},
        [{"text": "a"}, {"text": "b"}],
    ],
)
def test_each_of_several_outputs_gets_a_line(record):
    parsed = parse({"text": "first"}, record)[1:]
    assert [(each["output_index"], each["message"]["content"]) for each in parsed] == [(0, "a"), (1, "b")]


def test_a_mask_cuts_a_rollout_into_turns_and_positions_count_in_the_record():
    parts = [ids(CALL + END), ids(f"<|start_of_role|>user<|end_of_role|>17{END}{OPENED}"), ids("Hm.</think>17.<think>")]
    record = {
        "response_ids": [token for part in parts for token in part],
        "response_mask": [bit for bit, part in zip((1, 0, 1), parts, strict=True) for _ in part],
    }
    first, second = parse(record, flags=["--spans"])
    assert (calls_in(first), first["problems"], second["message"]["reasoning_content"]) == (OSLO, [], "Hm.")
    assert record["response_ids"][slice(*second["problems"][0]["tokens"])] == ids("<think>")
    assert second["spans"][0] == {
        "field": "reasoning",
        "start": len(parts[0] + parts[1]),
        "end": len(parts[0] + parts[1] + ids("Hm.")),
        "index": None,
    }


def test_a_mask_that_is_longer_than_the_output_never_slips():
    prompt, parts = ids("Weather?"), [ids("One." + END), ids("LEDGER says"), ids("Two." + END)]
    output = [token for part in parts for token in part]
    mask = [bit for bit, part in zip((1, 0, 1), parts, strict=True) for _ in part]
    whole = [0] * len(prompt) + mask
    lines = parse(
        {"prompt_ids": prompt, "completion_ids": output, "loss_mask": whole},
        {"tokens": prompt + output, "response_length": len(output), "loss_mask": whole},
        {"prompt_ids": prompt, "completion_ids": output, "loss_mask": mask + [0] * len(prompt)},
    )
    assert [line["message"]["content"] for line in lines] == ["One.", "Two."] * 3
    (line,) = parse({"completion_ids": output, "loss_mask": whole})
    assert line["error"] == "loss_mask must have a 0 or a 1 for each of completion_ids"


def test_a_cut_row_stays_cut_where_the_pad_token_is_an_end_token():
    row = [100, 200, *[END_ID] * 3]  # SmolLM2 pads with its end token
    lines, _ = parse_lines(*({"completion_ids": row, "finish_reason": reason} for reason in ("length", None)))
    assert [line["finish_reason"] for line in lines] == ["length", "stop"]


def test_keys_that_only_look_like_a_writers_are_left_alone():
    (parsed,) = parse({"text": "a", "tokens": 57, "input": "<think>", "output": "gold", "choices": ["A", "B"]})
    assert parsed["message"] == {"role": "assistant", "content": "a"}


def tool_loop(model, result="LEDGER"):
    """A call, its result, an answer, a question and an answer: the prompt, the rest of the ids, and their mask."""
    call = {"id": "Oslo00000", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
        {"role": "assistant", "content": "Cold."},
        {"role": "user", "content": "LEDGER again"},
        {"role": "assistant", "content": "Colder."},
    ]
    talk = model.transcript(messages, [tool("weather", {"city": {"type": "string"}})])
    start = talk.turns[0].tokens.start
    return talk.ids[:start], talk.ids[start:], [int(bit) for bit in talk.mask()[start:]]


def turns_in(parsed):
    return [(each["message"]["content"], calls_in(each), each["problems"]) for each in parsed]


LOOP = [(None, OSLO, []), ("Cold.", [], []), ("Colder.", [], [])]


def test_each_trainers_tool_loop_gives_the_models_turns_alone():
    model = unspool.load(vocabulary_of(GRANITE))
    prompt, response, mask = tool_loop(model)
    bare, spelled = (model.vocabulary.decode(response, skip) for skip in (True, False))
    records = {
        "slime": {"tokens": prompt + response, "response_length": len(response), "loss_mask": mask, "response": "x"},
        "slime, no mask": {"tokens": prompt + response, "response_length": len(response), "loss_mask": None},
        "slime batch": {"tokens": [prompt + response], "response_lengths": [len(response)], "loss_masks": [mask]},
        "SkyRL": {"response_ids": [response], "loss_masks": [mask], "stop_reasons": ["max_turns"]},
        "SkyRL, filtered": {"response_ids": [response], "loss_masks": [[0] * len(mask)], "stop_reasons": ["stop"]},
        "SkyRL evaluation": {"input_prompt": "Hi", "output_response": spelled, "stop_reason": "stop"},
        "verl dump": {"input": "Hi", "output": bare},
        "TRL rollout_func": {"completion": [{"role": "assistant", "content": bare}]},
        "sequence": {"token_ids": prompt + response, "loss_mask": [0] * len(prompt) + mask},
    }
    parsed = parse(*({"writer": writer, **record} for writer, record in records.items()))
    for writer in records:
        assert turns_in(each for each in parsed if each["writer"] == writer) == LOOP, writer


def test_a_rollout_that_is_cut_in_a_result_has_only_the_call():
    assert turns_in(parse({"text": f"{CALL}\nuser\n<tool_response>\nLEDG"})) == LOOP[:1]


@pytest.mark.parametrize("key", ["text", "output"])
def test_words_that_only_resemble_another_turn_stay_the_models(key):
    text = "Roles:\nuser\nsystem\nA result is in <tool_response> tags."
    assert turns_in(parse({key: text})) == [(text, [], [])]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
def test_on_real_templates_no_result_is_taken_for_the_models_words(tmp_path):
    for source, name in package_templates("trl")[::4]:
        model, _ = model_of(source, tmp_path)
        if model.format.reads_calls:
            prompt, response, _ = tool_loop(model)
            records = [{"response_ids": response}, {"response": model.vocabulary.decode(response, False)}]
            parsed, _ = parse_lines(*(each | {"prompt_ids": prompt} for each in records), flags=(), model=tmp_path)
            assert "LEDGER" not in json.dumps([each["message"] for each in parsed]), name
            assert [calls_in(each) for each in parsed] == [OSLO, [], []] * 2, name


@pytest.mark.parametrize(
    ("record", "reasons"),
    [
        ({"tokens": [1, 64], "response_length": 1, "status": "truncated"}, ["length"]),
        ({"tokens": [1, 64], "response_length": 1, "status": "aborted"}, ["length"]),
        ({"tokens": [1, 64], "response_length": 1, "status": "completed"}, ["stop"]),
        ({"response_ids": [[64], [64]], "stop_reasons": ["stop", "length"]}, ["stop", "length"]),
        ({"output_response": "a", "stop_reason": "length"}, ["length"]),
        ({"text": "a", "status": 200, "stop_reason": 7}, ["stop"]),
    ],
)
def test_the_finish_reasons_of_slime_and_skyrl(record, reasons):
    assert [(each["message"]["content"], each["finish_reason"]) for each in parse(record)] == [
        ("a", reason) for reason in reasons
    ]


def test_trls_log_of_a_tool_loop(tmp_path):
    arrow, parquet = need("pyarrow"), need("pyarrow.parquet")
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    completion = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "weather", "content": "LEDGER"},
        {"role": "assistant", "content": "Cold."},
    ]
    texts = arrow.ListArray.from_arrays([0, 3], arrow.array(map(json.dumps, completion), arrow.string()))
    parquet.write_table(
        arrow.table({"prompt": [[{"role": "user", "content": "Hi"}]], "completion": texts}), tmp_path / "1"
    )
    (tmp_path / "2").write_bytes(json_lines({"completion": completion, "tools": [WEATHER]}))
    result = run("parse", GRANITE, tmp_path / "1", tmp_path / "2", "--validate")
    parsed = [json.loads(line) for line in result.out.splitlines()]
    assert turns_in(parsed[:2]) == LOOP[:2] and parsed[0]["message"]["reasoning_content"] == "Hm."
    assert (calls_in(parsed[2]), [each["kind"] for each in parsed[2]["problems"]]) == (OSLO, ["invalid"])


def test_messages_that_cannot_be_read_are_refused():
    broken, foreign = parse({"completion": [{"tool_calls": [{}]}]}, {"completion": [{"role": "tool", "content": "1"}]})
    assert "parsed already" in broken["error"] and "none is the assistant's" in foreign["error"]


def test_a_prompt_of_messages_is_rendered_as_the_model_would_have_it(tmp_path):
    refusal = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Only first.') }}{% endfor %}"
    (tmp_path / "template").write_text(refusal + "{% set always_think = true %}" + TEMPLATE)
    prompt = [{"role": role, "content": "Hi"} for role in ("system", "system", "user")]
    (parsed,) = parse({"prompt": prompt, "text": "Hm.</think>Yes."}, flags=["--chat-template", tmp_path / "template"])
    assert parsed["message"] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


def test_an_episodes_export_gives_a_line_for_each_turn():
    episode, ask = unspool.load(vocabulary_of(GRANITE)).episode(), {"role": "user", "content": "Hi"}
    reply = episode.add_output(episode.prompt([ask]), ids(CALL + END))
    episode.add_output(episode.prompt([ask, reply, {"role": "tool", "content": "LEDGER"}]), ids("Cold." + END))
    assert turns_in(parse(episode.export())) == LOOP[:2]


def test_of_several_files_one_that_cannot_be_read_stops_no_other(tmp_path):
    for name, data in {
        "a": json_lines({"text": CALL}, {}),
        "b": b"PK\x03\x04",
        "c": json_lines({"text": CALL}),
    }.items():
        (tmp_path / name).write_bytes(data)
    result = run("parse", GRANITE, *(tmp_path / name for name in "abc"))
    first, error, last = map(json.loads, result.out.splitlines())
    assert (error["file"], error["line"], result.status) == (str(tmp_path / "a"), 2, 1)
    assert first["message"]["tool_calls"][0]["id"] != last["message"]["tool_calls"][0]["id"]
    assert f"{tmp_path / 'b'}: it is a zip archive" in result.err
    missing = run("parse", GRANITE, tmp_path / "c", tmp_path / "d")
    assert (missing.out, missing.status, "No such file" in missing.err) == ("", 1, True)


@pytest.mark.parametrize(
    "tools",
    [
        json.dumps([WEATHER]),
        [{"name": "weather", "parameters": json.dumps(WEATHER["function"]["parameters"])}],
        [tool("weather", {"city": {"type": "integer", "enum": None}, "days": None}, required=None)],
    ],
)
def test_tools_as_tables_hold_them(tools):
    (parsed,) = parse({"text": CALL, "tools": tools}, flags=["--validate"])
    assert [each["detail"].partition(":")[0] for each in parsed["problems"]] == [
        "the arguments break the schema's 'type'"
    ]


@pytest.mark.parametrize("saved", [[WEATHER], WEATHER, {"model": "m", "tools": [WEATHER]}])
def test_a_tools_file_is_for_records_that_have_none(saved, tmp_path):
    (tmp_path / "tools").write_text(json.dumps(saved, indent=2), "utf-16")
    parsed = parse(
        {"text": CALL}, {"text": CALL, "tools": [tool("weather")]}, flags=["--validate", "--tools", tmp_path / "tools"]
    )
    assert [len(each["problems"]) for each in parsed] == [1, 0]


def test_any_other_column_can_be_named():
    flags = ["--column", "output=sample.said", "--column", "prompt=asked"]
    found, lacking = parse({"sample": {"said": WHOLE}, "asked": OPENED, "text": "other"}, {"text": "a"}, flags=flags)
    assert (found["message"]["reasoning_content"], calls_in(found)) == ("Hm.", OSLO)
    assert "no sample.said" in lacking["error"]
    assert "ROLE=NAME" in run("parse", GRANITE, "--column", "said").err


@pytest.mark.parametrize(("flag", "reasons"), [(None, "stop stop"), ("auto", "length stop"), ("length", "length stop")])
def test_the_finish_reason_of_records_that_state_none(flag, reasons):
    parsed = parse(
        {"token_ids": ids("a")}, {"token_ids": ids("a" + END)}, flags=["--finish-reason", flag] if flag else []
    )
    assert [each["finish_reason"] for each in parsed] == reasons.split()


@pytest.mark.parametrize(
    "line",
    [
        '{"finish_reason": "stop", "text": "a"}',
        '{"text": "a", "finish_reason" : null }',
        '{"m": {"finish_reason": "x"}, "finish_reason": "stop", "text": "a", "n": {"finish_reason": "y"}}',
        '{"text": "a", "finish_reason": {"type": "stop"}}',
        '{"text": "a", "problems": 1, "s": "\\"finish_reason\\": \\"stop\\","}',
    ],
)
def test_a_key_is_replaced_and_never_written_twice(line):
    pairs = json.loads(run("parse", GRANITE, stdin=line).out, object_pairs_hook=lambda pairs: (dict(pairs), len(pairs)))
    added = {"message": {"role": "assistant", "content": "a"}, "finish_reason": "stop", "problems": []}
    assert pairs[1] == len(pairs[0])
    assert json.loads(run("parse", GRANITE, stdin=line).out) == json.loads(line) | added


def results(output):
    return [
        [each[key] for key in ("id", "message", "finish_reason", "problems")]
        for each in map(json.loads, output.splitlines())
    ]


def test_gzip_parquet_and_workers_give_the_same(tmp_path):
    arrow, parquet = need("pyarrow"), need("pyarrow.parquet")
    data = ROLLOUTS.read_bytes() * 4
    expected = run("parse", GRANITE, "--validate", stdin=data)
    assert run("parse", GRANITE, "--validate", "--workers", 2, stdin=gzip.compress(data)) == expected
    rows = [json.loads(line) | {"day": datetime.date(2026, 1, 2)} for line in data.splitlines()]
    for tool_ in (each["function"] for row in rows for each in row["tools"]):
        tool_["parameters"]["properties"] = tool_["parameters"].get("properties") or None  # Parquet has no empty struct
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "rows")
    from_rows = run("parse", GRANITE, tmp_path / "rows", "--validate")
    assert results(from_rows.out) == results(expected.out)
    assert '"day": "2026-01-02"' in from_rows.out
    calls = [call["id"] for _, message, _, _ in results(expected.out) for call in message.get("tool_calls", [])]
    assert len(set(calls)) == len(calls) > 200


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"id,text\n" + b"1,Hi\n" * 5000, "Line 1: not valid JSON"),
        (json_lines(*[{"generation": "Hi"}] * 50), "generation with --column"),
        (pickle.dumps([{"text": "a\nb"}] * 9), "a pickle"),
        (b"PAR1 and no more", "as Parquet"),
        (b"\x1f\x8b and no more", "gzip data is damaged"),
        (bytes(range(128, 256)).join([b"\n"] * 50), "UTF-8"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("command", ["parse", "trace"])
def test_a_file_that_cannot_be_read_gets_one_message(command, data, cause):
    result = run(command, GRANITE, stdin=data)
    assert (result.status, result.err.count("\n"), "error" in result.out) == (1, 1, False)
    assert cause in result.err


@pytest.mark.parametrize("workers", [1, 2])
def test_a_gzip_file_that_breaks_off_gives_what_it_held_and_says_so(workers):
    result = run("parse", GRANITE, "--workers", workers, stdin=gzip.compress(ROLLOUTS.read_bytes())[:-8])
    assert (result.status, "gzip data is damaged" in result.err) == (1, True)
    assert len(results(result.out)) == 100


def test_the_summary(tmp_path):
    records = [{"text": CALL}, {"outputs": [{"text": CALL[:30], "finish_reason": "length"}, {"text": CALL * 2}]}, {}]
    result = parse_lines(*records, flags=["--summary", "--summary-json", tmp_path / "s"], model=GRANITE)[1]
    assert json.loads((tmp_path / "s").read_text()) == {
        "records": 2,
        "unreadable": 1,
        "outputs": 3,
        "clean": 2,
        "clean_share": 2 / 3,
        "finish_reasons": {"tool_calls": 2, "length": 1},
        "problems": {"truncated": {"count": 1, "causes": {"the length limit cut the call": 1}}},
        "calls": {"weather": 3},
    }
    assert "Clean: 2 of 3 outputs (66.7%)\n" in result.err
    assert "Calls\n        3  weather\n" in result.err


def test_made_up_names_do_not_fill_the_summary(tmp_path):
    parse(*({"text": CALL.replace("weather", f"f{n}")} for n in range(1100)), flags=["--summary-json", tmp_path / "s"])
    calls = json.loads((tmp_path / "s").read_text())["calls"]
    assert (len(calls), calls["(others)"]) == (1001, 100)
