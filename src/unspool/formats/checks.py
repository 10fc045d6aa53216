"""Checks that a format's parts run on themselves, so that a wrong one cannot exist."""

from collections.abc import Collection

from unspool.errors import FormatError
from unspool.formats import patterns

MAX_PATTERN_LENGTH = 256


def refuse(part: object, field: str, reason: str) -> FormatError:
    return FormatError(f"{type(part).__name__}.{field}: {reason}")


def check_type(part: object, field: str, *types: type) -> None:
    value = getattr(part, field)
    if not isinstance(value, types):
        wanted = " or ".join("None" if kind is type(None) else kind.__name__ for kind in types)
        raise refuse(part, field, f"must be {wanted}, not {type(value).__name__}")
    _check_unicode(part, field, value)


def freeze_list(part: object, field: str, item_type: type) -> None:
    """Store a list as a tuple, so that the part stays hashable."""
    value = getattr(part, field)
    if not isinstance(value, list | tuple) or not all(isinstance(item, item_type) for item in value):
        raise refuse(part, field, f"must be a list of {item_type.__name__}")
    for item in value:
        _check_unicode(part, field, item)
    object.__setattr__(part, field, tuple(value))


def _check_unicode(part: object, field: str, value: object) -> None:
    if isinstance(value, str) and any("\ud800" <= char <= "\udfff" for char in value):
        raise refuse(part, field, "is not valid Unicode: it holds half a surrogate pair")


def check_pattern(
    part: object, field: str, *, marker: bool = False, needs: Collection[str] = (), allows: Collection[str] = ()
) -> None:
    """Check a field that holds a pattern or a tuple of them. A `marker` must start with fixed text."""
    value = getattr(part, field)
    for pattern in value if isinstance(value, tuple) else (value,):
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise refuse(part, field, f"is longer than {MAX_PATTERN_LENGTH} characters")
        if marker and not patterns.lead(pattern):
            raise refuse(part, field, f"must start with fixed text, but is {pattern!r}")
        holes = patterns.holes(pattern)
        for hole in needs:
            if hole not in holes:
                raise refuse(part, field, f"needs the hole {{{hole}}}, but is {pattern!r}")
        for hole in holes:
            if hole != "_" and hole not in needs and hole not in allows:
                raise refuse(part, field, f"cannot hold {{{hole}}}, but is {pattern!r}")


def check_patterns(part: object, *fields: str, marker: bool = False) -> None:
    """Check fields that each hold one pattern with no hole but `{_}`."""
    for field in fields:
        check_type(part, field, str)
        check_pattern(part, field, marker=marker)
