"""`unspool trace`: why a generation came out as it did."""

import typer

from unspool.cli import options
from unspool.cli.console import counted, visible
from unspool.cli.records import RecordFile
from unspool.cli.replay import replay
from unspool.cli.rollouts import RolloutReader
from unspool.errors import InputError


def trace(
    model: options.ModelArgument,
    file: options.FileArgument = "-",
    tool_call_parser: options.ToolCallParser = None,
    reasoning_parser: options.ReasoningParser = None,
    tools: options.ToolsFile = None,
    column: options.Columns = None,
    finish_reason: options.DefaultFinishReason = None,
    validate: options.Validate = False,
    revision: options.Revision = None,
    chat_template: options.Template = None,
) -> None:
    """Show generations token by token: the field that each went to, what was held, and what went wrong."""
    from rich.console import Console

    from unspool.cli.drawing import LEGEND, draw

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    status = 0
    with RecordFile(file) as source:
        loaded = options.load_model(model, tool_call_parser, reasoning_parser, revision, chat_template)
        reader = RolloutReader(loaded.vocabulary.checkpoint, column or (), tools, finish_reason)
        console.print(LEGEND, style="dim")
        for record in source.records(reader.check):
            place = f"\nline {record.line}" + (f", item {record.item}" if record.item else "")
            try:
                replays = [(each, replay(loaded, each, validate)) for each in reader.rollouts(record.read())]
            except (InputError, RecursionError) as error:
                console.print(f"{place}: error: {visible(str(error))}", style="bold red")
                status = 1
                continue
            for index, (rollout, replayed) in enumerate(replays):
                size = counted(len(rollout.output), "character" if isinstance(rollout.output, str) else "token")
                console.print(f"{place}{f', output {index}' if rollout.own else ''}: {size}", style="bold")
                for row in draw(replayed, rollout.output, loaded.vocabulary, console.width):
                    console.print(row)
    raise typer.Exit(status)
