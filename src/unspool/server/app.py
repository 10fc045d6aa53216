"""The ASGI app: its routes, and who is let in."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from unspool.engines.adapter import Engine, as_client
from unspool.engines.interface import EngineClient
from unspool.errors import BackendError, InputError, UnspoolError
from unspool.formats.writing import write_turn
from unspool.model import Model
from unspool.policy import Constrain, make_policy
from unspool.server.archive import Archive
from unspool.server.errors import HttpError, error_body, explain, for_route, logger
from unspool.server.exchange import Exchange, Handler
from unspool.server.limits import Limits
from unspool.server.metrics import CONTENT_TYPE, Metrics
from unspool.server.names import Names
from unspool.server.reply import Resources
from unspool.server.scheduler import Scheduler
from unspool.server.service import Service
from unspool.server.store import open_store
from unspool.signatures import Json

_CARD_SECONDS = 2


def create_app(
    model: Model,
    engine: Engine | EngineClient,
    *,
    name: str | Sequence[str],
    api_key: str | None = None,
    reasoning_field: str = "reasoning_content",
    hold: int | None = 512,
    limits: Limits | None = None,
    keep_alive: float = 5.0,
    constrain: Constrain = "auto",
    store_url: str | None = None,
    sampling: Json | None = None,
    chat_template_kwargs: Json | None = None,
    thinking_budget: int | None = None,
) -> Starlette:
    """A server that offers `model`, as run by `engine`. It closes the engine as it shuts down.

    `name` is one name or several; "*" stands for any. A stream that has been silent for between one and two times
    `keep_alive` seconds gets a sign of life. Responses are stored in memory, or in the Redis or Valkey at `store_url`.
    `sampling`, `chat_template_kwargs` and `thinking_budget` are defaults, which a request overrides.
    """
    if api_key is not None and not api_key.strip():
        raise InputError("The API key is empty. Give a key, or leave it out to let everyone in.")
    limits = limits or Limits()
    metrics = Metrics()
    client = as_client(engine)
    names, store = Names(name), open_store(store_url, limits)
    policy = make_policy(
        model,
        constrain=constrain,
        hold=hold,
        sampling=sampling,
        chat_template_kwargs=chat_template_kwargs,
        thinking_budget=thinking_budget,
    )
    service = Service(
        Resources(model=model, engine=client, scheduler=Scheduler(), metrics=metrics, keep_alive=keep_alive),
        policy=policy,
        names=names,
        archive=Archive(store, limits),
        limits=limits,
        reasoning_field=reasoning_field,
    )
    gate = _Gate(limits, metrics)
    created = int(time.time())

    async def cards(ids: list[str]) -> list[dict[str, Any]]:
        length = None
        with suppress(UnspoolError, TimeoutError):  # clients list the models before the engine is up
            length = (await asyncio.wait_for(client.info(), _CARD_SECONDS)).context_length
        # vLLM has the first of these names, and OpenRouter the second.
        rest = {"created": created, "owned_by": "unspool", "max_model_len": length, "context_length": length}
        return [{"id": id, "object": "model", **rest} for id in ids]

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await cards(names.listed)})

    async def one_model(request: Request) -> Response:
        return JSONResponse((await cards([names.answer_to(request.path_params["name"])]))[0])

    async def health(request: Request) -> Response:
        try:
            await client.check_health()
        except UnspoolError as error:
            raise BackendError(str(error), 503) from error
        return JSONResponse({"status": "ok"})

    async def report(request: Request) -> Response:
        return Response(metrics.report(), media_type=CONTENT_TYPE)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        calls = [("NAME", {"KEY": "VALUE"})] if model.format.reads_calls else []
        example = write_turn(model.format, "REASONING", "ANSWER", calls)
        logger.info("The format comes from the %s. A turn is written %r.", model.format_source, example)
        if not model.vocabulary.checkpoint.chat_templates:
            logger.warning(
                "The model has no chat template, so it takes only /v1/completions and /v1/embeddings. "
                "For chat, give one with --chat-template."
            )
        await client.open()
        yield
        await client.aclose()
        await store.aclose()

    api = [
        Route("/chat/completions", _Endpoint(gate, service.chat), methods=["POST"]),
        Route("/responses", _Endpoint(gate, service.responses), methods=["POST"]),
        Route("/responses/{id}", _Endpoint(gate, service.stored_response), methods=["GET"]),
        Route("/responses/{id}", _Endpoint(gate, service.delete_response), methods=["DELETE"]),
        Route("/messages", _Endpoint(gate, service.messages), methods=["POST"]),
        Route("/messages/count_tokens", _Endpoint(gate, service.count_tokens), methods=["POST"]),
        Route("/completions", _Endpoint(gate, service.completions), methods=["POST"]),
        Route("/embeddings", _Endpoint(gate, service.embeddings), methods=["POST"]),
        Route("/models", models),
        Route("/models/{name:path}", one_model),
    ]
    guard = [Middleware(_RequireKey, api_key)] if api_key else []
    return Starlette(
        routes=[Mount("/v1", Router(api), middleware=guard), Route("/health", health), Route("/metrics", report)],
        exception_handlers={HTTPException: _no_route, UnspoolError: _failed},
        lifespan=lifespan,
    )


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.strip().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in keys):
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            body = for_route(scope["path"], 401, error_body(message, 401, code="invalid_api_key"))
            await JSONResponse(body, 401, {"www-authenticate": "Bearer"})(scope, receive, send)


class _Gate:
    """Admits requests up to the limit, and sees that each gets an answer whatever happens."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._metrics = metrics
        self._active = 0

    async def serve(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._limits)
        self._active += 1
        self._metrics.active.inc()
        try:
            if self._active > self._limits.concurrent_requests:
                message = f"The server is at its limit of {self._limits.concurrent_requests} requests. Try again soon."
                raise HttpError(message, status=429, code="rate_limit_exceeded")
            await exchange.run(handler)
        except asyncio.CancelledError:  # the task ends here all the same, and uvicorn would log a traceback for each
            await exchange.fail(BackendError("The server shut down before the generation ended.", 503))
        except Exception as error:
            await exchange.fail(error)
        finally:
            self._active -= 1
            self._metrics.active.dec()
            self._metrics.requests.labels(handler.__name__, exchange.status).inc()


class _Endpoint:
    """Starlette passes the raw ASGI call to whatever is not a function."""

    def __init__(self, gate: _Gate, handler: Handler) -> None:
        self._gate = gate
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gate.serve(self._handler, scope, receive, send)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    body = error_body(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    return JSONResponse(for_route(request.url.path, error.status_code, body), error.status_code, error.headers)


async def _failed(request: Request, error: Exception) -> Response:
    status, body = explain(error)
    return JSONResponse(body, status)
