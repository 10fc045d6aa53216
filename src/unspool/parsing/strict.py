"""Holding a call of a strict tool to its schema. A server does so for any client's schema, so the time is limited."""

import json
import time
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from typing import Any, Final

SECONDS: Final = 0.05
_SECONDS_PER_CHARACTER: Final = 5e-6
_deadline: Final[ContextVar[float]] = ContextVar("deadline")


def first_error(schema: Any, arguments: str) -> Any:
    """None also if the validator cannot read the schema, which is no fault of the call. Raises TimeoutError."""
    try:
        checker = _validator(json.dumps(schema))
        _deadline.set(time.thread_time() + SECONDS + _SECONDS_PER_CHARACTER * len(arguments))
        return next(checker.iter_errors(json.loads(arguments)), None)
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
    """References can multiply the work at each level, and a pattern can backtrack for ever."""
    validators: Any = import_module("jsonschema.validators")
    references = {name: _timed(follow) for name, follow in kind.VALIDATORS.items() if name.lower().endswith("ref")}
    return validators.extend(kind, {**references, "pattern": _pattern})


def _timed(keyword: Any) -> Any:
    def timed(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        _time_left()
        return keyword(validator, value, instance, schema)

    return timed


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
