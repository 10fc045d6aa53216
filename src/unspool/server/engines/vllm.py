"""A stock vLLM server, through `/v1/completions` with ids for a prompt and `return_token_ids`."""

from typing import Any

from msgspec import Struct, json

from unspool.errors import RequestError
from unspool.openai import BackendOutput, TokenLogprobs
from unspool.server.engines.protocol import Sampling
from unspool.server.engines.remote import Reader, RemoteEngine, engine_error


class _Logprobs(Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]


class _Choice(Struct, gc=False):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Frame(Struct, gc=False):
    choices: list[_Choice]


class _Embedding(Struct):
    index: int
    embedding: list[float]


class _Embeddings(Struct):
    data: list[_Embedding]


class VllmEngine(RemoteEngine):
    generate_path = "/v1/completions"
    frame_decoder = json.Decoder(_Frame)

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        body = {"model": (await self._model_card()).get("id"), "input": inputs, "encoding_format": "float"}
        items = (await self._post("/v1/embeddings", body, _Embeddings)).data
        return [item.embedding for item in sorted(items, key=lambda item: item.index)]

    async def _generate_body(self, prompt: list[int], sampling: Sampling) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": (await self._model_card()).get("id"),
            "prompt": prompt,
            "stream": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "max_tokens": sampling.max_tokens or await self._room(prompt),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
            "seed": sampling.seed,
            "logprobs": sampling.logprobs,
        }
        if sampling.json_schema is not None:
            body["structured_outputs"] = {"json": sampling.json_schema}
        if sampling.grammar is not None:
            body["structured_outputs"] = {"grammar": sampling.grammar}
        return body

    async def _room(self, prompt: list[int]) -> int:
        """This endpoint has no way to say "no limit": null means 16."""
        length = await self.context_length()
        if length is None:
            raise RequestError("Give max_tokens: the engine does not tell its context length.", "max_tokens")
        return length - len(prompt)

    def _reader(self, sampling: Sampling, index: int) -> Reader:
        def read(frames: list[_Frame]) -> list[BackendOutput]:
            ids: list[int] = []
            logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
            reason = None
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
            return [BackendOutput(index, ids, logprobs, None, reason)] if ids or reason else []

        return read


def _logprobs(logprobs: _Logprobs) -> list[TokenLogprobs]:
    """The chosen token comes first among the alternatives, whatever its rank, so they need sorting."""
    tops = (
        [(int(name.removeprefix("token_id:")), value) for name, value in (top or {}).items()]
        for top in logprobs.top_logprobs
    )
    return [
        TokenLogprobs(logprob, sorted(top, key=lambda pair: -pair[1]))
        for logprob, top in zip(logprobs.token_logprobs, tops, strict=True)
    ]
