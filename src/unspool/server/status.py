"""The routes that tell of the server itself: its models, its health and its metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from unspool.engines.interface import EngineClient
from unspool.errors import BackendError, UnspoolError
from unspool.server.metrics import CONTENT_TYPE, Metrics
from unspool.server.names import Names
from unspool.server.observation import OBSERVATION
from unspool.server.store import Store

# How long these routes wait for what they can do without.
_CARD_SECONDS = 2.0
_PROBE_SECONDS = 1.0


class Status:
    """Each public method is the endpoint of a route."""

    def __init__(self, names: Names, engine: EngineClient, store: Store, metrics: Metrics) -> None:
        self._names = names
        self._engine = engine
        self._metrics = metrics
        self._created = int(time.time())
        self._engine_probe = _Probe(self._engine_is_up)
        self._store_probe = _Probe(store.is_up)

    async def models(self, request: Request) -> Response:
        request.scope[OBSERVATION].endpoint = "models"
        listed = self._names.listed
        page = {"has_more": False, "first_id": listed[0], "last_id": listed[-1]}
        return JSONResponse({"object": "list", "data": await self._cards(listed), **page})

    async def one_model(self, request: Request) -> Response:
        request.scope[OBSERVATION].endpoint = "models"
        [card] = await self._cards([self._names.answer_to(request.path_params["name"])])
        return JSONResponse(card)

    async def health(self, request: Request) -> Response:
        """A store that is down is no 503, or a load balancer would take every replica out, for chat as well."""
        request.scope[OBSERVATION].endpoint = "health"
        try:
            await self._engine.check_health()
        except UnspoolError as error:
            raise BackendError(str(error), 503) from error
        if await self._store_probe.result():
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "degraded", "store": "down"})

    async def metrics(self, request: Request) -> Response:
        request.scope[OBSERVATION].endpoint = "metrics"
        engine, store = await asyncio.gather(self._engine_probe.result(), self._store_probe.result())
        return Response(self._metrics.report(engine_is_up=engine, store_is_up=store), media_type=CONTENT_TYPE)

    async def _cards(self, ids: list[str]) -> list[dict[str, Any]]:
        """Each has the fields of OpenAI's, and then those that vLLM, OpenRouter and Anthropic add."""
        length = None
        with suppress(UnspoolError, TimeoutError):  # clients list the models before the engine is up
            length = (await asyncio.wait_for(self._engine.info(), _CARD_SECONDS)).context_length
        shared = {
            "object": "model",
            "created": self._created,
            "owned_by": "unspool",
            "max_model_len": length,
            "context_length": length,
            "type": "model",
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "max_input_tokens": length,
            "max_tokens": length,
        }
        return [{"id": id, **shared, "display_name": id} for id in ids]

    async def _engine_is_up(self) -> bool:
        try:
            await self._engine.check_health()
        except Exception:  # a user's engine may raise anything, and the metrics are most needed then
            return False
        return True


class _Probe:
    """Asks whether something is up, one question at a time. While an answer is slow in coming, the last one stands."""

    def __init__(self, ask: Callable[[], Awaitable[bool]]) -> None:
        self._ask = ask
        self._task: asyncio.Task[None] | None = None
        self._is_up = False

    async def result(self) -> bool:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._update())
        await asyncio.wait([self._task], timeout=_PROBE_SECONDS)
        return self._is_up

    async def _update(self) -> None:
        self._is_up = await self._ask()
