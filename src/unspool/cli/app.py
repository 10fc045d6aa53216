"""The list of commands."""

from collections.abc import Sequence
from typing import Annotated

import typer

from unspool import __version__
from unspool.cli.console import clean_failures
from unspool.parsing import machine

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"unspool {__version__} ({'plain Python' if machine.__file__.endswith('.py') else 'compiled'})")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _unspool(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version, and whether it is compiled."
        ),
    ] = False,
) -> None:
    """Token ids in; text, reasoning, tool calls and OpenAI responses out."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and raise SystemExit with its status."""
    with clean_failures():
        app(arguments, prog_name="unspool")
