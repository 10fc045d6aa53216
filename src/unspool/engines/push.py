"""Engines that hand each output on from the callback that read it.

To wake a task and pass through its generators costs several times what parsing a token does. So the server has these
engines call a `Receiver`, and `generate` is there for everyone else.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Protocol

from unspool.engines.protocol import Sampling
from unspool.openai import BackendOutput


class Receiver(Protocol):
    """Takes one choice's outputs. Its methods never raise, and may use the `Flow` before they return."""

    def receive(self, output: BackendOutput) -> None:
        """The last output has a finish reason."""

    def fail(self, error: Exception) -> None:
        """Nothing follows."""


class Flow(Protocol):
    """A generation under way. Each method may be called at any time, and more than once."""

    def pause(self) -> None:
        """The client is behind. Only outputs that are already read may follow, and the engine's silence is no fault."""

    def resume(self) -> None: ...

    def close(self) -> None:
        """Cancels the generation unless it has ended. The receiver hears no more."""


class PushEngine(ABC):
    @abstractmethod
    async def start(self, prompt: list[int], sampling: Sampling, index: int, receiver: Receiver) -> Flow:
        """Returns as soon as the request is sent, before the receiver hears anything. It does not keep the prompt."""

    async def generate(self, prompt: list[int], sampling: Sampling, index: int) -> AsyncGenerator[BackendOutput, None]:
        inbox = _Inbox()
        with closing(await self.start(prompt, sampling, index, inbox)) as flow:
            inbox.flow = flow
            while not isinstance(item := await inbox.next(), Exception):
                yield item
                if item.finish_reason is not None:
                    return
            raise item


class _Inbox:
    """Pauses the flow once its reader is behind."""

    flow: Flow

    def __init__(self) -> None:
        self._items: deque[BackendOutput | Exception] = deque()
        self._has_items = asyncio.Event()

    def receive(self, output: BackendOutput | Exception) -> None:
        if self._items:
            self.flow.pause()
        self._items.append(output)
        self._has_items.set()

    def fail(self, error: Exception) -> None:
        self.receive(error)

    async def next(self) -> BackendOutput | Exception:
        if not self._items:
            self._has_items.clear()
            self.flow.resume()
            await self._has_items.wait()
        return self._items.popleft()
