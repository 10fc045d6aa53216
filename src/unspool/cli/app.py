"""The list of commands."""

import gc
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from unspool import __version__
from unspool.cli.console import clean_failures, tell
from unspool.cli.formats import formats
from unspool.cli.inspect import inspect
from unspool.cli.parse import parse
from unspool.cli.serve import ServeCommand, serve
from unspool.cli.trace import trace
from unspool.parsing import machine

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (parse, trace, inspect, formats):
    app.command()(command)
app.command(cls=ServeCommand)(serve)


def _build_failure() -> str:
    """Why compiling failed, as the build has noted it; "" if it did not."""
    note = Path(machine.__file__).parents[1] / "build-failure.txt"
    return (
        f"unspool runs as plain Python, since compiling it failed: {note.read_text('utf-8')}" if note.exists() else ""
    )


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


@contextmanager
def _rare_collections() -> Iterator[None]:
    """By default every 700 new objects start a collection, which finds next to nothing in what a command makes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and raise SystemExit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale, as JSON must be
    with clean_failures(), _rare_collections():
        if failure := _build_failure():
            tell(f"warning: {failure}")
        app(arguments, prog_name="unspool")
