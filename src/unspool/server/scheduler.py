"""Where a request is prepared, so that it costs little and holds up no stream.

A thread that shares the GIL with the event loop takes twice the CPU time for the same prompt. So work is first tried
on the loop, and begins again on a thread only if it turns out to be long.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from unspool.errors import RequestError
from unspool.interrupts import Abandoned, Interrupt, TimeSlice, current_interrupt

T = TypeVar("T")

# A body up to this size takes less time than it would to queue it.
_TINY_BYTES = 4096
# Between two pauses, the work on a larger one could outlast a slice.
_LOOP_BYTES = 2**18
_SLICE_SECONDS = 0.02


class Scheduler:
    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        # Few, since encoding takes about a hundred times a text's size in memory.
        self._threads = ThreadPoolExecutor(4, "unspool-prompts")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is that of the body. `work` may be called twice."""
        with suppress(Abandoned):
            if size <= _TINY_BYTES:
                return _until(TimeSlice(_SLICE_SECONDS), work)
            if size <= _LOOP_BYTES:
                async with self._queue:
                    await asyncio.sleep(0)  # the streams have a turn between any two slices
                    return _until(TimeSlice(_SLICE_SECONDS), work)
        return await self.on_thread(work)

    async def on_thread(self, work: Callable[[], T]) -> T:
        """Do the work on another thread, and stop it if the caller is cancelled."""
        interrupt = Interrupt()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, _until, interrupt, work)
        finally:
            interrupt.trigger()


def _until(interrupt: Interrupt, work: Callable[[], T]) -> T:
    context = copy_context()
    context.run(current_interrupt.set, interrupt)
    try:
        return context.run(work)
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None
