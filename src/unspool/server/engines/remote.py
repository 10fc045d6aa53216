"""What the engines that are reached over HTTP share: the connection, its faults, and server-sent events."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import cached_property
from time import monotonic
from typing import Any, ClassVar, TypeVar

import aiohttp
import msgspec

from unspool.errors import InputError, RequestError, UnspoolError
from unspool.openai import BackendError, BackendOutput
from unspool.server.engines.protocol import Dialect, Sampling

T = TypeVar("T")

logger = logging.getLogger("unspool.server")

# Turns the frames that arrived together into as few outputs as it can, since each output costs a write to the client.
Reader = Callable[[list[Any]], list[BackendOutput]]

_PROBE_SECONDS = 5.0
_CARD_SECONDS = 30.0


class RemoteEngine(ABC):
    """An engine at `url`. `timeout` is how many seconds it may be silent, before its first token or between two."""

    generate_path: ClassVar[str]
    frame_decoder: ClassVar[msgspec.json.Decoder[Any]]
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
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._timeout = timeout
        self._card: dict[str, Any] = {}
        self._card_expires = 0.0

    @abstractmethod
    async def _generate_body(self, prompt: list[int], sampling: Sampling) -> dict[str, Any]: ...

    @abstractmethod
    def _reader(self, sampling: Sampling, index: int) -> Reader: ...

    @abstractmethod
    async def embed(self, inputs: list[list[int]]) -> list[list[float]]: ...

    async def generate(self, prompt: list[int], sampling: Sampling, index: int) -> AsyncGenerator[BackendOutput, None]:
        read, decoder = self._reader(sampling, index), self.frame_decoder
        async with self._request(self.generate_path, await self._generate_body(prompt, sampling)) as (response, watch):
            receive, unfinished = response.content.readany, b""
            while data := await receive():
                data = unfinished + data
                try:
                    # Nearly always, a read is exactly one frame.
                    frames, fault, unfinished = [decoder.decode(data.removeprefix(b"data:"))], None, b""
                except msgspec.DecodeError:
                    *lines, unfinished = data.split(b"\n")
                    frames, fault = _frames(lines, decoder)
                for output in read(frames):
                    # Time spent on a slow client is not the engine's.
                    watch.ticks = None
                    yield output
                    if output.finish_reason is not None:
                        return
                    watch.ticks = 0
                if fault is not None:
                    raise fault
        raise _ended_early()

    async def context_length(self) -> int | None:
        length = (await self._model_card()).get("max_model_len")
        return length if isinstance(length, int) else None

    async def check_health(self) -> None:
        try:
            async with asyncio.timeout(_PROBE_SECONDS), self._request("/health"):
                pass
        except TimeoutError:
            raise BackendError("The engine does not answer its health check.", 503) from None

    async def aclose(self) -> None:
        await self._session.close()

    async def _model_card(self) -> dict[str, Any]:
        """The engine's entry for its model, or {}. It expires, since the engine may restart with other settings."""
        if monotonic() >= self._card_expires:
            if self._card:
                # The old one will do for the requests that come while this one asks.
                self._card_expires = monotonic() + _CARD_SECONDS
            async with self._request("/v1/models", optional=True) as (response, _):
                found = response.status == 200
                self._card = dict(msgspec.json.decode(await response.read())["data"][0]) if found else {}
            self._card_expires = monotonic() + _CARD_SECONDS
        return self._card

    async def _post(self, path: str, body: object, answer: type[T]) -> T:
        async with self._request(path, body) as (response, _):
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
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            # Twice this is all that is read ahead of a slow client.
            read_bufsize=2**15,
        )

    @asynccontextmanager
    async def _request(
        self, path: str, body: object = None, *, optional: bool = False
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, "_Watch"]]:
        """A GET, or with a body a POST. Whatever goes wrong, here or in reading the answer, becomes our own error."""
        method, data = ("GET", None) if body is None else ("POST", aiohttp.BytesPayload(msgspec.json.encode(body)))
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._session.request(method, self._url + path, data=data, allow_redirects=False)
            async with response:
                with closing(_Watch(response.content, self._timeout)) as watch:
                    if response.status != 200 and not (optional and response.status in (404, 405, 501)):
                        raise engine_error(response.status, _error_in(await response.read())[1])
                    yield response, watch
        except UnspoolError:
            raise
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            # The engine's address goes to the log only.
            logger.warning("Cannot connect to %s: %s", self._url, error)
            self._card, self._card_expires = {}, 0.0
            raise BackendError("The engine cannot be reached.", 503) from error
        except TimeoutError as error:
            raise BackendError(f"The engine made no progress for {self._timeout:g} seconds.", 504) from error
        except aiohttp.ClientError as error:
            raise BackendError("The connection to the engine broke.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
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
    if status in (400, 413, 422, 501):
        return RequestError(f"The engine refused the request: {message}")
    if status in (429, 503):
        return BackendError(f"The engine is unavailable: {message}", 503)
    return BackendError(f"The engine failed{f' with status {status}' if status else ''}: {message}")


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
