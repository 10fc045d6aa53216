"""The engine: it waits for cores at the handshake address, and gives each generation to the least busy."""

import asyncio
import ipaddress
import itertools
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

import msgspec
import zmq

from unspool.chat.engine_info import Dialect, EngineInfo
from unspool.chat.sampling import Sampling
from unspool.decoding.packed import PackedIds
from unspool.engines.errors import logger
from unspool.engines.interface import EngineClient, Flow, Receiver
from unspool.engines.vllm_core.core import Core
from unspool.engines.vllm_core.requests import RequestWriter
from unspool.engines.vllm_core.sockets import Reader, Socket, bound, each_message
from unspool.errors import BackendError, InputError, RequestError

# Ids that take about a tenth of a millisecond to write, from a list and from their bytes.
_LONG_PROMPT, _LONG_PACKED_PROMPT = 2**12, 2**16


class _Greeting(msgspec.Struct):
    status: str


class VllmCoreEngine(EngineClient):
    """Listens at `url` from now on. `timeout` is how many seconds a generation may go without a token."""

    def __init__(
        self, url: str, *, timeout: float = 300.0, dialect: Dialect | None = None, vocabulary_size: int | None = None
    ) -> None:
        self.dialect: Dialect = "structural_tag"
        if dialect not in (None, self.dialect):
            raise InputError(f"This engine's grammar dialect is {self.dialect}, not {dialect}.")
        self._writer = RequestWriter(vocabulary_size or 2**31)
        self.timeout = timeout
        self._host, self._port = _address(url)
        self._cores: dict[bytes, Core] = {}
        self._reader: Reader | None = None
        # An id that is in use would kill the core.
        self._names = map(f"{secrets.token_hex(4)}-{{:x}}".format, itertools.count())
        self._turn = asyncio.Lock()
        self._context: zmq.Context[Socket] = zmq.Context()
        try:
            # With the handover, a restarted core gets its rank even if its old connection has not been seen to end.
            self._handshake = bound(self._context, zmq.ROUTER, self._host, self._port, router_handover=1)
        except zmq.ZMQError as error:
            self._context.term()
            cause = os.strerror(error.errno or 0)
            remedy = "It must be a free port of this host: vLLM connects to us."
            raise InputError(f"Cannot listen at the engine's URL, {url}: {cause}. {remedy}") from None

    async def open(self) -> None:
        """Start to answer cores. They load their models only after that."""
        if self._reader is None:
            self._reader = each_message(self._handshake, self._greet)
            flags = f"--data-parallel-address {self._host.strip('[]')} --data-parallel-rpc-port {self._port}"
            logger.info("Waiting for: vllm serve MODEL --headless %s", flags)

    async def start(self, prompt: Sequence[int], sampling: Sampling, index: int, receiver: Receiver) -> Flow:
        longest = _LONG_PACKED_PROMPT if type(prompt) is PackedIds else _LONG_PROMPT
        if len(prompt) > longest or sampling.is_constrained:
            # One such request is written in a turn of the loop, so that many choices do not hold up the streams.
            async with self._turn:
                await asyncio.sleep(0)
        core = min(await self._ready(), key=lambda core: len(core.flows))
        name = next(self._names)
        request = self._writer.add(name, prompt, sampling, core.context_length)
        return core.start(name, request, index, sampling.logprobs, receiver)

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        raise RequestError("This server cannot make embeddings: it sends only generations to vLLM's core.")

    async def info(self) -> EngineInfo:
        return _info(min([core.context_length for core in await self._ready()]), self.dialect)

    async def check_health(self) -> None:
        await self._ready()

    async def aclose(self) -> None:
        while self._cores:
            self._cores.popitem()[1].close()
        (self._reader or self._handshake).close()
        await asyncio.to_thread(self._context.term)

    async def _ready(self) -> list[Core]:
        """The cores that take requests. If there is none, the error says why."""
        if ready := [core for core in self._cores.values() if core.fault is None]:
            return ready
        if self._handshake.closed:
            raise BackendError("The connection to the engine was closed.", 503)
        await self.open()
        faults = (core.fault for core in self._cores.values() if core.fault)
        raise BackendError(next(faults, "No engine core has connected since this server started."), 503)

    def _greet(self, frames: list[bytes]) -> None:
        """Tell a core that says HELLO, under its rank, where to connect. Its READY adds nothing that we need."""
        identity, status = frames[0], None
        with suppress(msgspec.DecodeError):
            status = msgspec.msgpack.decode(frames[-1], type=_Greeting).status
        if status != "HELLO" or len(identity) != 2:
            return
        rank = int.from_bytes(identity, "little")
        if old := self._cores.pop(identity, None):
            logger.warning("A new core takes the place of that of rank %d.", rank)
            old.close()
        core = self._cores[identity] = Core(self._context, self._host, rank)
        answer = {"addresses": core.addresses, "parallel_config": {}}
        self._handshake.send_multipart([identity, msgspec.msgpack.encode(answer)])


@lru_cache(maxsize=1)
def _info(context_length: int, dialect: Dialect) -> EngineInfo:
    remedy = "vLLM's core takes only images that its frontend has processed: use --engine vllm"
    return EngineInfo(context_length=context_length, dialect=dialect, image_remedy=remedy)


def _address(url: str) -> tuple[str, int]:
    """The host as ZeroMQ takes it, and the port."""
    try:
        parts = urlsplit(url)
        name, port = parts.hostname, parts.port
    except ValueError:
        name = port = None
    if not name or not port or url.removesuffix("/") != f"tcp://{parts.netloc}" or "@" in url:
        raise InputError(f"The engine's URL must be like tcp://127.0.0.1:29550, but is {url!r}.")
    try:
        # IPv4 comes first, as it does for vLLM.
        found = min(socket.getaddrinfo("0.0.0.0" if name == "*" else name, port), key=lambda each: each[0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"The host of the engine's URL, {name!r}, cannot be resolved: {error}.") from None
    host = ipaddress.ip_address(found[4][0])
    if host.is_unspecified:
        raise InputError(f"The engine's URL must name one address, since the core is told to connect to it: {url!r}.")
    if host.version == 6:
        return f"[{host}]", port
    return str(host), port
