"""The ASGI app: its parts, its routes, and what it does as it starts and ends."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route, Router
from starlette.types import ASGIApp

from unspool.engines.adapter import Engine, as_client
from unspool.engines.interface import EngineClient
from unspool.errors import InputError, UnspoolError
from unspool.formats.writing import write_turn
from unspool.model import Model
from unspool.policy import Constrain, make_policy
from unspool.server import workers
from unspool.server.archive import Archive
from unspool.server.episodes.service import Episodes, check_options
from unspool.server.errors import HttpError
from unspool.server.gate import Front, Gate, RequireKey, Shortcut, refusal
from unspool.server.limits import Limits
from unspool.server.log import logger
from unspool.server.metrics import Metrics
from unspool.server.names import Names
from unspool.server.origins import Origins
from unspool.server.recorder import Recorder
from unspool.server.reply import Resources
from unspool.server.scheduler import Scheduler
from unspool.server.service import Service
from unspool.server.status import Status
from unspool.server.store import Memory, MemoryStore, Store
from unspool.server.tracing import open_tracer
from unspool.signatures import Json


class _App(Starlette):
    """Starlette, with a `Shortcut` to some endpoints in front of all its layers."""

    shortcuts: dict[str, ASGIApp]

    def build_middleware_stack(self) -> ASGIApp:
        return Shortcut(super().build_middleware_stack(), self.shortcuts)


def create_app(
    model: Model,
    engine: Engine | EngineClient,
    *,
    name: str | Sequence[str],
    api_key: str | None = None,
    allow_origins: str | Sequence[str] = (),
    reasoning_field: str = "reasoning_content",
    hold: int | None = 512,
    limits: Limits | None = None,
    keep_alive: float = 5.0,
    constrain: Constrain = "auto",
    store_url: str | None = None,
    sampling: Json | None = None,
    chat_template_kwargs: Json | None = None,
    thinking_budget: int | None = None,
    record: str | os.PathLike[str] | None = None,
    episodes: bool = False,
    episodes_key: str | None = None,
) -> Starlette:
    """Make a server that offers `model`, as run by `engine`. It closes the engine as it shuts down.

    - `name` is one name or several; "*" stands for any.
    - `api_key` guards every route but /health and /metrics.
    - `allow_origins` are the web pages that may call, besides those on localhost.
    - `reasoning_field` is where Chat Completions has reasoning: "reasoning_content", "reasoning" or "both".
    - `hold` is how many characters of a streamed call are buffered before it begins to go out; None is all.
    - `keep_alive`: a stream that has been silent for between one and two times this many seconds gets a sign of life.
    - `constrain` says which requests get a grammar: "auto", "all" or "none".
    - `store_url` is a Redis or Valkey server for stored responses, which are otherwise in memory.
    - `sampling`, `chat_template_kwargs` and `thinking_budget` are defaults, which a request overrides.
    - `record` is a file to which each generation's prompt and output are added.
    - With `episodes`, requests that name one keep their ids, for a trainer who has the `episodes_key`.
    """
    if api_key is not None and not api_key.strip():
        raise InputError("The API key is empty. Give a key, or leave it out to let everyone in.")
    check_options(episodes, engine, api_key, episodes_key)
    limits = limits or Limits()
    names = Names(name)
    origins = Origins(allow_origins)
    metrics = Metrics(names.listed[0])
    client = as_client(engine)
    store = make_store(store_url, limits)
    policy_of = partial(
        make_policy,
        model,
        constrain=constrain,
        hold=hold,
        sampling=sampling,
        chat_template_kwargs=chat_template_kwargs,
        thinking_budget=thinking_budget,
    )
    recorder = None if record is None else Recorder(record, model)
    scheduler = Scheduler()
    kept = Episodes(model, policy_of(uses_checkpoint=False), limits, scheduler, store) if episodes else None
    service = Service(
        Resources(model=model, engine=client, scheduler=scheduler, recorder=recorder, keep_alive=keep_alive),
        policy=policy_of(),
        names=names,
        archive=Archive(store, limits),
        limits=limits,
        reasoning_field=reasoning_field,
        episodes=kept,
    )
    gate = Gate(limits, metrics)
    status = Status(names, client, store, metrics)
    api = _api(service, status, gate)
    routes = _routes(api, service, status, gate, api_key, has_episodes=episodes)
    if kept:
        routes += _trainers_routes(kept, gate, api_key, episodes_key)
    tracer = open_tracer()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        _log_model(model)
        async with AsyncExitStack() as stack:
            if tracer:
                stack.callback(tracer.close)
            stack.push_async_callback(store.aclose)
            await store.open()
            await client.open()
            stack.push_async_callback(client.aclose)
            yield

    app = _App(
        routes=routes,
        middleware=[Middleware(Front, origins, metrics, tracer)],
        exception_handlers={HTTPException: _no_route, UnspoolError: _failed},
        lifespan=lifespan,
    )
    app.shortcuts = {path: Front(each, origins, metrics, tracer) for path, each in _posts(api, api_key).items()}
    return app


def make_store(url: str | None, limits: Limits) -> Store:
    """The store at a URL, or else the one in memory, which several workers have in common."""
    if url is None:
        return workers.ParentsStore() if workers.is_worker() else MemoryStore(Memory(limits))
    try:
        from unspool.server.redis_store import RedisStore
    except ModuleNotFoundError as error:
        raise InputError("--store-url needs the extra `redis`: pip install '.[redis]' in a clone.") from error
    return RedisStore(url, limits)


def _api(service: Service, status: Status, gate: Gate) -> list[Route]:
    """The routes under /v1."""
    return [
        Route("/chat/completions", gate.endpoint("chat", service.chat), methods=["POST"]),
        Route("/responses", gate.endpoint("responses", service.responses), methods=["POST"]),
        Route("/responses/{id}", gate.endpoint("stored_response", service.stored_response), methods=["GET"]),
        Route("/responses/{id}", gate.endpoint("delete_response", service.delete_response), methods=["DELETE"]),
        Route("/messages", gate.endpoint("messages", service.messages), methods=["POST"]),
        Route("/messages/count_tokens", gate.endpoint("count_tokens", service.count_tokens), methods=["POST"]),
        Route("/completions", gate.endpoint("completions", service.completions), methods=["POST"]),
        Route("/embeddings", gate.endpoint("embeddings", service.embeddings), methods=["POST"]),
        Route("/models", status.models),
        Route("/models/{name:path}", status.one_model),
    ]


def _posts(api: list[Route], api_key: str | None) -> dict[str, ASGIApp]:
    """The endpoints for a POST under /v1, by their paths."""
    posts = {"/v1" + route.path: route.app for route in api if route.methods == {"POST"}}
    return {path: RequireKey(app, api_key) if api_key else app for path, app in posts.items()}


def _routes(
    api: list[Route], service: Service, status: Status, gate: Gate, api_key: str | None, *, has_episodes: bool
) -> list[BaseRoute]:
    guard = [Middleware(RequireKey, api_key)] if api_key else []
    bases = ["/v1", "/episodes/{episode}/v1"] if has_episodes else ["/v1"]
    return [
        *(Mount(base, Router(api), middleware=guard) for base in bases),
        Route("/tokenize", gate.endpoint("tokenize", service.tokenize), methods=["POST"], middleware=guard),
        Route("/detokenize", gate.endpoint("detokenize", service.detokenize), methods=["POST"], middleware=guard),
        Route("/health", status.health),
        Route("/metrics", status.metrics),
    ]


def _trainers_routes(episodes: Episodes, gate: Gate, api_key: str | None, key: str | None) -> list[BaseRoute]:
    """The API key never opens these, since the policy can read it."""
    path = "/episodes/{episode}"
    handlers = {"GET": episodes.get_episode, "PUT": episodes.put_episode, "DELETE": episodes.delete_episode}
    if api_key and not key:
        logger.warning("With --api-key and no --episodes-key, nobody can fetch an episode from this server.")
        return [Route(path, _needs_episodes_key, methods=list(handlers))]
    guard = [Middleware(RequireKey, key, "key of --episodes-key")] if key else []
    return [
        Route(path, gate.endpoint(f"{method.lower()}_episode", handler), methods=[method], middleware=guard)
        for method, handler in handlers.items()
    ]


async def _needs_episodes_key(request: Request) -> Response:
    raise HttpError("To read or change an episode, start the server with --episodes-key, and send that.", status=403)


def _log_model(model: Model) -> None:
    calls = [("NAME", {"KEY": "VALUE"})] if model.format.reads_calls else []
    example = write_turn(model.format, "REASONING", "ANSWER", calls)
    logger.info("The format comes from the %s. A turn is written %r.", model.format_source, example)
    if not model.vocabulary.checkpoint.chat_templates:
        logger.warning(
            "The model has no chat template, so it takes only /v1/completions and /v1/embeddings. "
            "For chat, give one with --chat-template."
        )


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    return refusal(request.scope, HttpError(message, status=error.status_code), error.headers)


async def _failed(request: Request, error: Exception) -> Response:
    return refusal(request.scope, error)
