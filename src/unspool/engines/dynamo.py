"""A fleet of NVIDIA Dynamo workers, with this process in the place of Dynamo's frontend.

Discovery, KV-aware routing, prefill workers and migration are Dynamo's. Python gets all four only as the routed engine
that its frontend hands to a chat processor. So that frontend runs here, with its HTTP API shut, and `_Fleet` registers
as its processor.
"""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec
from dynamo import llm, runtime  # type: ignore[import-not-found, unused-ignore]
from dynamo.llm import (  # type: ignore[attr-defined, import-not-found, unused-ignore]
    EngineType,
    exceptions,
    make_engine,
    run_input,
)

from unspool.backend import BackendOutput
from unspool.chat.engine_info import Dialect, EngineInfo, Vision
from unspool.chat.sampling import Sampling
from unspool.engines.adapter import GeneratorClient, Outputs
from unspool.engines.errors import cannot_honour, check_may_end, check_native, ended_early, logger
from unspool.engines.images import Respeller
from unspool.engines.vllm import best_first
from unspool.errors import BackendError, InputError, RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs

_ENDPOINT = re.compile(r"dyn://([\w-]+)\.([\w-]+)\.([\w-]+)", re.ASCII)
_DISCOVERY_SECONDS = 5.0
_CLOSE_SECONDS = 1.0
_MIGRATIONS = 3

_FINISH_REASONS = {"stop": "stop", "eos": "stop", "length": "length"}
# Most of Dynamo's errors reach Python as text, which begins with their class.
_REFUSED = ("InvalidRequest: ", "PayloadTooLarge: ")
_NO_ENDPOINTS = "no endpoints available"
_UNAVAILABLE = ("Unavailable", "WorkerUnavailable", "CapacityExhausted", "RateLimited", _NO_ENDPOINTS)


class DynamoEngine(GeneratorClient):
    """The workers at `location`, which is `dyn://namespace.component.endpoint`.

    `timeout` is how many seconds a worker may be silent. `model` chooses one if they serve several.
    """

    def __init__(
        self,
        location: str,
        *,
        timeout: float = 300.0,
        model: str | None = None,
        dialect: Dialect | None = None,
        respeller: Respeller | None = None,
    ) -> None:
        super().__init__()
        self.dialect: Dialect = dialect or "structural_tag"
        self.timeout = timeout
        self._respeller = respeller
        self._fleet = _Fleet(location, model)

    async def _generate(self, prompt: list[int], sampling: Sampling, index: int) -> Outputs:
        route, context = await self._fleet.route(), runtime.Context()
        if sampling.images and route.encodes_again and self._respeller:
            prompt = await self._respeller.ids(prompt)
        request = _request(route, prompt, sampling, self.dialect)
        try:
            stream = await route.open(request, context)
            while True:
                item = await anext(stream)
                if item.is_error():
                    raise ValueError("; ".join(item.comments() or ()))
                if (frame := item.data()) is None:
                    continue
                output = _output(frame, len(prompt), sampling, index)
                if output.finish_reason is not None:
                    break
                yield output
            # Dynamo counts a request as cancelled unless its stream is read to the end.
            with suppress(Exception):
                await asyncio.wait_for(anext(stream), _CLOSE_SECONDS)
        except UnspoolError:
            raise
        except StopAsyncIteration:
            raise ended_early() from None
        except Exception as error:
            raise _fault(error) from error
        finally:
            context.stop_generating()
        yield output

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        raise RequestError("This server cannot make embeddings: Dynamo routes only generations to it.")

    async def info(self) -> EngineInfo:
        route = await self._fleet.route()
        return EngineInfo(
            context_length=route.context_length,
            dialect=self.dialect,
            vision=Vision(is_certain=False) if self._respeller else None,
            image_remedy="If it is one that can see, start the workers with --enable-multimodal",
        )

    async def check_health(self) -> None:
        await self._fleet.route()

    async def _release(self) -> None:
        await self._fleet.leave()


@dataclass(frozen=True, slots=True)
class _Route:
    """Dynamo's routed engine for one model, and what the workers' card says of them."""

    engine: Any
    model: str
    context_length: int | None
    encodes_again: bool  # SGLang's workers do, for a prompt with images
    found_at: float = field(default_factory=monotonic)

    async def open(self, request: dict[str, Any], context: Any) -> Any:
        """Send a request, and return the stream of its worker's frames."""
        deadline = monotonic() + _DISCOVERY_SECONDS
        while True:
            try:
                opening = self.engine.generate(request, context=context)
            except Exception as error:
                # It converts the request at once, and only a schema can hold what does not convert: a huge integer.
                raise RequestError(f"Dynamo cannot carry this schema: {error}.", "response_format") from error
            try:
                return await opening
            except Exception as error:
                if monotonic() > deadline or not self._is_starting(str(error)):
                    raise
            await asyncio.sleep(0.05)

    def _is_starting(self, error: str) -> bool:
        """Whether an error means only that we got the engine a moment before its routers were ready."""
        is_new = monotonic() < self.found_at + _DISCOVERY_SECONDS
        return error.endswith("is still activating") or (is_new and error.startswith(_NO_ENDPOINTS))


class _Fleet:
    """This process's membership of the fleet. Its router starts with the first call, which has an event loop."""

    def __init__(self, location: str, model: str | None) -> None:
        if not (match := _ENDPOINT.fullmatch(location)):
            form = "dyn://namespace.component.endpoint, such as dyn://dynamo.backend.generate"
            raise InputError(f"The engine's URL must be {form}, but is {location!r}.")
        self._endpoint = match.groups()
        self._model = model
        self._routes: dict[str, _Route] = {}
        self._frontend: asyncio.Task[None] | None = None
        self._discovered = asyncio.Event()
        self._client: Any = None
        # The frontend's HTTP API would generate without our key. It cannot be turned off, but it can refuse every body.
        os.environ["DYN_HTTP_BODY_LIMIT_MB"] = "0"
        # These are for workers, whose environment is often ours too. Here each would open a port to the network.
        for name in ("DYN_SYSTEM_PORT", "DYN_ENABLE_RL"):
            os.environ.pop(name, None)
        discovery = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd")
        try:
            # This holds the GIL while it waits for etcd, so it comes before we serve. Only a worker needs the loop.
            self._runtime = runtime.DistributedRuntime(None, discovery, os.environ.get("DYN_REQUEST_PLANE", "tcp"))
        except Exception as error:
            raise BackendError(f"Dynamo cannot start with DYN_DISCOVERY_BACKEND={discovery}: {error}", 503) from error

    async def route(self) -> _Route:
        """The route to the chosen model's workers. If there is none, the error says why."""
        if self._frontend is None:
            self._frontend = asyncio.create_task(self._run_frontend())
            asyncio.get_running_loop().call_later(_DISCOVERY_SECONDS, self._discovered.set)
        await self._discovered.wait()
        if self._frontend.done():
            raise BackendError("Dynamo's runtime has stopped, so this server needs a restart.", 503)
        if self._client is None or not self._client.instance_ids():
            raise BackendError("The fleet has no workers.", 503)
        if not self._routes:
            raise BackendError("Dynamo has not loaded the workers' model. If this lasts, the log says why.", 503)
        if self._model in self._routes:
            return self._routes[self._model]
        if self._model is None and len(self._routes) == 1:
            return next(iter(self._routes.values()))
        raise BackendError(f"--engine-model must name one of the fleet's models: {', '.join(self._routes)}.", 503)

    async def leave(self) -> None:
        self._runtime.shutdown()
        if self._frontend is not None:
            await asyncio.wait([self._frontend], timeout=_CLOSE_SECONDS)

    async def _run_frontend(self) -> None:
        try:
            self._client = await self._runtime.endpoint(".".join(self._endpoint)).client()
            arguments = llm.EntrypointArgs(
                EngineType.Dynamic,
                namespace=self._endpoint[0],
                http_host="127.0.0.1",
                http_port=0,
                router_config=llm.RouterConfig(llm.RouterMode.KV, llm.KvRouterConfig()),
                migration_limit=_MIGRATIONS,
                chat_engine_factory=self._add_route,
            )
            await run_input(self._runtime, "http", await make_engine(self._runtime, arguments))
        except Exception:
            logger.exception("Dynamo's runtime failed.")

    async def _add_route(self, instance: Any, card: Any, engine: Any) -> Any:
        """Keep a model's routed engine. Dynamo calls this for each model, and again when one returns to the fleet."""
        if instance.triple() == self._endpoint:
            name, fields = card.name(), msgspec.json.decode(card.to_json_str())
            extras = fields["runtime_config"].get("runtime_data", {})
            # The budget is less than the context where speculative decoding keeps room for its drafts.
            length = extras.get("token_budget", {}).get("combined_limit") or fields.get("context_length") or None
            self._routes[name] = _Route(engine, name, length, encodes_again="sglang_generate" in extras)
            # Among several workers, a second model may be about to appear, and then we must not guess.
            if self._model == name or (self._model is None and len(self._client.instance_ids()) == 1):
                self._discovered.set()
        # The processor for the frontend's own chat requests, of which none gets this far.
        return llm.PythonAsyncEngine(None, asyncio.get_running_loop())


def _request(route: _Route, prompt: list[int], sampling: Sampling, dialect: Dialect) -> dict[str, Any]:
    """Dynamo's `PreprocessedRequest`. It has every field, since a vLLM worker fills gaps from the model's defaults."""
    check_native("Dynamo", sampling, ["regex"])
    if sampling.logit_bias:
        raise cannot_honour("Dynamo", "logit_bias", "its router would drop it")
    if route.encodes_again:  # its workers are SGLang's
        check_may_end("SGLang", sampling, route.context_length and route.context_length - len(prompt))
    max_tokens = sampling.max_tokens
    if max_tokens is None and route.context_length and not sampling.images:
        max_tokens = route.context_length - len(prompt)
    # Our grammars cover the reasoning too. Otherwise a vLLM worker that has a reasoning parser would hold them back.
    extra_args: dict[str, Any] = {"reasoning_ended": True}
    if sampling.cache_salt is not None:
        extra_args["nvext"] = {"cache_salt": sampling.cache_salt}  # workers read it here, and the router in `routing`
    images = [{"Url": image.url} for image in sampling.images]
    return {
        **({"multi_modal_data": {"image_url": images}} if images else {}),
        "model": route.model,
        "token_ids": prompt,
        "eos_token_ids": sampling.stop_token_ids,
        "annotations": [],
        "stop_conditions": {
            "max_tokens": max_tokens,
            "min_tokens": min(sampling.min_tokens, max_tokens or sampling.min_tokens),
            "stop_token_ids_hidden": sampling.stop_token_ids,
            "ignore_eos": False,
        },
        "sampling_options": {
            "n": 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "seed": sampling.seed,
            "guided_decoding": _guided_decoding(sampling, dialect),
        },
        "output_options": {"logprobs": sampling.logprobs},
        "routing": {"cache_salt": sampling.cache_salt, "priority": sampling.priority},
        "extra_args": extra_args,
    }


def _guided_decoding(sampling: Sampling, dialect: Dialect) -> dict[str, Any] | None:
    if sampling.constraint is not None:
        return {"structural_tag" if dialect == "structural_tag" else "grammar": sampling.constraint}
    if sampling.grammar is not None:
        return {"grammar": sampling.grammar}
    if sampling.json_schema is not None:
        return {"json": sampling.json_schema}
    if "regex" in sampling.native:
        return {"regex": sampling.native["regex"]}
    return None


def _output(frame: dict[str, Any], prompt_tokens: int, sampling: Sampling, index: int) -> BackendOutput:
    """Read one of a worker's frames. Newer releases leave out the fields that are null."""
    ids, reason = frame["token_ids"], frame.get("finish_reason")
    if reason is not None:
        # An error is an object, with its message.
        if not isinstance(reason, str) or reason not in _FINISH_REASONS:
            raise ValueError(f"A worker ended with {reason!r}")
        reason = _FINISH_REASONS[reason]
    logprobs = _logprobs(frame) if sampling.logprobs is not None and ids else None
    cached = None
    if sampling.images and frame.get("completion_usage"):
        prompt_tokens = frame["completion_usage"]["prompt_tokens"]
    # After a migration, a worker counts a longer prompt, which has the output so far.
    if (usage := frame.get("completion_usage")) and usage["prompt_tokens"] == prompt_tokens:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    expanded = prompt_tokens if sampling.images and usage else None
    return BackendOutput(index, ids, logprobs, None, reason, cached_tokens=cached, prompt_tokens=expanded)


def _logprobs(frame: dict[str, Any]) -> list[TokenLogprobs]:
    chosen = frame.get("log_probs")
    if chosen is None:
        raise RequestError("The fleet's workers give no logprobs. Leave them out.", "logprobs")
    tops = frame.get("top_logprobs") or [()] * len(chosen)
    return [
        TokenLogprobs(logprob, best_first([(entry["token_id"], entry["logprob"]) for entry in top]))
        for logprob, top in zip(chosen, tops, strict=True)
    ]


def _fault(error: Exception) -> UnspoolError:
    """Our error for one of Dynamo's. Its words may hold a worker's address, so a client gets only a refusal's."""
    text = str(error)
    if text.startswith(_REFUSED):
        return RequestError(f"The engine refused the request: {text.partition(': ')[2]}")
    if isinstance(error, exceptions.InvalidArgument):
        return RequestError(f"The engine refused the request: {text}")
    logger.warning("Dynamo: %s", text)
    if text.startswith(_UNAVAILABLE) or isinstance(error, exceptions.RouterQueueLimitExceeded):
        return BackendError("The engine is unavailable: no worker can take the request.", 503)
    return BackendError("The engine failed. The server's log has the cause.")
