"""Checks on the arguments that the parser and the streams share."""

import operator
from typing import Any

from unspool.errors import InputError


def as_hold(hold: object) -> int | None:
    return None if hold is None else as_count(hold, "hold", "characters, or None to hold every call")


def as_count(value: Any, name: str, unit: str) -> int:
    count = operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else -1
    if count < 0:
        raise InputError(f"{name} must be a number of {unit}; got {value!r}")
    return count


def as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a str, not {type(value).__name__}. For token ids, use unspool.load(...).")
    return value


def is_cut(finish_reason: object) -> bool | None:
    """Whether the length limit ended the output; None if the output itself has to show that."""
    if finish_reason is None:
        return None
    if not isinstance(finish_reason, str) or (finish_reason != "stop" and finish_reason != "length"):
        raise InputError(f"the finish reason must be 'stop' or 'length', or None to infer it, not {finish_reason!r}")
    return finish_reason == "length"


def already_finished() -> InputError:
    return InputError("this stream is finished and takes no more output; open a new one for each generation")
