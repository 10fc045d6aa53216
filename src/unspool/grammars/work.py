"""The building of one grammar: what is still to do, how much more may be done, and what could not be."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from unspool.errors import RequestError
from unspool.interrupts import pause


class Unenforced(NamedTuple):
    """`tool` is None for the `response_format`. `path` is a JSON pointer to the subschema that has the keyword."""

    tool: str | None
    path: str
    keyword: str


class Work:
    """`size` is that of the schemas as JSON. The work allowed grows with it, so a small request is never much."""

    def __init__(self, size: int) -> None:
        self.unenforced: dict[Unenforced, None] = {}
        self._steps = 1024 + size // 2
        self._spare = min(256 + size // 4, 16384)
        self._pending: deque[Callable[[], None]] = deque()

    def defer(self, task: Callable[[], None]) -> None:
        """Schemas may refer to one another in a circle, or in a chain that is deeper than Python's stack."""
        self._pending.append(task)

    def finish(self) -> None:
        while self._pending:
            pause()
            self._pending.popleft()()

    def spend(self, steps: int, tool: str | None) -> None:
        pause()
        self._steps -= steps
        if self._steps < 0:
            whose = "the response_format" if tool is None else f"the tool {tool!r}"
            raise RequestError(
                f"The schema of {whose} is too large for a grammar once its allOf, anyOf and oneOf are multiplied out.",
                "response_format" if tool is None else "tools",
            )

    def affords(self, rules: int) -> bool:
        """Whether there is room for rules that a grammar can do without. If so, it is taken."""
        fits = rules <= self._spare
        self._spare -= rules if fits else 0
        return fits
