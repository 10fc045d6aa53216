"""From OpenAI's messages and tools to the ids that an engine is given."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal

from msgspec.structs import replace

from unspool.chat.fields import refuse
from unspool.chat.request import ChatMessage, ChatRequest, Media, Text, Tool, call_ids, callable_tools
from unspool.decoding import Vocabulary
from unspool.errors import RequestError, TemplateError
from unspool.formats import Format
from unspool.formats.call_ids import index_after
from unspool.formats.patterns import fill
from unspool.formats.writing import call_opener, write_turn
from unspool.interrupts import pause
from unspool.parsing import MessageParser
from unspool.prompts.conventions import Decoded, arguments_of
from unspool.prompts.discovery import nearest_effort
from unspool.prompts.encoder import Encoder
from unspool.prompts.encoders.spellings import GUARD
from unspool.prompts.notations import to_json
from unspool.prompts.recasts import recast
from unspool.prompts.template import ChatTemplate
from unspool.prompts.values import Guard, json_guard
from unspool.signatures import Json

# Where a prompt ends: at the start of the assistant's turn, inside a call, or past any reasoning.
Opening = Literal["turn", "call", "answer"]

_PROMPT_END = 2048
# Of the JSON in all calls' arguments, counted by commas and opening brackets. Python's collector walks them at once.
_MOST_VALUES = 2**18
# What a template makes of the guard by writing a value as ASCII JSON or in Python's notation.
_ESCAPED_GUARD = ascii(GUARD)[1:-1]
_RESERVED_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})
# Stands for a text in a message, to find that place again in the rendering. No user can guess it.
PLACEHOLDER = f"Qz{os.urandom(8).hex()}"


class PromptTooLong(RequestError):
    def __init__(self, size: str, param: str, context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, but there are {size} in {param}. Send fewer.",
            param,
        )


class Renderer:
    """`context` is always the engine's context length, if that is known. Any thread may call these methods."""

    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        self.vocabulary, self.format = vocabulary, format
        self._size = len(vocabulary)
        self._templates = {tools: ChatTemplate.of(vocabulary.checkpoint, tools) for tools in (False, True)}

        syntax = "\n".join([*(t.source for t in self._templates.values() if t), *format.markers])
        special = {spelling for spelling, i in vocabulary.added_tokens.items() if i in vocabulary.special_ids}
        markers = {spelling for spelling in vocabulary.added_tokens if spelling.strip() and spelling in syntax}
        self._guarded_tokens = special | markers
        self._markers = markers | (special & {vocabulary.checkpoint.eos_token})
        # A system prompt may explain the markers, and templates look for them in an assistant's turn.
        self.guard = Guard({*special, _ESCAPED_GUARD})
        self._guard_outside = Guard({*special, *markers, _ESCAPED_GUARD})

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.vocabulary, self._guarded_tokens, self._markers)

    def prompt(self, request: ChatRequest, opening: Opening = "turn", context: int | None = None) -> list[int]:
        """The ids for a request, as far as the `opening`. A message that is continued has no other opening."""
        messages, param = request.messages, request.names.messages
        # A message takes a token, and another parts it from the next.
        if context and 2 * len(messages) > context + 1:
            raise PromptTooLong(f"{len(messages)} items", param, context)
        if context:
            _check_values(messages, param)
        text = self.prompt_text(request, opening)
        with _whole_characters(param):
            ids = self.encoder.encode_prompt(text, context)
        return _fitting(ids and self.encoder.started(ids), param, context)

    def prompt_text(self, request: ChatRequest, opening: Opening = "turn") -> str:
        """The guarded text that `prompt` encodes."""
        messages = request.messages
        _refuse_new_media(messages)
        variables = _variables(request)
        try:
            if request.continues_message:
                return self._prefilled(messages, request.tools, variables)
            text = self.text(messages, request.tools, variables, request.add_generation_prompt)
            return self._opened(text, request, opening)
        except RequestError as error:
            if error.param == "messages":
                error.param = request.names.messages
            raise

    def text(self, messages: Sequence[ChatMessage], tools: Sequence[Tool], variables: Json, prompt: bool = True) -> str:
        """The rendering, with the guards that `encode` takes out again."""
        template = self._templates[bool(tools)]
        if template is None:
            remedy = "Give one with --chat-template, or with load(source, chat_template=...)."
            raise RequestError(f"This model has no chat template, so it cannot take messages. {remedy}", "messages")
        if reserved := sorted(variables.keys() & _RESERVED_VARIABLES):
            raise RequestError(f"A template variable cannot be called {reserved[0]}.", "chat_template_kwargs")
        outer = json_guard.set(self._guard_outside)
        try:
            if isinstance(effort := variables.get("reasoning_effort"), str):
                level = nearest_effort(template, effort)
                variables = {"enable_thinking": effort != "none", **variables, "reasoning_effort": level}
            elif effort is None:
                variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
            history = recast([self._guarded(each.to_dict()) for each in messages], template, self.format, bool(tools))
            text = template.render_request(
                history, [self._guard_outside(tool.definition) for tool in tools], prompt, **self.guard(dict(variables))
            )
            return text.replace(_ESCAPED_GUARD, GUARD)
        except TemplateError as error:
            raise RequestError(str(error), "messages") from error
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply.", "messages") from None
        finally:
            json_guard.reset(outer)

    def encode(self, item: object, param: str, context: int | None, room: int = 1, framed: bool = True) -> list[int]:
        """Text, in which special tokens count unless it is guarded, or ids. It must leave `room` in the context."""
        if isinstance(item, str):
            with _whole_characters(param):
                is_long = context and self.encoder.exceeds(item, context)
                return _fitting(None if is_long else self.encoder.encode(item, framed=framed), param, context, room)
        if not isinstance(item, list) or (
            item and not (set(map(type, item)) == {int} and 0 <= min(item) <= max(item) < self._size)
        ):
            message = f"{param} must be a text, a list of token ids from 0 to {self._size - 1}, or a list of either."
            raise RequestError(message, param)
        return _fitting(item, param, context, room)

    def ids(self, text: str) -> list[int]:
        """Of a part of what `text` gave."""
        with _whole_characters("messages"):
            return self.encoder.encode(text, framed=False)

    def _prefilled(self, messages: list[ChatMessage], tools: list[Tool], variables: Json) -> str:
        """Up to the end of the last message's text: as the template writes it or, if it cannot, as the model would."""
        *earlier, last = messages
        if last.role != "assistant" or last.calls or not earlier:
            reason = "one to be continued must be an assistant's, follow another, and have no calls"
            refuse(f"messages[{len(earlier)}]", reason)
        with suppress(RequestError):
            marked = replace(last, content=(Text(last.text + PLACEHOLDER),))
            whole = self.text([*earlier, marked], tools, variables, False)
            if PLACEHOLDER in whole:
                return whole.partition(PLACEHOLDER)[0]
        text: str = self.guard(last.text)
        return self._continued(self.text(earlier, tools, variables), self._answer_opener()) + text

    def _opened(self, prompt: str, request: ChatRequest, opening: Opening) -> str:
        if opening == "turn":
            return prompt
        if opening == "answer":
            return self._continued(prompt, self._answer_opener())
        tools = callable_tools(request.tools, request.tool_choice)
        name = self._guard_outside(tools[0].name) if len(tools) == 1 else None
        index = index_after(self.format.call_id, call_ids(request.messages))
        return self._continued(prompt, call_opener(self.format, name, index))

    def _answer_opener(self) -> str:
        return write_turn(self.format, content=PLACEHOLDER).partition(PLACEHOLDER)[0]

    def _continued(self, prompt: str, opener: str) -> str:
        reasoning = self.format.reasoning
        if reasoning and MessageParser(self.format, prompt=prompt[-_PROMPT_END:]).phase == "reasoning":
            return prompt + fill(reasoning.close) + opener
        # Some templates have already written the opener, or the first of its markers.
        written = next((size for size in range(len(opener), 1, -1) if prompt.endswith(opener[:size])), 0)
        return prompt + opener[written:]

    def _guarded(self, message: dict[str, Any]) -> dict[str, Any]:
        pause()
        guarded = message
        if not self._guard_outside.passes(message):
            own = () if message["role"] in ("user", "tool") else ("content", "reasoning_content")
            guarded = self._guard_outside({key: None if key in own else message[key] for key in message})
            guarded |= {key: self.guard(message[key]) for key in own if key in message}
        if "tool_calls" in message:
            calls = map(self._decoded, guarded["tool_calls"], message["tool_calls"])
            return {**guarded, "tool_calls": list(calls)}
        return guarded

    def _decoded(self, guarded: Json, given: Json) -> Json:
        """The template gets the value, in which an escape, or what is written after a string, may make a spelling."""
        pause()
        function, value = guarded["function"], arguments_of(given["function"])
        text, safe = function.get("arguments"), self._guard_outside(value)
        is_untouched = safe is value and text is given["function"].get("arguments")
        if not is_untouched and arguments_of(function) != safe:
            text = to_json(safe)
        if not isinstance(text, str):
            return guarded
        arguments = Decoded(text)
        arguments.value = safe
        return {**guarded, "function": {**function, "arguments": arguments}}


def _variables(request: ChatRequest) -> Json:
    thinking: dict[str, object] = {}
    if request.thinking.effort:
        thinking["reasoning_effort"] = request.thinking.effort
    if request.thinking.enabled is not None:
        thinking["enable_thinking"] = request.thinking.enabled
    return {**thinking, **request.variables}


def _refuse_new_media(messages: list[ChatMessage]) -> None:
    """Rule 26: only what a user has just sent is refused. Anywhere else a line of text takes its place."""
    if messages[-1].role != "user" or (len(messages) > 1 and messages[-2].role == "tool"):
        return
    for part in messages[-1].content:
        if isinstance(part, Media):
            refuse(part.param, f"the model takes only text, so it cannot take this {part.kind}")


def _check_values(messages: list[ChatMessage], param: str) -> None:
    texts = [call.arguments for message in messages for call in message.calls if isinstance(call.arguments, str)]
    if sum(map(len, texts)) > _MOST_VALUES and sum(text.count(each) for text in texts for each in ",[{") > _MOST_VALUES:
        refuse(param, f"the calls' arguments can have at most {_MOST_VALUES} commas and opening brackets in all")


@contextmanager
def _whole_characters(param: str) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise RequestError(f"There is half of a surrogate pair in {param}, which is not text.", param) from None


def _fitting(ids: list[int] | None, param: str, context: int | None, room: int = 1) -> list[int]:
    """None stands for more ids than fit."""
    if ids is None or (context and len(ids) + room > context):
        raise PromptTooLong(f"{'more' if ids is None else len(ids)} tokens", param, context or 0)
    if not ids:
        raise RequestError(f"There must be at least one token in {param}.", param)
    return ids
