"""A stock vLLM server, through `/v1/completions` with ids for a prompt and `return_token_ids`.

A vLLM that has a reasoning parser holds a grammar back until the reasoning has ended, and ours cover the reasoning too.
Only its route for tokens, which `--enable-scale-out` opens, can be told not to. So a constrained request goes there if
it can. One with images must, since `/v1/completions` would drop them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec import Struct, convert, json

from unspool.chat.engine_info import Vision
from unspool.chat.sampling import Sampling
from unspool.engines.errors import cannot_honour, model_cannot
from unspool.engines.images import data_url
from unspool.engines.remote import CONSTRAINT, Card, Natural, NoRoute, RemoteEngine, Request, Target
from unspool.engines.vllm_reader import VllmReader
from unspool.errors import RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs

_COMPLETIONS, _TOKENS, _EMBEDDINGS = "/v1/completions", "/inference/v1/generate", "/v1/embeddings"


class _CompletionLogprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]

    def read(self) -> list[TokenLogprobs]:
        entries = []
        for logprob, top in zip(self.token_logprobs, self.top_logprobs, strict=True):
            alternatives = [(_id_in(name), value) for name, value in (top or {}).items()]
            entries.append(TokenLogprobs(logprob, best_first(alternatives)))
        return entries


class _Token(Struct):
    token_id: Natural
    logprob: float
    top_logprobs: tuple["_Token", ...] = ()


class _TokenLogprobs(Struct):
    """The same, as the route for tokens has them."""

    content: list[_Token] | None = None

    def read(self) -> list[TokenLogprobs]:
        return [
            TokenLogprobs(token.logprob, best_first([(other.token_id, other.logprob) for other in token.top_logprobs]))
            for token in self.content or ()
        ]


_Logprobs = TypeVar("_Logprobs", _CompletionLogprobs, _TokenLogprobs)


class _Choice(Struct, Generic[_Logprobs], gc=False):
    token_ids: list[Natural] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: Natural | None = None


class _Usage(Struct):
    prompt_tokens: Natural | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Frame(Struct, Generic[_Logprobs], gc=False):
    choices: list[_Choice[_Logprobs]]
    usage: _Usage | None = None


class _Embedding(Struct):
    index: int
    embedding: list[float]


class _Embeddings(Struct):
    data: list[_Embedding]


class _Detokenized(Struct):
    prompt: str


_COMPLETION_FRAMES = json.Decoder(_Frame[_CompletionLogprobs])
_TOKEN_FRAMES = json.Decoder(_Frame[_TokenLogprobs])


@dataclass(slots=True, kw_only=True)
class _Target(Target):
    has_token_route: bool | None = None  # None until a request needs to know


class VllmEngine(RemoteEngine[_Target]):
    """Its Python or its Rust frontend, or vllm-router in front of either."""

    name = "vLLM"
    dialects = ("structural_tag", "lark")
    image_remedy = "If it is one that can see, start vLLM with --enable-scale-out"
    native_fields = frozenset(
        {"regex", "allowed_token_ids", "bad_words", "repetition_detection", "watermarking", "vllm_xargs"}
    )

    async def _describe(self, card: Card) -> _Target:
        return _Target(
            card=card,
            dialect=self._dialect or self.dialects[0],
            context_length=card.max_model_len,
            vision=Vision(is_certain=False),
        )

    async def _detokenize(self, card: Card, ids: list[int]) -> str:
        return (await self._post("/detokenize", {"model": card.id, "tokens": ids}, _Detokenized)).prompt

    async def _embed(self, target: _Target, inputs: list[list[int]]) -> list[list[float]]:
        body = {"model": target.card.id, "input": inputs, "encoding_format": "float"}
        items = (await self._post(_EMBEDDINGS, body, _Embeddings, target)).data
        return [item.embedding for item in sorted(items, key=lambda item: item.index)]

    async def _request(self, target: _Target, prompt: Sequence[int], sampling: Sampling, index: int) -> Request:
        parameters = _parameters(sampling, _max_tokens(target, prompt, sampling))
        field, constraint = _constraint(target, sampling)
        if field:
            parameters["structured_outputs"] = {field: CONSTRAINT}

        body: dict[str, Any] = {"model": target.card.id, "stream": True, "stream_options": {"include_usage": True}}
        for name in ("cache_salt", "priority", "session_id"):
            if (value := getattr(sampling, name)) is not None:
                body[name] = value

        if sampling.images:
            if not _fits_token_route(sampling):
                name = next((name for name in sampling.native if name != "regex"), "logit_bias")
                raise cannot_honour(self.name, name, "the request has images")
            body["content_parts"] = [{"type": "image_url", "url": data_url(image)} for image in sampling.images]
            body["stream_options"]["continuous_usage_stats"] = True
        if sampling.images or (field and _fits_token_route(sampling) and await self._has_token_route(target)):
            body |= {"token_ids": prompt, "sampling_params": parameters, "reasoning_ended": True}
            return Request(_TOKENS, body, constraint, VllmReader(_TOKEN_FRAMES, sampling, index))
        body |= {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True, **parameters}
        return Request(_COMPLETIONS, body, constraint, VllmReader(_COMPLETION_FRAMES, sampling, index))

    async def _has_token_route(self, target: _Target) -> bool:
        """Send it a request with no prompt. The route finds fault with that only if it is open."""
        if target.has_token_route is None:
            with self._asking():
                status, _ = await self._client.fetch(_TOKENS, b'{"token_ids": [], "sampling_params": {}}')
            target.has_token_route = status in (400, 422)
        return target.has_token_route

    def _refusal(self, target: _Target | None, path: str, status: int, answer: bytes) -> UnspoolError:
        """vLLM has only the routes of its model's task, so to ask for the other is the client's fault."""
        refusal = super()._refusal(target, path, status, answer)
        if isinstance(refusal, NoRoute) and target and target.context_length:
            return model_cannot("make embeddings" if path == _EMBEDDINGS else "generate text")
        return refusal


def best_first(alternatives: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Sort a token's alternatives. vLLM puts the chosen token first, whatever its rank."""
    return sorted(alternatives, key=lambda pair: -pair[1])


def _id_in(name: str) -> int:
    token: int = convert(int(name.removeprefix("token_id:")), Natural)
    return token


def _fits_token_route(sampling: Sampling) -> bool:
    """The Rust frontend cannot read a bias there, and the other fields have other forms."""
    return not sampling.logit_bias and sampling.native.keys() <= {"regex"}


def _max_tokens(target: _Target, prompt: Sequence[int], sampling: Sampling) -> int | None:
    """The limit. At `/v1/completions` null means 16, so it is None only beside images, whose length we do not know."""
    if sampling.max_tokens is not None or sampling.images:
        return sampling.max_tokens
    if target.context_length is None:
        raise RequestError("Give max_tokens: the engine does not tell its context length.", "max_tokens")
    return target.context_length - len(prompt)


def _parameters(sampling: Sampling, max_tokens: int | None) -> dict[str, Any]:
    """The sampling, under the names that both routes have for it."""
    return {
        **({} if max_tokens is None else {"max_tokens": max_tokens}),
        "min_tokens": min(sampling.min_tokens, max_tokens or sampling.min_tokens),
        "stop_token_ids": sampling.stop_token_ids,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "seed": sampling.unsigned_seed,  # it takes -1 for no seed
        "logprobs": sampling.logprobs,
        **{name: value for name, value in sampling.native.items() if name != "regex"},
    }


def _constraint(target: _Target, sampling: Sampling) -> tuple[str | None, object]:
    """The key of `structured_outputs` that the request needs, and its value."""
    if sampling.constraint is not None:
        field = "structural_tag" if target.dialect == "structural_tag" else "grammar"
        return field, sampling.constraint
    if sampling.json_schema is not None:
        return "json", sampling.json_schema
    if sampling.grammar is not None:
        return "grammar", sampling.grammar
    if "regex" in sampling.native:
        return "regex", sampling.native["regex"]
    return None, None
