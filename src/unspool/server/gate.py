"""Who is let in. A request passes these in order, and each may refuse it.

1. `Front` takes every request: it gives it an id, checks its origin and, at the end, writes its log line.
2. `RequireKey` stands before the routes that ask for a key.
3. `Gate` stands before those that do work, and keeps to the limit on concurrent requests.
"""

import asyncio
import hmac
from collections.abc import Awaitable, Mapping
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unspool.errors import BackendError
from unspool.server.errors import HttpError, for_route
from unspool.server.exchange import Exchange, Handler
from unspool.server.limits import Limits
from unspool.server.link import link_of
from unspool.server.log import CURRENT_REQUEST, RequestMark, request_id
from unspool.server.metrics import Metrics
from unspool.server.observation import CLIENT_LEFT, OBSERVATION, Observation
from unspool.server.origins import Origins, RawHeaders, cors_headers, preflight_headers
from unspool.server.tracing import Tracer

_UNTRACED = ("/health", "/metrics")
_LONGEST_ORIGIN = 200


def refusal(scope: Scope, error: BaseException, headers: Mapping[str, str] | None = None) -> Response:
    """The response for an error, in the shape that the route's clients read."""
    observation: Observation = scope[OBSERVATION]
    status, body = observation.fail(error)
    return JSONResponse(for_route(scope["path"], status, body), status, headers)


class Front:
    """Observes each request, and refuses those of foreign web pages. It adds headers, and never touches a body."""

    def __init__(self, app: ASGIApp, origins: Origins, metrics: Metrics, tracer: Tracer | None) -> None:
        self._app = app
        self._origins = origins
        self._metrics = metrics
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        id = request_id(headers.get(b"x-request-id"))
        scope[OBSERVATION] = observation = Observation(id, scope, self._metrics)
        added = observation.reply_headers
        if b"anthropic-version" in headers:
            added.append((b"request-id", id.encode()))  # where Anthropic's SDKs look
        span = None
        if self._tracer and not scope["path"].endswith(_UNTRACED):
            span, scope["headers"] = self._tracer.start(scope["method"], scope["headers"])

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                observation.status = message["status"]
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        app = self._app
        if (origin := headers.get(b"origin")) is not None:
            app = self._for_page(scope, origin, headers, added)
        link = link_of(scope)
        token = CURRENT_REQUEST.set(mark := RequestMark(id))
        try:
            await app(scope, receive, send_with_headers)
        except Exception as error:
            has_started = observation.status != CLIENT_LEFT
            response = refusal(scope, error)
            if not has_started:
                await response(scope, receive, send_with_headers)
        finally:
            mark.is_open = False
            CURRENT_REQUEST.reset(token)
            del scope[OBSERVATION]  # which refers to the scope
            if link:  # it is counted and logged along with the others, once its last bytes are out
                link.transport.outbox.add(observation.end)
            else:
                observation.end()
            if self._tracer and span:
                self._tracer.end(span, observation.span_name(), observation.span_attributes())

    def _for_page(self, scope: Scope, origin: bytes, headers: dict[bytes, bytes], added: RawHeaders) -> ASGIApp:
        """What answers a web page's request. The headers that its reply needs go into `added`."""
        if not self._origins.allow(origin):
            # It is a site's name and no user's text, and the operator needs it for the flag.
            page = quote(origin[:_LONGEST_ORIGIN], safe=":/[]")
            message = f"Pages from {page} may not call this server. Start it with --allow-origin to let them."
            return refusal(scope, HttpError(message, status=403, code="origin_not_allowed"))
        added += cors_headers(origin)
        if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
            added += preflight_headers(headers)
            return Response(status_code=204)
        return self._app


class Shortcut:
    """Hands a POST to the endpoint that has just its path, past Starlette's routers and middleware, to save time.

    It does so only under `unspool serve`. Elsewhere a user's own routes and middleware count on the routers.
    """

    def __init__(self, app: ASGIApp, endpoints: Mapping[str, ASGIApp]) -> None:
        self._app = app
        self._endpoints = endpoints

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app = self._app
        if link_of(scope) and scope["method"] == "POST":
            app = self._endpoints.get(scope["path"], app)
        return app(scope, receive, send)


class RequireKey:
    """Lets through the requests that have the key, as a bearer token or as `x-api-key`. Errors give its `name`."""

    def __init__(self, app: ASGIApp, key: str, name: str = "API key") -> None:
        self._name = name
        self._app = app
        self._key = key.strip().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in keys):
            await self._app(scope, receive, send)
        else:
            remedy = "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            message = f"The {self._name} is missing or wrong. {remedy}"
            error = HttpError(message, status=401, code="invalid_api_key")
            await refusal(scope, error, {"www-authenticate": "Bearer"})(scope, receive, send)


class Gate:
    """Admits requests up to the limit, and sees that each gets an answer whatever happens."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._metrics = metrics
        self._active = 0

    def endpoint(self, name: str, handler: Handler) -> ASGIApp:
        """The handler as an ASGI app behind this gate. `name` is what metrics and spans call it."""
        return _Endpoint(self, name, handler)

    async def serve(self, name: str, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._limits)
        exchange.observation.endpoint = name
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
            exchange.observation.status = exchange.status


class _Endpoint:
    """A handler as an ASGI app. Starlette passes the raw call only to what is not a function."""

    def __init__(self, gate: Gate, name: str, handler: Handler) -> None:
        self._gate = gate
        self._name = name
        self._handler = handler

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._gate.serve(self._name, self._handler, scope, receive, send)
