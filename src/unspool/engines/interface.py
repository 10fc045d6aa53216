"""The one interface between the server and an engine: ids in, ids out.

An engine hands each output to a `Receiver` from the callback that read it. To wake a task and pass through its
generators would cost several times what parsing the token does.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from unspool.backend import BackendOutput
from unspool.chat.engine_info import EngineInfo
from unspool.chat.sampling import Sampling


class Receiver(Protocol):
    """Takes one generation's outputs. Its methods never raise, and may use the `Flow` before they return."""

    def receive(self, output: BackendOutput) -> None:
        """Take the next output. The last has a finish reason."""

    def fail(self, error: Exception) -> None:
        """Take the error that ended the generation. Nothing follows."""


class Flow(Protocol):
    """A generation under way. Each method may be called at any time, and more than once."""

    def pause(self) -> None:
        """Stop reading, as the client is behind. Only outputs that are already read may follow."""

    def resume(self) -> None:
        """Go on reading."""

    def close(self) -> None:
        """Cancel the generation unless it has ended. The receiver hears no more."""


class EngineClient(ABC):
    """An engine. Each method raises `RequestError` for what it cannot honour, and `BackendError` if it fails.

    `timeout` is how many seconds it may be silent, before a generation's first output or between two. The server's
    reply keeps that time, so no engine needs a timer for it.
    """

    timeout: float | None = None

    async def open(self) -> None:  # noqa: B027 - most engines connect when they are first asked
        """Get ready, as the server starts."""

    @abstractmethod
    async def info(self) -> EngineInfo:
        """What the engine supports. Every request asks, so the answer is kept."""

    @abstractmethod
    async def start(self, prompt: Sequence[int], sampling: Sampling, index: int, receiver: Receiver) -> Flow:
        """Send a request, whose outputs are marked with `index`. It returns before the receiver hears anything."""

    @abstractmethod
    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        """A vector of unit length for each input, in order."""

    @abstractmethod
    async def check_health(self) -> None:
        """Return if the engine is ready for work."""

    @abstractmethod
    async def aclose(self) -> None:
        """Release what the engine holds, as the server shuts down."""
