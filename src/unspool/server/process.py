"""Runs the app under uvicorn, in one process or several."""

import gc
import os
import pickle
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
from pydantic import TypeAdapter
from starlette.applications import Starlette
from uvicorn.config import LOGGING_CONFIG
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from unspool.engines import open_engine
from unspool.engines.protocol import Dialect
from unspool.errors import RequestError
from unspool.model import Model
from unspool.parsing.validation import violation
from unspool.server.app import create_app
from unspool.server.constraints import Constrain
from unspool.server.exchange import TRANSPORT
from unspool.server.limits import Limits

# How the workers, which are new interpreters, get the settings.
_SETTINGS_VARIABLE = "UNSPOOL_WORKER_SETTINGS"
_MODEL_VARIABLE = "UNSPOOL_WORKER_MODEL"


@dataclass(frozen=True, kw_only=True)
class Settings:
    source: str
    revision: str | None
    names: list[str]
    store_url: str | None = field(repr=False)
    engine: str
    engine_url: str | None
    engine_api_key: str | None = field(repr=False)
    engine_timeout: float
    engine_model: str | None
    dialect: Dialect | None
    constrain: Constrain
    api_key: str | None = field(repr=False)
    reasoning_field: str
    limits: Limits


class LendingProtocol(HttpToolsProtocol):
    """Lets a stream write to its connection. That is safe only with no middleware between that rewrites a body."""

    def on_headers_complete(self) -> None:
        if self.parser.get_http_version() == "1.1":
            self.scope["extensions"] = {TRANSPORT: self.transport}  # type: ignore[dict-item]
        super().on_headers_complete()


def run(model: Model, settings: Settings, *, host: str, port: int, workers: int, drain_seconds: int) -> None:
    """Serves until SIGTERM or SIGINT, then gives the requests under way `drain_seconds` to end."""
    _allow_many_sockets()
    # Once it has drained, uvicorn raises the signal again for the handler that was there before.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))

    def serve(app: Starlette | str) -> None:
        uvicorn.run(
            app,
            factory=isinstance(app, str),
            host=host,
            port=port,
            workers=workers,
            http=LendingProtocol,
            ws="none",
            log_config={
                **LOGGING_CONFIG,
                "loggers": {**LOGGING_CONFIG["loggers"], "unspool": LOGGING_CONFIG["loggers"]["uvicorn"]},
            },
            timeout_graceful_shutdown=drain_seconds,
            # Longer than load balancers keep an idle connection, so that they never reuse one as it closes.
            timeout_keep_alive=75,
        )

    if workers == 1:
        serve(_app(model, settings))
        return
    # A wrong setting should be one clear error here, and not a traceback from every worker.
    _app(model, settings)
    gc.unfreeze()
    gc.collect()
    with tempfile.TemporaryDirectory(prefix="unspool-workers-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        os.environ[_MODEL_VARIABLE] = path = os.path.join(folder, "model.pickle")
        Path(path).write_bytes(pickle.dumps(model))
        os.environ[_SETTINGS_VARIABLE] = TypeAdapter(Settings).dump_json(settings).decode()
        serve(f"{__name__}:worker_app")


def worker_app() -> Starlette:
    settings = TypeAdapter(Settings).validate_json(os.environ[_SETTINGS_VARIABLE])
    return _app(pickle.loads(Path(os.environ[_MODEL_VARIABLE]).read_bytes()), settings)


def _app(model: Model, settings: Settings) -> Starlette:
    location = settings.engine_url or settings.source
    app = create_app(
        model,
        open_engine(
            settings.engine,
            location,
            api_key=settings.engine_api_key,
            timeout=settings.engine_timeout,
            model=settings.engine_model,
            dialect=settings.dialect,
            revision=settings.revision,
            vocabulary_size=len(model.vocabulary),
        ),
        name=settings.names,
        store_url=settings.store_url,
        api_key=settings.api_key,
        reasoning_field=settings.reasoning_field,
        limits=settings.limits,
        constrain=settings.constrain,
    )
    _warm_up(model)
    # Otherwise each full collection would go through all that is loaded by now, while every stream waits.
    gc.collect()
    gc.freeze()
    # An agent's request makes thousands of objects that die with it, and by default every 700 start a collection.
    gc.set_threshold(10_000)
    # The loop gives up the GIL at each socket call, and by default would wait 5 ms for a busy thread to give it back.
    sys.setswitchinterval(0.0002)
    return app


def _warm_up(model: Model) -> None:
    """The first rendering compiles the template and probes it, and the first strict call imports its validator."""
    violation({}, "{}")
    for tools in None, [{"name": "tool"}]:
        with suppress(RequestError):
            model.render([{"role": "user", "content": "Hi"}], tools)


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2**16 if hard < 0 else min(hard, 2**16)), hard))
