"""llama.cpp's `llama-server`, through its own `/completion` and `/embedding`."""

from typing import Any

from msgspec import Struct, json

from unspool.errors import RequestError
from unspool.openai import BackendOutput, TokenLogprobs
from unspool.server.engines.protocol import Sampling
from unspool.server.engines.remote import Reader, RemoteEngine


class _Token(Struct):
    id: int
    logprob: float
    top_logprobs: tuple["_Token", ...] = ()


class _Frame(Struct, gc=False):
    content: str
    tokens: list[int]
    tokens_predicted: int
    stop: bool
    stop_type: str | None = None
    completion_probabilities: tuple[_Token, ...] = ()


class _Embedding(Struct):
    index: int
    embedding: list[list[float]]


class LlamaCppEngine(RemoteEngine):
    dialect = "gbnf"
    generate_path = "/completion"
    frame_decoder = json.Decoder(_Frame)
    # A request on a connection that has just carried a stream sometimes fails.
    reuses_connections = False

    async def context_length(self) -> int | None:
        length = ((await self._model_card()).get("meta") or {}).get("n_ctx")
        return length if isinstance(length, int) else None

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        items = await self._post("/embedding", {"content": inputs}, list[_Embedding])
        if any(len(item.embedding) != 1 for item in items):
            raise RequestError("The engine gives a vector per token. Start it with --pooling.", "model")
        return [item.embedding[0] for item in sorted(items, key=lambda item: item.index)]

    async def _generate_body(self, prompt: list[int], sampling: Sampling) -> dict[str, Any]:
        for name in ("presence_penalty", "frequency_penalty"):
            if getattr(sampling, name):
                raise RequestError(
                    f"llama.cpp cannot honour {name}: it would penalize the prompt's tokens too. "
                    "Leave it out, or use repetition_penalty.",
                    name,
                )
        body: dict[str, Any] = {
            "prompt": prompt,
            "stream": True,
            "return_tokens": True,
            "n_predict": -1 if sampling.max_tokens is None else sampling.max_tokens,
            # Its own order puts the temperature last, and has samplers that the request knows nothing of.
            "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": 0 if sampling.repetition_penalty == 1 else -1,
            "logit_bias": list(sampling.logit_bias.items()),
            # Its seeds have 32 bits, and all ones asks for a random one.
            "seed": -1 if sampling.seed is None else sampling.seed % (2**32 - 1),
            "n_probs": 0 if sampling.logprobs is None else max(sampling.logprobs, 1),
        }
        if sampling.json_schema is not None:
            body["json_schema"] = sampling.json_schema
        if grammar := sampling.constraint or sampling.grammar:
            body["grammar"] = grammar
        return body

    def _reader(self, sampling: Sampling, index: int) -> Reader:
        seen = 0

        def read(frames: list[_Frame]) -> list[BackendOutput]:
            nonlocal seen
            outputs = []
            ids: list[int] = []
            logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
            for frame in frames:
                count, seen = frame.tokens_predicted - seen, frame.tokens_predicted
                if count > len(frame.tokens):
                    # It drops each id that ends inside a character, and sends the text with the id that completes
                    # it. If the output ends first there is no text, and an unfinished character is U+FFFD.
                    if ids:
                        outputs.append(BackendOutput(index, ids, logprobs))
                        ids, logprobs = [], None if logprobs is None else []
                    known = None if logprobs is None else _logprobs(frame)
                    text = frame.content or "\ufffd"
                    outputs.append(BackendOutput(index, logprobs=known, text=text, text_tokens=count))
                elif count > 0:
                    ids += frame.tokens
                    if logprobs is not None:
                        logprobs += _logprobs(frame)
                if frame.stop:
                    reason = "length" if frame.stop_type == "limit" else "stop"
                    return [*outputs, BackendOutput(index, ids, logprobs, finish_reason=reason)]
            if ids:
                outputs.append(BackendOutput(index, ids, logprobs))
            return outputs

        return read


def _logprobs(frame: _Frame) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token.logprob, [(other.id, other.logprob) for other in token.top_logprobs])
        for token in frame.completion_probabilities
    ]
