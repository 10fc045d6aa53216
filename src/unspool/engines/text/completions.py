"""Any server with OpenAI's `/v1/completions` route.

Besides OpenAI's fields it is sent those that such servers have added. Each ignores the ones that it does not know.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct, json

from unspool.backend import BackendOutput
from unspool.chat.sampling import Sampling
from unspool.engines.remote import Card, Natural, Request
from unspool.engines.spelling import ZERO_WIDTH_SPACE
from unspool.engines.text.engine import LACKS, TextEngine, TextOutputs, TextTarget
from unspool.engines.text.probes import Answer, Probe, marker_tokens
from unspool.errors import BackendError, RequestError

_COMPLETIONS = "/v1/completions"
# The protocol has no way to say that there is no limit. This stands for none, if the context is not known.
_UNLIMITED = 2**14
# The `top_k` that keeps every token, by the server's name for itself, where that is not 0.
_EVERY_TOKEN: dict[str | None, int] = {"sglang": -1}
# Some servers, such as TGI, have names of their own for a normal end.
_STOP_REASONS = ("eos", "eos_token", "stop_sequence")
# No server's context is so short as to cut a prompt of this many tokens.
_SHORT_PROMPT = 256
# By how many tokens the engine's count of a prompt may differ from ours, and by how many more for each broken spelling.
_SLACK, _BREAK_TOKENS = 4, 5


class _Choice(Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: Natural | None = None


class _Usage(Struct):
    prompt_tokens: Natural = 0
    completion_tokens: Natural = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Frame(Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None


class CompletionsEngine(TextEngine):
    """A server of which nothing is known but the route, and what `probes` finds out."""

    name = "The engine"
    lacks = LACKS | {"logprobs": "servers differ in how they give them on this route"}
    # A request to llama-server on a connection that has just carried a stream sometimes fails.
    reuses_connections = False

    async def _describe(self, card: Card) -> TextTarget:
        length = card.max_model_len or (card.meta or {}).get("n_ctx")  # vLLM's name for it, and llama.cpp's
        if not isinstance(length, int):
            length = None
        return TextTarget(card=card, dialect=None, context_length=length, build=(card.id, card.root, length))

    async def _ask(self, target: TextTarget, probe: Probe) -> Answer:
        body = self._body(target, probe.prompt, Sampling(temperature=0), probe.max_tokens)
        if probe.favoured is not None:
            body["logit_bias"] = {str(probe.favoured): 100}
        frame = await self._post(_COMPLETIONS, body, _Frame, target)
        if frame.usage is None or not frame.usage.prompt_tokens:
            raise BackendError("The engine reports no usage, so there is no telling what it does to a prompt.", 503)
        text = "".join(choice.text or "" for choice in frame.choices)
        return Answer(text, frame.usage.prompt_tokens, frame.usage.completion_tokens)

    async def _request(self, target: TextTarget, prompt: Sequence[int], sampling: Sampling, index: int) -> Request:
        text = self._spell(target, prompt)
        if target.context_length is None:
            await self._check_uncut(target, text, len(prompt))
            max_tokens = sampling.max_tokens or _UNLIMITED
        else:
            most_tokens = len(prompt) + _SLACK + _BREAK_TOKENS * text.count(ZERO_WIDTH_SPACE)
            room = max(target.context_length - most_tokens, 1)
            max_tokens = min(sampling.max_tokens or room, room)

        body = self._body(target, text, sampling, max_tokens)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if schema := sampling.json_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            body["json_schema"] = schema  # llama.cpp's
        return Request(_COMPLETIONS, body, None, _Reader(TextOutputs(self._speller, index)))

    async def _check_uncut(self, target: TextTarget, text: str, tokens: int) -> None:
        """Have the engine read a prompt first, and count it. A stream tells the count only at its end."""
        if tokens <= max(target.longest_prompt, _SHORT_PROMPT):
            return
        counted = (await self._ask(target, Probe(text))).prompt_tokens
        if counted < tokens - _SLACK:
            raise RequestError(
                f"The prompt is longer than the engine's maximum context length: it would keep {counted} of its "
                f"{tokens} tokens. Send fewer, or give the engine a longer context.",
                code="context_length_exceeded",
            )
        target.longest_prompt = max(target.longest_prompt, tokens)

    def _body(self, target: TextTarget, prompt: str, sampling: Sampling, max_tokens: int) -> dict[str, Any]:
        body = {
            "model": target.card.id,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "seed": sampling.unsigned_seed,
            # The rest are not OpenAI's.
            "top_k": sampling.top_k or _EVERY_TOKEN.get(target.card.owned_by, 0),
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "repeat_penalty": sampling.repetition_penalty,
            "add_special_tokens": False,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "preserved_tokens": self._preserved_tokens,
        }
        return {name: value for name, value in body.items() if value is not None}

    @cached_property
    def _preserved_tokens(self) -> list[str]:
        """llama.cpp gives the text of only those special tokens that it is asked for."""
        served, stops = self._served, self._served.stop_ids
        ends = [spelling for spelling, token in served.vocabulary.added_tokens.items() if token in stops]
        return [*marker_tokens(served), *ends]


class _Reader:
    """Reads a generation's frames. Its end waits for the usage, which follows at once."""

    decoder: json.Decoder[Any] = json.Decoder(_Frame)

    def __init__(self, outputs: TextOutputs) -> None:
        self._outputs = outputs
        self._reason: str | None = None

    def read(self, frames: list[_Frame], is_over: bool) -> list[BackendOutput]:
        outputs = []
        for frame in frames:
            for choice in frame.choices:
                outputs += self._outputs.piece(choice.text or "")
                reason = choice.finish_reason
                self._reason = "stop" if reason in _STOP_REASONS else reason or self._reason
            if self._reason == "tool_calls":  # the probes try only those markers that are tokens
                raise BackendError("The engine has taken a call out of its output. Turn off its own parsers.")
            if self._reason and (usage := frame.usage):
                cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
                return [*outputs, self._outputs.end(self._reason, usage.completion_tokens, cached)]
        if self._reason and is_over:
            outputs.append(self._outputs.end(self._reason, None))
        return outputs
