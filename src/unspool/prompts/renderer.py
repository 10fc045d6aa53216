"""From a typed request to the ids that an engine is given."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Literal, TypeVar

from msgspec.structs import replace

from unspool.chat.fields import refuse
from unspool.chat.images import cannot_take, new_media
from unspool.chat.request import AnswerFormat, ChatMessage, ChatRequest, Text, Thinking, Tool, call_ids, callable_tools
from unspool.decoding.packed import PackedIds
from unspool.decoding.vocabulary import Vocabulary
from unspool.errors import RequestError, TemplateError
from unspool.formats import Format
from unspool.formats.call_ids import index_after
from unspool.formats.patterns import fill
from unspool.formats.writing import call_opener, write_turn
from unspool.interrupts import pause
from unspool.parsing.parser import MessageParser
from unspool.prompts.adapter import TemplateAdapter
from unspool.prompts.encoder import Encoder
from unspool.prompts.encoders.spellings import GUARD
from unspool.prompts.guards import OWN_SPELLINGS
from unspool.prompts.notations import to_json
from unspool.prompts.recasts import with_paragraph
from unspool.prompts.source import check_json
from unspool.prompts.template import ChatTemplate
from unspool.prompts.thinking import EFFORT, KEEPER, SWITCH
from unspool.prompts.values import Guard
from unspool.signatures import Json

IdsT = TypeVar("IdsT", bound=Sequence[int])

# Where a prompt ends: at the start of the assistant's turn, inside a call, or past any reasoning.
Opening = Literal["turn", "call", "answer"]

# Stands for a text in a message, to find that place again in the rendering. No user can guess it.
PLACEHOLDER = f"Qz{os.urandom(8).hex()}"

_PROMPT_END = 2048  # characters that tell whether a prompt ends in reasoning
# In all calls' arguments, counted by commas and opening brackets. Python's collector walks them in one go.
_MOST_VALUES = 2**18
_STRING_OR_VALUES = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([^"]{1,4096})', re.DOTALL)
_NOTHING_SAID = Thinking()
_RESERVED_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})


class PromptTooLong(RequestError):
    """The prompt does not fit the context. Clients know these words, and compact their history on them."""

    def __init__(self, size: str, param: str, context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, but there are {size} in {param}. Send fewer.",
            param,
        )


class Renderer:
    """Makes one model's prompts. Any thread may call its methods.

    `context` is always the engine's context length, if that is known. Before a client's text is given to `encode`, it
    goes through `guard`, which hides the special tokens in it, or through `guard_raw`, which lets them count.
    """

    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        self.vocabulary = vocabulary
        self.format = format
        self._size = len(vocabulary)
        self._templates = {tools: ChatTemplate.of(vocabulary.checkpoint, tools) for tools in (False, True)}
        self._adapters: dict[bool, TemplateAdapter] = {}

        syntax = "\n".join([*(each.source for each in self._templates.values() if each), *format.markers])
        added = vocabulary.added_tokens
        self._special = {spelling for spelling, token in added.items() if token in vocabulary.special_ids}
        self._markers = {spelling for spelling in added if spelling.strip() and spelling in syntax}
        self.guard = Guard({*self._special, *OWN_SPELLINGS})
        self.guard_raw = Guard({GUARD})

    @cached_property
    def encoder(self) -> Encoder:
        end = self._special & {self.vocabulary.checkpoint.eos_token}
        return Encoder(self.vocabulary, guarded=self._special | self._markers, markers=self._markers | end)

    def template(self, has_tools: bool) -> ChatTemplate | None:
        return self._templates[has_tools]

    def adapter(self, has_tools: bool) -> TemplateAdapter:
        """The template for a request with tools or without. It is probed on first use."""
        if has_tools not in self._adapters:
            template = self._templates[has_tools]
            if template is None:
                remedy = "Give one with --chat-template, or with load(source, chat_template=...)."
                raise RequestError(f"This model has no chat template, so it cannot take messages. {remedy}", "messages")
            try:
                adapter = TemplateAdapter(template, self.format, has_tools, self._special, self._markers)
            except TemplateError as error:
                raise RequestError(str(error), "messages") from error
            self._adapters[has_tools] = adapter
        return self._adapters[has_tools]

    def prompt(self, request: ChatRequest, opening: Opening = "turn", context: int | None = None) -> list[int]:
        """The ids for a request, as far as the `opening`. A message that is continued has no other opening."""
        return self.packed_prompt(request, opening, context).tolist()

    def packed_prompt(self, request: ChatRequest, opening: Opening = "turn", context: int | None = None) -> PackedIds:
        """The same ids, for an engine."""
        self.check_size(request, context)
        ids = self.encoder.encode_prompt(self.prompt_text(request, opening), context)
        if ids:
            ids = self.encoder.started(ids)
        return fitting(ids, request.names.messages, context)

    def check_size(self, request: ChatRequest, context: int | None) -> None:
        """Refuse messages that are too many for the context, or too heavy to render, before that work is done."""
        messages, param = request.messages, request.names.messages
        if context:
            # A message takes a token, and another parts it from the next.
            if 2 * len(messages) > context + 1:
                raise PromptTooLong(f"{len(messages)} items", param, context)
            _check_values(messages, param)

    def prompt_text(self, request: ChatRequest, opening: Opening = "turn") -> str:
        """The guarded text that `prompt` encodes."""
        _refuse_new_media(request.messages)
        try:
            messages, variables = self.history(request), self.variables(request)
            if request.continues_message:
                _check_continued(request.messages)
                return self._prefilled(messages, request.tools, variables)
            text = self.text(messages, request.tools, variables, request.add_generation_prompt)
            return self._opened(text, request, opening)
        except RequestError as error:
            if error.param == "messages":
                error.param = request.names.messages
            raise

    def history(self, request: ChatRequest) -> list[ChatMessage]:
        """The request's messages, with the schema of its answer after the question that is being answered.

        There it leaves earlier turns in the cache, and stands still while a tool loop goes on.
        """
        messages = request.messages
        if request.answer is None or request.answer.schema is None:
            return messages
        note = _answer_note(request.answer)
        end = len(messages)
        if request.continues_message or (messages[-1].role == "assistant" and not request.add_generation_prompt):
            end -= 1
        if (asked := _open_question(messages[:end])) is not None:
            return [*messages[:asked], with_paragraph(messages[asked], note), *messages[asked + 1 :]]
        # As a first instruction it would count as the operator's own text.
        follows_result = end and messages[end - 1].role == "tool"
        return [*messages[:end], ChatMessage("system" if follows_result else "user", (Text(note),)), *messages[end:]]

    def variables(self, request: ChatRequest, defaults: Json = MappingProxyType({})) -> Json:
        """The template's variables: the request's own, then what it says of thinking, and then the defaults."""
        thinking = request.thinking
        if thinking == _NOTHING_SAID and not defaults:
            return request.variables
        # Where the effort is a template's only switch, one that came beside `disabled` would turn it on again.
        effort = None if thinking.enabled is False else thinking.effort or None
        asked = {SWITCH: thinking.enabled, EFFORT: effort, KEEPER: thinking.keeps_earlier}
        variables = request.variables
        for weaker in ({name: value for name, value in asked.items() if value is not None}, defaults):
            if weaker and variables:
                weaker = self.adapter(bool(request.tools)).thinking.overridden(weaker, variables)
            variables = {**weaker, **variables}
        return variables

    def text(self, messages: Sequence[ChatMessage], tools: Sequence[Tool], variables: Json, prompt: bool = True) -> str:
        """The rendering, with the guards that `encode` takes out again."""
        adapter = self.adapter(bool(tools))
        if variables and (reserved := sorted(variables.keys() & _RESERVED_VARIABLES)):
            raise RequestError(f"A template variable cannot be called {reserved[0]}.", "chat_template_kwargs")
        try:
            return adapter.render(messages, tools, variables, prompt)
        except TemplateError as error:
            raise RequestError(str(error), "messages") from error
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply.", "messages") from None
        except TypeError:
            check_json([tool.definition for tool in tools], "tools")
            raise

    def encode(self, item: object, param: str, context: int | None, room: int = 1, framed: bool = True) -> list[int]:
        """Check a prompt of ids, or encode one of text, in which special tokens count unless it is guarded.

        It must leave `room` in the context. With `framed`, text gets what the tokenizer adds, such as a start token.
        """
        if isinstance(item, str):
            if context and self.encoder.exceeds(item, context):
                return fitting(None, param, context, room)
            return fitting(self.encoder.encode(item, framed=framed), param, context, room)
        if not isinstance(item, list) or not self._are_ids(item):
            message = f"{param} must be a text, a list of token ids from 0 to {self._size - 1}, or a list of either."
            raise RequestError(message, param)
        return fitting(item, param, context, room)

    def ids(self, text: str) -> list[int]:
        """Encode a part of what `text` gave."""
        return self.encoder.encode(text, framed=False)

    def _are_ids(self, items: list[int]) -> bool:
        return not items or (set(map(type, items)) == {int} and 0 <= min(items) <= max(items) < self._size)

    def _prefilled(self, messages: list[ChatMessage], tools: list[Tool], variables: Json) -> str:
        """Up to the end of the last message's text: as the template writes it or, if it cannot, as the model would."""
        *earlier, last = messages
        with suppress(RequestError):
            marked = replace(last, content=(Text(last.text + PLACEHOLDER),))
            whole = self.text([*earlier, marked], tools, variables, prompt=False)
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
        name = self.adapter(has_tools=True).guard.outside(tools[0].name) if len(tools) == 1 else None
        index = index_after(self.format.call_id, call_ids(request.messages))
        return self._continued(prompt, call_opener(self.format, name, index))

    def _answer_opener(self) -> str:
        return write_turn(self.format, content=PLACEHOLDER).partition(PLACEHOLDER)[0]

    def _continued(self, prompt: str, opener: str) -> str:
        """The prompt with any reasoning closed, and then the opener."""
        reasoning = self.format.reasoning
        if reasoning and MessageParser(self.format, prompt=prompt[-_PROMPT_END:]).phase == "reasoning":
            return prompt + fill(reasoning.close) + opener
        # Some templates have already written the opener, or the first of its markers.
        written = next((size for size in range(len(opener), 1, -1) if prompt.endswith(opener[:size])), 0)
        return prompt + opener[written:]


def _open_question(messages: list[ChatMessage]) -> int | None:
    """The place of the last user's message that has no answer yet. One after a tool's result is only a reminder."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "assistant" and not message.calls:
            return None
        if message.role == "user" and (index == 0 or messages[index - 1].role != "tool"):
            return index
    return None


def _answer_note(answer: AnswerFormat) -> str:
    try:
        schema = to_json(answer.schema)
    except RecursionError:
        refuse(answer.param, "the schema is nested too deeply")
    return f"Give your final answer as JSON that matches this schema:\n{schema}\n{answer.description}".rstrip()


def _refuse_new_media(messages: list[ChatMessage]) -> None:
    """Rule 26: only what a user has just sent is refused. Anywhere else a line of text takes its place."""
    for part in new_media(messages):
        refuse(part.param, cannot_take(part))


def _check_continued(messages: list[ChatMessage]) -> None:
    last = messages[-1]
    if last.role != "assistant" or last.calls or len(messages) < 2:
        reason = "one to be continued must be an assistant's, follow another, and have no calls"
        refuse(f"messages[{len(messages) - 1}]", reason)


def _check_values(messages: list[ChatMessage], param: str) -> None:
    """Refuse arguments with more values than can be decoded without holding up other requests."""
    texts = [call.arguments for message in messages for call in message.calls if isinstance(call.arguments, str)]
    if sum(map(len, texts)) <= _MOST_VALUES or sum(map(_count_separators, texts)) <= _MOST_VALUES:
        return
    count = 0
    for text in texts:
        for found in _STRING_OR_VALUES.finditer(text):
            pause()
            count += _count_separators(found[1] or "")
            if count > _MOST_VALUES:
                refuse(param, f"the calls' arguments can have at most {_MOST_VALUES} values in all")


def _count_separators(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")


def fitting(ids: IdsT | None, param: str, context: int | None, room: int = 1) -> IdsT:
    """The ids, if they fit the context. None stands for more than do."""
    if ids is None:
        raise PromptTooLong("more tokens", param, context or 0)
    if context and len(ids) + room > context:
        raise PromptTooLong(f"{len(ids)} tokens", param, context)
    if not ids:
        raise RequestError(f"There must be at least one token in {param}.", param)
    return ids
