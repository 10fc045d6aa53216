"""`unspool trace`: why a generation came out as it did."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unspool.cli import options
from unspool.cli.console import counted, visible
from unspool.cli.records import Record, RecordFile
from unspool.cli.replay import replay
from unspool.cli.rollouts import Rollout, RolloutReader
from unspool.errors import InputError
from unspool.model import Model

if TYPE_CHECKING:
    from rich.console import Console


def trace(
    model: options.ModelArgument,
    file: options.FileArgument = "-",
    request_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this request of a file from `serve --record`.")
    ] = None,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print each prompt before its output.")] = False,
    tool_call_parser: options.ToolCallParser = None,
    reasoning_parser: options.ReasoningParser = None,
    tools: options.ToolsFile = None,
    column: options.Columns = None,
    finish_reason: options.DefaultFinishReason = None,
    validate: options.Validate = False,
    revision: options.Revision = None,
    chat_template: options.Template = None,
) -> None:
    """Show generations token by token: the field that each went to, what was buffered, and what went wrong."""
    # rich is slow to import, and the other commands do without it.
    from rich.console import Console

    from unspool.cli.drawing import LEGEND

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    status = 0
    with RecordFile(file) as source:
        loaded = options.load_model(model, tool_call_parser, reasoning_parser, revision, chat_template)
        reader = RolloutReader(loaded, column or (), tools, finish_reason)
        records = source.records(reader.check)
        if request_id is not None:
            records = iter(_of_request(records, request_id.strip(), source.name))
        console.print(LEGEND, style="dim")
        for record in records:
            try:
                fields = record.read()
                for index, rollout in enumerate(reader.rollouts(fields)):
                    title = _title(record, fields, index, rollout)
                    _show(console, loaded, rollout, title, validate=validate, show_prompt=show_prompt)
            except (InputError, RecursionError) as error:
                console.print(f"\n{_place(record)}: error: {visible(str(error))}", style="bold red")
                status = 1
    raise typer.Exit(status)


def _of_request(records: Iterable[Record], request_id: str, file_name: str) -> list[Record]:
    """The records of one request. Several choices are several records, and so are requests that share an id."""
    # A line without this need not be read. Any other character may have been written as an escape.
    plain = max(re.split(r"[^A-Za-z0-9_-]", request_id), key=len)
    found = []
    for record in records:
        if isinstance(record.source, str) and plain not in record.source:
            continue
        with suppress(InputError):
            if record.read().get("request_id") == request_id:
                found.append(record)
    if not found:
        hint = "The id is the reply's X-Request-Id header. A request that was refused has no record."
        raise InputError(f"No record in {file_name} has the request_id {request_id!r}. {hint}")
    return found


def _place(record: Record) -> str:
    return f"line {record.line}, item {record.item}" if record.item else f"line {record.line}"


def _title(record: Record, fields: dict[str, Any], index: int, rollout: Rollout) -> str:
    parts = [_place(record)]
    if isinstance(fields.get("request_id"), str):
        parts.append(f"request {visible(fields['request_id'])}")
    if rollout.own:
        parts.append(f"output {index}")
    return f"{', '.join(parts)}: {_size(rollout.output)}"


def _size(tokens: list[int] | str) -> str:
    return counted(len(tokens), "character" if isinstance(tokens, str) else "token")


def _show(console: "Console", model: Model, rollout: Rollout, title: str, *, validate: bool, show_prompt: bool) -> None:
    from unspool.cli.drawing import draw

    replayed = replay(model, rollout, validate)
    console.print(f"\n{title}", style="bold")
    if show_prompt:
        console.print(f"prompt: {_size(rollout.prompt)}", style="bold")
        for line in _prompt_lines(model, rollout.prompt):
            console.print(f"  {line}")
        console.print("output:", style="bold")
    for row in draw(replayed, rollout.output, model.vocabulary, console.width):
        console.print(row)


def _prompt_lines(model: Model, prompt: list[int] | str) -> Iterator[str]:
    """The prompt with its special tokens spelled out, and safe for a terminal."""
    if not isinstance(prompt, str):
        prompt = model.vocabulary.decode(prompt, skip_special_tokens=False)
    return map(visible, prompt.split("\n"))
