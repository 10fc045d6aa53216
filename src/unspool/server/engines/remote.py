"""What the engines that are reached over HTTP share: the connection, its faults, and server-sent events."""

import asyncio
import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import cached_property, partial
from time import monotonic
from typing import Annotated, Any, ClassVar, TypeVar

import aiohttp
import msgspec

from unspool.errors import InputError, RequestError, UnspoolError
from unspool.openai import BackendError, BackendOutput
from unspool.server.engines.protocol import Dialect, Sampling
from unspool.server.errors import HttpError

T = TypeVar("T")

logger = logging.getLogger("unspool.server")

# An id, or a number of tokens.
Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# Turns the frames that arrived together into as few outputs as it can, since each output costs a write to the client.
# Its second argument says that no more will come.
Reader = Callable[[list[Any], bool], list[BackendOutput]]

_PROBE_SECONDS = 5.0
_CARD_SECONDS = 30.0
# Stands in a body for the constraint. No other JSON holds this byte.
_GAP = b"\0"
_SLICE_BYTES = 2**16
# The engines tell these faults of a request only in words, and llama.cpp gives some of them status 500.
_TOO_LONG = re.compile("maximum (context|model) length|(available|max) context size|too large to process")
_ONLY_EMBEDS = "does not logits computation"


class Card(msgspec.Struct):
    """An entry of the engine's list of models. That of a LoRA adapter has a `parent`."""

    id: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: Natural | None = None
    aliases: list[str] = []
    meta: dict[str, Any] | None = None


class _Cards(msgspec.Struct):
    data: list[Card]


class NoRoute(BackendError):
    """The engine does not have the route."""


class RemoteEngine(ABC):
    """An engine at `url`. `timeout` is how many seconds it may be silent, before its first token or between two."""

    generate_path: ClassVar[str]
    frame_decoder: ClassVar[msgspec.json.Decoder[Any]]
    # The first is the default.
    dialects: ClassVar[tuple[Dialect, ...]]
    # The engine's field for "schema", for "gbnf" and for each of its dialects.
    constraint_fields: ClassVar[Mapping[str, str]]
    schema_is_text: ClassVar[bool] = False
    reuses_connections: ClassVar[bool] = True

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float = 300.0,
        model: str | None = None,
        dialect: Dialect | None = None,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"The engine's URL must be like http://127.0.0.1:8080, but is {url!r}.")
        self.dialect = dialect or self.dialects[0]
        if self.dialect not in self.dialects:
            raise InputError(f"This engine's grammar dialect is {' or '.join(self.dialects)}, not {dialect}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._timeout = timeout
        self._model = model
        self._lookup: asyncio.Task[Card] | None = None
        self._card_expires = 0.0
        self._has_warned = False
        self._encoded: dict[int, tuple[object, bytes]] = {}

    @abstractmethod
    def _generate_body(
        self, card: Card, prompt: list[int], sampling: Sampling, constraint: Mapping[str, object]
    ) -> dict[str, Any]:
        """`constraint` has the field for the grammar or schema, if there is one."""

    @abstractmethod
    def _reader(self, sampling: Sampling, index: int) -> Reader: ...

    @abstractmethod
    async def _embed(self, card: Card, inputs: list[list[int]]) -> list[list[float]]: ...

    async def generate(self, prompt: list[int], sampling: Sampling, index: int) -> AsyncGenerator[BackendOutput, None]:
        read, decoder = self._reader(sampling, index), self.frame_decoder
        field, constraint = self._constraint(sampling)
        body = self._generate_body(await self._card(), prompt, sampling, {field: msgspec.Raw(_GAP)} if field else {})
        head, _, tail = msgspec.json.encode(body).partition(_GAP)
        async with self._request(self.generate_path, head, constraint, tail) as (response, watch):
            receive, unfinished = response.content.readany, b""
            fault: UnspoolError | None = None
            while fault is None:
                data = unfinished + (news := await receive())
                try:
                    # Nearly always, a read is exactly one frame.
                    frames, unfinished = [decoder.decode(data.removeprefix(b"data:"))], b""
                except msgspec.DecodeError:
                    *lines, unfinished = data.split(b"\n")
                    frames, fault = _frames(lines, decoder) if news else ([], _ended_early())
                for output in read(frames, fault is not None):
                    scores = output.logprobs
                    if isinstance(scores, list) and output.text is None and len(scores) != len(output.token_ids):
                        raise engine_error(None, "Its logprobs do not match its tokens.")
                    # Time spent on a slow client is not the engine's.
                    watch.ticks = None
                    yield output
                    if output.finish_reason is not None:
                        return
                    watch.ticks = 0
            raise fault

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        vectors = await self._embed(await self._card(), inputs)
        if len(vectors) != len(inputs):
            raise engine_error(None, f"It sent {len(vectors)} vectors for {len(inputs)} inputs.")
        return [_normalized(vector) for vector in vectors]

    async def context_length(self) -> int | None:
        return (await self._card()).max_model_len

    async def check_health(self) -> None:
        try:
            async with asyncio.timeout(_PROBE_SECONDS), self._request("/health"):
                await self._card()
        except TimeoutError:
            raise BackendError("The engine does not answer its health check.", 503) from None

    async def aclose(self) -> None:
        if self._lookup:
            self._lookup.cancel()
        await self._session.close()

    def _constraint(self, sampling: Sampling) -> tuple[str | None, bytes]:
        """Its field and its JSON. A request's choices start in one turn of the loop, and share one encoding."""
        given = {self.dialect: sampling.constraint, "schema": sampling.json_schema}
        kind, value = next((each for each in given.items() if each[1] is not None), ("gbnf", sampling.grammar))
        if value is None:
            return None, b""
        if id(value) not in self._encoded:
            data = msgspec.json.encode(value)
            if kind == "schema" and self.schema_is_text:
                data = msgspec.json.encode(data.decode())
            self._encoded[id(value)] = value, data
            asyncio.get_running_loop().call_soon(self._encoded.pop, id(value))
        return self.constraint_fields[kind], self._encoded[id(value)][1]

    async def _card(self) -> Card:
        """One lookup serves all requests until it expires, since the engine may restart with other settings."""
        if self._lookup is None or monotonic() >= self._card_expires:
            self._lookup, self._card_expires = asyncio.create_task(self._look_up()), math.inf
            self._lookup.add_done_callback(self._looked_up)
        return await asyncio.shield(self._lookup)

    def _looked_up(self, lookup: asyncio.Task[Card]) -> None:
        self._card_expires = 0.0 if lookup.cancelled() or lookup.exception() else monotonic() + _CARD_SECONDS

    async def _look_up(self) -> Card:
        cards = await self._cards()
        if not cards:
            return Card(self._model)
        names = ", ".join(repr(each.id) for each in cards)
        if self._model is None:
            models = [each for each in cards if each.parent in (None, each.id)] or cards
            if len({each.root or each.id for each in models}) > 1 and not self._has_warned:
                logger.warning("The engine has %s. Using %r; choose one with --engine-model.", names, models[0].id)
                self._has_warned = True
            return models[0]
        card = next((each for each in cards if self._model in (each.id, *each.aliases)), None)
        if card is None:
            # The names of the others go to the log only.
            logger.warning("The engine has %s. Choose one with --engine-model.", names)
            raise BackendError(f"The engine has no model or adapter {self._model!r}.", 503)
        if card.max_model_len is None:
            card.max_model_len = next((each.max_model_len for each in cards if each.id == card.parent), None)
        return card

    async def _cards(self) -> list[Card]:
        listing = await self._get("/v1/models", _Cards)
        return listing.data if listing else []

    async def _get(self, path: str, answer: type[T]) -> T | None:
        """None if there is no such route, as behind some routers."""
        try:
            async with self._request(path) as (response, _):
                return msgspec.json.decode(await response.read(), type=answer)
        except NoRoute:
            return None

    async def _post(self, path: str, body: object, answer: type[T]) -> T:
        async with self._request(path, msgspec.json.encode(body)) as (response, _):
            return msgspec.json.decode(await response.read(), type=answer)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        if self.reuses_connections:
            # Engines close idle connections after 5 s. Ours go first, so that no request meets one as it closes.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        else:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            # Connecting counts towards our own timeout: a busy engine's backlog of connections is part of its queue.
            timeout=aiohttp.ClientTimeout(),
            # Twice this is all that is read ahead of a slow client.
            read_bufsize=2**15,
        )

    @asynccontextmanager
    async def _request(self, path: str, *body: bytes) -> AsyncIterator[tuple[aiohttp.ClientResponse, "_Watch"]]:
        """A GET, or with a body a POST. Whatever goes wrong, here or in reading the answer, becomes our own error."""
        size = sum(map(len, body))
        send = partial(self._session.post, headers={"Content-Length": str(size)}) if body else self._session.get
        data = _slices(body) if size > _SLICE_BYTES else b"".join(body) or None
        try:
            async with asyncio.timeout(self._timeout):
                response = await send(self._url + path, data=data, allow_redirects=False)
            async with response:
                with closing(_Watch(response.content, self._timeout)) as watch:
                    if response.status != 200:
                        answer = await response.read()
                        refusal = engine_error(response.status, _error_in(answer)[1])
                        # To a POST, a 404 with an error of the engine's own is about the model.
                        absent = response.status in (404, 405, 501) and not (body and b'"error"' in answer)
                        raise NoRoute(str(refusal)) if absent else refusal
                    yield response, watch
        except UnspoolError:
            raise
        except aiohttp.ClientConnectorError as error:
            # The engine's address goes to the log only.
            logger.warning("Cannot connect to %s: %s", self._url, error)
            self._card_expires = 0.0
            raise BackendError("The engine cannot be reached.", 503) from error
        except TimeoutError as error:
            raise BackendError(f"The engine made no progress for {self._timeout:g} seconds.", 504) from error
        except aiohttp.ClientError as error:
            raise BackendError("The connection to the engine broke.") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BackendError(f"The engine's answer cannot be read ({error!r}). Is --engine right?") from error


class _Watch:
    """Fails a read once `timeout` seconds have passed without an output, which a ping is not.

    `ticks` counts tenths of that time, and is None while nobody reads. A socket timeout would restart a timer for
    every token, which costs more than parsing it.
    """

    def __init__(self, content: aiohttp.StreamReader, timeout: float) -> None:
        self.ticks: int | None = 0
        self._content = content
        self._tenth = timeout / 10
        self._tick()

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tenth, self._tick)
        if self.ticks is not None:
            self.ticks += 1
            if self.ticks > 10:
                self._content.set_exception(TimeoutError())


def engine_error(status: object, message: str) -> UnspoolError:
    """Our error for one of the engine's. Only a fault of the request is passed on as the client's."""
    if status in (400, 500) and _TOO_LONG.search(message):
        return HttpError(f"The engine refused the request: {message}", code="context_length_exceeded")
    if _ONLY_EMBEDS in message:
        return RequestError("The engine's model does not generate text.", "model")
    if status in (400, 413, 422, 501):
        return RequestError(f"The engine refused the request: {message}")
    if status in (429, 503):
        return BackendError(f"The engine is unavailable: {message}", 503)
    return BackendError(f"The engine failed{f' with status {status}' if status else ''}: {message}")


def _normalized(vector: list[float]) -> list[float]:
    """Whether an engine does this depends on the model's files and on its own flags."""
    length = math.hypot(*vector)
    return vector if length == 0 or math.isclose(length, 1, abs_tol=1e-6) else [each / length for each in vector]


async def _slices(parts: tuple[bytes, ...]) -> AsyncIterator[bytes]:
    """Written whole, a large constraint would be copied into the buffer of each choice's connection."""
    for part in parts:
        for start in range(0, len(part), _SLICE_BYTES):
            yield part[start : start + _SLICE_BYTES]


def _frames(lines: list[bytes], decoder: msgspec.json.Decoder[T]) -> tuple[list[T], UnspoolError | None]:
    """The frames up to the first that is not an output, and what that one means if the generation is still open."""
    frames: list[T] = []
    for line in lines:
        if line.startswith(b"data:"):
            try:
                frames.append(decoder.decode(line[5:]))
            except msgspec.DecodeError:
                return frames, _ended_early() if line[5:].strip() == b"[DONE]" else engine_error(*_error_in(line[5:]))
    return frames, None


def _ended_early() -> BackendError:
    return BackendError("The engine's stream ended before the generation did.")


def _error_in(body: bytes) -> tuple[object, str]:
    """The status and the message of an error body or frame."""
    try:
        error = msgspec.json.decode(body)["error"]
        return (error.get("code"), str(error["message"])) if isinstance(error, dict) else (None, str(error))
    except (ValueError, LookupError, TypeError):
        return None, f"It sent {body[:200].decode(errors='replace')!r}. Is --engine right?"
