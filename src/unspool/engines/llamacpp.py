"""llama.cpp's `llama-server`, through its own `/completion` and `/embedding`."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import quote

from msgspec import Struct, json

from unspool.backend import BackendOutput
from unspool.chat.engine_info import Vision
from unspool.chat.sampling import Sampling
from unspool.engines.errors import cannot_honour, engine_error
from unspool.engines.gbnf import check_gbnf
from unspool.engines.images import BASE64
from unspool.engines.remote import CONSTRAINT, Card, Natural, RemoteEngine, Request, Target
from unspool.engines.spelling import ZERO_WIDTH_SPACE
from unspool.errors import RequestError
from unspool.logprobs import TokenLogprobs

_NAME = "llama.cpp"
# Below this the logits may overflow when it divides them, and the likeliest token wins anyway.
_LEAST_TEMPERATURE = 1e-6
# The room that an output is taken to have where the context length is not told.
_LONG_OUTPUT = 2**17
_TOKEN_ID = re.compile(r"<\[([0-9]{1,10})\]>")
# The bias of a token that is to be drawn only if no other can be.
_LAST_RESORT = -1e4
# Its samplers in our order, each of its own with the field that turns it on. Its own order has the temperature last.
_SAMPLERS = {
    "penalties": None,
    "dry": "dry_multiplier",
    "temperature": None,
    "top_n_sigma": "top_n_sigma",
    "min_p": None,
    "top_k": None,
    "typ_p": "typical_p",
    "top_p": None,
    "xtc": "xtc_probability",
    "adaptive_p": "adaptive_target",
}
# It writes the model's tokens around an image itself, and cannot read WebP.
_VISION = Vision(needs_placeholder=False, media_types=("image/png", "image/jpeg", "image/gif"))


class _Token(Struct):
    id: Natural
    logprob: float
    top_logprobs: tuple["_Token", ...] = ()


class _Progress(Struct):
    cache: Natural
    total: Natural | None = None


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


class _Detokenized(Struct):
    content: str


class _Tokenized(Struct):
    tokens: list[Natural]


class _Properties(Struct):
    modalities: dict[str, Any] = {}
    media_marker: str = "<__media__>"  # newer builds draw one at each start


@dataclass(slots=True, kw_only=True)
class _Target(Target):
    model_fields: dict[str, Any]  # how a request names the model, and its adapter


class LlamaCppEngine(RemoteEngine[_Target]):
    """One server, or its router."""

    name = _NAME
    dialects = ("gbnf",)
    native_fields = frozenset(
        {"samplers", "typical_p", "top_n_sigma", "min_keep", "repeat_last_n", "xtc_probability", "xtc_threshold"}
        | {"dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
        | {"dynatemp_range", "dynatemp_exponent", "adaptive_target", "adaptive_decay"}
        | {"mirostat", "mirostat_tau", "mirostat_eta"}
        | {"cache_prompt", "n_cache_reuse", "id_slot", "n_keep", "n_discard", "n_indent", "t_max_predict_ms"}
    )
    image_remedy = "If it is one that can see, start llama-server with --mmproj"
    drops_ids = True  # those that end inside a character
    reuses_connections = False  # a request on a connection that has just carried a stream sometimes fails

    async def _cards(self) -> list[Card]:
        """Its models, and its adapters, which it lists apart. Each of those goes by its file's path, name or stem."""
        cards = await super()._cards()
        for card in cards:
            card.max_model_len = _count(card, "n_ctx")
        if self._model and len(cards) == 1:
            base = cards[0]
            with self._optional():  # its router has none of its own, and refuses the question
                for adapter in await self._get("/lora-adapters", list[_Adapter]):
                    file = PureWindowsPath(adapter.path)  # which takes both kinds of slash
                    meta = {**(base.meta or {}), "lora": adapter.id}
                    cards.append(Card(adapter.path, parent=base.id, aliases=[file.name, file.stem], meta=meta))
        return cards

    async def _describe(self, card: Card) -> _Target:
        model_fields: dict[str, Any] = {"model": card.id} if card.id else {}
        if card.parent:  # to name an adapter turns the others off
            model_fields = {"model": card.parent, "lora": [{"id": _count(card, "lora"), "scale": 1}]}
        vision = None
        with self._optional():
            if self._respeller and (await self._properties(model_fields)).modalities.get("vision"):
                vision = _VISION
        return _Target(
            card=card,
            dialect="gbnf",
            context_length=card.max_model_len,
            vocabulary_size=_count(card, "n_vocab"),
            vision=vision,
            model_fields=model_fields,
        )

    async def _properties(self, model_fields: dict[str, Any]) -> _Properties:
        """Its router needs the model's name."""
        return await self._get(f"/props?model={quote(model_fields.get('model', ''), safe='')}", _Properties)

    async def _prompt_with_images(self, target: _Target, prompt: Sequence[int], sampling: Sampling) -> dict[str, Any]:
        """Beside images it takes only text, with its marker for each. That changes when it restarts, so we ask anew."""
        assert self._respeller
        marker = (await self._properties(target.model_fields)).media_marker
        texts = await self._respeller.texts(list(prompt), sampling.images)
        # It adds a start token if the GGUF asks for one.
        empty = {**target.model_fields, "content": "", "add_special": True}
        if start := (await self._post("/tokenize", empty, _Tokenized)).tokens[:1]:
            texts[0] = texts[0].removeprefix(*await self._respeller.texts(start, ()))
        broken = marker[:1] + ZERO_WIDTH_SPACE + marker[1:]
        # A NUL would end the prompt.
        text = marker.join([each.replace(marker, broken) for each in texts]).replace("\0", "\ufffd")
        return {"prompt_string": text, "multimodal_data": [BASE64] * len(sampling.images)}

    async def _detokenize(self, card: Card, ids: list[int]) -> str:
        body = {"model": card.parent or card.id, "tokens": ids}
        return (await self._post("/detokenize", body, _Detokenized)).content

    async def _embed(self, target: _Target, inputs: list[list[int]]) -> list[list[float]]:
        items = await self._post("/embedding", {**target.model_fields, "content": inputs}, list[_Embedding], target)
        if any(len(item.embedding) != 1 for item in items):
            raise RequestError("The engine gives a vector per token. Start it with --pooling.", "model")
        return [item.embedding[0] for item in sorted(items, key=lambda item: item.index)]

    async def _request(self, target: _Target, prompt: Sequence[int], sampling: Sampling, index: int) -> Request:
        if sampling.cache_salt is not None:
            raise cannot_honour(_NAME, "cache_salt", "all requests share its cache")
        body = {
            **target.model_fields,
            "prompt": await self._prompt_with_images(target, prompt, sampling) if sampling.images else prompt,
            "stream": True,
            "return_tokens": True,
            # This tells the cached tokens first. Its last frame does too, but nothing is read past an end token.
            "return_progress": True,
            "n_predict": -1 if sampling.max_tokens is None else sampling.max_tokens,
            "n_probs": 0 if sampling.logprobs is None else max(sampling.logprobs, 1),
            **_parameters(target, prompt, sampling),
        }
        constraint: object = None
        if sampling.constraint is not None:
            body["grammar"], constraint = CONSTRAINT, sampling.constraint
        elif sampling.json_schema is not None:
            body["json_schema"], constraint = CONSTRAINT, sampling.json_schema
        elif sampling.grammar is not None:
            await self._check_grammar(target, sampling.grammar)
            body["grammar"], constraint = CONSTRAINT, sampling.grammar
        return Request("/completion", body, constraint, _Reader(sampling, index))

    async def _check_grammar(self, target: _Target, grammar: str) -> None:
        for name in await asyncio.to_thread(check_gbnf, grammar):
            if number := _TOKEN_ID.fullmatch(name):
                is_token = int(number[1]) < (target.vocabulary_size or math.inf)
            else:
                body = {**target.model_fields, "content": name, "parse_special": True}
                is_token = len((await self._post("/tokenize", body, _Tokenized)).tokens) == 1
            if not is_token:
                raise RequestError(
                    f"The grammar's {name:.80} is no token of the model's. Put text in quotes.", "grammar"
                )


class _Reader:
    """Reads its frames, which lack some ids.

    It drops each id that ends inside a character, and sends the text with the id that completes it. It also stops at
    tokens that it knows by name, such as `<|fim_pad|>`, which we would print. Both become outputs of text.
    """

    decoder = json.Decoder(_Frame)

    def __init__(self, sampling: Sampling, index: int) -> None:
        self._index = index
        self._stop_ids = sampling.stop_token_ids
        self._count = 0
        self._cached: int | None = None
        self._has_images = bool(sampling.images)
        self._undecided: list[_Frame] = []
        self._prompt_tokens: int | None = None
        # What has been read for the next output.
        self._ids: list[int] = []
        self._logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []

    def read(self, frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
        frames = self._undecided + frames
        self._undecided = []
        if frames and not is_over and self._may_be_its_own_end(frames[-1]):
            self._undecided.append(frames.pop())

        outputs: list[BackendOutput] = []
        for frame, following in zip_longest(frames, frames[1:]):
            if frame.prompt_progress:  # its count of tokens may still be that of the slot's last request
                self._cached = frame.prompt_progress.cache
                if self._has_images:
                    self._prompt_tokens = frame.prompt_progress.total
                continue
            self._take(frame, following, outputs)
            if frame.stop:
                return [*outputs, self._flush("length" if frame.stop_type == "limit" else "stop")]
        if self._ids:
            outputs.append(self._flush())
        return outputs

    def _take(self, frame: _Frame, following: _Frame | None, outputs: list[BackendOutput]) -> None:
        """Gather a frame's ids, or add an output of its text."""
        count = frame.tokens_predicted - self._count
        self._count = frame.tokens_predicted
        if count < 0:
            raise engine_error(None, "Its count of tokens went down.")
        if count > len(frame.tokens):
            text = frame.content or "\ufffd"  # there is none if the output ends inside the character
        elif following and following.stop_type == "eos" and self._may_be_its_own_end(frame):
            text = ""
        else:
            if count:
                self._ids += frame.tokens
                if self._logprobs is not None:
                    self._logprobs += _logprobs(frame)
            return
        if self._ids:
            outputs.append(self._flush())
        logprobs = _logprobs(frame) if text and self._logprobs is not None else None
        outputs.append(
            BackendOutput(
                self._index,
                (),
                logprobs,
                text=text,
                text_tokens=count,
                cached_tokens=self._cached,
                prompt_tokens=self._prompt_tokens,
            )
        )

    def _flush(self, reason: str | None = None) -> BackendOutput:
        """The output of the ids that have gathered."""
        output = BackendOutput(
            self._index,
            self._ids,
            self._logprobs,
            None,
            reason,
            cached_tokens=self._cached,
            prompt_tokens=self._prompt_tokens,
        )
        self._ids = []
        if self._logprobs is not None:
            self._logprobs = []
        return output

    def _may_be_its_own_end(self, frame: _Frame) -> bool:
        """Whether the frame is a control token, which has no text. Only the next frame tells if it ended the output."""
        return not frame.content and len(frame.tokens) == 1 and frame.tokens[0] not in self._stop_ids


def _logprobs(frame: _Frame) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token.logprob, [(other.id, other.logprob) for other in token.top_logprobs])
        for token in frame.completion_probabilities
    ]


def _count(card: Card, key: str) -> int | None:
    value = (card.meta or {}).get(key)
    return value if isinstance(value, int) else None


def _parameters(target: _Target, prompt: Sequence[int], sampling: Sampling) -> dict[str, Any]:
    """The sampling in its terms. Each of its own samplers is off, unless the client has set it."""
    native = sampling.native
    window, bias = _penalty_window(target, prompt, sampling)
    parameters: dict[str, Any] = {
        "samplers": [name for name, switch in _SAMPLERS.items() if switch is None or switch in native],
        "mirostat": 0,
        "dynatemp_range": 0,
        "temperature": sampling.temperature if sampling.temperature >= _LEAST_TEMPERATURE else 0,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repeat_penalty": sampling.repetition_penalty,
        # Its seeds have 32 bits, and all ones asks for a random one.
        "seed": -1 if sampling.seed is None else sampling.seed % (2**32 - 1),
    }
    if window is not None:
        parameters["repeat_last_n"] = window
    if sampling.min_tokens:
        # It can ban the end for a whole output, but not for a part of one.
        if sampling.min_tokens < _longest_output(target, prompt, sampling):
            raise cannot_honour(_NAME, "min_tokens")
        if sampling.is_constrained:  # with every end banned, a grammar that is complete would abort the server
            bias |= dict.fromkeys(sampling.stop_token_ids, _LAST_RESORT)
        else:
            parameters["ignore_eos"] = True
            bias |= dict.fromkeys(sampling.stop_token_ids, False)  # false bans a token
    parameters |= {"logit_bias": list(bias.items()), **native}
    # It sets aside memory for a whole window, and newer builds refuse -1 for the context.
    context = target.context_length or len(prompt) + _LONG_OUTPUT
    for name in ("repeat_last_n", "dry_penalty_last_n"):
        if name in native and (native[name] == -1 or native[name] > context):
            parameters[name] = context
    return parameters


def _penalty_window(target: _Target, prompt: Sequence[int], sampling: Sampling) -> tuple[int | None, dict[int, float]]:
    """How many of the last tokens its penalties count, and the bias that goes with that.

    It has one window for all three, which takes in the prompt. That suits a repetition penalty, and a bias can give a
    frequency penalty's share back. Nothing makes it exact for the others, so they get the server's own window: None.
    """
    bias = dict(sampling.logit_bias)
    repeats = sampling.repetition_penalty != 1
    if sampling.presence_penalty or (sampling.frequency_penalty and repeats) or "repeat_last_n" in sampling.native:
        return None, bias
    if not (sampling.frequency_penalty or repeats):
        return 0, bias
    if sampling.frequency_penalty:
        for token, count in Counter(prompt).items():
            bias[token] = bias.get(token, 0) + count * sampling.frequency_penalty
    return len(prompt) + _longest_output(target, prompt, sampling), bias


def _longest_output(target: _Target, prompt: Sequence[int], sampling: Sampling) -> int:
    room = target.context_length - len(prompt) if target.context_length else _LONG_OUTPUT
    return min(sampling.max_tokens or room, room)
