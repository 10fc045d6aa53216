"""What a stream reports as it goes.

These are plain classes and not dataclasses because one is made per token: compiled, they cost a tenth as much.
"""

from typing import Any, ClassVar, Final


class Event:
    """The base of the five events. They compare by value, pickle, and work in `match` statements."""

    __match_args__: ClassVar[tuple[str, ...]] = ()

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__match_args__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and type(other) is type(self) and other._values() == self._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._values()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"{type(self).__name__}({fields})"


class Content(Event):
    """The next piece of the answer."""

    __match_args__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text: Final = text


class Reasoning(Event):
    """The next piece of the reasoning."""

    __match_args__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text: Final = text


class CallStart(Event):
    """A tool call begins. Indices count from 0, and calls never interleave."""

    __match_args__ = ("index", "id", "name")

    def __init__(self, index: int, id: str, name: str) -> None:
        self.index: Final = index
        self.id: Final = id
        self.name: Final = name


class CallArguments(Event):
    """The next piece of a call's arguments, as JSON whatever the model's own syntax."""

    __match_args__ = ("index", "text")

    def __init__(self, index: int, text: str) -> None:
        self.index: Final = index
        self.text: Final = text


class CallEnd(Event):
    """A call ends. If it is not `complete`, it broke off after it began to stream and must not be run."""

    __match_args__ = ("index", "complete")

    def __init__(self, index: int, complete: bool) -> None:
        self.index: Final = index
        self.complete: Final = complete
