"""What the server asks of an engine: ids in, ids out."""

from collections.abc import AsyncGenerator
from typing import Protocol

from unspool.backend import BackendOutput
from unspool.chat.engine_info import Dialect as Dialect
from unspool.chat.sampling import Sampling as Sampling


class Engine(Protocol):
    """Each method raises `RequestError` for what the engine cannot honour, and `BackendError` if it fails."""

    def generate(self, prompt: list[int], sampling: Sampling, index: int) -> AsyncGenerator[BackendOutput, None]:
        """One choice's outputs, marked with `index`. The last has a finish reason. Closing it cancels the work."""

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        """A vector of unit length for each input, in order."""

    async def context_length(self) -> int | None:
        """How many tokens a prompt and its output can have together, if the engine tells."""

    async def check_health(self) -> None:
        """Returns if the engine is ready for work."""

    async def aclose(self) -> None:
        """Releases what the engine holds, when the server shuts down."""
