"""What the engines that are reached over HTTP share: choosing the model, sending a request, and reading a refusal."""

import asyncio
import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from unspool.chat.engine_info import Dialect, EngineInfo, Vision
from unspool.chat.sampling import Sampling
from unspool.decoding.packed import PackedIds
from unspool.engines.errors import (
    UNREADABLE,
    KeyRefused,
    as_ours,
    check_native,
    engine_error,
    error_in,
    is_outage,
    is_proxys_page,
    logger,
    proxy_error,
)
from unspool.engines.events import EventStream, FrameReader
from unspool.engines.http import Client, Part, Unreachable
from unspool.engines.identity import ModelCheck
from unspool.engines.images import Respeller, with_images
from unspool.engines.interface import EngineClient, Flow, Receiver
from unspool.errors import BackendError, InputError, RequestError, UnspoolError

T = TypeVar("T")

# An id, or a number of tokens.
Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

# Stands in a request's body for its constraint, which is encoded apart. No other JSON holds this byte.
CONSTRAINT = msgspec.Raw(b"\0")
_encode_body = msgspec.json.Encoder(enc_hook=PackedIds.json).encode

# For how long what an engine has told of itself holds. It may restart with other settings.
_TARGET_SECONDS = 30.0
# For how long an encoded constraint is kept for the other choices of its request.
_SHARED_SECONDS = 1.0
# vllm-router reads the first, and SGLang's routers the second.
_SESSION_HEADERS = ("x-session-id", "x-smg-routing-key")


class Card(msgspec.Struct):
    """An entry of the engine's list of models. That of a LoRA adapter has a `parent`."""

    id: str | None = None
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: Natural | None = None
    aliases: list[str] = []
    meta: dict[str, Any] | None = None


class _Cards(msgspec.Struct):
    data: list[Card]


@dataclass(slots=True, kw_only=True)
class Target:
    """The model that requests go to, and what the engine has told of it. Each engine adds what else it needs."""

    card: Card
    dialect: Dialect | None
    context_length: int | None
    vocabulary_size: int | None = None
    vision: Vision | None = None
    info: EngineInfo | None = None  # the same for the planner, once it has asked


TargetT = TypeVar("TargetT", bound=Target)


class Request(NamedTuple):
    """A generation in an engine's own form. `constraint` is the value for which the `body` has `CONSTRAINT`."""

    path: str
    body: dict[str, Any]
    constraint: object
    reader: FrameReader


class NoRoute(BackendError):
    """The engine does not have the route."""


class RemoteEngine(EngineClient, Generic[TargetT]):
    """An engine at `url`. The arguments are those of `open_engine`."""

    name: ClassVar[str]
    # The first is the default.
    dialects: ClassVar[tuple[Dialect, ...]]
    native_fields: ClassVar[frozenset[str]]
    image_remedy: ClassVar[str]
    drops_ids: ClassVar[bool] = False
    reuses_connections: ClassVar[bool] = True
    health_seconds: ClassVar[float] = 5.0

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None,
        timeout: float,
        model: str | None,
        dialect: Dialect | None,
        check: ModelCheck,
        respeller: Respeller | None = None,
    ) -> None:
        if dialect and dialect not in self.dialects:
            raise InputError(f"This engine's grammar dialect is {' or '.join(self.dialects)}, not {dialect}.")
        self.timeout = timeout
        self._client = Client(url, api_key, timeout, self.reuses_connections)
        self._model = model
        self._dialect = dialect
        self._check = check
        self._respeller = respeller
        self._lookup: asyncio.Task[TargetT] | None = None
        self._lookup_expires = 0.0
        self._encoded: dict[int, tuple[object, bytes]] = {}

    @abstractmethod
    async def _describe(self, card: Card) -> TargetT:
        """Ask the engine for what its list of models does not tell."""

    @abstractmethod
    async def _detokenize(self, card: Card, ids: list[int]) -> str:
        """The engine's text for these ids, special tokens included."""

    @abstractmethod
    async def _request(self, target: TargetT, prompt: Sequence[int], sampling: Sampling, index: int) -> Request:
        """Put a generation into the engine's own form, or refuse it."""

    @abstractmethod
    async def _embed(self, target: TargetT, inputs: list[list[int]]) -> list[list[float]]:
        """A vector of any length for each input, in order."""

    async def info(self) -> EngineInfo:
        target = await self._target()
        if target.info is None:
            target.info = EngineInfo(
                context_length=target.context_length,
                dialect=target.dialect,
                drops_ids=self.drops_ids,
                vision=target.vision,
                image_remedy=self.image_remedy,
            )
        return target.info

    async def start(self, prompt: Sequence[int], sampling: Sampling, index: int, receiver: Receiver) -> Flow:
        check_native(self.name, sampling, self.native_fields)
        target = await self._target()
        request = await self._request(target, prompt, sampling, index)
        head, gap, tail = _encode_body(request.body).partition(CONSTRAINT)
        parts = (head, self._encode_once(request.constraint), tail) if gap else (head,)
        body: Sequence[Part] = with_images(parts, sampling.images) if sampling.images else parts
        stream = EventStream(request.reader, partial(self._refusal, target, request.path), receiver)
        with self._asking():
            stream.transfer = await self._client.send(request.path, body, stream, _headers(sampling))
        return stream

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        vectors = await self._embed(await self._target(), inputs)
        return [_normalized(vector) for vector in vectors]

    async def check_health(self) -> None:
        try:
            async with asyncio.timeout(self.health_seconds):
                await self._fetch("/health")
                await self._target()
        except TimeoutError:
            raise BackendError("The engine does not answer its health check.", 503) from None

    async def aclose(self) -> None:
        if self._lookup:
            self._lookup.cancel()
        await self._client.aclose()

    def _encode_once(self, constraint: object) -> bytes:
        """A constraint's JSON. It can be large, and a request's choices start together, so they share one copy."""
        key = id(constraint)
        if key not in self._encoded:
            self._encoded[key] = constraint, msgspec.json.encode(constraint)
            asyncio.get_running_loop().call_later(_SHARED_SECONDS, self._encoded.pop, key)
        return self._encoded[key][1]

    # Finding the model.

    async def _target(self) -> TargetT:
        """The result of the latest lookup, which serves all requests until it expires."""
        if self._lookup is None or monotonic() >= self._lookup_expires:
            self._lookup = asyncio.create_task(self._look_up())
            self._lookup_expires = math.inf
            self._lookup.add_done_callback(self._set_expiry)
        if self._lookup.done():
            return self._lookup.result()
        return await asyncio.shield(self._lookup)

    def _set_expiry(self, lookup: asyncio.Task[TargetT]) -> None:
        if lookup.cancelled() or lookup.exception():
            self._lookup_expires = 0.0
        else:
            self._lookup_expires = monotonic() + _TARGET_SECONDS

    async def _look_up(self) -> TargetT:
        card = self._choose(await self._cards())
        target = await self._describe(card)
        await self._check.run(target.vocabulary_size, partial(self._try_to_detokenize, card))
        return target

    async def _cards(self) -> list[Card]:
        """The engine's models and adapters. A router may not list any."""
        try:
            return (await self._get("/v1/models", _Cards)).data
        except NoRoute:
            return []

    def _choose(self, cards: list[Card]) -> Card:
        """The card of the model that the operator named, or of the only one. The others' names go to the log only."""
        if not cards:
            return Card(self._model)
        if self._model is None:
            fitting = [card for card in cards if card.parent in (None, card.id)] or cards
            if len({card.root or card.id for card in fitting}) == 1:
                return fitting[0]
            problem = "The engine has several models, and --engine-model names none of them."
        elif fitting := [card for card in cards if self._model in (card.id, *card.aliases)]:
            chosen = fitting[0]
            if base := next((card for card in cards if card.id == chosen.parent), None):
                chosen.max_model_len = chosen.max_model_len or base.max_model_len
            return chosen
        else:
            problem = f"The engine has no model or adapter {self._model!r}."
        logger.warning("The engine has %s. Choose one with --engine-model.", ", ".join(repr(c.id) for c in cards))
        raise BackendError(problem, 503)

    async def _try_to_detokenize(self, card: Card, ids: list[int]) -> str | None:
        """llama.cpp asks for no key at `/health` or `/v1/models`, so this is where a wrong one first shows."""
        with self._optional(unless=KeyRefused):
            return await self._detokenize(card, ids)
        return None

    # Requests whose answers come whole.

    async def _get(self, path: str, answer: type[T]) -> T:
        with self._asking():
            return msgspec.json.decode(await self._fetch(path), type=answer)

    async def _post(self, path: str, body: object, answer: type[T], target: TargetT | None = None) -> T:
        with self._asking():
            return msgspec.json.decode(await self._fetch(path, msgspec.json.encode(body), target=target), type=answer)

    async def _fetch(self, path: str, *body: Part, target: TargetT | None = None) -> bytes:
        with self._asking():
            status, answer = await self._client.fetch(path, *body)
        if status != 200:
            raise self._refusal(target, path, status, answer)
        return answer

    def _refusal(self, target: TargetT | None, path: str, status: int, answer: bytes) -> UnspoolError:
        """Our error for a response that is not a 200. `target` is given if the request was a task for the model."""
        if 300 <= status < 400:
            return BackendError("The engine's URL redirects. Give --engine-url the address that it leads to.")
        if status == 401:
            return KeyRefused()
        lacks_route = status in (404, 405, 501)
        # A proxy may keep to itself the routes that we only ask questions of.
        if is_proxys_page(status, answer) and (target or not lacks_route):
            return proxy_error(status, answer)
        # To a task, a 404 with an error of the engine's own is about the model.
        if lacks_route and not (target and b'"error"' in answer):
            return NoRoute(f"The engine has no route {path}. Are --engine and --engine-url right?")
        error = engine_error(status, error_in(answer)[1])
        if target is None and isinstance(error, RequestError):  # the question was ours, so the client is not at fault
            return BackendError(str(error))
        return error

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Around each exchange. An engine that cannot be reached may come back as another."""
        try:
            yield
        except Unreachable:
            self._lookup_expires = 0.0
            raise
        except UNREADABLE as error:
            raise as_ours(error) from None

    @contextmanager
    def _optional(self, unless: type[UnspoolError] | tuple[()] = ()) -> Iterator[None]:
        """Around a question that an engine or its router need not answer. To be down or busy is not to decline."""
        try:
            yield
        except UnspoolError as error:
            if isinstance(error, unless) or is_outage(error):
                raise


def _headers(sampling: Sampling) -> Mapping[str, str]:
    """The client's headers for routers and tracers, with its conversation named in the way of each router."""
    headers = sampling.headers
    if not headers and sampling.routing_key is None:
        return headers
    session = next((headers[name] for name in _SESSION_HEADERS if name in headers), None)
    if session is None and sampling.routing_key is not None:
        # It is any text, and may name a person.
        session = hashlib.sha256(sampling.routing_key.encode(errors="replace")).hexdigest()[:32]
    if session is None:
        return headers
    return {**dict.fromkeys(_SESSION_HEADERS, session), **headers}


def _normalized(vector: list[float]) -> list[float]:
    """The vector at unit length. Whether an engine sees to that depends on the model's files and on its own flags."""
    length = math.hypot(*vector)
    if length == 0 or math.isclose(length, 1, abs_tol=1e-6):
        return vector
    return [each / length for each in vector]
