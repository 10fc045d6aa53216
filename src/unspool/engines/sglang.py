"""An SGLang server, through its own `/generate` and `/encode`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from msgspec import Struct, json

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.errors import engine_error, model_cannot
from unspool.engines.remote import Card, Natural, Reader, RemoteEngine
from unspool.errors import RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs

# A logprob, its token's id and its text. Minus infinity is not JSON, and arrives as null.
_Entry = tuple[float | None, Natural, str | None]


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct, gc=False):
    completion_tokens: Natural = 0
    cached_tokens: Natural | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: tuple[_Entry, ...] = ()
    output_top_logprobs: list[list[_Entry] | None] | None = None


class _Frame(Struct, gc=False):
    meta_info: _Meta
    output_ids: list[Natural]


class _Embedding(Struct):
    embedding: list[float]


class _ServerInfo(Struct):
    max_req_len: Natural | None = None
    is_embedding: bool | None = None


class SglangEngine(RemoteEngine):
    generate_path = "/generate"
    frame_decoder = json.Decoder(_Frame)
    dialects = ("structural_tag", "lark")
    constraint_fields: ClassVar = {
        "schema": "json_schema",
        "gbnf": "ebnf",
        "lark": "ebnf",
        "structural_tag": "structural_tag",
    }
    schema_is_text = True

    async def _look_up(self) -> Card:
        """A KV pool that is smaller than the context is the real limit."""
        card = await super()._look_up()
        # A router may keep this route to itself.
        with suppress(UnspoolError):
            if info := await self._get("/server_info", _ServerInfo):
                card.max_model_len = info.max_req_len or card.max_model_len
                card.meta = {"is_embedding": info.is_embedding}
        return card

    async def _embed(self, card: Card, inputs: list[list[int]]) -> list[list[float]]:
        items = await self._post("/encode", {**_target(card), "input_ids": inputs}, list[_Embedding])
        return [item.embedding for item in items]

    def _generate_body(
        self, card: Card, prompt: list[int], sampling: Sampling, constraint: Mapping[str, object]
    ) -> dict[str, Any]:
        if card.meta and card.meta.get("is_embedding"):
            raise model_cannot("generate text")
        check_penalties(sampling)
        parameters: dict[str, Any] = {
            # Null runs to the end of the context, while leaving it out means 128.
            "max_new_tokens": sampling.max_tokens,
            "min_new_tokens": min(sampling.min_tokens, sampling.max_tokens or sampling.min_tokens),
            "stop_token_ids": sampling.stop_token_ids,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": 1.0,
            **constraint,
        }
        if sampling.logit_bias:
            parameters["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
        if sampling.seed is not None:
            parameters["sampling_seed"] = sampling.seed
        return {
            **_target(card),
            "input_ids": prompt,
            "stream": True,
            "sampling_params": parameters,
            "return_logprob": sampling.logprobs is not None,
            "top_logprobs_num": sampling.logprobs or 0,
        }

    def _reader(self, sampling: Sampling, index: int) -> Reader:
        seen = 0

        def read(frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
            nonlocal seen
            ids: list[int] = []
            logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
            reason = cached = None
            for frame in frames:
                meta = frame.meta_info
                cached = meta.cached_tokens
                if finish := meta.finish_reason:
                    reason = finish.type
                    if reason == "abort":
                        raise engine_error(finish.status_code, finish.message or "It aborted the request.")
                # With --incremental-streaming-output a frame has only the new ids. Otherwise it has all so far, and
                # at times some that it does not count yet, since its lists grow until it is written.
                start = seen if len(frame.output_ids) >= meta.completion_tokens else 0
                news = slice(start, start + meta.completion_tokens - seen)
                if news.stop > len(frame.output_ids):
                    raise engine_error(None, "It counts tokens whose ids it did not send.")
                if meta.completion_tokens > seen:
                    seen = meta.completion_tokens
                    ids += frame.output_ids[news]
                    if logprobs is not None:
                        logprobs += _logprobs(meta, news)
            return [BackendOutput(index, ids, logprobs, None, reason, cached_tokens=cached)] if ids or reason else []

        return read


def check_penalties(sampling: Sampling) -> None:
    """It holds for an SGLang worker behind Dynamo too."""
    if sampling.repetition_penalty != 1:
        raise RequestError(
            "SGLang cannot honour repetition_penalty: it would leave out the prompt's tokens. "
            "Leave it out, or use presence_penalty.",
            "repetition_penalty",
        )


def _target(card: Card) -> dict[str, str | None]:
    """The server knows an adapter by `lora_path`, and only a router reads `model`."""
    if card.parent:
        return {"model": card.parent, "lora_path": card.id}
    return {"model": card.id} if card.id else {}


def _logprobs(meta: _Meta, news: slice) -> list[TokenLogprobs]:
    chosen = meta.output_token_logprobs[news]
    tops = meta.output_top_logprobs[news] if meta.output_top_logprobs else [None] * len(chosen)
    return [
        TokenLogprobs(_number(entry[0]), [(other[1], _number(other[0])) for other in top or ()])
        for entry, top in zip(chosen, tops, strict=True)
    ]


def _number(logprob: float | None) -> float:
    return float("-inf") if logprob is None else logprob
