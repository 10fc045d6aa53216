"""The output stage of LLM serving: token ids in; text, reasoning, tool calls and API responses out.

Each name is imported on its first use, so a program pays only for the layers that it needs.
"""

from importlib import import_module

TYPE_CHECKING = False  # type checkers take it as true; importing it from `typing` would cost more than all the rest
if TYPE_CHECKING:
    from unspool import anthropic, formats, openai, streamers, templates
    from unspool.conversation.conversation import Conversation
    from unspool.decoding.checkpoint import Checkpoint
    from unspool.decoding.decoder import Decoder
    from unspool.decoding.loaders.sources import load_vocabulary
    from unspool.decoding.vocabulary import Vocabulary
    from unspool.derivation.derive import derive_format
    from unspool.episodes.episode import Episode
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
    from unspool.parsing.parser import MessageParser, parse
    from unspool.stream.stream import Stream

__version__ = "0.2.0"

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Checkpoint",
    "Content",
    "Conversation",
    "Decoder",
    "Episode",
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

_SUBMODULES = ("anthropic", "formats", "openai", "streamers", "templates")
_NAMES_BY_MODULE = {
    "conversation.conversation": ("Conversation",),
    "decoding.checkpoint": ("Checkpoint",),
    "decoding.decoder": ("Decoder",),
    "decoding.loaders.sources": ("load_vocabulary",),
    "decoding.vocabulary": ("Vocabulary",),
    "derivation.derive": ("derive_format",),
    "episodes.episode": ("Episode",),
    "errors": (
        "FormatError",
        "InputError",
        "LoadError",
        "RequestError",
        "TemplateError",
        "UnspoolError",
        "UnspoolWarning",
    ),
    "events": ("CallArguments", "CallEnd", "CallStart", "Content", "Event", "Reasoning"),
    "formats": ("Format", "get_format"),
    "message": ("Message", "Problem", "Span", "ToolCall"),
    "model": ("Model", "load"),
    "parsing.parser": ("MessageParser", "parse"),
    "stream.stream": ("Stream",),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name on its first use."""
        if name in _SUBMODULES:
            return import_module(f"unspool.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(import_module(f"unspool.{module}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'unspool' has no attribute {name!r}")
