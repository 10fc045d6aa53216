"""A vocabulary and a format: all that it takes to read a model's output."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from unspool.decoding import Vocabulary, load_vocabulary
from unspool.errors import InputError, UnspoolWarning
from unspool.formats import Format
from unspool.message import Message
from unspool.parsing.tools import Tools
from unspool.stream import Stream
from unspool.stream.plan import Plan

ToolDefinitions = Sequence[Mapping[str, Any]] | None


class Model:
    """Get one from `load`. It is immutable: share it between threads, or pickle it for other processes."""

    def __init__(self, vocabulary: Vocabulary, format: Format, format_source: str = "caller") -> None:
        self._vocabulary = vocabulary
        self._format = format
        self._format_source = format_source
        self._plan = Plan(vocabulary, format)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def format(self) -> Format:
        return self._format

    @property
    def format_source(self) -> str:
        """What decided the format: "caller", or one of the model's own files."""
        return self._format_source

    def stream(
        self,
        tools: ToolDefinitions = None,
        prompt: Any = (),
        stop: str | Sequence[str] = (),
        hold: int | None = 512,
        *,
        validate: bool = False,
        seed: int | str | None = None,
    ) -> Stream:
        """A stream for one generation after `prompt`, which is token ids or, lacking those, text.

        `tools` are OpenAI tool definitions: None if they are unknown, and empty if none were offered. `stop`
        strings end the content. A call is sent whole, unless it runs past `hold` characters; then it streams.
        With `validate`, a call that breaks its tool's schema is a problem. A `seed` makes call ids repeatable.
        """
        offered = self._offer(Tools(tools, bool(validate)))
        return Stream(self._plan, offered, prompt, stop, hold, None if seed is None else str(seed))

    def parse(
        self,
        ids: Any,
        tools: ToolDefinitions = None,
        prompt: Any = (),
        stop: str | Sequence[str] = (),
        finish_reason: str | None = "stop",
        *,
        validate: bool = False,
        seed: int | str | None = None,
    ) -> Message:
        """The message in a whole generation."""
        offered = self._offer(Tools(tools, bool(validate)))
        stream = Stream(self._plan, offered, prompt, stop, None, None if seed is None else str(seed))
        stream.feed(ids)
        stream.finish(finish_reason)
        return stream.message

    def _offer(self, tools: Tools) -> Tools:
        if tools.known and tools.any() and not self._format.reads_calls:
            warnings.warn(
                "Tools were offered, but this model has no known format for calls, so any will come out as text. "
                "Name one with --tool-call-parser, or with load(source, format=get_format(calls=...)).",
                UnspoolWarning,
                stacklevel=3,
            )
        return tools

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._vocabulary, self._format, self._format_source)

    def __repr__(self) -> str:
        return f"<Model of {len(self._vocabulary):,} tokens, format from {self._format_source}>"


def load(source: Any, format: Format | None = None) -> Model:
    """The model at a hub id, a folder, a tokenizer file or a live tokenizer. Without a format, its own is found."""
    if format is not None and not isinstance(format, Format):
        raise InputError(f"format must be a Format, such as get_format(calls='hermes'), or None; got {format!r}")
    vocabulary = source.vocabulary if isinstance(source, Model) else load_vocabulary(source)
    if format is not None:
        return Model(vocabulary, format)

    from unspool.templates import find_format

    finding = find_format(vocabulary)
    return Model(vocabulary, finding.format, finding.source)
