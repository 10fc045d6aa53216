"""Engines that are written as an async generator, behind the one interface.

A user's own `Engine` is one, and so are the engines whose libraries give us nothing to be called back from.
"""

import asyncio
import math
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Protocol

from unspool.backend import BackendOutput
from unspool.chat.engine_info import EngineInfo, Vision
from unspool.chat.sampling import Sampling
from unspool.engines.errors import check_native
from unspool.engines.interface import EngineClient, Flow, Receiver
from unspool.errors import BackendError, RequestError

Outputs = AsyncGenerator[BackendOutput, None]

# How long shutdown waits for cancelled generators to run their `finally` blocks.
_CLEANUP_SECONDS = 5.0


class Engine(Protocol):
    """A user's own engine. Each method raises `RequestError` for what it cannot honour, and `BackendError` if it fails.

    It may also have the methods `embed(inputs)` and `open()` of an `EngineClient`, and the attributes `dialect` and
    `drops_ids` of an `EngineInfo`. With `sees_images`, it is given `sampling.images`.
    """

    def generate(self, prompt: list[int], sampling: Sampling, index: int) -> Outputs:
        """Yield one choice's outputs, marked with `index`. The last has a finish reason. Closing it cancels."""

    async def context_length(self) -> int | None:
        """How many tokens a prompt and its output can have together, if the engine tells."""

    async def check_health(self) -> None:
        """Return if the engine is ready for work."""

    async def aclose(self) -> None:
        """Release what the engine holds, as the server shuts down."""


def as_client(engine: Engine | EngineClient) -> EngineClient:
    """The engine behind the interface that the server uses."""
    if isinstance(engine, EngineClient):
        return engine
    return _UserEngine(engine)


class GeneratorClient(EngineClient):
    """An engine whose generations are async generators. A task reads each, and hands its outputs on."""

    def __init__(self) -> None:
        self._flows: dict[asyncio.Task[None], Flow] = {}

    @abstractmethod
    def _generate(self, prompt: list[int], sampling: Sampling, index: int) -> Outputs:
        """Yield one generation's outputs. Closing it cancels the work."""

    @abstractmethod
    async def _release(self) -> None:
        """Release what the engine holds, once its generations are closed."""

    async def start(self, prompt: Sequence[int], sampling: Sampling, index: int, receiver: Receiver) -> Flow:
        flow = _GeneratorFlow(partial(self._generate, list(prompt), sampling, index), index, receiver)
        self._flows[flow.task] = flow
        flow.task.add_done_callback(self._flows.pop)
        return flow

    async def aclose(self) -> None:
        for flow in self._flows.values():
            flow.close()
        if self._flows:
            await asyncio.wait(list(self._flows), timeout=_CLEANUP_SECONDS)
        await self._release()


class _UserEngine(GeneratorClient):
    """Wraps an `Engine`. This is the only place that looks for its optional members."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    async def open(self) -> None:
        if open_engine := getattr(self._engine, "open", None):
            await open_engine()

    async def info(self) -> EngineInfo:
        length = await self._engine.context_length()
        return EngineInfo(
            context_length=None if length is None or length == math.inf else int(length),
            dialect=getattr(self._engine, "dialect", None),
            drops_ids=getattr(self._engine, "drops_ids", False),
            vision=Vision() if getattr(self._engine, "sees_images", False) else None,
        )

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        embed = getattr(self._engine, "embed", None)
        if embed is None:
            raise RequestError("This server's engine does not make embeddings.", "model")
        # They may be arrays or tensors.
        return [each.tolist() if hasattr(each, "tolist") else list(each) for each in await embed(inputs)]

    async def check_health(self) -> None:
        await self._engine.check_health()

    def _generate(self, prompt: list[int], sampling: Sampling, index: int) -> Outputs:
        check_native("This server's engine", sampling)
        return self._engine.generate(prompt, sampling, index)

    async def _release(self) -> None:
        await self._engine.aclose()


class _GeneratorFlow:
    """One generation. While it is paused the generator is not advanced, so the engine feels the back-pressure."""

    def __init__(self, generate: Callable[[], Outputs], index: int, receiver: Receiver) -> None:
        self._index = index
        self._receiver = receiver
        self._is_open = True
        self._may_read = asyncio.Event()
        self._may_read.set()
        self.task = asyncio.create_task(self._run(generate))

    def pause(self) -> None:
        self._may_read.clear()

    def resume(self) -> None:
        self._may_read.set()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        # Called by the receiver, the task stops by itself. A cancellation would interrupt the generator's cleanup.
        if asyncio.current_task() is not self.task:
            self.task.cancel()

    async def _run(self, generate: Callable[[], Outputs]) -> None:
        try:
            async with aclosing(generate()) as outputs:
                await self._hand_on(outputs)
        except Exception as error:
            if self._is_open:
                self._is_open = False
                self._receiver.fail(error)

    async def _hand_on(self, outputs: Outputs) -> None:
        async for output in outputs:
            if not self._is_open:  # the generator swallowed its cancellation
                return
            # Another choice would get this one's text, and this one would wait for ever.
            if not isinstance(output, BackendOutput) or output.index != self._index:
                raise BackendError(f"The engine must yield BackendOutputs with the index it was given, {self._index}.")
            self._is_open = output.finish_reason is None
            self._receiver.receive(output)
            if not self._is_open:
                return
            await self._may_read.wait()
        raise BackendError(f"The engine's output ended before choice {self._index} did.")
