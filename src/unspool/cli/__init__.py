"""The `unspool` command.

Each command is a function in a module of its own name, which imports what is heavy inside that function, so that
`--help` is quick. A command reports a mistake by raising an `UnspoolError`; `console` turns it into a line.
"""

from unspool.cli.app import main

__all__ = ["main"]
