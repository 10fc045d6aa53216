"""llama.cpp's `llama-server`, through its own `/completion` and `/embedding`."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import PureWindowsPath
from typing import Any, ClassVar

from msgspec import Struct, json

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.errors import engine_error
from unspool.engines.remote import Card, Natural, Reader, RemoteEngine
from unspool.errors import RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs

# Below this the logits may overflow when it divides them, and the likeliest token wins anyway.
_LEAST_TEMPERATURE = 1e-6


class _Token(Struct):
    id: Natural
    logprob: float
    top_logprobs: tuple["_Token", ...] = ()


class _Progress(Struct):
    cache: Natural


class _Frame(Struct, gc=False):
    content: str
    tokens: list[Natural]
    tokens_predicted: Natural
    stop: bool
    stop_type: str | None = None
    completion_probabilities: tuple[_Token, ...] = ()
    prompt_progress: _Progress | None = None


class _Embedding(Struct):
    index: int
    embedding: list[list[float]]


class _Adapter(Struct):
    id: int
    path: str


class LlamaCppEngine(RemoteEngine):
    generate_path = "/completion"
    frame_decoder = json.Decoder(_Frame)
    dialects = ("gbnf",)
    drops_ids = True  # those that end inside a character
    constraint_fields: ClassVar = {"schema": "json_schema", "gbnf": "grammar"}
    # A request on a connection that has just carried a stream sometimes fails.
    reuses_connections = False

    async def _cards(self) -> list[Card]:
        """It lists its adapters apart. Each goes by its file's path, name or stem."""
        cards = await super()._cards()
        for card in cards:
            length = (card.meta or {}).get("n_ctx")
            card.max_model_len = length if isinstance(length, int) else None
        if self._model and len(cards) == 1:
            # Its router has none of its own, and refuses the question.
            with suppress(UnspoolError):
                for adapter in await self._get("/lora-adapters", list[_Adapter]) or ():
                    file = PureWindowsPath(adapter.path)  # which takes both kinds of slash
                    names, meta = [file.name, file.stem], {"lora": adapter.id}
                    cards.append(Card(adapter.path, parent=cards[0].id, aliases=names, meta=meta))
        return cards

    async def _embed(self, card: Card, inputs: list[list[int]]) -> list[list[float]]:
        items = await self._post("/embedding", {**_target(card), "content": inputs}, list[_Embedding])
        if any(len(item.embedding) != 1 for item in items):
            raise RequestError("The engine gives a vector per token. Start it with --pooling.", "model")
        return [item.embedding[0] for item in sorted(items, key=lambda item: item.index)]

    def _generate_body(
        self, card: Card, prompt: list[int], sampling: Sampling, constraint: Mapping[str, object]
    ) -> dict[str, Any]:
        _check(sampling)
        bias = dict(sampling.logit_bias)
        if sampling.frequency_penalty:
            # It penalizes the prompt's tokens too, which a bias gives back.
            for token, count in Counter(prompt).items():
                bias[token] = bias.get(token, 0) + count * sampling.frequency_penalty
        return {
            **_target(card),
            "prompt": prompt,
            "stream": True,
            "return_tokens": True,
            # This tells the cached tokens first. Its last frame does too, but nothing is read past an end token.
            "return_progress": True,
            "n_predict": -1 if sampling.max_tokens is None else sampling.max_tokens,
            # Its own order puts the temperature last, and has samplers that the request knows nothing of.
            "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": sampling.temperature if sampling.temperature >= _LEAST_TEMPERATURE else 0,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "presence_penalty": 0,
            "frequency_penalty": sampling.frequency_penalty,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": -1 if sampling.repetition_penalty != 1 or sampling.frequency_penalty else 0,
            "logit_bias": list(bias.items()),
            # Its seeds have 32 bits, and all ones asks for a random one.
            "seed": -1 if sampling.seed is None else sampling.seed % (2**32 - 1),
            "n_probs": 0 if sampling.logprobs is None else max(sampling.logprobs, 1),
            **constraint,
        }

    def _reader(self, sampling: Sampling, index: int) -> Reader:
        seen = 0
        cached = None
        held: list[_Frame] = []

        def read(frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
            nonlocal seen, cached, held
            frames, held = held + frames, []
            if frames and not is_over and _may_be_its_own_end(frames[-1], sampling):
                held = [frames.pop()]
            outputs = []
            ids: list[int] = []
            logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
            for frame, following in zip_longest(frames, frames[1:]):
                if frame.prompt_progress:
                    # Its count of tokens may still be that of the slot's last request.
                    cached = frame.prompt_progress.cache
                    continue
                count, seen = frame.tokens_predicted - seen, frame.tokens_predicted
                if count < 0:
                    raise engine_error(None, "Its count of tokens went down.")
                text = None
                if count > len(frame.tokens):
                    # It drops each id that ends inside a character, and sends the text with the id that completes
                    # it. If the output ends first there is no text, and an unfinished character is U+FFFD.
                    text = frame.content or "\ufffd"
                elif following and following.stop_type == "eos" and _may_be_its_own_end(frame, sampling):
                    text = ""
                elif count > 0:
                    ids += frame.tokens
                    if logprobs is not None:
                        logprobs += _logprobs(frame)
                if text is not None:
                    if ids:
                        outputs.append(BackendOutput(index, ids, logprobs, cached_tokens=cached))
                        ids, logprobs = [], None if logprobs is None else []
                    known = _logprobs(frame) if text and logprobs is not None else None
                    outputs.append(BackendOutput(index, (), known, text=text, text_tokens=count, cached_tokens=cached))
                if frame.stop:
                    reason = "length" if frame.stop_type == "limit" else "stop"
                    return [*outputs, BackendOutput(index, ids, logprobs, None, reason, cached_tokens=cached)]
            if ids:
                outputs.append(BackendOutput(index, ids, logprobs, cached_tokens=cached))
            return outputs

        return read


def _check(sampling: Sampling) -> None:
    if sampling.min_tokens:
        raise RequestError("llama.cpp cannot honour min_tokens. Leave it out.", "min_tokens")
    if sampling.presence_penalty:
        raise RequestError(
            "llama.cpp cannot honour presence_penalty: it would penalize the prompt's tokens too. "
            "Leave it out, or use frequency_penalty or repetition_penalty.",
            "presence_penalty",
        )
    if sampling.frequency_penalty and sampling.repetition_penalty != 1:
        message = "llama.cpp cannot honour frequency_penalty together with repetition_penalty. Leave one out."
        raise RequestError(message, "frequency_penalty")


def _target(card: Card) -> dict[str, Any]:
    """A request that names an adapter turns the others off."""
    if card.parent and card.meta:
        return {"model": card.parent, "lora": [{"id": card.meta["lora"], "scale": 1}]}
    return {"model": card.id} if card.id else {}


def _may_be_its_own_end(frame: _Frame, sampling: Sampling) -> bool:
    """It also stops at tokens that it knows by name, such as `<|fim_pad|>`, which we would print.

    Like all its control tokens they come with no text, so only the next frame tells.
    """
    return not frame.content and len(frame.tokens) == 1 and frame.tokens[0] not in sampling.stop_token_ids


def _logprobs(frame: _Frame) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token.logprob, [(other.id, other.logprob) for other in token.top_logprobs])
        for token in frame.completion_probabilities
    ]
