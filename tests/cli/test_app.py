import json
import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

import unspool
from tests.support.cli import CALL, HERMES, json_lines, run
from tests.support.vocabularies import SMOLLM, tokenizer_file
from unspool.formats import catalog

UNSPOOL = [sys.executable, "-m", "unspool"]
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def command(name, *arguments):
    return [*UNSPOOL, name, tokenizer_file(SMOLLM), *arguments, *HERMES]


def test_the_version_says_which_modules_are_in_use():
    compiled = unspool.parsing.machine.__file__.endswith(tuple(EXTENSION_SUFFIXES))
    assert run("--version").out == f"unspool {unspool.__version__} ({'compiled' if compiled else 'plain Python'})\n"


def test_help_lists_the_commands_and_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *UNSPOOL[1:], "--help"], capture_output=True, text=True)
    assert all(name in done.stdout for name in ("parse", "trace", "inspect", "formats", "serve"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"huggingface_hub", "jinja2", "pydantic", "torch", "uvicorn", "unspool.server"}


def test_formats_lists_every_entry_with_an_example():
    result = run("formats")
    for name, entry in (*catalog.CALLS.items(), *catalog.REASONING.items()):
        aliases = f"  aliases  {', '.join(entry.aliases)}\n" if entry.aliases else ""
        assert f"\n{name}\n  models   {entry.models}\n{aliases}  example  " in result.out
    assert '  example  [TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}\n' in result.out


def test_a_missing_file_or_model_is_one_line(tmp_path):
    result = run("parse", SMOLLM, tmp_path / "absent\x1b")
    assert (result.status, result.err) == (1, f"error: Cannot read {tmp_path}/absent\\x1b: No such file or directory\n")
    result = run("trace", tmp_path)
    assert (result.status, result.err[:7], result.err.count("\n")) == (1, "error: ", 1)


def test_a_warning_is_one_line_and_is_given_once():
    lines = json_lines(*[{"text": CALL, "tools": [{"name": "weather"}]}] * 3)
    done = subprocess.run([*UNSPOOL, "parse", tokenizer_file(SMOLLM)], input=lines, capture_output=True)
    warning, summary = done.stderr.decode().splitlines()
    assert warning.startswith("warning: Tools were offered")
    assert (summary, done.returncode) == ("Parsed 3 records. No problems.", 0)


@pytest.mark.parametrize("name", ["parse", "trace"])
def test_a_closed_pipe_is_quiet(name, tmp_path):
    (tmp_path / "input").write_bytes(json_lines(*[{"text": CALL}] * 5000))
    with subprocess.Popen(command(name, tmp_path / "input"), **PIPES) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_each_line_is_answered_before_the_next_is_read_and_in_utf8_whatever_the_locale():
    with subprocess.Popen(command("parse"), env={**os.environ, "PYTHONIOENCODING": "ascii"}, **PIPES) as process:
        for text in ("one", "🎿"):
            process.stdin.write(json_lines({"text": text}))
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["message"]["content"] == text


def test_a_terminal_shows_progress(tmp_path):
    pty = pytest.importorskip("pty")
    (tmp_path / "input").write_bytes(json_lines(*[{"text": "a"}] * 3).rstrip())
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    done = subprocess.run(
        command("parse", tmp_path / "input"), stdout=subprocess.PIPE, stderr=terminal, env=environment
    )
    shown = b""
    while b"Parsed" not in shown and done.returncode == 0:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"3 records " in shown
    assert b"100%" in shown
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["a"] * 3
