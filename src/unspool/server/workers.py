"""What several workers share, through the process that started them.

The parent answers on a socket that only its children have the key to. It gives each the recipe for the app, so that no
key is ever in a file, and keeps the stored responses in its memory.
Metrics are files in a private folder, as prometheus_client has it.
"""

import asyncio
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client.multiprocess import mark_process_dead

from unspool.errors import BackendError
from unspool.server.limits import Limits
from unspool.server.store import Memory, MemoryStore

T = TypeVar("T")

_ADDRESS_VARIABLE = "_UNSPOOL_PARENT"
_WATCH_SECONDS = 0.25


class _Parent(BaseManager):
    """Serves the shared objects in the parent, and gives proxies for them in a worker."""


class ParentsStore(MemoryStore):
    """The parent's `Memory`, as a worker sees it. A call waits for a socket, so it is made on a thread."""

    def __init__(self) -> None:
        super().__init__(_proxy("memory"))
        self._thread = ThreadPoolExecutor(1, "unspool-store")

    async def _call(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)
        except (OSError, EOFError) as error:
            raise BackendError("The store of responses has ended with the main process.", 503) from error


@contextmanager
def parent(recipe: object, limits: Limits) -> Iterator[None]:
    """Serve the workers that are started within this."""
    memory = Memory(limits)
    _Parent.register("memory", lambda: memory)
    _Parent.register("recipe", lambda: [pickle.dumps(recipe)], exposed=["pop"])
    server = _Parent().get_server()
    with tempfile.TemporaryDirectory(prefix="unspool-workers-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        os.environ[_ADDRESS_VARIABLE] = str(server.address)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        threading.Thread(target=_forget_dead_workers, args=[Path(folder)], daemon=True).start()
        yield


def is_worker() -> bool:
    return _ADDRESS_VARIABLE in os.environ


def parents_recipe() -> Any:
    return pickle.loads(_proxy("recipe").pop())


def _proxy(name: str) -> Any:
    _Parent.register(name)
    manager = _Parent(os.environ[_ADDRESS_VARIABLE])
    manager.connect()
    return getattr(manager, name)()


def _forget_dead_workers(folder: Path) -> None:
    """Remove a dead worker's gauges, which nothing would ever lower. What it has counted stays in the counters."""
    while True:
        time.sleep(_WATCH_SECONDS)
        with suppress(FileNotFoundError):
            reporting = {int(path.stem.rpartition("_")[2]) for path in folder.glob("gauge_live*.db")}
            for pid in reporting - {child.pid for child in multiprocessing.active_children()}:
                mark_process_dead(pid, str(folder))  # type: ignore[no-untyped-call]
