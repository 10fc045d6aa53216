"""From OpenAI's messages and tools to the ids that an engine is given."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from unspool.decoding import Vocabulary
from unspool.errors import RequestError, TemplateError
from unspool.formats import Format
from unspool.formats.call_ids import index_after
from unspool.formats.patterns import fill
from unspool.formats.writing import call_opener, write_turn
from unspool.parsing import MessageParser
from unspool.prompts.encoder import Encoder, Guard
from unspool.prompts.hooks import json_guard
from unspool.prompts.template import ChatTemplate
from unspool.signatures import Json

# No tokenizer averages this many characters a token, so a longer text need not be encoded to be refused.
_CHARACTERS_PER_TOKEN = 64
_PROMPT_END = 2048
_RESERVED_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})


class PromptTooLong(RequestError):
    def __init__(self, size: str, param: str, context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, but there are {size} in {param}. Send fewer.",
            param,
        )


class Renderer:
    """`context` is always the engine's context length, if that is known. Any thread may call these methods."""

    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        self._format = format
        self._size = len(vocabulary)
        self._templates = {tools: ChatTemplate.of(vocabulary.checkpoint, tools) for tools in (False, True)}

        syntax = "\n".join([*(t.source for t in self._templates.values() if t), *format.markers])
        special = {spelling for spelling, i in vocabulary.added_tokens.items() if i in vocabulary.special_ids}
        markers = {spelling for spelling in vocabulary.added_tokens if spelling.strip() and spelling in syntax}
        self._encoder = Encoder(vocabulary, special | markers)
        # A system prompt may explain the markers, and templates look for them in an assistant's turn.
        self.guard = Guard(special)
        self._guard_outside = Guard(special | markers)

    def render(
        self,
        messages: list[Json],
        tools: Sequence[Json] = (),
        tool_choice: object = "auto",
        variables: Json | None = None,
        answer: bool = False,
        context: int | None = None,
    ) -> list[int]:
        """The prompt goes on into a call if `tool_choice` forces one, and else with `answer` past any reasoning."""
        template, variables = self._templates[bool(tools)], variables or {}
        if template is None:
            raise RequestError("This model has no chat template, so it cannot take messages.", "messages")
        if reserved := sorted(variables.keys() & _RESERVED_VARIABLES):
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        if tools and tool_choice != "none" and not self._format.reads_calls:
            remedy = "Leave tools out, or start the server with --tool-call-parser."
            raise RequestError(f"This model's format has no tool calls. {remedy}", "tools")
        outer = json_guard.set(self._guard_outside)
        try:
            history = [self._guarded(message) for message in messages]
            text = template.render_request(history, self.guard(list(tools)) or None, **self.guard(dict(variables)))
        except TemplateError as error:
            raise RequestError(str(error), "messages") from error
        finally:
            json_guard.reset(outer)
        if tool_choice not in ("auto", "none"):
            name, index = (
                self._guard_outside(_forced_name(tools, tool_choice)),
                index_after(self._format.call_id, messages),
            )
            text = self._continued(text, call_opener(self._format, name, index))
        elif answer:
            text = self._continued(text, write_turn(self._format, content="\0").partition("\0")[0])
        return self.encode(text, "messages", context, framed=False)  # the template writes its own start token

    def encode(self, item: object, param: str, context: int | None, framed: bool = True, room: int = 1) -> list[int]:
        """Text, in which special tokens count unless it is guarded, or ids. It must leave `room` in the context."""
        if isinstance(item, str):
            if context and len(item) > context * _CHARACTERS_PER_TOKEN:
                raise PromptTooLong(f"{len(item)} characters", param, context)
            try:
                item.encode()
            except UnicodeEncodeError:
                raise RequestError(f"There is half of a surrogate pair in {param}, which is not text.", param) from None
            item = self._encoder.encode(item, framed=framed)
        elif not isinstance(item, list) or not all(type(i) is int and 0 <= i < self._size for i in item):
            message = f"{param} must be a text, a list of token ids from 0 to {self._size - 1}, or a list of either."
            raise RequestError(message, param)
        if not item:
            raise RequestError(f"There must be at least one token in {param}.", param)
        if context and len(item) + room > context:
            raise PromptTooLong(f"{len(item)} tokens", param, context)
        return item

    def _continued(self, prompt: str, opener: str) -> str:
        reasoning = self._format.reasoning
        if reasoning and MessageParser(self._format, prompt=prompt[-_PROMPT_END:]).phase == "reasoning":
            return prompt + fill(reasoning.close) + opener
        # Some templates have already written the opener, or the first of its markers.
        written = next((size for size in range(len(opener), 1, -1) if prompt.endswith(opener[:size])), 0)
        return prompt + opener[written:]

    def _guarded(self, message: Json) -> Any:
        guarded = (self._guard_outside if message["role"] in ("user", "tool") else self.guard)(dict(message))
        for call, given in zip(guarded.get("tool_calls") or (), message.get("tool_calls") or (), strict=True):
            # The template gets the value, in which escapes may have become a spelling.
            with suppress(ValueError, TypeError):
                value = json.loads(given["function"].get("arguments"))
                if (safe := self.guard(value)) != value:
                    call["function"]["arguments"] = json.dumps(safe, ensure_ascii=False)
        return guarded


def _forced_name(tools: Sequence[Json], tool_choice: object) -> str | None:
    """The tool that must be called, if there is no other to choose."""
    names: list[str] = [tool["function"]["name"] for tool in tools]
    if tool_choice == "required" and names:
        return names[0] if len(names) == 1 else None
    for name in names:
        if tool_choice == {"type": "function", "function": {"name": name}}:
            return name
    named = '{"type": "function", "function": {"name": NAME}} for one of them'
    raise RequestError(f'tool_choice must be "auto" or "none" or, with tools, "required" or {named}.', "tool_choice")
