"""Writing lines to standard output while a terminal shows how much of the input has been read."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def line_writer(source: io.BufferedReader) -> Iterator[Callable[[str], None]]:
    if source.isatty() or not sys.stderr.isatty():
        yield _write
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = ("{task.fields[lines]:,} records", BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        size = os.fstat(source.fileno()).st_size if source.seekable() else None
        task = progress.add_task("", total=size, lines=0)
        shares_screen = sys.stdout.isatty()
        lines = 0

        def write(line: str) -> None:
            nonlocal lines
            lines += 1
            progress.update(task, completed=source.tell() if size else 0, lines=lines)
            if shares_screen:
                progress.console.out(line, highlight=False)
            else:
                _write(line)

        yield write


def _write(line: str) -> None:
    """Flushed, so that a program at the other end of two pipes gets each answer before it sends more."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()
