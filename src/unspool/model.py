"""A vocabulary and a format: all that it takes to read a model's output."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from unspool.chat.history import read_messages
from unspool.chat.request import AnswerFormat, ChatRequest, Tool, ToolChoice
from unspool.chat.tools import check_tool_choice, read_response_format, read_tool_choice, read_tools
from unspool.decoding.ids import as_ids
from unspool.decoding.loaders.sources import load_vocabulary
from unspool.decoding.vocabulary import Vocabulary
from unspool.errors import InputError, UnspoolWarning
from unspool.formats import Format
from unspool.message import Message
from unspool.parsing.options import Options, as_format, is_truncated
from unspool.parsing.sink import EventSink, Sink
from unspool.parsing.tools import as_tools
from unspool.signatures import Ids, Json, Prompt, Stop, ToolDefinitions
from unspool.stream.generation import Generation
from unspool.stream.roles import TokenRoles
from unspool.stream.stream import Stream

if TYPE_CHECKING:
    from unspool.conversation.conversation import Conversation
    from unspool.conversation.parts import ModelParts
    from unspool.episodes.episode import Episode
    from unspool.grammars import Grammar
    from unspool.prompts.renderer import Renderer


class Model:
    """Get one from `load`. It is immutable: share it between threads, or pickle it for other processes."""

    def __init__(self, vocabulary: Vocabulary, format: Format, format_source: str = "caller") -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise InputError(f"vocabulary must be what load_vocabulary returns, not {type(vocabulary).__name__}")
        self._format = as_format(format)
        self._format_source = format_source
        # A format that was derived from the model's files already says how its turn ends.
        ending = _with_turn_ends(self._format, vocabulary) if format_source == "caller" else self._format
        self._roles = TokenRoles(vocabulary, ending)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._roles.vocabulary

    @property
    def format(self) -> Format:
        return self._format

    @property
    def format_source(self) -> str:
        """What decided the format: "caller", or one of the model's own files."""
        return self._format_source

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which an engine should stop."""
        return list(self._stop_ids)

    @cached_property
    def _stop_ids(self) -> list[int]:
        # A turn goes on after its first kind of message. After any other, it is a tool's or the user's to speak.
        added, channels = self.vocabulary.added_tokens, self._format.channels
        pauses = [added[end] for end in (channels.ends[1:] if channels else ()) if end in added]
        return sorted({*self.vocabulary.end_ids, *self._roles.end_ids, *pauses})

    @cached_property
    def _renderer(self) -> "Renderer":
        """It is made on first use, since those who only parse need no encoder."""
        from unspool.prompts.renderer import Renderer

        return Renderer(self.vocabulary, self._format)

    @cached_property
    def _parts(self) -> "ModelParts":
        from unspool.conversation.parts import ModelParts

        pad = self._roles.pad_id
        return ModelParts(
            renderer=partial(renderer_of, self),
            open_generation=partial(open_generation, self),
            stop_ids=frozenset(self.stop_ids),
            pad_id=None if pad < 0 else pad,
        )

    def render(
        self,
        messages: Sequence[Json],
        tools: ToolDefinitions = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **template_variables: Any,
    ) -> list[int]:
        """The prompt for OpenAI messages and tools, up to where the assistant writes. Their text stays text."""
        request = ChatRequest(
            messages=read_messages(messages),
            tools=read_tools(tools),
            variables=template_variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._renderer.prompt(request)

    def conversation(
        self,
        messages: Sequence[Json],
        tools: ToolDefinitions = None,
        *,
        continue_final_message: bool = False,
        **template_variables: Any,
    ) -> "Conversation":
        """A conversation that starts with `render`'s prompt, and keeps each output's ids as they were sampled."""
        from unspool.conversation.conversation import Conversation

        request = ChatRequest(
            messages=read_messages(messages),
            tools=read_tools(tools),
            variables=template_variables,
            continue_final_message=continue_final_message,
        )
        return Conversation(self._parts, request, knows_tools=tools is not None)

    def transcript(
        self, messages: Sequence[Json], tools: ToolDefinitions = None, **template_variables: Any
    ) -> "Conversation":
        """A finished conversation, for SFT. Its mask is the assistant's turns, each with the token that ends it."""
        from unspool.conversation.conversation import transcribe

        request = ChatRequest(messages=read_messages(messages), tools=read_tools(tools), variables=template_variables)
        return transcribe(self._parts, request, knows_tools=tools is not None)

    def episode(self, history: Literal["sampled", "served"] = "sampled") -> "Episode":
        """The turns of a client that sends its whole history with each request, kept as the ids that were sampled.

        With `history="served"` they are kept only while their text is what `render` would give.
        """
        from unspool.episodes.episode import Episode

        return Episode(self._parts, history)

    def grammar(
        self,
        tools: ToolDefinitions = None,
        tool_choice: str | Json = "auto",
        parallel_tool_calls: bool = True,
        response_format: Json | None = None,
        prompt: Prompt = (),
    ) -> "Grammar":
        """A grammar for the turn after `prompt`. All that it admits parses to valid calls or an answer."""
        offered = read_tools(tools)
        choice = read_tool_choice(tool_choice, bool(parallel_tool_calls))
        check_tool_choice(choice, offered)
        return grammar_for(self, offered, choice, read_response_format(response_format), prompt)

    def stream(
        self,
        tools: ToolDefinitions = None,
        prompt: Prompt = (),
        stop: Stop = (),
        hold: int | None = 512,
        *,
        validate: bool = False,
        seed: int | str | None = None,
        json_answer: bool = False,
    ) -> Stream:
        """A stream for one generation after `prompt`, which is token ids or, lacking those, text.

        `tools` are OpenAI tool definitions: None if they are unknown, and empty if none were offered. `stop`
        strings end the content. A call is sent whole, unless it runs past `hold` characters; then it streams.
        With `validate`, a call that breaks its tool's schema is a problem. A `seed` makes call ids repeatable.
        With `json_answer`, as under a `response_format`, an answer that has begun is read without markers.
        """
        offered = as_tools(tools, bool(validate))
        options = Options(offered, prompt=prompt, stop=stop, hold=hold, seed=seed, json_answer=json_answer)
        sink = EventSink()
        return Stream(open_generation(self, sink, options), sink)

    def parse(
        self,
        ids: Ids,
        tools: ToolDefinitions = None,
        prompt: Prompt = (),
        stop: Stop = (),
        finish_reason: str | None = "stop",
        *,
        validate: bool = False,
        seed: int | str | None = None,
        json_answer: bool = False,
    ) -> Message:
        """The message in a whole generation."""
        offered = as_tools(tools, bool(validate))
        options = Options(offered, prompt=prompt, stop=stop, seed=seed, json_answer=json_answer)
        generation = open_generation(self, Sink(), options)
        generation.feed(as_ids(ids))
        generation.finish(is_truncated(finish_reason))
        return generation.message()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.vocabulary, self._format, self._format_source)

    def __repr__(self) -> str:
        return f"<Model of {len(self.vocabulary):,} tokens, format from {self._format_source}>"


def load(
    source: object,
    format: Format | None = None,
    revision: str | None = None,
    chat_template: str | PathLike[str] | None = None,
) -> Model:
    """The model at a hub id, a folder, a tokenizer file or a live tokenizer. Without a format, its own is found.

    `revision` is a branch, tag or commit on the hub. `chat_template`, Jinja source or a file, replaces the model's.
    """
    if format is not None:
        given = as_format(format)
        return Model(load_vocabulary(source, revision, chat_template), given)

    from unspool.derivation.search import find_format

    vocabulary = load_vocabulary(source, revision, chat_template)
    finding = find_format(vocabulary)
    return Model(vocabulary, finding.format, finding.source)


# What follows is for unspool's own layers. As methods, these would look like a part of the public API.


def open_generation(model: Model, sink: Sink, options: Options) -> Generation:
    """Start to read one generation. Every stream and every parse comes through here."""
    if options.tools.known and options.tools.callable and not model.format.reads_calls:
        warnings.warn(
            "Tools were offered, but this model has no known format for calls, so any will come out as text. "
            "Name one with --tool-call-parser, or with load(source, format=get_format(calls=...)).",
            UnspoolWarning,
            stacklevel=3,
        )
    return Generation(model._roles, sink, options)  # noqa: SLF001


def renderer_of(model: Model) -> "Renderer":
    return model._renderer  # noqa: SLF001


def parts_of(model: Model) -> "ModelParts":
    return model._parts  # noqa: SLF001


def grammar_for(
    model: Model, tools: list[Tool], tool_choice: ToolChoice, answer: AnswerFormat | None, prompt: Prompt
) -> "Grammar":
    """`Model.grammar`, for a request that has been read."""
    from unspool.grammars import build_grammar

    return build_grammar(model._roles, tools, tool_choice, answer, prompt)  # noqa: SLF001


def _with_turn_ends(format: Format, vocabulary: Vocabulary) -> Format:
    """The format, ending also at the markers with which the model's own template ends a turn."""
    if not vocabulary.checkpoint.chat_templates and not vocabulary.checkpoint.response_template:
        return format
    from unspool.derivation.search import turn_ends

    # What the format writes inside a turn cannot end one, and an end token does so already.
    ends = [end for end in turn_ends(vocabulary) if not any(end.strip() in marker for marker in format.markers)]
    ends = [end for end in ends if vocabulary.added_tokens.get(end.strip()) not in vocabulary.end_ids]
    return replace(format, end=tuple(dict.fromkeys([*format.end, *ends])))
