"""The output stage of LLM serving: token ids in; text, reasoning, tool calls and OpenAI responses out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unspool.decoding import Decoder, Vocabulary, load_vocabulary
from unspool.errors import (
    FormatError,
    InputError,
    LoadError,
    RequestError,
    TemplateError,
    UnspoolError,
    UnspoolWarning,
)
from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from unspool.formats import Format, get_format
from unspool.message import Message, Problem, Span, ToolCall
from unspool.model import Model, load
from unspool.parsing import MessageParser, parse
from unspool.stream import Stream

if TYPE_CHECKING:
    from unspool import openai, streamers
    from unspool.templates import derive_format

__version__ = "0.1.0"

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Content",
    "Decoder",
    "Event",
    "Format",
    "FormatError",
    "InputError",
    "LoadError",
    "Message",
    "MessageParser",
    "Model",
    "Problem",
    "Reasoning",
    "RequestError",
    "Span",
    "Stream",
    "TemplateError",
    "ToolCall",
    "UnspoolError",
    "UnspoolWarning",
    "Vocabulary",
    "derive_format",
    "get_format",
    "load",
    "load_vocabulary",
    "openai",
    "parse",
    "streamers",
]


def __getattr__(name: str) -> Any:
    """What not every program needs is imported on first use."""
    if name in ("openai", "streamers"):
        return import_module(f"unspool.{name}")
    if name == "derive_format":
        return import_module("unspool.templates").derive_format
    raise AttributeError(f"module 'unspool' has no attribute {name!r}")
