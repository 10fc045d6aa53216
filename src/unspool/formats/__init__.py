"""Formats are data: what a model's markers are, and which reader its arguments need."""

from unspool.formats.arguments import Brace, HeaderJson, JsonObject, NestedXml, NoArguments, Pythonic, Tagged
from unspool.formats.format import CallSyntax, Channels, Format, ReasoningSyntax
from unspool.formats.lookup import get_format

__all__ = [
    "Brace",
    "CallSyntax",
    "Channels",
    "Format",
    "HeaderJson",
    "JsonObject",
    "NestedXml",
    "NoArguments",
    "Pythonic",
    "ReasoningSyntax",
    "Tagged",
    "get_format",
]
