"""The output stage of LLM serving: token ids in; text, reasoning, tool calls and API responses out.

Each name is imported on its first use, so a program pays only for the layers that it needs.
"""

from importlib import import_module

TYPE_CHECKING = False  # type checkers take it as true; importing it from `typing` would cost more than all the rest
if TYPE_CHECKING:
    from unspool import anthropic, formats, openai, streamers, templates
    from unspool.conversation import Conversation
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
    from unspool.templates import derive_format

__version__ = "0.1.0"

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Content",
    "Conversation",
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
    "anthropic",
    "derive_format",
    "formats",
    "get_format",
    "load",
    "load_vocabulary",
    "openai",
    "parse",
    "streamers",
    "templates",
]

# The lightest first, since each is imported in turn until one has the name.
_HOMES = (
    "errors",
    "events",
    "message",
    "formats",
    "decoding",
    "parsing",
    "stream",
    "model",
    "templates",
    "conversation",
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("anthropic", "formats", "openai", "streamers", "templates"):
            return import_module(f"unspool.{name}")
        for home in _HOMES if name in __all__ else ():
            if value := getattr(import_module(f"unspool.{home}"), name, None):
                globals()[name] = value
                return value
        raise AttributeError(f"module 'unspool' has no attribute {name!r}")
