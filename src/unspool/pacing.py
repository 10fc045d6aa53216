"""Pausing now and then in a walk through many small things, each of which takes less time than a pause does."""

from typing import Final, final

from mypy_extensions import i64

from unspool.interrupts import pause

# Between two pauses. A step is about the work on one JSON value, or on 16 characters.
STRIDE: Final = 2048
# The steps that a message, a call or a part counts as.
ITEM: Final = 16


@final
class _Pace:
    """All threads count together, which only moves their pauses."""

    def __init__(self) -> None:
        self.left: i64 = STRIDE


_PACE: Final = _Pace()


def advance(steps: i64) -> None:
    """Count so many steps, and `pause` if it is time to."""
    _PACE.left -= steps
    if _PACE.left < 0:
        _PACE.left = STRIDE
        pause()
