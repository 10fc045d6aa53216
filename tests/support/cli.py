"""Running the `unspool` command in this process."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import pytest

from tests.support.vocabularies import GRANITE, SMOLLM, hub_tokenizer, vocabulary_of
from unspool import load_vocabulary
from unspool.cli import main

HERMES = ("--tool-call-parser", "hermes", "--reasoning-parser", "think")
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@dataclass
class Result:
    status: int
    out: str
    err: str


def run(*arguments: object, stdin: str | bytes = b"") -> Result:
    source = io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin)))
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    with (
        mock.patch.object(sys, "stdin", source),
        mock.patch("unspool.model.load_vocabulary", _load_once),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main([str(argument) for argument in arguments])
    return Result(stopped.value.code or 0, out.buffer.getvalue().decode(), err.getvalue())


def _load_once(source, *options):
    return (
        vocabulary_of(source) if source in (GRANITE, SMOLLM) and not any(options) else load_vocabulary(source, *options)
    )


def parse_lines(*records: object, flags=HERMES, model=SMOLLM) -> tuple[list[dict], Result]:
    """What `unspool parse` writes for these records, each a JSON value or the bytes of a line."""
    result = run("parse", model, *flags, stdin=json_lines(*records))
    return [json.loads(line) for line in result.out.splitlines()], result


def json_lines(*records: object) -> bytes:
    return b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n" for each in records)


def ids_of(text: str, model=SMOLLM) -> list[int]:
    return hub_tokenizer(model).encode(text).ids


def calls_in(record: dict) -> list[tuple[str, dict]]:
    functions = [call["function"] for call in record["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
