"""An SGLang server, through its own `/generate` and `/encode`."""

from typing import Any

from msgspec import Struct, json

from unspool.errors import RequestError
from unspool.openai import BackendOutput, TokenLogprobs
from unspool.server.engines.protocol import Sampling
from unspool.server.engines.remote import Reader, RemoteEngine, engine_error

# A logprob, its token's id and its text. Minus infinity is not JSON, and arrives as null.
_Entry = tuple[float | None, int, str | None]


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct, gc=False):
    completion_tokens: int = 0
    finish_reason: _Finish | None = None
    output_token_logprobs: tuple[_Entry, ...] = ()
    output_top_logprobs: list[list[_Entry] | None] | None = None


class _Frame(Struct, gc=False):
    meta_info: _Meta
    output_ids: list[int]


class _Embedding(Struct):
    embedding: list[float]


class SglangEngine(RemoteEngine):
    generate_path = "/generate"
    frame_decoder = json.Decoder(_Frame)

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        return [item.embedding for item in await self._post("/encode", {"input_ids": inputs}, list[_Embedding])]

    async def _generate_body(self, prompt: list[int], sampling: Sampling) -> dict[str, Any]:
        if sampling.repetition_penalty != 1:
            raise RequestError(
                "SGLang cannot honour repetition_penalty: it would leave out the prompt's tokens. "
                "Leave it out, or use presence_penalty.",
                "repetition_penalty",
            )
        parameters: dict[str, Any] = {
            # Null runs to the end of the context, while leaving it out means 128.
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": 1.0,
        }
        if sampling.logit_bias:
            parameters["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
        if sampling.seed is not None:
            parameters["sampling_seed"] = sampling.seed
        if sampling.json_schema is not None:
            parameters["json_schema"] = json.encode(sampling.json_schema).decode()
        if sampling.grammar is not None:
            parameters["ebnf"] = sampling.grammar
        return {
            "input_ids": prompt,
            "stream": True,
            "sampling_params": parameters,
            "return_logprob": sampling.logprobs is not None,
            "top_logprobs_num": sampling.logprobs or 0,
        }

    def _reader(self, sampling: Sampling, index: int) -> Reader:
        seen = 0

        def read(frames: list[_Frame]) -> list[BackendOutput]:
            nonlocal seen
            ids: list[int] = []
            logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
            reason = None
            for frame in frames:
                meta = frame.meta_info
                if finish := meta.finish_reason:
                    reason = finish.type
                    if reason == "abort":
                        raise engine_error(finish.status_code, finish.message or "It aborted the request.")
                # A frame has all the ids so far, or with --incremental-streaming-output the new ones: either way,
                # the new ones come last.
                count = meta.completion_tokens - seen
                if count > len(frame.output_ids):
                    raise engine_error(None, "It counts tokens whose ids it did not send.")
                if count > 0:
                    seen += count
                    ids += frame.output_ids[-count:]
                    if logprobs is not None:
                        logprobs += _logprobs(meta, count)
            return [BackendOutput(index, ids, logprobs, None, reason)] if ids or reason else []

        return read


def _logprobs(meta: _Meta, count: int) -> list[TokenLogprobs]:
    tops = (meta.output_top_logprobs or [None] * count)[-count:]
    return [
        TokenLogprobs(_number(chosen[0]), [(other[1], _number(other[0])) for other in top or ()])
        for chosen, top in zip(meta.output_token_logprobs[-count:], tops, strict=True)
    ]


def _number(logprob: float | None) -> float:
    return float("-inf") if logprob is None else logprob
