"""`unspool parse`: rollouts in, messages out, one JSON line each."""

import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from unspool.cli import options
from unspool.cli.batches import BatchParser, in_batches
from unspool.cli.console import tell
from unspool.cli.progress import line_writer
from unspool.cli.records import RecordFiles
from unspool.cli.rollouts import RolloutReader
from unspool.cli.summary import Summary
from unspool.cli.workers import in_order


def parse(
    model: options.ModelArgument,
    files: options.FilesArgument = None,
    tool_call_parser: options.ToolCallParser = None,
    reasoning_parser: options.ReasoningParser = None,
    tools: options.ToolsFile = None,
    column: options.Columns = None,
    finish_reason: options.DefaultFinishReason = None,
    validate: options.Validate = False,
    spans: Annotated[bool, typer.Option("--spans", help="Add which tokens made which field.")] = False,
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many processes parse. The order is kept.")] = 1,
    summary: Annotated[
        bool, typer.Option("--summary", help="End with the clean share, problems and calls, as on a terminal.")
    ] = False,
    summary_json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the same there, as JSON.")] = None,
    revision: options.Revision = None,
    chat_template: options.Template = None,
) -> None:
    """Turn logged rollouts into OpenAI messages.

    Each output gets a line: its record, with `message`, `finish_reason` and `problems` added.

    A bad record gets `error` and `line` instead; the rest still runs, and the exit status is 1.
    """
    total = Summary()
    with RecordFiles(files or ["-"]) as source, ExitStack() as stack:
        loaded = options.load_model(model, tool_call_parser, reasoning_parser, revision, chat_template)
        reader = RolloutReader(loaded, column or (), tools, finish_reason)
        loaded.stream(reader.tools.definitions, validate=validate)  # a fault in --tools is not each record's
        if summary_json:
            summary_json.touch()  # to fail now, and not after the last record
        write = stack.enter_context(line_writer(source))
        batches = in_batches(source.records(reader.check), singly=source.live and workers == 1)
        results = in_order(BatchParser(loaded, reader, validate, spans), batches, workers)
        for lines, count, part in stack.enter_context(closing(results)):
            write(lines, count)
            total.add(part)
    tell(total.headline())
    if summary or sys.stderr.isatty():
        for line in total.details():
            tell(line)
    facts = total.to_dict()
    if summary_json:
        summary_json.write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")
    raise typer.Exit(1 if facts["unreadable"] or source.unreadable else 0)
