"""`unspool formats`: the names that the two parser flags take."""

from textwrap import indent

import typer

from unspool.formats import catalog
from unspool.formats.writing import write_turn


def formats() -> None:
    """List the built-in formats, each with its models, its aliases and an example."""
    typer.secho("Tool calls: --tool-call-parser NAME", bold=True)
    for name, entry in catalog.CALLS.items():
        _print(name, entry, write_turn(entry.format, calls=[("get_weather", {"city": "Oslo"})]))
    typer.secho("\nReasoning: --reasoning-parser NAME", bold=True)
    for name, entry in catalog.REASONING.items():
        _print(name, entry, write_turn(entry.format, reasoning="Six sevens.", content="It is 42."))


def _print(name: str, entry: catalog.Entry, example: str) -> None:
    typer.secho(f"\n{name}", fg="cyan", bold=True)
    typer.echo(f"  models   {entry.models}")
    if entry.aliases:
        typer.echo(f"  aliases  {', '.join(entry.aliases)}")
    typer.echo("  example  " + indent(example, " " * 11).strip())
