"""Where a request is prepared, so that it costs little and holds up no stream.

A thread that shares the GIL with the event loop takes twice the CPU time for the same prompt. So work is first tried
on the loop, and begins again on a thread only if it turns out to be long.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Final, TypeVar, cast, final

from unspool.errors import RequestError
from unspool.interrupts import Abandoned, Interrupt, TimeSlice, current_interrupt
from unspool.outbox import current_outbox

T = TypeVar("T")
# Work that yields between its steps, and returns something other than None.
Steps = Generator[None, None, T]

# A body up to this size takes less time than it would to queue it.
_TINY_BYTES: Final = 4096
# Between two pauses, the work on a larger one could outlast a slice.
_LOOP_BYTES: Final = 2**18
_SLICE_SECONDS: Final = 0.02


@final
class Scheduler:
    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._is_taken = False  # this turn of the loop, or the next
        self._holder: asyncio.Task[Any] | None = None
        # Few, since encoding takes about a hundred times a text's size in memory.
        self._threads = ThreadPoolExecutor(4, "unspool-prompts")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is that of the body. `work` may be called twice."""
        if size <= _LOOP_BYTES:
            await self.wait_for_turn(size)
            try:
                return _until(TimeSlice(_SLICE_SECONDS), work)
            except Abandoned:
                pass
        return await self.on_thread(work)

    async def run_steps(self, size: int, work: Callable[[], Steps[T]]) -> T:
        """The same for work in steps. Tiny requests that came together take each step together.

        Their cost is mostly that of fetching the code into the CPU's caches, which then falls only on the first.
        """
        if size > _TINY_BYTES:
            return await self.run(size, partial(_all_steps, work))
        step = partial(_next_step, work())
        try:
            while True:
                result = _until(TimeSlice(_SLICE_SECONDS), step)
                await asyncio.sleep(0)
                if result is not None:
                    return result
        except Abandoned:
            pass
        return await self.on_thread(partial(_all_steps, work))

    async def wait_for_turn(self, size: int) -> None:
        """Wait until a body of this size may be worked on. One is in each turn of the loop, and streams move between.

        The turn is the task's until it next waits, so that the body is still in the CPU's cache for each step.
        """
        if size <= _TINY_BYTES or self._holder is asyncio.current_task():
            return
        outbox = current_outbox()
        if self._is_taken:
            self._waiting.append(turn := outbox.loop.create_future())
            await turn
        else:
            self._is_taken = True
            outbox.loop.call_soon(self._end_turn)
        self._holder = asyncio.current_task()
        outbox.flush()

    async def on_thread(self, work: Callable[[], T]) -> T:
        """Do the work on another thread, and stop it if the caller is cancelled."""
        interrupt = Interrupt()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, _until, interrupt, work)
        finally:
            interrupt.trigger()

    def _end_turn(self) -> None:
        self._holder = None
        while self._waiting:
            turn = self._waiting.popleft()
            if not turn.done():
                turn.set_result(None)
                turn.get_loop().call_soon(self._end_turn)
                return
        self._is_taken = False


def _next_step(steps: Steps[T]) -> T | None:
    """The result, if that step was the last."""
    try:
        return next(steps)
    except StopIteration as end:
        return cast(T, end.value)


def _all_steps(work: Callable[[], Steps[T]]) -> T:
    steps, result = work(), None
    while result is None:
        result = _next_step(steps)
    return result


def _until(interrupt: Interrupt, work: Callable[[], T]) -> T:
    outer = current_interrupt.set(interrupt)
    try:
        return work()
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None
    finally:
        current_interrupt.reset(outer)
