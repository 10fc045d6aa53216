"""Stopping long work on a request: once nobody waits for it, or once it has kept the event loop for long enough."""

import time
from contextvars import ContextVar

# A time slice starts to count after this long, by when most work is over.
_UNCOUNTED_SECONDS = 0.004


class Abandoned(BaseException):
    """The work was stopped. Like a task's cancellation, it passes through every handler of errors."""


class Interrupt:
    """Says when some work is to stop. Any thread may `trigger` it."""

    def __init__(self) -> None:
        self._is_triggered = False

    def trigger(self) -> None:
        self._is_triggered = True

    def is_due(self) -> bool:
        return self._is_triggered


class TimeSlice(Interrupt):
    """Stops work that has used this much of its thread's CPU time. A busy machine does not shorten it."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._cpu_start: float | None = None
        self._next_check = time.monotonic() + _UNCOUNTED_SECONDS

    def extend(self, seconds: float) -> None:
        self._seconds += seconds

    def is_due(self) -> bool:
        # The CPU's clock takes a system call, so it is read only when the wall clock says that it may have run out.
        now = time.monotonic()
        if now < self._next_check:
            return False
        cpu = time.thread_time()
        if self._cpu_start is None:
            self._cpu_start = cpu
        left = self._cpu_start + self._seconds - cpu
        self._next_check = now + left
        return left <= 0


current_interrupt: ContextVar[Interrupt | None] = ContextVar("current_interrupt", default=None)


def pause() -> None:
    """Raise `Abandoned` if the work is to stop. Long work calls this every so often.

    It must stay uncompiled: only the interpreter hands the GIL to other threads.
    """
    interrupt = current_interrupt.get()
    if interrupt is not None and interrupt.is_due():
        raise Abandoned


def before_long_call() -> None:
    """End a time slice, since what comes next cannot pause."""
    if isinstance(current_interrupt.get(), TimeSlice):
        raise Abandoned
