"""Checks on the arguments that the parser and the streams share."""

from unspool.errors import InputError


def as_hold(hold: object) -> int | None:
    if hold is None or (isinstance(hold, int) and not isinstance(hold, bool) and hold >= 0):
        return hold
    raise InputError(f"hold must be a number of characters, 0 or more, or None to hold every call; got {hold!r}")


def as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a str, not {type(value).__name__}. For token ids, use unspool.load(...).")
    return value


def is_cut(finish_reason: object) -> bool:
    if finish_reason != "stop" and finish_reason != "length":
        raise InputError(f"the finish reason must be 'stop' or 'length', not {finish_reason!r}")
    return finish_reason == "length"


def already_finished() -> InputError:
    return InputError("this stream is finished and takes no more output; open a new one for each generation")
