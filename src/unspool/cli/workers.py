"""Running a function over batches in several processes, in order and in bounded memory."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from unspool.errors import UnspoolError

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_work: list[Callable[[Any], Any]] = []  # a worker's function, which is sent once since it holds a vocabulary


def in_order(work: Callable[[Batch], Result], batches: Iterable[Batch], workers: int) -> Generator[Result, None, None]:
    """The result for each batch. An error in reading the batches comes after the results of those before it."""
    if workers == 1:
        yield from map(work, batches)
        return

    from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
    from multiprocessing import get_context

    # Not forked, since the progress bar and pyarrow have threads. `Executor.map` would read all the input first.
    with ProcessPoolExecutor(workers, get_context("spawn"), _start, (work,)) as pool:
        pending: deque[Future[Result]] = deque()
        unreadable = None
        try:
            try:
                for batch in batches:
                    pending.append(pool.submit(_run, batch))
                    if len(pending) > 2 * workers:
                        yield pending.popleft().result()
            except UnspoolError as error:
                unreadable = error
            yield from (future.result() for future in pending)
        except BrokenExecutor:
            raise UnspoolError("A worker was killed. If memory ran out, use fewer --workers.") from None
        if unreadable:
            raise unreadable


def _start(work: Callable[[Any], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    _work.append(work)


def _run(batch: Any) -> Any:
    return _work[0](batch)
