"""Ollama, through `/api/generate` with `raw`, which leaves out its own template and parsers."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, json

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.errors import logger
from unspool.engines.remote import CONSTRAINT, Card, Natural, Request
from unspool.engines.spelling import ZERO_WIDTH_SPACE, Speller
from unspool.engines.text.engine import LACKS, Findings, TextEngine, TextOutputs, TextTarget
from unspool.engines.text.probes import Answer, Probe
from unspool.errors import BackendError, RequestError, UnspoolError
from unspool.logprobs import TokenLogprobs

_GENERATE = "/api/generate"
# Otherwise it would take the reasoning out of even a raw output, cut a long prompt, and forget a full context's start.
_UNCHANGED = {"raw": True, "think": False, "truncate": False, "shift": False}
# Older ones ignore `logprobs`, and some of them `truncate`. A build from source calls itself 0.0.0.
_OLDEST = (0, 12, 11)
# With a model that can see, it reads this as the place of an image.
_IMAGE_TAG = re.compile(r"\[(?=img-\d+\])")
# It gives up a generation, and says nothing, once a token has been repeated so often.
_MOST_REPEATS = 30
# No model goes on with this pattern under this penalty.
_PATTERN, _NEXT_WORD, _HUGE_PENALTY = "one two three " * 4 + "one two", "three", 1000


class _Model(Struct):
    name: str
    digest: str = ""
    context_length: Natural | None = None


class _Models(Struct):
    models: list[_Model] | None = None


class _Version(Struct):
    version: str


class _Details(Struct):
    capabilities: list[str] = []


class _Token(Struct):
    token: str
    logprob: float
    top_logprobs: tuple["_Token", ...] = ()


class _Frame(Struct, gc=False):
    response: str
    done: bool
    done_reason: str = "stop"
    logprobs: tuple[_Token, ...] = ()
    prompt_eval_count: Natural = 0
    eval_count: Natural = 0


class OllamaEngine(TextEngine):
    """One of the models that an Ollama has, with the context that Ollama gives it."""

    name = "Ollama"
    lacks = LACKS | {
        "presence_penalty": "it would penalize the prompt's tokens too",
        "frequency_penalty": "it would penalize the prompt's tokens too",
    }
    _logged_context: int | None = None

    async def _cards(self) -> list[Card]:
        """Names ignore case, and one without a tag means the tag `latest`."""
        wanted = (self._model or "").lower()
        cards = []
        for model in (await self._get("/api/tags", _Models)).models or ():
            is_wanted = model.name.lower() in (wanted, f"{wanted}:latest")
            cards.append(Card(model.name, root=model.digest, aliases=[self._model or ""] if is_wanted else []))
        if not cards:
            raise BackendError("Ollama has no models. Get one with `ollama pull`.", 503)
        return cards

    async def _describe(self, card: Card) -> TextTarget:
        version = (await self._get("/api/version", _Version)).version
        if (0, 0, 0) < tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise BackendError(f"Ollama {version} is too old, and may cut a prompt. It must be {oldest} or later.", 503)
        capabilities = (await self._post("/api/show", {"model": card.id}, _Details)).capabilities
        if capabilities and "completion" not in capabilities:
            raise BackendError("Ollama's model does not generate text.", 503)
        return TextTarget(
            card=card,
            dialect=None,
            context_length=await self._context_length(card),
            build=(version, card.root),
            has_image_tags="vision" in capabilities or "audio" in capabilities,
        )

    async def _context_length(self, card: Card) -> int | None:
        """Load the model, since only then does Ollama settle its context. It is seldom the model's own."""
        await self._post(_GENERATE, {"model": card.id, "stream": False, **_UNCHANGED}, _Frame)
        loaded = (await self._get("/api/ps", _Models)).models or ()
        length = next((model.context_length for model in loaded if model.digest == card.root), None)
        if length and length != self._logged_context:
            self._logged_context = length
            logger.info("Ollama gives the model a context of %d tokens. OLLAMA_CONTEXT_LENGTH sets that.", length)
        return length

    async def _examine(self, target: TextTarget) -> Findings:
        """Also try a repetition penalty. Ollama has two runners, and one of them ignores it."""
        findings = await super()._examine(target)
        body = _body(target, _PATTERN, Sampling(max_tokens=1, temperature=0, repetition_penalty=_HUGE_PENALTY))
        frame = await self._post(_GENERATE, body | {"stream": False}, _Frame, target)
        if frame.response.strip() != _NEXT_WORD:
            return findings
        logger.info("Ollama applies no repetition penalty to this model.")
        return findings._replace(lacks={**findings.lacks, "repetition_penalty": "it ignores it for this model"})

    async def _ask(self, target: TextTarget, probe: Probe) -> Answer:
        body = _body(target, probe.prompt, Sampling(max_tokens=probe.max_tokens, temperature=0))
        frame = await self._post(_GENERATE, body | {"stream": False}, _Frame, target)
        return Answer(frame.response, frame.prompt_eval_count, frame.eval_count)

    async def _request(self, target: TextTarget, prompt: Sequence[int], sampling: Sampling, index: int) -> Request:
        text = self._spell(target, prompt)
        if target.has_image_tags:
            text = _IMAGE_TAG.sub("[" + ZERO_WIDTH_SPACE, text)
        body = _body(target, text, sampling)
        if sampling.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
        if sampling.json_schema is not None:
            body["format"] = CONSTRAINT
        return Request(_GENERATE, body, sampling.json_schema, _Reader(self._speller, index))

    def _refusal(self, target: TextTarget | None, path: str, status: int, answer: bytes) -> UnspoolError:
        if b"invalid JSON schema" in answer:  # to which it gives status 500
            return RequestError("Ollama cannot make a grammar of the answer's schema. Simplify it.")
        return super()._refusal(target, path, status, answer)


class _Reader:
    """Reads a generation's lines, each of which has one token, or the few that make up a character."""

    decoder: json.Decoder[Any] = json.Decoder(_Frame)

    def __init__(self, speller: Speller, index: int) -> None:
        self._speller = speller
        self._outputs = TextOutputs(speller, index)
        self._last_word = ""
        self._repeats = 0

    def read(self, frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
        outputs = []
        for frame in frames:
            if frame.logprobs:
                outputs.append(self._outputs.scored_piece(frame.response, list(map(self._logprobs, frame.logprobs))))
            else:
                outputs += self._outputs.piece(frame.response)
            if frame.done:
                return [*outputs, self._outputs.end(frame.done_reason, frame.eval_count)]
            word = frame.response.strip()
            self._repeats = self._repeats + 1 if word == self._last_word else 0
            self._last_word = word
        if is_over and self._repeats >= _MOST_REPEATS:
            outputs.append(self._outputs.end("length", None))
        return outputs

    def _logprobs(self, token: _Token) -> TokenLogprobs:
        """Ollama names tokens by their text. So an alternative that is only part of a character is left out."""
        top = []
        for other in token.top_logprobs:
            if "\ufffd" not in other.token and (id := self._speller.token(other.token)) is not None:
                top.append((id, other.logprob))
        return TokenLogprobs(token.logprob, top)


def _body(target: TextTarget, prompt: str, sampling: Sampling) -> dict[str, Any]:
    """It has every option that bears on sampling, since Ollama fills the gaps from the Modelfile and its defaults."""
    options = {
        "num_predict": -1 if sampling.max_tokens is None else sampling.max_tokens,
        "stop": [],
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "typical_p": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": 0 if sampling.repetition_penalty == 1 else target.context_length or -1,
        # Its seeds have 32 bits, and all ones asks for a random one.
        "seed": -1 if sampling.seed is None else sampling.seed % (2**32 - 1),
    }
    return {"model": target.card.id, "prompt": prompt, "options": options, **_UNCHANGED}
