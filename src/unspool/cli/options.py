"""The arguments and flags that commands share, and the `Model` that they add up to."""

import os
from dataclasses import replace
from typing import Annotated, Any, Literal

import typer

from unspool.errors import FormatError
from unspool.formats import Format, get_format
from unspool.formats.lookup import means_own_format
from unspool.model import Model, load

_CHOICES = "a name from `unspool formats`, a saved format file, or `none`. By default or with `hf`, the model's own."
_FILES = (
    "JSON Lines, gzip or Parquet; by default, standard input. A record has `token_ids` or `text`, or is as vLLM, "
    "SGLang, llama.cpp, TRL, verl, slime or SkyRL write it."
)

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a model folder, or a tokenizer or GGUF file.")
]
FileArgument = Annotated[str, typer.Argument(metavar="FILE", show_default=False, help=_FILES)]
FilesArgument = Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", show_default=False, help=_FILES)]
ToolsFile = Annotated[
    str | None, typer.Option("--tools", metavar="FILE", help="OpenAI tool definitions, for records that have none.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="The key of the output, outputs, prompt, tools, finish_reason or mask. A dot leads into an object.",
    ),
]
DefaultFinishReason = Annotated[
    Literal["stop", "length", "auto"] | None,
    typer.Option("--finish-reason", help="For records that state none. auto: length, unless there is an end token."),
]
Validate = Annotated[bool, typer.Option("--validate", help="A call that breaks its tool's schema is a problem.")]
Revision = Annotated[str | None, typer.Option("--revision", help="A branch, tag or commit of MODEL on the hub.")]
Template = Annotated[
    str | None, typer.Option("--chat-template", metavar="FILE", help="A Jinja template to use in place of the model's.")
]
ToolCallParser = Annotated[
    str | None, typer.Option("--tool-call-parser", metavar="FORMAT", help=f"How calls are written: {_CHOICES}")
]
ReasoningParser = Annotated[
    str | None, typer.Option("--reasoning-parser", metavar="FORMAT", help=f"How reasoning is marked: {_CHOICES}")
]


def load_model(
    source: Any,
    tool_call_parser: str | None,
    reasoning_parser: str | None,
    revision: str | None = None,
    chat_template: str | None = None,
) -> Model:
    """The model, with its own format for whichever half the flags leave open."""
    calls, reasoning = _named(tool_call_parser, "calls"), _named(reasoning_parser, "reasoning")
    given = get_format(calls, reasoning)
    if _is_off(tool_call_parser):
        given = _without_calls(given)
    if _is_off(reasoning_parser):
        given = _without_reasoning(given)
    has_calls = calls is not None or given.reads_calls
    has_reasoning = reasoning is not None or bool(given.reasoning or given.channels)
    if has_calls and has_reasoning:
        return load(source, given, revision, chat_template)

    own = load(source, None, revision, chat_template)
    if has_calls:
        return Model(own.vocabulary, get_format(given, _without_calls(own.format)))
    if has_reasoning:
        return Model(own.vocabulary, get_format(_without_reasoning(own.format), given), own.format_source)
    return own


def _named(value: str | None, half: str) -> Format | None:
    """The format that a flag names. A built-in name wins over a file of that name, which `./name` still reaches."""
    if value is None or means_own_format(value):
        return None
    if _is_off(value):
        return Format()
    try:
        return get_format(**{half: value})
    except FormatError:
        if not (os.path.exists(value) or os.path.dirname(value) or value.lower().endswith(".json")):
            raise
    return Format.load(value)


def _is_off(value: str | None) -> bool:
    return (value or "").lower() == "none"


def _without_calls(format: Format) -> Format:
    channels = format.channels and replace(format.channels, namespace="", written=None)
    return replace(format, calls=(), channels=channels, call_id=Format().call_id)


def _without_reasoning(format: Format) -> Format:
    return replace(format, reasoning=None, channels=format.channels and replace(format.channels, reasoning=()))
