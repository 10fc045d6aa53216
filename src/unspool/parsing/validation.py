"""Checking JSON text against a JSON Schema. A server does so for any client's schema, so the time can be limited."""

import json
import math
import re
import time
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache, partialmethod
from importlib import import_module
from typing import Any, Final, final

from unspool.errors import InputError

# For all the checks of one output. Every other stream of a server waits meanwhile.
SECONDS: Final = 0.05
_LONGEST_MESSAGE: Final = 200
# The formats that jsonschema checks whatever else is installed.
_LIBRARY_FORMATS: Final = ("date", "email", "ipv4", "ipv6", "uuid")
_TIME: Final = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]\d\d:\d\d)"
_OWN_FORMATS: Final = {"time": _TIME, "date-time": r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])[Tt]" + _TIME}

_INTRICATE: Final = re.compile(r"\(|[*+?{].*[*+?{]", re.DOTALL)

_deadline: Final[ContextVar[float]] = ContextVar("deadline")


class Unchecked(Exception):
    """The check could not be made, which says nothing about the value."""


@final
class Allowance:
    """The CPU time that is left for checks."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self.seconds = seconds


def check_schema(name: str, schema: object) -> None:
    """Raise `InputError` unless a tool's parameters are a JSON Schema."""
    try:
        _check_schema(json.dumps({} if schema is None else schema, default=dict))
    except Exception as error:  # a SchemaError, or whatever `json` makes of an object that is not JSON
        reason = getattr(error, "message", error)
        raise InputError(f"The parameters of the tool {name!r} are not a JSON Schema: {reason}") from None


def violation(schema: object, text: str, allowance: Allowance | None = None, formats: bool = False) -> str:
    """Describe the first way in which JSON text breaks a schema; "" if there is none.

    With `formats`, the keyword `format` is asserted. Raises `Unchecked` if no verdict can be reached.
    """
    try:
        validator = _validator(json.dumps({} if schema is None else schema, default=dict), formats)
        deadline = math.inf if allowance is None else time.thread_time() + allowance.seconds
        _deadline.set(deadline)
        try:
            error = next(validator.iter_errors(json.loads(text)), None)
        finally:
            if allowance is not None:
                allowance.seconds = deadline - time.thread_time()
    except TimeoutError:
        raise Unchecked("it takes too long") from None
    except Exception as failure:  # a `$ref` that leads outside the schema, or a number past Python's limits
        raise Unchecked(str(failure)[:_LONGEST_MESSAGE]) from None
    if error is None:
        return ""
    return f"the schema's {error.validator!r}: {error.json_path}: {error.message}"[:_LONGEST_MESSAGE]


@lru_cache(maxsize=1024)
def _check_schema(text: str) -> None:
    schema = json.loads(text)
    _draft_of(schema).check_schema(schema, format_checker=None)


@lru_cache(maxsize=1024)
def _validator(text: str, formats: bool) -> Any:
    """Make the validator for a schema, which is given as text so that it can be a cache's key."""
    schema = json.loads(text)
    limited = _limited(
        _draft_of(schema), may_backtrack="patternProperties" in text and _has_intricate_key_pattern(schema)
    )
    if "pattern" in text:
        import_module("regex")  # now, so that its import does not use up the time for the first check
    # The default registry would download a remote `$ref`.
    registry = import_module("referencing").Registry()
    return limited(schema, registry=registry, format_checker=_format_checker() if formats else None)


def _has_intricate_key_pattern(value: object) -> bool:
    """Whether any `patternProperties` in a schema has a group or several quantifiers, and so may backtrack."""
    if isinstance(value, list):
        return any([_has_intricate_key_pattern(item) for item in value])
    if not isinstance(value, dict):
        return False
    patterns = value.get("patternProperties")
    if isinstance(patterns, dict) and any([_INTRICATE.search(pattern) for pattern in patterns]):
        return True
    return _has_intricate_key_pattern(list(value.values()))


def _draft_of(schema: object) -> Any:
    validators = import_module("jsonschema.validators")
    return validators.validator_for(schema, validators.Draft202012Validator)


@lru_cache(maxsize=1)
def _format_checker() -> Any:
    checker = import_module("jsonschema").FormatChecker(_LIBRARY_FORMATS)
    for name, pattern in _OWN_FORMATS.items():
        checker.checks(name)(_matcher(pattern))
    return checker


def _matcher(pattern: str) -> Any:
    return lambda value: not isinstance(value, str) or re.fullmatch(pattern, value) is not None


@lru_cache(maxsize=16)
def _limited(draft: Any, may_backtrack: bool) -> Any:
    """Make a validator class that keeps to the deadline. Subschemas can multiply the work, and patterns backtrack."""
    keywords: dict[str, Any] = {
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "uniqueItems": _unique_items,
    }
    if may_backtrack and "unevaluatedProperties" in draft.VALIDATORS:
        keywords["unevaluatedProperties"] = _only_without_deadline(draft.VALIDATORS["unevaluatedProperties"])
    limited = import_module("jsonschema.validators").extend(draft, keywords)
    limited.descend = _timed(limited.descend)
    limited.iter_errors = _timed(limited.iter_errors)
    limited.evolve = _in_same_draft(limited.evolve)
    return limited


def _only_without_deadline(check: Any) -> Any:
    """Wrap jsonschema's check of `unevaluatedProperties`, which runs the key patterns with no time limit."""

    def checked(validator: Any, allowed: Any, instance: Any, schema: Any) -> Any:
        if isinstance(instance, dict) and _time_left() != math.inf:
            raise Unchecked("its key patterns could take too long")
        return check(validator, allowed, instance, schema)

    return checked


def _timed(method: Any) -> Any:
    """Wrap a validator's method so that it raises `TimeoutError` past the deadline."""

    def timed(*arguments: Any, **keywords: Any) -> Any:
        _time_left()
        return method(*arguments, **keywords)

    # Unlike a compiled function, this is bound as a method.
    return partialmethod(timed)


def _in_same_draft(evolve: Any) -> Any:
    """Wrap `evolve` so that it ignores a subschema's `$schema`, which would bring in a validator with no limits."""

    def evolved(validator: Any, **changes: Any) -> Any:
        schema = changes.get("schema", validator.schema)
        if isinstance(schema, dict) and "$schema" in schema:
            changes["schema"] = {key: value for key, value in schema.items() if key != "$schema"}
        return evolve(validator, **changes)

    return partialmethod(evolved)


def _unique_items(validator: Any, unique: Any, instance: Any, schema: Any) -> list[Any]:
    """Check by hashing, where jsonschema compares every pair."""
    if not unique or not isinstance(instance, list) or len({_hashable(item) for item in instance}) == len(instance):
        return []
    return _errors(f"{instance!r} has non-unique elements")


def _hashable(value: Any) -> Any:
    """Turn a JSON value into a hashable one that is equal to the same values. In JSON, true is not 1."""
    if isinstance(value, dict):
        return frozenset([(key, _hashable(each)) for key, each in value.items()])
    if isinstance(value, list):
        return tuple([_hashable(each) for each in value])
    return (bool, value) if isinstance(value, bool) else value


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Any) -> list[Any]:
    """Check in decimal, as the numbers were written. In binary, 0.07 is no multiple of 0.01."""
    if not validator.is_type(instance, "number"):
        return []
    if Fraction(repr(instance)) % Fraction(repr(step)) == 0:
        return []
    return _errors(f"{instance!r} is not a multiple of {step!r}")


def _pattern(validator: Any, pattern: Any, instance: Any, schema: Any) -> list[Any]:
    if not isinstance(instance, str) or _matches(pattern, instance):
        return []
    return _errors(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, instance: Any, schema: Any) -> list[Any]:
    """Check as jsonschema does, but with a time limit on the patterns."""
    errors: list[Any] = []
    if isinstance(instance, dict):
        for pattern, subschema in patterns.items():
            for key, value in instance.items():
                if _matches(pattern, key):
                    errors.extend(validator.descend(value, subschema, path=key, schema_path=pattern))
    return errors


def _additional_properties(validator: Any, allowed: Any, instance: Any, schema: Any) -> list[Any]:
    """Check as jsonschema does, but with a time limit on the patterns."""
    if not isinstance(instance, dict):
        return []
    errors: list[Any] = []
    declared, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for key, value in instance.items():
        if key in declared or any([_matches(pattern, key) for pattern in patterns]):
            continue
        if allowed is False:
            return _errors(f"{key!r} was unexpected")
        errors.extend(validator.descend(value, allowed, path=key))
    return errors


def _matches(pattern: str, text: str) -> bool:
    """Search with `regex`, since `re` takes no time limit."""
    left = _time_left()
    return import_module("regex").search(pattern, text, timeout=None if left == math.inf else left) is not None


def _errors(message: str) -> list[Any]:
    return [import_module("jsonschema").ValidationError(message)]


def _time_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left
