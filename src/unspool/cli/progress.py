"""Writing lines to standard output while a terminal shows how much of the input has been read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unspool.cli.records import RecordFiles


@contextmanager
def line_writer(source: RecordFiles) -> Iterator[Callable[[bytes, int], None]]:
    """A function that takes the lines for a number of records."""
    if source.is_terminal or not sys.stderr.isatty():
        yield _write
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = ("{task.fields[records]:,} records", BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None, records=0)
        shares_screen = sys.stdout.isatty()
        records = 0

        def write(lines: bytes, count: int) -> None:
            nonlocal records
            records += count
            done, total = source.progress()
            progress.update(task, completed=done, total=total, records=records)
            if shares_screen:
                progress.console.out(lines.decode(), end="", highlight=False)
            else:
                _write(lines, count)

        yield write


def _write(lines: bytes, count: int) -> None:
    """Write and flush, so that a program behind two pipes gets each answer before it sends more."""
    sys.stdout.buffer.write(lines)
    sys.stdout.flush()
