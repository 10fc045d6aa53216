"""The stage after an engine, as an object for a gateway or a server to embed."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from unspool.formats import Format
from unspool.model import Model, ToolDefinitions
from unspool.openai.backend import BackendOutput
from unspool.openai.chat import ChatStream
from unspool.openai.completions import CompletionStream, as_batch
from unspool.openai.embeddings import EmbeddingOutput, Embeddings
from unspool.openai.errors import BackendError
from unspool.openai.options import choice_count
from unspool.openai.responses import PostprocessedResponse, ResponseSteps
from unspool.openai.steps import FrameSteps, OnEnd

T = TypeVar("T")
Outputs = AsyncIterable[BackendOutput]
Request = Mapping[str, Any]
Steps = FrameSteps | ResponseSteps


class Postprocessor:
    """Turns a backend's outputs into responses. It keeps nothing between requests, so one serves them all.

    Every method closes `outputs` when it is through with them: when each choice has ended, on an error, or when its
    own result is closed or cancelled. What `outputs` raises is passed on; if they end too soon, that is a
    `BackendError`. `on_end` is called with a choice's index and message as that choice ends.
    """

    def __init__(self, model: Model, *, reasoning_field: str = "reasoning_content", hold: int | None = 512) -> None:
        # A wrong argument should fail here, and not at the first request.
        ChatStream(model, {}, reasoning_field=reasoning_field, hold=hold)
        self._model = model
        self._plain = Model(model.vocabulary, Format())
        self._reasoning_field = reasoning_field
        self._hold = hold
        templates = sorted(model.vocabulary.checkpoint.chat_templates.items())
        parts = (model.vocabulary.checksum, templates, model.format.to_json())
        self._checksum = hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    @property
    def checksum(self) -> str:
        """Of the model's vocabulary, chat template and format. It is also each response's `system_fingerprint`."""
        return self._checksum

    def process(
        self,
        outputs: Outputs,
        *,
        tools: ToolDefinitions = None,
        prompt: Any = (),
        stop: str | Sequence[str] = (),
        n: int = 1,
    ) -> "Results[PostprocessedResponse]":
        """A response for each output of a choice that has not ended. The arguments are those of `Model.stream`."""
        count = choice_count({"n": n})
        return Results(outputs, ResponseSteps(self._model, tools, prompt, stop, self._hold, count, self._checksum))

    def stream_chat(
        self, outputs: Outputs, request: Request, prompt: Any = (), *, on_end: OnEnd = None
    ) -> "Results[bytes]":
        """The server-sent events that answer a Chat Completions request. Each item is one or more whole frames."""
        return Results(outputs, FrameSteps(self._chat(request, prompt), choice_count(request), on_end))

    async def chat(
        self, outputs: Outputs, request: Request, prompt: Any = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The `chat.completion` that answers a Chat Completions request."""
        stream = self._chat(request, prompt)
        await _exhaust(Results(outputs, FrameSteps(stream, choice_count(request), on_end)))
        return stream.response()

    def stream_completion(
        self, outputs: Outputs, request: Request, prompts: Any, *, on_end: OnEnd = None
    ) -> "Results[bytes]":
        """The events that answer a Completions request. Choice `p * n + k` is sample k of the ids `prompts[p]`."""
        stream = CompletionStream(self._plain, request, prompts, self._checksum)
        return Results(outputs, FrameSteps(stream, stream.count, on_end))

    async def completion(
        self, outputs: Outputs, request: Request, prompts: Any, *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `text_completion`."""
        stream = CompletionStream(self._plain, request, prompts, self._checksum)
        await _exhaust(Results(outputs, FrameSteps(stream, stream.count, on_end)))
        return stream.response()

    async def embeddings(
        self, outputs: AsyncIterable[EmbeddingOutput], request: Request, inputs: Any
    ) -> dict[str, Any]:
        """The answer to an Embeddings request, whose `inputs` are each a sequence of ids."""
        embeddings = Embeddings(request, as_batch(inputs, "inputs"))
        async with aclosing(_Source(outputs)) as source:
            async for output in source.iterator:
                embeddings.add(output)
        return embeddings.response()

    def _chat(self, request: Request, prompt: Any) -> ChatStream:
        return ChatStream(
            self._model,
            request,
            prompt,
            reasoning_field=self._reasoning_field,
            hold=self._hold,
            system_fingerprint=self._checksum,
        )


class Results(Generic[T]):
    """An async iterator. Unlike a bare generator, it closes its source even if it is closed before its first item."""

    def __init__(self, outputs: Outputs, steps: Steps) -> None:
        self._source = _Source(outputs)
        self._items: AsyncGenerator[T, None] = _drive(self._source, steps)

    def __aiter__(self) -> AsyncIterator[T]:
        return self._items

    def __anext__(self) -> Awaitable[T]:
        return self._items.__anext__()

    async def aclose(self) -> None:
        await self._items.aclose()
        await self._source.aclose()


class _Source(Generic[T]):
    """Any async iterable, made closable."""

    def __init__(self, outputs: AsyncIterable[T]) -> None:
        self.iterator = aiter(outputs)
        self._open = [outputs] if self.iterator is outputs else [outputs, self.iterator]

    async def aclose(self) -> None:
        while self._open:
            if close := getattr(self._open.pop(), "aclose", None):
                await close()


async def _drive(source: _Source[BackendOutput], steps: Steps) -> AsyncGenerator[Any, None]:
    take, progress = steps.take, steps.progress
    try:
        async for output in source.iterator:
            item = take(output)
            if not progress.left:
                break
            if item:
                yield item
        else:
            raise BackendError(f"The backend's output ended before choice {progress.open.index(True)} did.")
    finally:
        await source.aclose()
    # The engine is released first, since a consumer need not come back after its last item.
    yield item


async def _exhaust(results: Results[bytes]) -> None:
    async for _ in results:
        pass
