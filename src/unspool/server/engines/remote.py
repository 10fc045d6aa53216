"""What the engines that are reached over HTTP share: the connection, its faults, and server-sent events."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, ClassVar

import aiohttp
import orjson

from unspool.errors import InputError, RequestError, UnspoolError
from unspool.openai import BackendError, BackendOutput
from unspool.server.engines.protocol import Sampling

logger = logging.getLogger("unspool.server")

# Turns the frames that arrived together into as few outputs as it can, since each output costs a write to the client.
Reader = Callable[[list[Any]], list[BackendOutput]]

_PROBE_SECONDS = 5.0
_CARD_SECONDS = 30.0


class RemoteEngine(ABC):
    """An engine at `url`. `timeout` is how many seconds it may be silent, before its first token or between two."""

    generate_path: ClassVar[str]
    reuses_connections: ClassVar[bool] = True

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float = 300.0) -> None:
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
        read = self._reader(sampling, index)
        async with self._request(self.generate_path, await self._generate_body(prompt, sampling)) as response:
            unfinished = b""
            progressed = time.monotonic()
            while data := await response.content.readany():
                *lines, unfinished = (unfinished + data).split(b"\n")
                frames, error = _frames(lines)
                for output in read(frames) if frames else ():
                    yield output
                    if output.finish_reason is not None:
                        return
                    progressed = time.monotonic()
                if error:
                    raise error
                # Pings keep the socket's own timer from running out.
                if time.monotonic() - progressed > self._timeout:
                    raise TimeoutError
        raise BackendError("The engine's stream ended before the generation did.")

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
        if time.monotonic() >= self._card_expires:
            async with self._request("/v1/models", optional=True) as response:
                self._card = dict(orjson.loads(await response.read())["data"][0]) if response.status == 200 else {}
            self._card_expires = time.monotonic() + _CARD_SECONDS
        return self._card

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
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self._timeout),
            # Twice this is all that is read ahead of a slow client.
            read_bufsize=2**15,
        )

    @asynccontextmanager
    async def _request(
        self, path: str, body: object = None, *, optional: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A GET, or with a body a POST. Whatever goes wrong, here or in reading the answer, becomes our own error."""
        method, data = ("GET", None) if body is None else ("POST", aiohttp.BytesPayload(orjson.dumps(body)))
        try:
            async with self._session.request(method, self._url + path, data=data, allow_redirects=False) as response:
                if response.status != 200 and not (optional and response.status in (404, 405, 501)):
                    raise refusal(response.status, _message(await response.read()))
                yield response
        except UnspoolError:
            raise
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            # The engine's address goes to the log only.
            logger.warning("Cannot connect to %s: %s", self._url, error)
            self._card_expires = 0.0
            raise BackendError("The engine cannot be reached.", 503) from error
        except TimeoutError as error:
            raise BackendError(f"The engine made no progress for {self._timeout:g} seconds.", 504) from error
        except aiohttp.ClientError as error:
            raise BackendError("The connection to the engine broke.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BackendError(f"The engine's answer cannot be read ({error!r}). Is --engine right?") from error


def refusal(status: object, message: str) -> UnspoolError:
    """Our error for one of the engine's. Only a fault of the request is passed on as the client's."""
    if status in (400, 413, 422, 501):
        return RequestError(f"The engine refused the request: {message}")
    if status in (429, 503):
        return BackendError(f"The engine is unavailable: {message}", 503)
    return BackendError(f"The engine failed{f' with status {status}' if status else ''}: {message}")


def _frames(lines: list[bytes]) -> tuple[list[Any], UnspoolError | None]:
    """The frames up to the first that reports an error, and that error."""
    frames: list[Any] = []
    for line in lines:
        if line.startswith(b"data:") and not line.endswith((b"[DONE]", b"[DONE]\r")):
            frame = orjson.loads(line[5:])
            if "error" in frame:
                error = frame["error"]
                return frames, refusal(error.get("code") if isinstance(error, dict) else None, _message(line[5:]))
            frames.append(frame)
    return frames, None


def _message(body: bytes) -> str:
    try:
        error = orjson.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        return body[:300].decode(errors="replace")
