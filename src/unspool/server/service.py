"""The endpoints: from a request's body, through the engine and the Postprocessor, to its reply."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from unspool.anthropic import MessageStream
from unspool.chat import request as typed
from unspool.chat.history import read_messages
from unspool.chat.tools import check_tool_choice, read_tool_choice, read_tools
from unspool.engines import Engine, Sampling
from unspool.errors import BackendError, RequestError
from unspool.model import Model, renderer_of
from unspool.openai import EmbeddingOutput, Postprocessor, ResponseStream
from unspool.prompts.renderer import PromptTooLong
from unspool.protocols.chat_completions.writer import rarer_tools
from unspool.protocols.choices import Choices
from unspool.protocols.embeddings import Embeddings
from unspool.protocols.messages import reader as messages_reader
from unspool.protocols.request import field
from unspool.protocols.responses import reader as responses_reader
from unspool.protocols.sse import compact
from unspool.server.archive import Archive, as_field
from unspool.server.constraints import Constrain, Constrainer
from unspool.server.exchange import Exchange, Job, Keep
from unspool.server.fanout import Fanout
from unspool.server.limits import Limits
from unspool.server.metrics import Metrics
from unspool.server.names import Names
from unspool.server.pieces import GAP, pieces
from unspool.server.requests import BodyReader, ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from unspool.server.sampling import sampling_of
from unspool.server.scheduler import Scheduler

Fields = dict[str, Any]

# The JSON of a body up to this size is read in a few milliseconds.
_INLINE_JSON_BYTES = 2**18
# The vectors of more inputs than this would take too long to read at once.
_EMBEDDING_BATCH = 64
# A count may go past the context, but encoding takes about 150 bytes for each token.
_MOST_COUNTED = 2**21
_CHAT_FIELDS = ChatRequest.model_fields.keys()


class Plan(NamedTuple):
    """A request that is ready for the engine."""

    request: GenerationRequest
    prompts: list[list[int]]
    sampling: Sampling
    choices: Choices
    constraint: Callable[[], str] | None = None
    keep: Keep | None = None


class Service:
    def __init__(
        self,
        names: Names,
        model: Model,
        engine: Engine,
        postprocessor: Postprocessor,
        archive: Archive,
        limits: Limits,
        metrics: Metrics,
        constrain: Constrain,
    ) -> None:
        self._names = names
        self._model = model
        self._renderer = renderer_of(model)
        _ = self._renderer.encoder  # a model that cannot encode should fail here, and not at the first request
        self._engine = engine
        self._constrainer = Constrainer(model, getattr(engine, "dialect", None), constrain)
        self._postprocessor = postprocessor
        self._archive = archive
        self._limits = limits
        self._metrics = metrics
        self._bodies = BodyReader(limits)
        self._scheduler = Scheduler()

    async def chat(self, body: bytes, exchange: Exchange) -> Job:
        fields = await self._read(body, _CHAT_FIELDS)

        def plan(context: int | None) -> Plan:
            chat = rarer.request if (rarer := rarer_tools(fields)) else fields
            return self._turn(chat, partial(self._postprocessor.open_chat, fields), context)

        return await self._job(len(body), plan, exchange)

    async def responses(self, body: bytes, exchange: Exchange) -> Job:
        fields, size = await self._archive.resolved(await self._read(body, responses_reader.KNOWN), len(body))
        stores = field(fields, "store", bool, True)
        exchange.params = responses_reader.PARAMS

        def plan(context: int | None) -> Plan:
            keep = None
            if stores:
                self._bodies.check_values(conversation := as_field(fields["input"]))
                keep = partial(self._archive.keep, conversation)
            return self._translated(ResponseStream, fields, context)._replace(keep=keep)

        return await self._job(size, plan, exchange)

    async def stored_response(self, body: bytes, exchange: Exchange) -> Iterable[bytes]:
        return [compact(await self._archive.response(exchange.path_params["id"]))]

    async def delete_response(self, body: bytes, exchange: Exchange) -> Iterable[bytes]:
        return [compact(await self._archive.delete(exchange.path_params["id"]))]

    async def messages(self, body: bytes, exchange: Exchange) -> Job:
        fields = await self._read(body, messages_reader.KNOWN)
        exchange.params = messages_reader.PARAMS
        return await self._job(len(body), partial(self._translated, MessageStream, fields), exchange)

    async def count_tokens(self, body: bytes, exchange: Exchange) -> Iterable[bytes]:
        fields = await self._read(body, messages_reader.KNOWN)
        exchange.params = messages_reader.PARAMS

        def count() -> int:
            chat = MessageStream.to_chat(fields)
            most = max(self._limits.body_bytes // 4, _MOST_COUNTED)
            try:
                return len(self._prompt(ChatRequest.check(chat), self._is_constrained(chat), most))
            except PromptTooLong:
                raise RequestError(f"This server counts only prompts of under {most} tokens.", "messages") from None

        return [compact({"input_tokens": await self._scheduler.run(len(body), count)})]

    async def completions(self, body: bytes, exchange: Exchange) -> Job:
        fields = await self._read(body, CompletionRequest.model_fields, takes_ids=True)

        def plan(context: int | None) -> Plan:
            request = CompletionRequest.check(fields)
            if request.best_of not in (None, request.n):
                raise RequestError("This server does not rank choices, so best_of must equal n.", "best_of")
            if request.echo and request.logprobs is not None:
                message = "The engine does not score prompts, so echo and logprobs cannot go together."
                raise RequestError(message, "echo")
            sampling = self._sampling(request, len(request.prompt), request.max_tokens, request.logprobs)
            # Unguarded: whoever writes a raw prompt writes its special tokens too.
            prompts = [self._renderer.encode(each, "prompt", context) for each in request.prompt]
            return Plan(request, prompts, sampling, self._postprocessor.open_completion(fields, prompts))

        return await self._job(len(body), plan, exchange)

    async def embeddings(self, body: bytes, exchange: Exchange) -> Iterable[bytes]:
        fields = await self._read(body, EmbeddingRequest.model_fields, takes_ids=True)
        context = await self._engine.context_length()

        def encoded() -> list[list[int]]:
            request, most = EmbeddingRequest.check(fields), self._limits.embedding_inputs
            if len(request.input) > most:
                raise RequestError(f"This server takes at most {most} inputs at once.", "input")
            if "" in request.input:
                raise RequestError("An input cannot be empty.", "input")
            guarded = (self._renderer.guard(each) if isinstance(each, str) else each for each in request.input)
            return [self._renderer.encode(each, "input", context, room=0) for each in guarded]

        inputs = await self._scheduler.run(len(body), encoded)
        embeddings = Embeddings(fields, inputs)
        items: list[bytes] = []
        for start in range(0, len(inputs), _EMBEDDING_BATCH):
            vectors = await self._engine.embed(batch := inputs[start : start + _EMBEDDING_BATCH])
            if len(vectors) != len(batch):
                raise BackendError(f"The engine sent {len(vectors)} vectors for {len(batch)} inputs.")
            self._metrics.prompt_tokens.inc(sum(map(len, batch)))
            items += [compact(embeddings.item(EmbeddingOutput(*each))) for each in enumerate(vectors, start)]
        return pieces(embeddings.around([GAP]), zip(items))

    async def _read(self, body: bytes, known: Collection[str], takes_ids: bool = False) -> Fields:
        read = partial(self._bodies.read, body, known, takes_ids)
        fields = read() if len(body) <= _INLINE_JSON_BYTES else await self._scheduler.on_thread(read)
        return {**fields, "model": self._names.answer_to(fields.get("model"))}

    def _translated(self, kind: type[ResponseStream | MessageStream], fields: Fields, context: int | None) -> Plan:
        return self._turn(kind.to_chat(fields), partial(self._postprocessor.open, kind, fields), context)

    def _turn(self, chat: Fields, open: Callable[[list[int], bool], Choices], context: int | None) -> Plan:
        """An assistant's turn, in any protocol. `open` gives the protocol's reply to a prompt, streamed or not."""
        request = ChatRequest.check(chat)
        limit = request.max_completion_tokens or request.max_tokens
        sampling = self._sampling(request, 1, limit, request.top_logprobs if request.logprobs else None)
        is_constrained = self._is_constrained(chat)
        prompt = self._prompt(request, is_constrained, context)
        if is_constrained or read_tool_choice(request.tool_choice).mode == "required":
            sampling = replace(sampling, json_schema=None)
        elif request.tools and request.tool_choice != "none" and sampling.json_schema is not None:
            remedy = 'With tools, set tool_choice to "none" or force a call.'
            raise RequestError(f"Without a grammar, response_format rules out every call. {remedy}", "response_format")
        constraint = partial(self._constrainer.constraint, chat, prompt) if is_constrained else None
        return Plan(request, [prompt], sampling, open(prompt, request.stream), constraint)

    def _is_constrained(self, chat: Fields) -> bool:
        return "grammar" not in chat and self._constrainer.applies(
            {**chat, "tools": [t.definition for t in read_tools(chat.get("tools"))]}
        )

    def _prompt(self, request: ChatRequest, is_constrained: bool, context: int | None) -> list[int]:
        """Where no grammar leads the model into a call or an answer, the prompt does."""
        if request.tools and request.tool_choice != "none" and not self._model.format.reads_calls:
            remedy = "Leave tools out, or start the server with --tool-call-parser."
            raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        chat = typed.ChatRequest(
            messages=read_messages(request.messages),
            tools=read_tools(request.tools),
            tool_choice=read_tool_choice(request.tool_choice),
            variables=effort | request.chat_template_kwargs,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
        )
        check_tool_choice(chat.tool_choice, chat.tools)
        if not is_constrained and chat.tool_choice.mode == "required":
            return self._renderer.prompt(chat, "call", context)
        return self._renderer.prompt(chat, "answer" if request.json_schema and not is_constrained else "turn", context)

    def _sampling(
        self, request: GenerationRequest, prompts: int, max_tokens: int | None, logprobs: int | None
    ) -> Sampling:
        if request.grammar is not None:
            self._constrainer.check_own(request.grammar)
        if request.return_token_ids and getattr(self._engine, "drops_ids", False):
            message = "The engine does not give the ids that end inside a character. Leave return_token_ids out."
            raise RequestError(message, "return_token_ids")
        return sampling_of(request, self._model, self._limits, prompts, max_tokens, logprobs)

    async def _job(self, size: int, plan: Callable[[int | None], Plan], exchange: Exchange) -> Job:
        context = await self._engine.context_length()
        request, prompts, sampling, choices, constraint, keep = await self._scheduler.run(size, partial(plan, context))
        if constraint:  # even a small schema can be much work
            sampling = replace(sampling, constraint=await self._scheduler.on_thread(constraint))

        def fitted(prompt: list[int]) -> Sampling:
            """Engines differ on a max_tokens that does not fit. Here it means "as many as do"."""
            overflows = context and sampling.max_tokens and len(prompt) + sampling.max_tokens >= context
            return replace(sampling, max_tokens=None) if overflows else sampling

        each = [(prompt, fitted(prompt)) for prompt in prompts]
        return Job(
            Fanout(self._engine, each, request.n, choices, self._metrics, exchange.arrived), request.stream, keep
        )
