"""`unspool parse`: generations in, messages out, one JSON line each."""

from collections import Counter
from contextlib import suppress
from typing import Any

import typer

from unspool.cli.console import counted, tell
from unspool.cli.options import FileArgument, ModelArgument, ReasoningParser, ToolCallParser, load_model
from unspool.cli.progress import line_writer
from unspool.cli.records import Generation, generation_in, open_input, read_record, write_record
from unspool.cli.splitting import Cut, split
from unspool.errors import InputError
from unspool.message import Message
from unspool.model import Model


def parse(
    model: ModelArgument,
    file: FileArgument = "-",
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
) -> None:
    """Turn logged generations into OpenAI messages.

    Each record is written back with `message`, `finish_reason` and `problems` added.

    A bad record gets `error` and `line` instead; the rest still runs, and the exit status is 1.
    """
    problems: Counter[str] = Counter()
    good = bad = 0
    with open_input(file) as source:
        loaded = load_model(model, tool_call_parser, reasoning_parser)
        with line_writer(source) as write:
            for cut in split(source):
                record: dict[str, Any] = {}
                try:
                    record = read_record(cut.text)
                    message = _message(loaded, generation_in(record))
                    write(write_record(record | _result(message)))
                except InputError as error:
                    write(_error_line(record, cut, error))
                    bad += 1
                else:
                    problems.update(problem.kind for problem in message.problems)
                    good += 1
    tell(_summary(good, bad, problems))
    raise typer.Exit(1 if bad else 0)


def _message(model: Model, generation: Generation) -> Message:
    stream = model.stream(generation.tools, generation.prompt, hold=None)
    if isinstance(generation.output, str):
        stream.feed_text(generation.output)
    else:
        stream.feed(generation.output)
    stream.finish(generation.finish_reason)
    return stream.message


def _result(message: Message) -> dict[str, Any]:
    problems = [{"kind": each.kind, "raw": each.raw, "detail": each.detail} for each in message.problems]
    return {"message": message.to_dict(), "finish_reason": message.finish_reason, "problems": problems}


def _error_line(record: dict[str, Any], cut: Cut, error: InputError) -> str:
    report = {"error": str(error), "line": cut.line} | ({"item": cut.item} if cut.item else {})
    with suppress(InputError):
        return write_record(record | report)
    return write_record(report)


def _summary(good: int, bad: int, problems: Counter[str]) -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in problems.most_common())
    summary = f"Parsed {counted(good, 'record')}. " + (f"Problems: {kinds}." if kinds else "No problems.")
    return summary + (f' Could not read {counted(bad, "record")}; see "error" in the output.' if bad else "")
