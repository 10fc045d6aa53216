"""Rule 29: telling when a generation's reasoning has to be closed for it, so that an answer can follow."""

from typing import Final, final

from mypy_extensions import i64

from unspool.parsing.machine import Machine

NO_BUDGET: Final = -1
# Past its budget, reasoning may run this many tokens to get out of a character or of what may be a marker.
_MOST_OVERRUN: Final = 32
# A model that opens its reasoning again and again is left to it.
_MOST_CLOSINGS: Final = 4


@final
class ThinkingLimit:
    """When reasoning is closed, and with which ids.

    That is after `budget` tokens of it and, with `rescues`, once where the turn would end with nothing else. The first
    time it is done with `closer`, and after that with `last_closer`. The whole output can have `room` tokens.
    """

    def __init__(self, *, budget: int, rescues: bool, room: int, closer: list[int], last_closer: list[int]) -> None:
        self.budget: Final[i64] = budget
        self.rescues: Final = rescues
        self.room: Final[i64] = room
        self.closer: Final = closer
        self.last_closer: Final = last_closer


@final
class ThinkingWatch:
    """Keeps one generation to a limit. `tokens` is always the length of its output so far."""

    def __init__(self, limit: ThinkingLimit, machine: Machine) -> None:
        self.has_budget: Final = limit.budget != NO_BUDGET
        self._limit: Final = limit
        self._machine: Final = machine
        self._spent: i64 = 0
        self._closings: i64 = 0
        self._may_rescue = limit.rescues

    def is_spent(self, tokens: i64, added: i64, inside_character: bool) -> bool:
        """Count the tokens that were just `added`, and say whether the reasoning is to be closed after them."""
        if not self.has_budget or self._machine.phase() != "reasoning":
            return False
        self._spent += added
        overrun = self._spent - self._limit.budget
        if overrun < 0 or not self._can_close(tokens):
            return False
        return overrun >= _MOST_OVERRUN or (not inside_character and self._machine.is_settled())

    def rescues(self, tokens: i64) -> bool:
        """Whether a turn that ends here is to go on instead, since it has reasoning and nothing else."""
        if not (self._may_rescue and self._machine.has_only_reasoning() and self._can_close(tokens)):
            return False
        self._may_rescue = False
        return True

    def close(self) -> list[int]:
        """The ids that close the reasoning now. There are none if the model has closed it itself."""
        closer = self._closer()
        self._closings += 1
        return closer

    def _can_close(self, tokens: i64) -> bool:
        """Closing is of use only if the model can write something after it."""
        return self._closings < _MOST_CLOSINGS and tokens + len(self._closer()) < self._limit.room

    def _closer(self) -> list[int]:
        if self._machine.phase() != "reasoning":
            return []
        return self._limit.last_closer if self._closings else self._limit.closer
