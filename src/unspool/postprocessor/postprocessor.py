"""The stage after an engine, as an object for a gateway or a server to embed."""

from collections.abc import AsyncIterable, Iterable
from contextlib import aclosing
from typing import Any

from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.formats import Format
from unspool.model import Model
from unspool.parsing.options import Options, as_count
from unspool.parsing.tools import as_tools
from unspool.plan import completion_options
from unspool.postprocessor.results import Outputs, Results, Source, respond
from unspool.postprocessor.steps import PostprocessedResponse, Steps
from unspool.protocols import embeddings
from unspool.protocols.choices import Choices, OnEnd
from unspool.protocols.completions import reader as completions
from unspool.protocols.completions.writer import CompletionChoices
from unspool.protocols.embeddings import EmbeddingOutput, Embeddings
from unspool.protocols.envelope import fingerprint_of
from unspool.protocols.fields import as_body
from unspool.protocols.streams import check_choice_count, open_chat, open_message, open_response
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
        max_choices: int = 128,
    ) -> None:
        self._model = model
        self._reasoning_field = reasoning_field
        self._hold = hold
        self._max_choices = max_choices
        self._checksum = ""
        self._chat({}, (), keep_logprobs=False)  # a wrong argument should fail here, and not at the first request
        self._checksum = fingerprint_of(model)
        self._plain = Model(model.vocabulary, Format(), "default")

    @property
    def checksum(self) -> str:
        """Of the model's vocabulary, chat template and format. It is also each response's `system_fingerprint`."""
        return self._checksum

    def process(
        self, outputs: Outputs, *, tools: ToolDefinitions = None, prompt: Prompt = (), stop: Stop = (), n: int = 1
    ) -> Results[PostprocessedResponse]:
        """A response for each output of a choice that has not ended. The arguments are those of `Model.stream`."""
        options = Options(as_tools(tools), prompt=prompt, stop=stop, hold=self._hold)
        count = as_count(n, "n", "choices")
        check_choice_count(count, self._max_choices)
        return Results(outputs, Steps(self._model, options, count, self._checksum))

    def stream_chat(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The server-sent events that answer a Chat Completions request. Each item is one or more whole frames."""
        return Results(outputs, self._chat(request, prompt, keep_logprobs=False), on_end)

    async def chat(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The `chat.completion` that answers a Chat Completions request."""
        return await respond(outputs, self._chat(request, prompt, keep_logprobs=True), on_end)

    def stream_response(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The events that answer a Responses request."""
        return Results(outputs, open_response(self._model, request, prompt, self._hold), on_end)

    async def response(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `response`. It buffers every call, so it never has one that broke off."""
        return await respond(outputs, open_response(self._model, request, prompt, hold=None), on_end)

    def stream_message(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The events that answer a request of Anthropic's Messages."""
        return Results(outputs, open_message(self._model, request, prompt, self._hold), on_end)

    async def message(
        self, outputs: Outputs, request: Json, prompt: Prompt = (), *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `message`."""
        return await respond(outputs, open_message(self._model, request, prompt, hold=None), on_end)

    def stream_completion(
        self, outputs: Outputs, request: Json, prompts: Iterable[Ids], *, on_end: OnEnd = None
    ) -> Results[bytes]:
        """The events that answer a Completions request. Choice `p * n + k` is sample k of the ids `prompts[p]`."""
        return Results(outputs, self._completion(request, prompts), on_end)

    async def completion(
        self, outputs: Outputs, request: Json, prompts: Iterable[Ids], *, on_end: OnEnd = None
    ) -> dict[str, Any]:
        """The same as one `text_completion`."""
        return await respond(outputs, self._completion(request, prompts), on_end)

    async def embeddings(
        self, outputs: AsyncIterable[EmbeddingOutput], request: Json, inputs: Iterable[Ids]
    ) -> dict[str, Any]:
        """The answer to an Embeddings request, whose `inputs` are each a sequence of ids."""
        answer = Embeddings(embeddings.read_request(as_body(request)), _as_batch(inputs, "inputs"))
        async with aclosing(Source(outputs)) as source:
            return answer.response({each.index: answer.item(each) async for each in source.iterator})

    def _chat(self, body: Json, prompt: Prompt, *, keep_logprobs: bool) -> Choices:
        return open_chat(
            self._model,
            body,
            prompt,
            reasoning_field=self._reasoning_field,
            hold=self._hold,
            fingerprint=self._checksum,
            max_choices=self._max_choices,
            keep_logprobs=keep_logprobs,
        )

    def _completion(self, body: Json, prompts: Iterable[Ids]) -> Choices:
        request = completions.read_for_output(as_body(body))
        check_choice_count(request.n, self._max_choices)
        options = [completion_options(request, prompt, enforces=False) for prompt in _as_batch(prompts, "prompts")]
        return CompletionChoices(self._plain, request, options, self._checksum)


def _as_batch(batch: Any, name: str) -> list[list[int]]:
    if not hasattr(batch, "__len__") or not len(batch) or any(isinstance(ids, int | str) for ids in batch):
        raise InputError(f"{name} must be a list with one sequence of token ids for each of the request's {name}.")
    return [as_ids(ids) for ids in batch]
