"""Running the `unspool` command in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import pytest

from unspool.cli import main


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
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main([str(argument) for argument in arguments])
    return Result(stopped.value.code or 0, out.buffer.getvalue().decode(), err.getvalue())
