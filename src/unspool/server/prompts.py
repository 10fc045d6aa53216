"""From a request to the ids that the engine is given."""

import json
from collections.abc import Mapping
from typing import Any

from unspool.errors import RequestError, TemplateError
from unspool.model import Model
from unspool.server.encoding import Encoder, Guard
from unspool.server.refusals import Refusal
from unspool.server.requests import ChatRequest
from unspool.server.steering import steer
from unspool.templates import ChatTemplate

# No tokenizer averages this many characters a token, so a longer text need not be encoded to be refused.
_CHARACTERS_PER_TOKEN = 64
_RESERVED_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})


class Prompts:
    """`context` is always the engine's context length, if that is known. Any thread may call these methods."""

    def __init__(self, model: Model) -> None:
        vocabulary, checkpoint = model.vocabulary, model.vocabulary.checkpoint
        self._format = model.format
        self._size = len(vocabulary)
        self._templates = {tools: ChatTemplate.of(checkpoint, tools) for tools in (False, True)}

        syntax = "\n".join([*(t.source for t in self._templates.values() if t), *model.format.markers])
        special = {spelling for spelling, i in vocabulary.added_tokens.items() if i in vocabulary.special_ids}
        markers = {spelling for spelling in vocabulary.added_tokens if spelling.strip() and spelling in syntax}
        self._encoder = Encoder(vocabulary, special | markers)
        # A system prompt may explain the markers, and templates look for them in an assistant's turn.
        self._guard = Guard(special)
        self._guard_outside = Guard(special | markers)

    def chat(self, request: ChatRequest, context: int | None) -> list[int]:
        template = self._templates[bool(request.tools)]
        if template is None:
            raise RequestError("This model has no chat template, so it cannot take messages.", "messages")
        variables = dict(request.chat_template_kwargs)
        if reserved := sorted(variables.keys() & _RESERVED_VARIABLES):
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
        messages = [self._guarded(message.model_dump(exclude_unset=True)) for message in request.messages]
        try:
            text = template.render_request(messages, self._guard(request.tools) or None, **self._guard(variables))
        except TemplateError as error:
            raise RequestError(str(error), "messages") from error
        text += steer(self._format, request, text, self._guard_outside)
        # The template writes its own start token.
        return self._fitting(self._encode(text, "messages", context, framed=False), "messages", context, room=1)

    def completions(self, prompts: list[Any], context: int | None) -> list[list[int]]:
        """These prompts are raw: whoever writes one writes its special tokens too."""
        return [self._fitting(self._ids(prompt, "prompt", context), "prompt", context, room=1) for prompt in prompts]

    def embeddings(self, inputs: list[Any], context: int | None) -> list[list[int]]:
        if "" in inputs:
            raise RequestError("An input cannot be empty.", "input")
        texts = (self._guard(item) if isinstance(item, str) else item for item in inputs)
        return [self._fitting(self._ids(item, "input", context), "input", context, room=0) for item in texts]

    def biases(self, logit_bias: Mapping[str, float]) -> dict[int, float]:
        if not all(key.isdecimal() and len(key) < 10 and int(key) < self._size for key in logit_bias):
            raise RequestError(f"The keys of logit_bias must be token ids from 0 to {self._size - 1}.", "logit_bias")
        return {int(key): bias for key, bias in logit_bias.items()}

    def _guarded(self, message: dict[str, Any]) -> Any:
        for call in message.get("tool_calls") or ():
            if isinstance(arguments := call["function"].get("arguments"), str):
                call["function"]["arguments"] = self._guarded_json(arguments)
        return self._guard_outside(message) if message["role"] in ("user", "tool") else self._guard(message)

    def _guarded_json(self, text: str) -> str:
        """The template gets the value, in which escapes may have become a spelling."""
        try:
            value = json.loads(text)
        except ValueError:
            return text
        guarded = self._guard(value)
        return text if guarded == value else json.dumps(guarded, ensure_ascii=False)

    def _ids(self, item: object, param: str, context: int | None) -> list[int]:
        if isinstance(item, str):
            return self._encode(item, param, context, framed=True)
        if not isinstance(item, list) or not all(type(i) is int and 0 <= i < self._size for i in item):
            message = f"{param} must be a text, a list of token ids from 0 to {self._size - 1}, or a list of either."
            raise RequestError(message, param)
        return item

    def _encode(self, text: str, param: str, context: int | None, framed: bool) -> list[int]:
        if context and len(text) > context * _CHARACTERS_PER_TOKEN:
            raise _too_long(f"{len(text)} characters", param, context)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"There is half of a surrogate pair in {param}, which is not text.", param) from None
        return self._encoder.encode(text, framed=framed)

    def _fitting(self, ids: list[int], param: str, context: int | None, room: int) -> list[int]:
        if not ids:
            raise RequestError(f"There must be at least one token in {param}.", param)
        if context and len(ids) + room > context:
            raise _too_long(f"{len(ids)} tokens", param, context)
        return ids


def _too_long(size: str, param: str, context: int) -> Refusal:
    message = f"This model's maximum context length is {context} tokens, but there are {size} in {param}. Send fewer."
    return Refusal(message, param, code="context_length_exceeded")
