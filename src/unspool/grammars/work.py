"""The state of building one grammar: the tasks still to do, the limits on its size, and what it does not enforce."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from unspool.errors import RequestError
from unspool.interrupts import pause


class Unenforced(NamedTuple):
    """A keyword that a grammar admits some values against.

    `tool` is None for the `response_format`. `path` is a JSON pointer to the subschema that has the keyword.
    """

    tool: str | None
    path: str
    keyword: str


class Place(NamedTuple):
    """Where a subschema is, with the fields of `Unenforced`."""

    tool: str | None
    path: str


class Budget:
    """Room for rules that a grammar can do without, at the price of being less exact."""

    def __init__(self, rules: int) -> None:
        self._left = rules
        self._answers: dict[object, bool] = {}

    def take(self, rules: int) -> bool:
        """Take room for so many rules, or say that there is none."""
        if rules > self._left:
            return False
        self._left -= rules
        return True

    def take_once(self, key: object, rules: int) -> bool:
        """Take room for rules that all who give the same key share."""
        if key not in self._answers:
            self._answers[key] = self.take(rules)
        return self._answers[key]


class Work:
    """`size` is that of the schemas as JSON. The steps allowed grow with it, so a small request is never much work."""

    def __init__(self, size: int, answer_param: str) -> None:
        self.unenforced: dict[Unenforced, None] = {}
        self.answer_param = answer_param
        # llguidance has 65,535 symbols, and a thousand tools need half of them.
        self.for_unique_keys = Budget(2048)
        self.for_required_keys = Budget(8192)
        self.for_multiples = Budget(8192)
        # A few bytes of a schema can stand for a number of a hundred rules, or a class of sixty ranges.
        self.for_numbers = Budget(4096)
        self.for_classes = Budget(200_000)
        # xgrammar tries its whole vocabulary on each of these rules.
        self.for_free_keys = Budget(256)
        self._steps = 1024 + size // 2
        self._pending: deque[Callable[[], None]] = deque()

    def report(self, place: Place, keyword: str) -> None:
        """List a keyword as unenforced."""
        self.unenforced[Unenforced(place.tool, place.path, keyword)] = None

    def defer(self, task: Callable[[], None]) -> None:
        """Leave a task for `finish`. Schemas may refer to one another in a circle, or deeper than Python's stack."""
        self._pending.append(task)

    def finish(self) -> None:
        """Run the deferred tasks, and those that they defer."""
        while self._pending:
            pause()
            self._pending.popleft()()

    def spend(self, steps: int, tool: str | None) -> None:
        """Count steps of work on a tool's schema, and refuse the request once there have been too many."""
        pause()
        self._steps -= steps
        if self._steps >= 0:
            return
        problem = "is too large for a grammar once its allOf, anyOf and oneOf are multiplied out"
        if tool is None:
            raise RequestError(f"The schema of {self.answer_param} {problem}.", self.answer_param)
        raise RequestError(f"The schema of the tool {tool!r} {problem}.", "tools")
