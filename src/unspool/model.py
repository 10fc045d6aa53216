"""A vocabulary and a format: all that it takes to read a model's output."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

from unspool.decoding import Vocabulary, load_vocabulary
from unspool.decoding.ids import as_ids
from unspool.errors import InputError, UnspoolWarning
from unspool.formats import Format
from unspool.message import Message
from unspool.parsing.options import Options, as_format, is_truncated
from unspool.parsing.sink import EventSink, Sink
from unspool.signatures import Ids, Json, Prompt, Stop, ToolDefinitions
from unspool.stream.generation import Generation
from unspool.stream.roles import TokenRoles
from unspool.stream.stream import Stream

if TYPE_CHECKING:
    from unspool.conversation import Conversation
    from unspool.grammars import Grammar
    from unspool.prompts.renderer import Renderer


class Model:
    """Get one from `load`. It is immutable: share it between threads, or pickle it for other processes."""

    def __init__(
        self, vocabulary: Vocabulary, format: Format, format_source: str = "caller", turn_ends: tuple[str, ...] = ()
    ) -> None:
        """`turn_ends` are markers that end this model's turn, whatever the format says."""
        if not isinstance(vocabulary, Vocabulary):
            raise InputError(f"vocabulary must be what load_vocabulary returns, not {type(vocabulary).__name__}")
        self._format = as_format(format)
        self._format_source = format_source
        self._turn_ends = turn_ends
        # What the format writes inside a turn cannot end one, and an end token does so already.
        ends = [end for end in turn_ends if not any(end.strip() in marker for marker in self._format.markers)]
        ends = [end for end in ends if vocabulary.added_tokens.get(end.strip()) not in vocabulary.end_ids]
        self._roles = TokenRoles(
            vocabulary, replace(self._format, end=tuple(dict.fromkeys([*self._format.end, *ends])))
        )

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
        # A turn goes on after its first kind of message. After any other, it is a tool's or the user's to speak.
        added, channels = self.vocabulary.added_tokens, self._format.channels
        pauses = [added[end] for end in (channels.ends[1:] if channels else ()) if end in added]
        return sorted({*self.vocabulary.end_ids, *self._with_turn_ends._roles.end_ids, *pauses})  # noqa: SLF001

    @cached_property
    def _with_turn_ends(self) -> "Model":
        """One that was not made by `load` has not been told where its template ends a turn."""
        return self if self._turn_ends or self._format_source != "caller" else load(self.vocabulary, self._format)

    @cached_property
    def renderer(self) -> "Renderer":
        """For unspool's own layers. It is made on first use, since those who only parse need no encoder."""
        from unspool.prompts.renderer import Renderer

        return Renderer(self.vocabulary, self._format)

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
        return self.renderer.render(
            messages,
            tools,
            template_variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )

    def conversation(
        self,
        messages: Sequence[Json],
        tools: ToolDefinitions = None,
        *,
        continue_final_message: bool = False,
        **template_variables: Any,
    ) -> "Conversation":
        """A conversation that starts with `render`'s prompt, and keeps each output's ids as they were sampled."""
        from unspool.conversation import Conversation

        parse, stops = self._with_turn_ends.parse, self.stop_ids
        return Conversation(self.renderer, parse, stops, messages, tools, template_variables, continue_final_message)

    def grammar(
        self,
        tools: ToolDefinitions = None,
        tool_choice: str | Json = "auto",
        parallel_tool_calls: bool = True,
        response_format: Json | None = None,
        prompt: Prompt = (),
    ) -> "Grammar":
        """A grammar for the turn after `prompt`. All that it admits parses to valid calls or an answer."""
        from unspool.grammars import build_grammar

        return build_grammar(self._roles, tools, tool_choice, parallel_tool_calls, response_format, prompt)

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
        sink = EventSink()
        return Stream(
            self.open(sink, Options(tools, prompt, stop, hold, validate, seed, json_answer=json_answer)), sink
        )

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
        generation = self.open(Sink(), Options(tools, prompt, stop, None, validate, seed, json_answer=json_answer))
        generation.feed(as_ids(ids))
        generation.finish(is_truncated(finish_reason))
        return generation.message()

    def open(self, sink: Sink, options: Options) -> Generation:
        """The one way in, for unspool's own layers."""
        if options.tools.known and options.tools.callable and not self._format.reads_calls:
            warnings.warn(
                "Tools were offered, but this model has no known format for calls, so any will come out as text. "
                "Name one with --tool-call-parser, or with load(source, format=get_format(calls=...)).",
                UnspoolWarning,
                stacklevel=3,
            )
        return Generation(self._roles, sink, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.vocabulary, self._format, self._format_source, self._turn_ends)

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
    from unspool.derivation.search import find_format, turn_ends

    if format is not None:
        format, vocabulary = as_format(format), load_vocabulary(source, revision, chat_template)
        return Model(vocabulary, format, turn_ends=turn_ends(vocabulary))

    finding = find_format(vocabulary := load_vocabulary(source, revision, chat_template))
    return Model(vocabulary, finding.format, finding.source)
