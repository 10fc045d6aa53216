"""The stage after an engine, as an object for a gateway or a server to embed."""

import hashlib
from collections.abc import AsyncIterable, Iterable
from contextlib import aclosing
from typing import Any

from unspool.anthropic import MessageStream
from unspool.formats import Format
from unspool.model import Model
from unspool.parsing.options import Options
from unspool.parsing.tools import as_tools
from unspool.postprocessor.results import Outputs, Results, Source, respond
from unspool.postprocessor.steps import PostprocessedResponse, Steps
from unspool.protocols.chat_completions.writer import ChatStream
from unspool.protocols.choices import Choices, OnEnd
from unspool.protocols.completions.writer import CompletionStream, as_batch
from unspool.protocols.embeddings import EmbeddingOutput, Embeddings
from unspool.protocols.request import MAX_CHOICES, choice_count
from unspool.protocols.responses.writer import ResponseStream
from unspool.signatures import Ids, Json, Prompt, Stop, ToolDefinitions


class Postprocessor:
    """Turns a backend's outputs into responses. It keeps nothing between requests, so one serves them all.

    Every method closes `outputs` when it is through with them: when each choice has ended, on an error, or when its
    own result is closed or cancelled. What `outputs` raises is passed on; if they end too soon, that is a
    `BackendError`. `on_end` is called with a choice's index and message as that choice ends.
    """

    def __init__(
        self,
        model: Model,
        *,
        reasoning_field: str = "reasoning_content",
        hold: int | None = 512,
        max_choices: int = MAX_CHOICES,
    ) -> None:
        self._options: dict[str, Any] = {"reasoning_field": reasoning_field, "hold": hold, "max_choices": max_choices}
        ChatStream(model, {}, **self._options)  # a wrong argument should fail here, and not at the first request
        self._model = model
        self._plain = Model(model.vocabulary, Format(), "default")
        templates = sorted(model.vocabulary.checkpoint.chat_templates.items())
        parts = (model.vocabulary.checksum, templates, model.format.to_json())
        self._checksum = hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    @property
    def checksum(self) -> str:
        """Of the model's vocabulary, chat template and format. It is also each response's `system_fingerprint`."""
        return self._checksum

    def process(
        self, outputs: Outputs, *, tools: ToolDefinitions = None, prompt: Prompt = (), stop: Stop = (), n: int = 1
    ) -> Results[PostprocessedResponse]:
        """A response for each output of a choice that has not ended. The arguments are those of `Model.stream`."""
        options = Options(as_tools(tools), prompt=prompt, stop=stop, hold=self._options["hold"])
        count = choice_count({"n": n}, self._options["max_choices"])
        return Results(outputs, Steps(self._model, options, count, self._checksum))

    def stream_chat(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The server-sent events that answer a Chat Completions request. Each item is one or more whole frames."""
        return Results(outputs, self.open_chat(request, prompt, True), on_end)

    async def chat(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The `chat.completion` that answers a Chat Completions request."""
        return await respond(outputs, self.open_chat(request, prompt, False), on_end)

    def stream_response(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The events that answer a Responses request."""
        return Results(outputs, self.open(ResponseStream, request, prompt, True), on_end)

    async def response(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `response`."""
        return await respond(outputs, self.open(ResponseStream, request, prompt, False), on_end)

    def stream_message(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The events that answer a request of Anthropic's Messages."""
        return Results(outputs, self.open(MessageStream, request, prompt, True), on_end)

    async def message(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `message`."""
        return await respond(outputs, self.open(MessageStream, request, prompt, False), on_end)

    def stream_completion(
        self, outputs: Outputs, request: Json, prompts: Iterable[Ids], *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The events that answer a Completions request. Choice `p * n + k` is sample k of the ids `prompts[p]`."""
        return Results(outputs, self.open_completion(request, prompts), on_end)

    async def completion(
        self, outputs: Outputs, request: Json, prompts: Iterable[Ids], *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `text_completion`."""
        return await respond(outputs, self.open_completion(request, prompts), on_end)

    async def embeddings(
        self, outputs: AsyncIterable[EmbeddingOutput], request: Json, inputs: Iterable[Ids]
    ) -> dict[str, Any]:
        """The answer to an Embeddings request, whose `inputs` are each a sequence of ids."""
        embeddings = Embeddings(request, as_batch(inputs, "inputs"))
        async with aclosing(Source(outputs)) as source:
            return embeddings.response({each.index: embeddings.item(each) async for each in source.iterator})

    def open(self, kind: type[ResponseStream | MessageStream], request: Json, prompt: Prompt, streams: bool) -> Choices:
        """A reply that is not streamed holds every call, so that it never has one that broke off."""
        return kind(self._model, request, prompt, hold=self._options["hold"] if streams else None)

    def open_chat(self, request: Json, prompt: Prompt, streams: bool) -> ChatStream:
        return ChatStream(
            self._model, request, prompt, system_fingerprint=self._checksum, keep_logprobs=not streams, **self._options
        )

    def open_completion(self, request: Json, prompts: Iterable[Ids]) -> CompletionStream:
        return CompletionStream(self._plain, request, prompts, self._checksum, self._options["max_choices"])
