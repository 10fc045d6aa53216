"""Formats are data: what a model's markers are, and which reader its arguments need."""

from unspool.formats.arguments import Brace, HeaderJson, JsonObject, NestedXml, NoArguments, Pythonic, Tagged
from unspool.formats.format import Format
from unspool.formats.lookup import get_format
from unspool.formats.syntax import CallSyntax, Channels, ReasoningSyntax, Spelling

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
    "Spelling",
    "Tagged",
    "get_format",
]
