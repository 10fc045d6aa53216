"""What the caller of a rendering may set. It stands apart from the sandbox because Jinja is slow to import."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from unspool.errors import RequestError

# Applied to what a template decodes with `from_json`, where escapes may have become the spelling of a token.
json_guard: ContextVar[Callable[[Any], Any]] = ContextVar("json_guard", default=lambda value: value)
# Another thread puts something in this list to stop the work on a prompt or a grammar. To look at a list costs least.
abandoned: ContextVar[Sequence[object]] = ContextVar("abandoned", default=())


class Abandoned(RequestError):
    def __init__(self, message: str = "The work was stopped because nobody waits for it.") -> None:
        super().__init__(message)


def pause() -> None:
    """Long work calls this every so often. It must stay uncompiled: only the interpreter hands over the GIL."""
    if abandoned.get():
        raise Abandoned
