"""Runs the app under uvicorn, in one process or several."""

import asyncio
import gc
import logging.config
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from starlette.applications import Starlette

from unspool.engines import open_engine
from unspool.errors import RequestError
from unspool.model import Model
from unspool.parsing.validation import violation
from unspool.server import workers
from unspool.server.app import create_app, make_store
from unspool.server.connection import DirectWriteProtocol
from unspool.server.log import log_config

# Longer than load balancers keep an idle connection, so that they never reuse one as it closes.
_IDLE_SECONDS = 75
# uvicorn kills a worker that is silent this long. On a busy machine the imports alone outlast its default of 5.
_WORKER_SECONDS = 30
_MOST_SOCKETS = 2**16


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to make the app: the model, and the arguments of `open_engine` and `create_app`."""

    model: Model
    engine_options: Mapping[str, Any] = field(repr=False)
    app_options: Mapping[str, Any] = field(repr=False)

    def build(self) -> Starlette:
        engine = open_engine(**self.engine_options, served=self.model)
        return create_app(self.model, engine, **self.app_options)


def run(recipe: Recipe, *, host: str, port: int, processes: int, drain_seconds: int, log_level: str) -> None:
    """Serve until SIGTERM or SIGINT, then give the requests under way `drain_seconds` to end."""
    _allow_many_sockets()
    # Once it has drained, uvicorn raises the signal again for the handler that was there before.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    logging.config.dictConfig(log_config(log_level))
    asyncio.run(_check_store(recipe))
    options: dict[str, Any] = {
        "host": host,
        "port": port,
        "workers": processes,
        "http": DirectWriteProtocol,
        "ws": "none",
        "lifespan": "on",
        "log_config": log_config(log_level),
        "access_log": False,  # the app writes a fuller line
        "timeout_graceful_shutdown": drain_seconds,
        "timeout_keep_alive": _IDLE_SECONDS,
        "timeout_worker_healthcheck": _WORKER_SECONDS,
    }
    if processes == 1:
        uvicorn.run(_ready_app(recipe), **options)
        return
    # A wrong setting should be one clear error here, and not a traceback from every worker.
    recipe.build()
    gc.collect()
    with workers.parent(recipe, recipe.app_options["limits"]):
        uvicorn.run(f"{__name__}:worker_app", factory=True, **options)


async def _check_store(recipe: Recipe) -> None:
    """Make a store that cannot be used one clear error. The app tries it too, but there uvicorn shows a traceback."""
    store = make_store(recipe.app_options.get("store_url"), recipe.app_options["limits"])
    try:
        await store.open()
    finally:
        await store.aclose()


def worker_app() -> Starlette:
    """Make the app in one of several workers, each of which is a new interpreter."""
    return _ready_app(workers.parents_recipe())


def _ready_app(recipe: Recipe) -> Starlette:
    """Make the app, and tune the interpreter for serving it."""
    app = recipe.build()
    _warm_up(recipe.model)
    # Otherwise each full collection would go through all that is loaded by now, while every stream waits.
    gc.freeze()
    _release_free_memory()
    # An agent's request makes thousands of objects that die with it, and by default every 700 start a collection.
    # The 4 keeps a collection of the middle generation to about 100,000 objects.
    gc.set_threshold(25_000, 4)
    # The loop gives up the GIL at each socket call, and by default would wait 5 ms for a busy thread to give it back.
    sys.setswitchinterval(0.0002)
    return app


def _warm_up(model: Model) -> None:
    """Do what the first request would wait for: import the validator, and compile and probe the template."""
    violation({}, "{}")
    for tools in None, [{"name": "tool"}]:
        with suppress(RequestError):
            model.render([{"role": "user", "content": "Hi"}], tools)


def _release_free_memory() -> None:
    """Have glibc give back what reading the tokenizer took, which is a fifth of the process."""
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError):
            import ctypes

            ctypes.CDLL(None).malloc_trim(0)


def _allow_many_sockets() -> None:
    """Raise the limit on open files. A stream takes two, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MOST_SOCKETS if hard == resource.RLIM_INFINITY else min(hard, _MOST_SOCKETS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
