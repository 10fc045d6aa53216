"""What the engines that are reached over HTTP share: their models, their faults, and server-sent events."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from unspool.backend import BackendOutput
from unspool.chat.engine_info import Dialect, EngineInfo
from unspool.chat.sampling import Sampling
from unspool.engines.errors import ended_early, engine_error, logger
from unspool.engines.http import Client, Transfer, Unreachable
from unspool.engines.interface import EngineClient, Flow, Receiver
from unspool.errors import BackendError, InputError, UnspoolError

T = TypeVar("T")

# An id, or a number of tokens.
Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# Turns the frames that arrived together into as few outputs as it can, since each output costs a write to the client.
# Its second argument says that no more will come.
Reader = Callable[[list[Any], bool], list[BackendOutput]]

_PROBE_SECONDS = 5.0
_CARD_SECONDS = 30.0
# Stands in a body for the constraint. No other JSON holds this byte.
_GAP = b"\0"
_SHARED_SECONDS = 1.0
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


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


class RemoteEngine(EngineClient):
    """An engine at `url`. `timeout` is how many seconds it may be silent, before its first token or between two."""

    generate_path: ClassVar[str]
    frame_decoder: ClassVar[msgspec.json.Decoder[Any]]
    # The first is the default.
    dialects: ClassVar[tuple[Dialect, ...]]
    # The engine's field for "schema", for "gbnf" and for each of its dialects.
    constraint_fields: ClassVar[Mapping[str, str]]
    schema_is_text: ClassVar[bool] = False
    reuses_connections: ClassVar[bool] = True
    drops_ids: ClassVar[bool] = False

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float = 300.0,
        model: str | None = None,
        dialect: Dialect | None = None,
    ) -> None:
        self._client = Client(url, api_key, timeout, self.reuses_connections)
        self.timeout = timeout
        self.dialect = dialect or self.dialects[0]
        if self.dialect not in self.dialects:
            raise InputError(f"This engine's grammar dialect is {' or '.join(self.dialects)}, not {dialect}.")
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

    async def start(self, prompt: list[int], sampling: Sampling, index: int, receiver: Receiver) -> Flow:
        card, (field, constraint) = await self._card(), self._constraint(sampling)
        body = self._generate_body(card, prompt, sampling, {field: msgspec.Raw(_GAP)} if field else {})
        head, _, tail = msgspec.json.encode(body).partition(_GAP)
        refusal = partial(self._refusal, card, self.generate_path)
        events = _Events(self.frame_decoder, self._reader(sampling, index), refusal, receiver)
        with self._asking():
            events.transfer = await self._client.send(
                self.generate_path, (head, constraint, tail), events, sampling.headers
            )
        return events

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        return [_normalized(vector) for vector in await self._embed(await self._card(), inputs)]

    async def info(self) -> EngineInfo:
        card = await self._card()
        return EngineInfo(context_length=card.max_model_len, dialect=self.dialect, drops_ids=self.drops_ids)

    async def check_health(self) -> None:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._fetch("/health")
                await self._card()
        except TimeoutError:
            raise BackendError("The engine does not answer its health check.", 503) from None

    async def aclose(self) -> None:
        if self._lookup:
            self._lookup.cancel()
        await self._client.aclose()

    def _constraint(self, sampling: Sampling) -> tuple[str | None, bytes]:
        """Its field and its JSON. A request's choices start together, and share one encoding."""
        given = {self.dialect: sampling.constraint, "schema": sampling.json_schema}
        kind, value = next((each for each in given.items() if each[1] is not None), ("gbnf", sampling.grammar))
        if value is None:
            return None, b""
        if id(value) not in self._encoded:
            data = msgspec.json.encode(value)
            if kind == "schema" and self.schema_is_text:
                data = msgspec.json.encode(data.decode())
            self._encoded[id(value)] = value, data
            asyncio.get_running_loop().call_later(_SHARED_SECONDS, self._encoded.pop, id(value))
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
            with self._asking():
                return msgspec.json.decode(await self._fetch(path), type=answer)
        except NoRoute:
            return None

    async def _post(self, path: str, body: object, answer: type[T]) -> T:
        with self._asking():
            return msgspec.json.decode(await self._fetch(path, msgspec.json.encode(body)), type=answer)

    async def _fetch(self, path: str, *body: bytes) -> bytes:
        with self._asking():
            status, answer = await self._client.fetch(path, *body)
        if status != 200:
            raise self._refusal(await self._card() if body else None, path, status, answer)
        return answer

    def _refusal(self, card: Card | None, path: str, status: int, answer: bytes) -> UnspoolError:
        """`card` is that of the model that a POST was for."""
        refusal = engine_error(status, _error_in(answer)[1])
        # To a POST, a 404 with an error of the engine's own is about the model.
        is_absent = status in (404, 405, 501) and not (card and b'"error"' in answer)
        return NoRoute(str(refusal)) if is_absent else refusal

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Unreachable:
            self._card_expires = 0.0
            raise
        except _UNREADABLE as error:
            raise _ours(error) from None


class _Events:
    """One generation: the listener to its connection, and its `Flow`."""

    transfer: Transfer

    def __init__(
        self,
        decoder: msgspec.json.Decoder[Any],
        read: Reader,
        refusal: Callable[[int, bytes], UnspoolError],
        receiver: Receiver,
    ) -> None:
        self._decoder, self._read, self._refusal = decoder, read, refusal
        self._receiver: Receiver | None = receiver
        self._unfinished = b""

    def read(self, data: bytes) -> None:
        data, fault = self._unfinished + data, None
        try:
            try:
                # Nearly always, a read is exactly one frame.
                frames, self._unfinished = [self._decoder.decode(data.removeprefix(b"data:"))], b""
            except msgspec.DecodeError:
                *lines, self._unfinished = data.split(b"\n")
                frames, fault = _frames(lines, self._decoder)
        except _UNREADABLE as error:
            frames, fault = [], _ours(error)
        self._hand_on(frames, fault)

    def end(self, status: int, body: bytes) -> None:
        self._hand_on([], ended_early() if status == 200 else self._refusal(status, body))

    def fail(self, error: Exception) -> None:
        if receiver := self._receiver:
            self.close()
            receiver.fail(error)

    def pause(self) -> None:
        self.transfer.pause()

    def resume(self) -> None:
        self.transfer.resume()

    def close(self) -> None:
        self._receiver = None
        self.transfer.cancel()

    def _hand_on(self, frames: list[Any], fault: Exception | None) -> None:
        try:
            for output in self._read(frames, fault is not None):
                scores, receiver = output.logprobs, self._receiver
                if receiver is None:
                    return
                if isinstance(scores, list) and output.text is None and len(scores) != len(output.token_ids):
                    raise engine_error(None, "Its logprobs do not match its tokens.")
                if output.finish_reason is not None:
                    self._receiver = None
                    self.transfer.release()
                receiver.receive(output)
        except (UnspoolError, *_UNREADABLE) as error:
            fault = _ours(error)
        if fault:
            self.fail(fault)


def _normalized(vector: list[float]) -> list[float]:
    """Whether an engine does this depends on the model's files and on its own flags."""
    length = math.hypot(*vector)
    return vector if length == 0 or math.isclose(length, 1, abs_tol=1e-6) else [each / length for each in vector]


def _ours(error: Exception) -> UnspoolError:
    if isinstance(error, UnspoolError):
        return error
    return BackendError(f"The engine's answer cannot be read ({error!r}). Is --engine right?")


def _frames(lines: list[bytes], decoder: msgspec.json.Decoder[T]) -> tuple[list[T], UnspoolError | None]:
    """The frames up to the first that is not an output, and what that one means if the generation is still open."""
    frames: list[T] = []
    for line in lines:
        if line.startswith(b"data:"):
            try:
                frames.append(decoder.decode(line[5:]))
            except msgspec.DecodeError:
                return frames, ended_early() if line[5:].strip() == b"[DONE]" else engine_error(*_error_in(line[5:]))
    return frames, None


def _error_in(body: bytes) -> tuple[object, str]:
    """The status and the message of an error body or frame."""
    try:
        error = msgspec.json.decode(body)["error"]
        return (error.get("code"), str(error["message"])) if isinstance(error, dict) else (None, str(error))
    except _UNREADABLE:
        return None, f"It sent {body[:200].decode(errors='replace')!r}. Is --engine right?"
