"""An SGLang server, through its own `/generate` and `/encode`.

Its routers, sglang-router and smg, read each request into types of their own, and drop what those lack. So behind one:

    structural_tag          is dropped. Ours hold a single grammar, which goes as `ebnf`.
    a null max_new_tokens   is dropped, and then means 128. The limit is always a number.
    cache_salt              is dropped by sglang-router. It also goes into `extra_key`, which keeps caches apart too.
    logit_bias, watermark   are dropped, and so we refuse them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from msgspec import DecodeError, Struct, json

from unspool.backend import BackendOutput
from unspool.chat.engine_info import Dialect, Vision
from unspool.chat.sampling import Sampling
from unspool.engines.errors import cannot_honour, check_may_end, engine_error, model_cannot
from unspool.engines.images import data_url, with_images
from unspool.engines.remote import CONSTRAINT, Card, Natural, RemoteEngine, Request, Target
from unspool.errors import RequestError
from unspool.logprobs import TokenLogprobs

_ROUTER = "SGLang's router"
_CONTEXT_IN_REFUSAL = re.compile(rb"context length (?:is|of) (\d{1,10}) tokens")
# No processor makes more tokens of one image by default.
_MOST_IMAGE_TOKENS = 2**14 + 2

# A logprob, its token's id and its text. Minus infinity is not JSON, and arrives as null.
_Entry = tuple[float | None, Natural, str | None]


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct, gc=False):
    prompt_tokens: Natural | None = None
    completion_tokens: Natural = 0
    cached_tokens: Natural | None = None
    finish_reason: _Finish | None = None
    weight_version: str | None = None
    output_token_logprobs: tuple[_Entry, ...] = ()
    output_top_logprobs: list[list[_Entry] | None] | None = None


class _Frame(Struct, gc=False):
    meta_info: _Meta
    output_ids: list[Natural]


class _Embedding(Struct):
    embedding: list[float]


class _ServerInfo(Struct):
    """`max_req_len` is the lesser of the model's context and the KV pool."""

    max_req_len: Natural | None = None
    max_req_input_len: Natural | None = None
    is_embedding: bool | None = None
    grammar_backend: str | None = None


class _ModelInfo(Struct):
    has_image_understanding: bool | None = None


class _Detokenized(Struct):
    text: str


class _GrammarFormat(Struct):
    grammar: str


class _StructuralTag(Struct):
    format: _GrammarFormat


@dataclass(slots=True, kw_only=True)
class _Target(Target):
    server: _ServerInfo
    is_router: bool


class SglangEngine(RemoteEngine[_Target]):
    """One server, or a router in front of several."""

    name = "SGLang"
    dialects = ("structural_tag", "lark")
    native_fields = frozenset({"regex", "extra_key", "watermark", "custom_params"})
    image_remedy = "If it is one that can see, start SGLang with --enable-multimodal"
    health_seconds = 25.0  # its own check waits 20 s for a step of the model

    async def _describe(self, card: Card) -> _Target:
        server = await self._server_info("/server_info")
        is_router = card.owned_by not in (None, "sglang")
        if server is None:  # a router has only the route's old name
            server = await self._server_info("/get_server_info")
            is_router = is_router or server is not None
        server = server or _ServerInfo()

        context_length = server.max_req_len
        if context_length is None and is_router:
            context_length = await self._context_from_refusal(card)
        dialect: Dialect = "lark" if server.grammar_backend == "llguidance" else "structural_tag"
        return _Target(
            card=card,
            dialect=self._dialect or dialect,
            context_length=context_length or card.max_model_len,
            vision=await self._vision(is_router),
            server=server,
            is_router=is_router,
        )

    async def _vision(self, is_router: bool) -> Vision | None:
        """A server that cannot see drops an image and answers 200. A router may have workers of both kinds."""
        if self._respeller is None:
            return None
        if not is_router:
            with self._optional():
                return Vision() if (await self._get("/model_info", _ModelInfo)).has_image_understanding else None
        return Vision(is_certain=False)

    async def _fitted_to_images(self, target: _Target, prompt: Sequence[int], sampling: Sampling) -> Sampling:
        """It refuses a limit that the context has no room for. Where the images may take that room, we ask first."""
        context, limit = target.context_length, sampling.max_tokens
        if context is None or limit == 1 or (limit is None and not target.is_router):
            return sampling
        if limit and len(prompt) + len(sampling.images) * _MOST_IMAGE_TOKENS + limit < context:
            return sampling
        request = await self._request(target, prompt, replace(sampling, max_tokens=1), 0)
        body = json.encode(request.body | {"stream": False, "sampling_params": {"max_new_tokens": 1}})
        answer = await self._fetch(request.path, *with_images([body], sampling.images), target=target)
        with self._asking():
            room = context - (json.decode(answer, type=_Frame).meta_info.prompt_tokens or len(prompt))
        return replace(sampling, max_tokens=max(min(limit or room, room), 1))

    async def _server_info(self, path: str) -> _ServerInfo | None:
        with self._optional():
            return await self._get(path, _ServerInfo)
        return None

    async def _context_from_refusal(self, card: Card) -> int | None:
        """Ask for too many tokens. sglang-router tells the context length nowhere else than in a worker's refusal."""
        # With --allow-auto-truncate there is no refusal, and the regex ends the output at once.
        parameters = {"max_new_tokens": 2**30, "regex": "a"}
        body = json.encode({**_model_fields(card), "input_ids": [0], "sampling_params": parameters})
        status, answer = await self._client.fetch("/generate", body)
        if found := _CONTEXT_IN_REFUSAL.search(answer):
            return int(found[1])
        if status >= 500:  # it has no worker yet
            raise self._refusal(None, "/generate", status, answer)
        return None

    async def _detokenize(self, card: Card, ids: list[int]) -> str:
        body = {"model": card.parent or card.id, "tokens": ids, "skip_special_tokens": False}
        return (await self._post("/v1/detokenize", body, _Detokenized)).text

    async def _embed(self, target: _Target, inputs: list[list[int]]) -> list[list[float]]:
        body = {**_model_fields(target.card), "input_ids": inputs}
        return [item.embedding for item in await self._post("/encode", body, list[_Embedding], target)]

    async def _request(self, target: _Target, prompt: Sequence[int], sampling: Sampling, index: int) -> Request:
        _check(target, prompt, sampling)
        if sampling.images and self._respeller:
            sampling = await self._fitted_to_images(target, prompt, sampling)
            prompt = await self._respeller.ids(list(prompt))
        parameters = _parameters(sampling, _max_tokens(target, prompt, sampling))
        field, constraint = _constraint(target, sampling)
        if field:
            parameters[field] = CONSTRAINT
        body = {
            **_model_fields(target.card),
            "input_ids": prompt,
            "stream": True,
            "sampling_params": parameters,
            "return_logprob": sampling.logprobs is not None,
            "top_logprobs_num": sampling.logprobs or 0,
        }
        optional = {
            "image_data": [data_url(image) for image in sampling.images] or None,
            "cache_salt": sampling.cache_salt,
            "extra_key": _extra_key(target, sampling),
            "priority": sampling.priority,
            "session_id": sampling.session_id,
            "routing_key": sampling.headers.get("x-smg-routing-key"),
        }
        body |= {name: value for name, value in optional.items() if value is not None}
        return Request("/generate", body, constraint, _Reader(sampling, index))


class _Reader:
    """Reads frames of both kinds.

    With --incremental-streaming-output a frame has only the new ids. Otherwise it has all so far, and at times some
    that it does not count yet, since its lists grow until it is written.
    """

    decoder = json.Decoder(_Frame)

    def __init__(self, sampling: Sampling, index: int) -> None:
        self._index = index
        self._has_logprobs = sampling.logprobs is not None
        self._has_images = bool(sampling.images)
        self._count = 0

    def read(self, frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
        outputs: list[BackendOutput] = []
        ids: list[int] = []
        logprobs: list[TokenLogprobs] = []
        for frame, following in zip_longest(frames, frames[1:]):
            meta = frame.meta_info
            reason = _finish_reason(meta.finish_reason) if meta.finish_reason else None
            news = self._new_positions(frame)
            ids += frame.output_ids[news]
            if self._has_logprobs:
                logprobs += _logprobs(meta, news)
            # An output has the tokens of one version of the weights.
            is_last = following is None or following.meta_info.weight_version != meta.weight_version
            if reason or (ids and is_last):
                output = BackendOutput(
                    self._index,
                    ids,
                    logprobs if self._has_logprobs else None,
                    finish_reason=reason,
                    cached_tokens=meta.cached_tokens,
                    weight_version=meta.weight_version,
                    prompt_tokens=meta.prompt_tokens if self._has_images else None,
                )
                outputs.append(output)
                ids, logprobs = [], []
        return outputs

    def _new_positions(self, frame: _Frame) -> slice:
        """Where the frame's lists have the tokens that it counts and no earlier frame did."""
        total, seen = frame.meta_info.completion_tokens, self._count
        if total <= seen:
            return slice(0)
        start = seen if len(frame.output_ids) >= total else 0
        stop = start + total - seen
        if stop > len(frame.output_ids):
            raise engine_error(None, "It counts tokens whose ids it did not send.")
        self._count = total
        return slice(start, stop)


def _finish_reason(finish: _Finish) -> str:
    """An abort with a status is a refusal or a failure. One without was asked for, as before new weights are loaded."""
    if finish.type == "abort" and finish.status_code:
        raise engine_error(finish.status_code, finish.message or "It aborted the request.")
    return finish.type


def _logprobs(meta: _Meta, news: slice) -> list[TokenLogprobs]:
    chosen = meta.output_token_logprobs[news]
    tops = meta.output_top_logprobs[news] if meta.output_top_logprobs else [None] * len(chosen)
    return [
        TokenLogprobs(_number(logprob), [(token, _number(other)) for other, token, _ in top or ()])
        for (logprob, _, _), top in zip(chosen, tops, strict=True)
    ]


def _number(logprob: float | None) -> float:
    return float("-inf") if logprob is None else logprob


def _model_fields(card: Card) -> dict[str, object]:
    """The server knows an adapter by `lora_path`, and only a router reads `model`."""
    if card.parent:
        return {"model": card.parent, "lora_path": card.id}
    return {"model": card.id} if card.id else {}


def _check(target: _Target, prompt: Sequence[int], sampling: Sampling) -> None:
    """Refuse what would otherwise be lost in silence."""
    if target.server.is_embedding:
        raise model_cannot("generate text")
    limit = target.server.max_req_input_len
    if limit and len(prompt) > limit:  # --allow-auto-truncate would cut it
        message = f"The prompt has {len(prompt)} tokens, and the engine takes at most {limit}."
        raise RequestError(message, "prompt", code="context_length_exceeded")
    check_may_end("SGLang", sampling, target.context_length and target.context_length - len(prompt))
    if target.is_router and sampling.logit_bias:
        raise cannot_honour(_ROUTER, "logit_bias", "it would drop it")
    for name in ("watermark", "custom_params"):
        if target.is_router and name in sampling.native:
            raise cannot_honour(_ROUTER, name, "it would drop it")


def _max_tokens(target: _Target, prompt: Sequence[int], sampling: Sampling) -> int | None:
    """The limit. None runs to the end of the context, but only where no router drops it."""
    if sampling.max_tokens is not None or not target.is_router:
        return sampling.max_tokens
    if target.context_length is None:
        raise RequestError("Give max_tokens: the engine does not tell its context length.", "max_tokens")
    return target.context_length - len(prompt)


def _parameters(sampling: Sampling, max_tokens: int | None) -> dict[str, Any]:
    parameters: dict[str, Any] = {
        "max_new_tokens": max_tokens,
        "min_new_tokens": sampling.min_tokens if max_tokens is None else min(sampling.min_tokens, max_tokens),
        "stop_token_ids": sampling.stop_token_ids,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if sampling.logit_bias:
        parameters["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    if sampling.seed is not None:
        parameters["sampling_seed"] = sampling.unsigned_seed  # a router refuses a negative one
    for name in ("watermark", "custom_params"):
        if name in sampling.native:
            parameters[name] = sampling.native[name]
    return parameters


def _extra_key(target: _Target, sampling: Sampling) -> str | None:
    """The client's key. Behind a router it also holds the salt, in a form that no other pair has."""
    key: str | None = sampling.native.get("extra_key")
    if target.is_router and (key or sampling.cache_salt):
        return json.encode([sampling.cache_salt, key]).decode()
    return key


def _constraint(target: _Target, sampling: Sampling) -> tuple[str | None, str | None]:
    """The sampling parameter that the request's constraint goes in, and its text."""
    if sampling.constraint is not None:
        if target.dialect == "lark":
            return "ebnf", sampling.constraint
        if target.is_router:
            return "ebnf", _grammar_in(sampling.constraint)
        return "structural_tag", sampling.constraint
    if sampling.json_schema is not None:
        return "json_schema", json.encode(sampling.json_schema).decode()
    if sampling.grammar is not None:
        return "ebnf", sampling.grammar
    if "regex" in sampling.native:
        return "regex", sampling.native["regex"]
    return None, None


@lru_cache(1)  # a request's choices come one after the other
def _grammar_in(tag: str) -> str:
    try:
        return json.decode(tag, type=_StructuralTag).format.grammar
    except DecodeError:
        raise RequestError(f"{_ROUTER} can pass on only a structural tag that is one grammar.") from None
