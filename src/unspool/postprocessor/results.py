"""Awaiting a backend's outputs for a request's choices, and closing them whatever happens."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable
from typing import Any, Generic, TypeVar

from unspool.backend import BackendOutput
from unspool.errors import BackendError
from unspool.protocols.choices import Choices, OnEnd

T = TypeVar("T")
Outputs = AsyncIterable[BackendOutput]


class Results(Generic[T]):
    """An async iterator. Unlike a bare generator, it closes its source even if it is closed before its first item."""

    def __init__(self, outputs: Outputs, choices: Choices, on_end: OnEnd = None) -> None:
        self._source = Source(outputs)
        self._items: AsyncGenerator[T, None] = _drive(self._source, choices, on_end)

    def __aiter__(self) -> AsyncIterator[T]:
        return self._items

    def __anext__(self) -> Awaitable[T]:
        return self._items.__anext__()

    async def aclose(self) -> None:
        await self._items.aclose()
        await self._source.aclose()


class Source(Generic[T]):
    """Any async iterable, made closable."""

    def __init__(self, outputs: AsyncIterable[T]) -> None:
        self.iterator = aiter(outputs)
        self._open = [outputs] if self.iterator is outputs else [outputs, self.iterator]

    async def aclose(self) -> None:
        while self._open:
            if close := getattr(self._open.pop(), "aclose", None):
                await close()


async def _drive(source: Source[BackendOutput], choices: Choices, on_end: OnEnd = None) -> AsyncGenerator[Any, None]:
    take = choices.take
    try:
        async for output in source.iterator:
            item = take(output, on_end)
            if not choices.left:
                break
            if item:
                yield item
        else:
            index = next(choice.index for choice in choices.choices if not choice.generation.finished)
            raise BackendError(f"The backend's output ended before choice {index} did.")
    finally:
        await source.aclose()
    # The engine is released first, since a consumer need not come back after its last item.
    yield item


async def respond(outputs: Outputs, choices: Choices, on_end: OnEnd) -> dict[str, Any]:
    async for _ in _drive(Source(outputs), choices, on_end):
        pass
    return choices.response()
