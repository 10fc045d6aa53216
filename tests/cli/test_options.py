import json

import pytest

from tests.support.chat_model import write_chat_model
from tests.support.cli import CALL, HERMES, calls_in, json_lines, parse_lines, run
from tests.support.vocabularies import SMOLLM
from unspool import get_format

THINK, MISTRAL_THINK = "<think>Hm.</think>", "[THINK]Hm.[/THINK]"
MISTRAL_CALL = '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'
WEATHER = [("weather", {"city": "Oslo"})]


@pytest.fixture
def folder(tmp_path):
    """A model whose own format is `hermes` with `think`."""
    return write_chat_model(tmp_path)


def read(model, text, *flags):
    (record,), result = parse_lines({"text": text}, flags=flags, model=model)
    assert "warning" not in result.err
    return record["message"].get("reasoning_content"), record["message"]["content"], calls_in(record)


def test_a_model_folder_needs_no_flag(folder):
    assert read(folder, THINK + CALL) == ("Hm.", None, WEATHER)
    traced = run("trace", folder, stdin=json_lines({"text": THINK + CALL})).out
    assert "= reasoning     Hm.\n" in traced
    assert '= tool_call 0   weather {"city": "Oslo"}\n' in traced


def test_one_flag_leaves_the_other_half_to_the_model(folder):
    assert read(folder, THINK + MISTRAL_CALL + CALL, "--tool-call-parser", "mistral") == ("Hm.", CALL, WEATHER)
    assert read(folder, MISTRAL_THINK + CALL, "--reasoning-parser", "mistral") == ("Hm.", None, WEATHER)
    assert read(folder, THINK + CALL, "--reasoning-parser", "mistral") == (None, THINK, WEATHER)


def test_none_turns_a_half_off(folder):
    assert read(folder, THINK + CALL, "--tool-call-parser", "none") == ("Hm.", CALL, [])
    assert read(folder, THINK + CALL, "--reasoning-parser", "none") == (None, THINK, WEATHER)
    both = ("--tool-call-parser", "none", "--reasoning-parser", "none")
    assert read(folder, THINK + CALL, *both) == (None, THINK + CALL, [])


def test_none_turns_off_a_half_of_a_channel_format():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    text = thought + '<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}<|call|>'
    assert read(SMOLLM, text, "--tool-call-parser", "harmony") == ("Hm.", None, WEATHER)
    assert read(SMOLLM, text, "--tool-call-parser", "harmony", "--reasoning-parser", "none") == (None, "Hm.", WEATHER)
    reasoning, content, calls = read(SMOLLM, text, "--tool-call-parser", "none", "--reasoning-parser", "harmony")
    assert (reasoning, calls) == ("Hm.", [])
    assert '{"city": "Oslo"}' in content


@pytest.mark.parametrize("name", ["hf", "response_template"])
def test_the_names_for_a_models_own_format(folder, name):
    assert read(folder, THINK + CALL, "--tool-call-parser", name, "--reasoning-parser", name) == ("Hm.", None, WEATHER)


def test_aliases():
    flags = ("--tool-call-parser", "qwen25", "--reasoning-parser", "qwen3")
    assert read(SMOLLM, THINK + CALL, *flags) == ("Hm.", None, WEATHER)


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_a_file_with_a_whole_format(folder, flag):
    get_format("mistral", "mistral").save(folder / "mine")
    assert read(folder, MISTRAL_THINK + MISTRAL_CALL, flag, folder / "mine") == ("Hm.", None, WEATHER)


def test_a_file_with_half_a_format(folder):
    get_format("mistral").save(folder / "mine.json")
    assert read(folder, THINK + MISTRAL_CALL, "--tool-call-parser", folder / "mine.json") == ("Hm.", None, WEATHER)


def test_each_flag_takes_its_own_half_of_a_file(folder):
    get_format("hermes", "mistral").save(folder / "mine.json")
    flags = ("--tool-call-parser", folder / "mine.json", "--reasoning-parser")
    assert read(folder, THINK + CALL, *flags, "think") == ("Hm.", None, WEATHER)
    assert read(folder, MISTRAL_THINK + CALL, *flags, "none") == (None, MISTRAL_THINK, WEATHER)


def test_a_broken_template_matters_only_where_something_is_left_to_derive(folder):
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "chat_template": "{% if %}"}))
    get_format("hermes", "think").save(folder / "whole.json")
    for flags in (HERMES, ("--tool-call-parser", folder / "whole.json")):
        assert read(folder, THINK + CALL, *flags) == ("Hm.", None, WEATHER)
    (record,), result = parse_lines({"text": CALL}, flags=HERMES[:2], model=folder)
    assert (calls_in(record), result.status) == (WEATHER, 0)
    assert result.err.startswith("warning: No format could be derived")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("hermez", "The nearest are: hermes"),
        ("absent.json", "Cannot read a format from absent.json"),
        ("", "no format"),
    ],
)
def test_a_wrong_flag_is_one_line(value, cause):
    result = run("parse", SMOLLM, "--tool-call-parser", value)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert result.err.startswith("error: ")
    assert cause in result.err
