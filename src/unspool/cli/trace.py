"""`unspool trace`: why a generation came out as it did."""

import typer

from unspool.cli.console import counted, visible
from unspool.cli.options import FileArgument, ModelArgument, ReasoningParser, ToolCallParser, load_model
from unspool.cli.records import generation_in, open_input, read_record
from unspool.cli.replay import replay
from unspool.cli.splitting import split
from unspool.errors import InputError


def trace(
    model: ModelArgument,
    file: FileArgument = "-",
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
) -> None:
    """Show generations token by token: the field that each went to, what was held, and what went wrong."""
    from rich.console import Console

    from unspool.cli.drawing import LEGEND, draw

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    status = 0
    with open_input(file) as source:
        loaded = load_model(model, tool_call_parser, reasoning_parser)
        console.print(LEGEND, style="dim")
        for cut in split(source):
            place = f"\nline {cut.line}" + (f", item {cut.item}" if cut.item else "")
            try:
                generation = generation_in(read_record(cut.text))
                replayed = replay(loaded, generation)
            except InputError as error:
                console.print(f"{place}: error: {visible(str(error))}", style="bold red")
                status = 1
                continue
            output = generation.output
            size = counted(len(output), "character" if isinstance(output, str) else "token")
            console.print(f"{place}: {size}", style="bold")
            for row in draw(replayed, output, loaded.vocabulary, console.width):
                console.print(row)
    raise typer.Exit(status)
