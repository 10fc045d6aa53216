"""What the caller of a rendering may set. It stands apart from the sandbox because Jinja is slow to import."""

import time
from collections.abc import Callable, Sized
from contextvars import ContextVar
from typing import Any

from unspool.errors import RequestError

# Applied to what a template decodes with `from_json`, where escapes may have become the spelling of a token.
json_guard: ContextVar[Callable[[Any], Any]] = ContextVar("json_guard", default=lambda value: value)
# The work on a prompt or a grammar stops once this is not empty: a list that another thread adds to, or a `TimeSlice`.
abandoned: ContextVar[Sized] = ContextVar("abandoned", default=())


class Abandoned(RequestError):
    def __init__(self, message: str = "The work was stopped because nobody waits for it.") -> None:
        super().__init__(message)


class TimeSlice:
    """How long work may keep a thread that has other duties."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def __len__(self) -> int:
        return time.monotonic() > self._end


def before_long_call() -> None:
    """What cannot pause has no place in a time slice, even if it lets other threads run."""
    if isinstance(abandoned.get(), TimeSlice):
        raise Abandoned


def pause() -> None:
    """Long work calls this every so often. It must stay uncompiled: only the interpreter hands over the GIL."""
    if abandoned.get():
        raise Abandoned
