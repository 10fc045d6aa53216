"""Built-in incremental parsers, by name."""

from collections.abc import Iterable

from unspool.errors import FormatError, InputError
from unspool.formats.format import Format
from unspool.formats.lookup import get_format
from unspool.streamers.incremental import (
    DeepSeekR1ReasoningIncrementalParser,
    FormatParser,
    IncrementalParser,
    Phi4ReasoningIncrementalParser,
    ReasoningIncrementalParser,
)

_CLASSES = {
    name: cls
    for cls in (ReasoningIncrementalParser, DeepSeekR1ReasoningIncrementalParser, Phi4ReasoningIncrementalParser)
    for name in (cls.__name__, cls.__name__.replace("Incremental", ""))
}


def resolve_parsers(parsers: Iterable[IncrementalParser | str]) -> list[IncrementalParser]:
    """A reasoning format's name and then a call format's make one parser, which can tell a rehearsal from a call."""
    left = [parsers] if isinstance(parsers, str | IncrementalParser) else list(parsers)
    resolved: list[IncrementalParser] = []
    while left:
        parser = left.pop(0)
        if isinstance(parser, IncrementalParser):
            resolved.append(parser)
        elif not isinstance(parser, str):
            raise InputError(
                f"A parser is an instance of unspool.streamers.IncrementalParser or a name, not {parser!r}."
            )
        elif parser in _CLASSES:
            resolved.append(_CLASSES[parser]())
        elif left and isinstance(left[0], str) and (both := _find(calls=left[0], reasoning=parser)):
            left.pop(0)
            resolved.append(FormatParser(both))
        elif format := _find(calls=parser) or _find(reasoning=parser):
            resolved.append(FormatParser(format))
        else:
            raise FormatError(
                f"There is no parser called {parser!r}. Name a format, such as 'think' or 'hermes' "
                "(`unspool formats` lists them), or a class, such as 'Phi4ReasoningIncrementalParser'."
            )
    return resolved


def _find(calls: str | None = None, reasoning: str | None = None) -> Format | None:
    try:
        return get_format(calls, reasoning)
    except FormatError:
        return None
