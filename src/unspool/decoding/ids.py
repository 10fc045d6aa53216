"""Token ids as callers have them, turned into the plain ints that compiled code takes."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

from unspool.errors import InputError


def as_id(value: Any) -> int:
    """Check one id: an int, a NumPy integer, or an array or tensor that holds one."""
    try:
        number = value.item() if hasattr(value, "item") else value
        token_id = operator.index(number)
    except (TypeError, ValueError, RuntimeError):
        raise _not_an_id(value) from None
    if isinstance(number, bool):
        raise _not_an_id(value)
    if token_id < 0:
        raise negative_id(token_id)
    return token_id


def as_ids(ids: Any) -> list[int]:
    """Check one id, or any sequence, array or tensor of them. A plain list of ids is returned as it is."""
    if type(ids) is list:
        return _checked(ids)
    if type(ids) is int:
        return _checked([ids])
    if hasattr(ids, "tolist"):
        values = ids.tolist()
        if not isinstance(values, list):
            return [as_id(values)]
        is_batch_of_one = len(values) == 1 and isinstance(values[0], list)
        return _checked(values[0] if is_batch_of_one else values)
    if isinstance(ids, Iterable) and not isinstance(ids, (str, bytes, bytearray, Mapping, Set)):
        return _checked(list(ids))
    return [as_id(ids)]


def last_ids(ids: Any, count: int) -> list[int]:
    """Take at least the last `count` ids, or all there are. If `ids` can be sliced, the rest is not looked at."""
    try:
        end = ids[-count:]
    except (TypeError, LookupError):
        end = ids
    return as_ids(end)


def negative_id(token_id: int) -> InputError:
    return InputError(f"A token id cannot be negative, but got {token_id}. Remove padding such as -1 or -100 first.")


def _checked(values: list[Any]) -> list[Any]:
    for value in values:
        if type(value) is not int or value < 0:
            return [as_id(item) for item in values]
    return values


def _not_an_id(value: object) -> InputError:
    return InputError(
        f"Token ids must be integers, but got the {type(value).__name__} {reprlib.repr(value)}. "
        "Pass the ids of one sequence: not a batch, scores or text."
    )
