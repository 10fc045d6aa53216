"""Checks that a format's parts run on themselves, so that a wrong one cannot exist."""

import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any, get_args, get_origin

from unspool.errors import FormatError
from unspool.formats import patterns

MAX_PATTERN_LENGTH = 256


def format_error(part: object, field: str, reason: str) -> FormatError:
    return FormatError(f"{type(part).__name__}.{field}: {reason}")


def check_types(part: Any) -> None:
    """Check each field against its annotation. A list is stored as a tuple, so that the part stays hashable."""
    for field in fields(part):
        name = field.name
        if name == "reader":
            continue
        value = getattr(part, name)
        kinds = get_args(field.type) or (field.type,)
        if get_origin(field.type) is tuple:
            if not isinstance(value, list | tuple) or not all(isinstance(item, kinds[0]) for item in value):
                raise format_error(part, name, f"must be a list of {kinds[0].__name__}")
            object.__setattr__(part, name, tuple(value))
        elif not isinstance(value, kinds):
            wanted = " or ".join(kind.__name__.replace("NoneType", "None") for kind in kinds)
            raise format_error(part, name, f"must be {wanted}, not {type(value).__name__}")
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, str) and re.search("[\ud800-\udfff]", item) for item in items):
            raise format_error(part, name, "is not valid Unicode: it holds half a surrogate pair")


def check_pattern(
    part: object, field: str, *, marker: bool = False, needs: Collection[str] = (), allows: Collection[str] = ()
) -> None:
    """Check a field that holds a pattern or a tuple of them. A `marker` must start with fixed text."""
    value = getattr(part, field)
    values = value if isinstance(value, tuple) else (value,)
    for pattern in values:
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise format_error(part, field, f"is longer than {MAX_PATTERN_LENGTH} characters")
        if marker and not patterns.lead(pattern):
            raise format_error(part, field, f"must start with fixed text, but is {pattern!r}")
        holes = patterns.holes(pattern)
        for hole in needs:
            if hole not in holes:
                raise format_error(part, field, f"needs the hole {{{hole}}}, but is {pattern!r}")
        for hole in holes:
            if hole != "_" and hole not in needs and hole not in allows:
                raise format_error(part, field, f"cannot hold {{{hole}}}, but is {pattern!r}")


def check_patterns(part: object, *names: str, marker: bool = False) -> None:
    """Check fields that hold patterns with no hole but `{_}`."""
    for field in names:
        check_pattern(part, field, marker=marker)
