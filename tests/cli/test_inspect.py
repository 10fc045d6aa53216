import json
import re

import pytest

import unspool
from tests.support.cli import run
from tests.support.templates import CONTENT, HERMES, JSON, POSITIONAL, calls, chat, model_folder
from tests.support.vocabularies import GRANITE

NEW = chat(CONTENT + calls("<do={{ c.name }}>" + JSON + "</do>"))


def rows(text):
    return {tuple(re.split(r" {2,}", line.strip(), maxsplit=1)) for line in text.splitlines()}


def test_shows_the_format_its_source_an_example_and_the_probes(tmp_path):
    result = run("inspect", model_folder(tmp_path, HERMES))
    assert (result.status, result.err) == (0, "")
    assert rows(result.out) >= {
        ("decided by", "the chat template"),
        ("calls", "hermes (built in)"),
        ("call starts", r"<tool_call>\n"),
        ("content", "I will look it up."),
        ("call", r'<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oban", "days": 3}}\n</tool_call>'),
        ("parallel calls", "passed"),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["new.jinja", "NEW.J2", "chat_template"])
def test_a_template_file_works_too(tmp_path, name, encoding):
    (tmp_path / name).write_text(NEW, encoding=encoding, newline="\r\n")
    shown = rows(run("inspect", tmp_path / name).out)
    assert shown >= {("calls", "derived"), ("call starts", "<do={name}>")}
    assert ("reasoning", "skipped: the template leaves the reasoning out") in shown


def test_a_chat_template_json_works_too(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": NEW}))
    assert ("call starts", "<do={name}>") in rows(run("inspect", tmp_path / "chat_template.json").out)


def test_json_is_a_file_that_the_flags_accept(tmp_path):
    saved = tmp_path / "format.json"
    saved.write_text(run("inspect", model_folder(tmp_path / "new", NEW), "--json").out)
    assert unspool.Format.load(saved) == unspool.derive_format(NEW)
    line = json.dumps({"text": "<do=tide>{}</do>"})
    parsed = run("parse", model_folder(tmp_path / "plain"), "--tool-call-parser", saved, stdin=line)
    assert '"name": "tide"' in parsed.out


def test_calls_that_cannot_be_read_back_are_shown_and_fail(tmp_path):
    folder = model_folder(tmp_path, POSITIONAL)
    result = run("inspect", folder)
    assert result.status == 1
    assert ("written as", "<run>book_ferry Port Ellen | aft</run><|stop|>") in rows(result.out)
    assert result.err.startswith("error: The chat template's tool calls cannot be read back")
    assert run("inspect", folder, "--json").status == 1


def test_a_model_without_a_template_says_so(tmp_path):
    shown = rows(run("inspect", model_folder(tmp_path)).out)
    assert shown >= {("decided by", "nothing, so it is plain text"), ("note", "there is no chat template")}


@pytest.mark.parametrize(
    ("data", "reason"), [(None, "cannot be read"), (b"\x80\x81", "not text"), (b"{% if %}", "not valid Jinja")]
)
def test_a_bad_file_is_one_line(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "t.jinja").write_bytes(data)
    result = run("inspect", tmp_path / "t.jinja")
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert reason in result.err


@pytest.mark.parametrize(
    ("template", "verdict"),
    [
        (HERMES, "left alone"),
        (HERMES.replace("if m.reasoning_content", "if m.reasoning_content and loop.last"), "drops a turn's reasoning"),
        (HERMES.replace("for m in messages", "for m in messages[-2:] | reverse"), "cannot be extended"),
    ],
)
def test_it_says_whether_earlier_turns_are_left_alone(tmp_path, template, verdict):
    (tmp_path / "chat.jinja").write_text(template)
    out = run("inspect", GRANITE, "--chat-template", tmp_path / "chat.jinja").out
    assert verdict in next(line for line in out.splitlines() if "earlier turns" in line)


def test_it_prints_a_grammar(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "tide_table"}]))
    result = run("inspect", GRANITE, "--grammar", "gbnf", "--tools", tmp_path / "tools.json")
    assert result.out.startswith("root ::=") and "tide_table" in result.out


def test_it_shows_the_switch_and_the_remedies(tmp_path):
    template = HERMES.replace("for m in messages", "for m in messages if m.role != 'system' or m == messages[0]")
    (tmp_path / "chat.jinja").write_text(template + "{% if ponder %}<think>{% endif %}")
    out = " ".join(run("inspect", tmp_path / "chat.jinja").out.split())
    assert "thinking switch ponder=true, or false for off" in out
    assert "remedy the first system and developer messages are joined" in out
