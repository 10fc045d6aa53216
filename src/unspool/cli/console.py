"""What people read: errors and warnings as plain lines, and text made safe for a terminal."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from unspool.errors import UnspoolError

_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def visible(text: str) -> str:
    """The text on one line, with escapes in place of the characters that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _ESCAPES.get(each) or ascii(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tell(text: object) -> None:
    """Write to standard error. The text may quote a model or a stranger's file, so it is made `visible`."""
    print("\n".join(map(visible, str(text).split("\n"))), file=sys.stderr)


@contextmanager
def clean_failures() -> Iterator[None]:
    """Within this, a warning is one line, an `UnspoolError` one line and status 1, and a closed pipe is quiet."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            try:
                yield
            finally:
                sys.stdout.flush()
        except UnspoolError as error:
            tell(f"error: {error}")
            sys.exit(1)
        except BrokenPipeError:
            _abandon_output()
            sys.exit(1)
        except OSError as error:
            tell(f"error: {error}")
            _abandon_output()
            sys.exit(1)


def _abandon_output() -> None:
    """Send standard output nowhere. Python flushes it once more as it exits, and would complain again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
