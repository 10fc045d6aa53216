"""A stock vLLM server, through `/v1/completions` with ids for a prompt and `return_token_ids`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct, convert, json

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.errors import engine_error, model_cannot
from unspool.engines.remote import Card, Natural, NoRoute, Reader, RemoteEngine
from unspool.errors import RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs


class _Logprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]


class _Choice(Struct, gc=False):
    token_ids: list[Natural] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: Natural | None = None


class _Usage(Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Frame(Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Embedding(Struct):
    index: int
    embedding: list[float]


class _Embeddings(Struct):
    data: list[_Embedding]


class VllmEngine(RemoteEngine):
    generate_path = "/v1/completions"
    frame_decoder = json.Decoder(_Frame)
    dialects = ("structural_tag", "lark")
    constraint_fields: ClassVar = {
        "schema": "json",
        "gbnf": "grammar",
        "lark": "grammar",
        "structural_tag": "structural_tag",
    }

    def _refusal(self, card: Card | None, path: str, status: int, answer: bytes) -> UnspoolError:
        """It has only the routes of its model's task, so asking for the other is the client's fault."""
        refusal = super()._refusal(card, path, status, answer)
        if isinstance(refusal, NoRoute) and card and card.max_model_len:
            return model_cannot("generate text" if path == self.generate_path else "make embeddings")
        return refusal

    async def _embed(self, card: Card, inputs: list[list[int]]) -> list[list[float]]:
        body = {"model": card.id, "input": inputs, "encoding_format": "float"}
        items = (await self._post("/v1/embeddings", body, _Embeddings)).data
        return [item.embedding for item in sorted(items, key=lambda item: item.index)]

    def _generate_body(
        self, card: Card, prompt: list[int], sampling: Sampling, constraint: Mapping[str, object]
    ) -> dict[str, Any]:
        max_tokens = sampling.max_tokens
        if max_tokens is None:
            # This endpoint has no way to say "no limit": null means 16.
            if card.max_model_len is None:
                raise RequestError("Give max_tokens: the engine does not tell its context length.", "max_tokens")
            max_tokens = card.max_model_len - len(prompt)
        body: dict[str, Any] = {
            "model": card.id,
            "prompt": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "max_tokens": max_tokens,
            "min_tokens": min(sampling.min_tokens, max_tokens),
            "stop_token_ids": sampling.stop_token_ids,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
            # It takes -1 for no seed.
            "seed": None if sampling.seed is None else sampling.seed % 2**63,
            "logprobs": sampling.logprobs,
        }
        if constraint:
            body["structured_outputs"] = constraint
        return body

    def _reader(self, sampling: Sampling, index: int) -> Reader:
        ids: list[int] = []
        logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
        reason = None

        def read(frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
            nonlocal ids, logprobs, reason
            cached = None
            for frame in frames:
                for choice in frame.choices:
                    if choice.token_ids is not None:
                        ids += choice.token_ids
                    elif not choice.finish_reason:
                        raise engine_error(None, "It sent no ids. It needs a vLLM that has return_token_ids.")
                    if choice.finish_reason:
                        # Its repetition detector cuts an output short, as the length limit does.
                        reason = "length" if choice.finish_reason == "repetition" else choice.finish_reason
                    if logprobs is not None and choice.logprobs:
                        logprobs += _logprobs(choice.logprobs)
                if frame.usage and frame.usage.prompt_tokens_details:
                    cached = frame.usage.prompt_tokens_details.cached_tokens
            # The last ids wait for the usage, which follows them at once, since nothing is read past an end token.
            is_ready = (is_over or cached is not None) if reason else ids
            if not is_ready:
                return []
            output = BackendOutput(index, ids, logprobs, None, reason, cached_tokens=cached)
            ids, logprobs = [], None if logprobs is None else []
            return [output]

        return read


def _logprobs(logprobs: _Logprobs) -> list[TokenLogprobs]:
    """The chosen token comes first among the alternatives, whatever its rank, so they need sorting."""
    tops = (
        [(convert(int(name.removeprefix("token_id:")), Natural), value) for name, value in (top or {}).items()]
        for top in logprobs.top_logprobs
    )
    return [
        TokenLogprobs(logprob, sorted(top, key=lambda pair: -pair[1]))
        for logprob, top in zip(logprobs.token_logprobs, tops, strict=True)
    ]
