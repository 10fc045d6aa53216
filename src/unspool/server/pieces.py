"""Whole replies as JSON in pieces. In one call, a large one would hold up every stream."""

from collections.abc import Iterable, Iterator

from msgspec import Raw

from unspool.protocols.choices import Choices
from unspool.protocols.sse import compact

# Stands for the items of a list. No other JSON holds this byte.
GAP = Raw(b"\0")


def pieces(value: object, items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """The JSON of `value`, with the `items`, each in pieces too, in place of its `GAP`."""
    head, _, tail = compact(value).partition(GAP)
    yield head
    for index, item in enumerate(items):
        yield b"," if index else b""
        yield from item
    yield tail


def response_pieces(choices: Choices) -> Iterator[bytes]:
    return pieces(choices.whole([GAP]), (each.writer.whole_json(each.generation) for each in choices.choices))
