"""Holding a call of a strict tool to its schema. A server does so for any client's schema, so the time is limited."""

import json
import time
from contextvars import ContextVar
from functools import lru_cache, partialmethod
from importlib import import_module
from typing import Any, Final

# For all the calls of one output. Every other stream of a server waits meanwhile.
SECONDS: Final = 0.05
_deadline: Final[ContextVar[float]] = ContextVar("deadline")


class Allowance:
    """The CPU time that is left."""

    def __init__(self) -> None:
        self.seconds = SECONDS


def first_error(schema: Any, arguments: str, allowance: Allowance) -> Any:
    """None also if the validator cannot read the schema, which is no fault of the call. Raises TimeoutError."""
    try:
        checker = _validator(json.dumps(schema))
        _deadline.set(deadline := time.thread_time() + allowance.seconds)
        try:
            return next(checker.iter_errors(json.loads(arguments)), None)
        finally:
            allowance.seconds = deadline - time.thread_time()
    except TimeoutError:
        raise
    except Exception:
        return None


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    kind = _limited(validator_for(json.loads(text), Draft202012Validator))
    return kind(json.loads(text, object_hook=_within_limits), registry=Registry())


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    """Without what would bring in another validator, or run a pattern with no limit."""
    if isinstance(schema.get("$schema"), str):
        del schema["$schema"]
    if schema.pop("patternProperties", None):
        schema["additionalProperties"] = True
    return schema


@lru_cache(maxsize=8)
def _limited(kind: Any) -> Any:
    """Subschemas can multiply the work at each level, and a pattern can backtrack for ever."""
    limited = import_module("jsonschema.validators").extend(kind, {"pattern": _pattern, "uniqueItems": _unique_items})
    limited.descend, limited.iter_errors = _timed(limited.descend), _timed(limited.iter_errors)
    return limited


def _timed(method: Any) -> Any:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        _time_left()
        return method(*arguments, **keywords)

    # Unlike a compiled function, this is bound as a method.
    return partialmethod(timed)


def _unique_items(validator: Any, unique: Any, instance: Any, schema: Any) -> list[Any]:
    """jsonschema's own compares every pair."""
    if not unique or not isinstance(instance, list) or len({_hashable(item) for item in instance}) == len(instance):
        return []
    return [import_module("jsonschema").ValidationError(f"{instance!r} has non-unique elements")]


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset([(key, _hashable(each)) for key, each in value.items()])
    if isinstance(value, list):
        return tuple([_hashable(each) for each in value])
    return (bool, value) if isinstance(value, bool) else value


def _pattern(validator: Any, pattern: Any, instance: Any, schema: Any) -> list[Any]:
    if not isinstance(instance, str):
        return []
    found = import_module("regex").search(pattern, instance, timeout=_time_left())  # `re` takes no time limit
    return [] if found else [import_module("jsonschema").ValidationError(f"{instance!r} does not match {pattern!r}")]


def _time_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left
