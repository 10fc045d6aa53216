"""The three endpoints: from a request's body, through the engine and the Postprocessor, to its reply."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeVar

from unspool.errors import RequestError
from unspool.model import Model
from unspool.openai import EmbeddingOutput, Postprocessor
from unspool.prompts.renderer import Renderer
from unspool.server.constraints import Constrain, Constrainer
from unspool.server.engines import Engine, Sampling
from unspool.server.errors import HttpError
from unspool.server.exchange import Exchange
from unspool.server.fanout import Fanout
from unspool.server.limits import Limits
from unspool.server.metrics import Metrics
from unspool.server.requests import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest, Request
from unspool.serving.choices import Choices
from unspool.serving.results import Results, respond

T = TypeVar("T")
R = TypeVar("R", bound=Request)

# A body up to this size is prepared in a millisecond or two. A larger one would hold up the other streams.
_INLINE_BYTES = 4096
_PASSED_ON = ("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "grammar", "min_tokens")


class Service:
    def __init__(
        self,
        name: str,
        model: Model,
        engine: Engine,
        postprocessor: Postprocessor,
        limits: Limits,
        metrics: Metrics,
        constrain: Constrain,
    ) -> None:
        self._name = name
        self._renderer = Renderer(model.vocabulary, model.format)
        self._size = len(model.vocabulary)
        self._engine = engine
        self._stop_ids = tuple(model.stop_ids)
        self._constrainer = Constrainer(model, getattr(engine, "dialect", None), constrain)
        self._postprocessor = postprocessor
        self._limits = limits
        self._metrics = metrics
        # Few, since encoding takes about a hundred times a text's size in memory.
        self._threads = ThreadPoolExecutor(4, "unspool-prompts")

    async def chat(self, body: bytes, exchange: Exchange) -> dict[str, Any] | None:
        request, fields = await self._read(ChatRequest, body)
        limit = request.max_completion_tokens or request.max_tokens
        sampling = self._sampling(request, 1, limit, request.top_logprobs if request.logprobs else None)
        constrained = request.grammar is None and self._constrainer.applies(fields)
        if constrained or request.tool_choice not in ("auto", "none"):
            sampling = replace(sampling, json_schema=None)
        elif request.tools and request.tool_choice == "auto" and sampling.json_schema is not None:
            message = (
                'response_format would rule out every call. With tools, set tool_choice to "none" or force a call.'
            )
            raise RequestError(message, "response_format")
        context = await self._engine.context_length()
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        variables, answer = effort | request.chat_template_kwargs, request.json_schema is not None

        steer = "auto" if constrained and request.tool_choice != "none" else request.tool_choice

        def render() -> list[int]:
            messages: list[Any] = [message.model_dump(exclude_unset=True) for message in request.messages]
            return self._renderer.render(messages, request.tools, steer, variables, answer and not constrained, context)

        prompt = await self._prepare(body, render)
        if constrained:
            constraint = await self._prepare(body, lambda: self._constrainer.constraint(fields, prompt))
            sampling = replace(sampling, constraint=constraint)
        choices = self._postprocessor.open_chat(fields, prompt)
        return await self._answer(request, choices, [prompt], sampling, context, exchange)

    async def completions(self, body: bytes, exchange: Exchange) -> dict[str, Any] | None:
        request, fields = await self._read(CompletionRequest, body)
        if request.best_of not in (None, request.n):
            raise RequestError("This server does not rank choices, so best_of must equal n.", "best_of")
        if request.echo and request.logprobs is not None:
            raise RequestError("The engine does not score prompts, so echo and logprobs cannot go together.", "echo")
        sampling = self._sampling(request, len(request.prompt), request.max_tokens, request.logprobs)
        context = await self._engine.context_length()
        encode = self._renderer.encode  # unguarded: whoever writes a raw prompt writes its special tokens too
        prompts = await self._prepare(body, lambda: [encode(each, "prompt", context) for each in request.prompt])
        choices = self._postprocessor.open_completion(fields, prompts)
        return await self._answer(request, choices, prompts, sampling, context, exchange)

    async def embeddings(self, body: bytes, exchange: Exchange) -> dict[str, Any]:
        request, fields = await self._read(EmbeddingRequest, body)
        if len(request.input) > self._limits.embedding_inputs:
            raise RequestError(f"This server takes at most {self._limits.embedding_inputs} inputs at once.", "input")
        if "" in request.input:
            raise RequestError("An input cannot be empty.", "input")
        context, encode = await self._engine.context_length(), self._renderer.encode
        guarded = (self._renderer.guard(each) if isinstance(each, str) else each for each in request.input)
        inputs = await self._prepare(body, lambda: [encode(each, "input", context, room=0) for each in guarded])
        return await self._postprocessor.embeddings(self._embed(inputs), fields, inputs)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"There is no model {name!r:.200} here. This server has {self._name!r}."
            raise HttpError(message, "model", status=404, code="model_not_found")

    async def _read(self, kind: type[R], body: bytes) -> tuple[R, dict[str, Any]]:
        request, fields = await self._prepare(body, lambda: kind.read(body))
        self.check_model(request.model)
        return request, {**fields, "model": self._name}

    async def _prepare(self, body: bytes, work: Callable[[], T]) -> T:
        try:
            if len(body) <= _INLINE_BYTES:
                return work()
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except RecursionError:
            raise RequestError("The request is nested too deeply.") from None

    def _sampling(
        self, request: GenerationRequest, prompts: int, max_tokens: int | None, logprobs: int | None
    ) -> Sampling:
        limits = self._limits
        if prompts * request.n > limits.choices:
            message = f"This server makes at most {limits.choices} choices a request, counting n for each prompt."
            raise RequestError(message, "n" if request.n > 1 else "prompt")
        if len(request.stop) > limits.stop_strings or any(len(stop) > limits.stop_length for stop in request.stop):
            message = f"stop can have at most {limits.stop_strings} strings of {limits.stop_length} characters."
            raise RequestError(message, "stop")
        if request.grammar is not None and request.json_schema is not None:
            raise RequestError("Give either grammar or response_format, not both.", "grammar")
        if request.grammar is not None:
            self._constrainer.check_own(request.grammar)
        if not all(key.isdecimal() and len(key) < 10 and int(key) < self._size for key in request.logit_bias):
            raise RequestError(f"The keys of logit_bias must be token ids from 0 to {self._size - 1}.", "logit_bias")
        return Sampling(
            max_tokens=max_tokens,
            # A top_p of 0 keeps only the likeliest token, and not every engine takes it.
            temperature=request.temperature if request.top_p else 0.0,
            top_p=request.top_p or 1.0,
            top_k=max(request.top_k, 0),
            logit_bias={int(key): bias for key, bias in request.logit_bias.items()},
            logprobs=logprobs,
            stop_token_ids=self._stop_ids,
            json_schema=request.json_schema,
            **{name: getattr(request, name) for name in _PASSED_ON},
        )

    async def _answer(
        self,
        request: GenerationRequest,
        choices: Choices,
        prompts: list[list[int]],
        sampling: Sampling,
        context: int | None,
        exchange: Exchange,
    ) -> dict[str, Any] | None:
        def fitted(prompt: list[int]) -> Sampling:
            """Engines differ on a max_tokens that does not fit. Here it means "as many as do"."""
            overflows = context and sampling.max_tokens and len(prompt) + sampling.max_tokens >= context
            return replace(sampling, max_tokens=None) if overflows else sampling

        fanout = Fanout(
            self._engine, [(each, fitted(each)) for each in prompts], request.n, self._metrics, exchange.arrived
        )
        if not request.stream:
            return await respond(fanout.outputs(), choices, fanout.end)
        async with aclosing(Results[bytes](fanout.outputs(), choices, fanout.end)) as chunks:
            await exchange.stream(chunks, choices)
        return None

    async def _embed(self, inputs: list[list[int]]) -> AsyncGenerator[EmbeddingOutput, None]:
        vectors = await self._engine.embed(inputs)
        self._metrics.prompt_tokens.inc(sum(map(len, inputs)))
        for index, vector in enumerate(vectors):
            yield EmbeddingOutput(index, vector)
