"""Work that is done once for many requests. An agent sends the same tools with each, and they can outweigh the rest."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, TypeVar

T = TypeVar("T")


class Shared(list[T]):
    """A list that requests have in common, so that neither it nor anything in it may be changed."""

    __slots__ = ("results",)

    def __init__(self, items: Iterable[T]) -> None:
        super().__init__(items)
        self.results: dict[object, Any] = {}


def once(source: object, work: Callable[[Any], T]) -> T:
    """What `work` makes of the source. If that is `Shared`, the result is kept with it, and is then shared too.

    It is kept under `work`, which must therefore be the same each time: no lambda, and no `partial`.
    """
    if type(source) is not Shared:
        return work(source)
    if work not in source.results:
        source.results[work] = work(source)
    result: T = source.results[work]
    return result


def shared_like(source: object, items: list[T]) -> list[T]:
    """Items that were made of the source, as a `Shared` list if the source is one."""
    return Shared(items) if type(source) is Shared else items


def prefer_shared(items: list[T], shared: list[T]) -> list[T]:
    """The items, or the shared list if it has the very same ones."""
    if len(items) == len(shared) and all(map(is_, items, shared)):
        return shared
    return items
