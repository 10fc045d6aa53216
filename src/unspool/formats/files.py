"""A format as JSON. The file has a version, so that a release can tell whether it knows all the fields."""

import json
from dataclasses import MISSING, asdict, fields
from typing import Any, TypeVar, get_args

from unspool.errors import FormatError
from unspool.formats.arguments import Arguments
from unspool.formats.syntax import CallSyntax, Channels, ReasoningSyntax, Spelling

T = TypeVar("T")

VERSION = 2
# These are left out where they are empty, so that a format which needs none is still a file of version 1.
_SINCE_VERSION_2 = ("written", "turn_start", "content_close", "may_start_open", "also_open", "also_close")

_READERS: dict[str, type] = {kind.reader: kind for kind in get_args(Arguments)}
_PARTS: dict[str, type] = {"reasoning": ReasoningSyntax, "channels": Channels, "written": Spelling}


def to_json(format: Any) -> str:
    """Write a format as a file of the lowest version that has all its fields."""
    keys: set[str] = set()

    def kept(items: list[tuple[str, Any]]) -> dict[str, Any]:
        keys.update(key for key, value in items if value)
        return {key: value for key, value in items if value or key not in _SINCE_VERSION_2}

    data = asdict(format, dict_factory=kept)
    version = 1 if keys.isdisjoint(_SINCE_VERSION_2) else 2
    return json.dumps({"version": version, **data}, ensure_ascii=False, indent=2) + "\n"


def from_json(kind: type[T], text: str | bytes) -> T:
    """Read a format's file. `kind` is `Format`, which this module cannot import."""
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"A format must be valid JSON, in UTF-8 or UTF-16: {error}") from None
    version = data.pop("version", None) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError(f'version: must be a whole number in a JSON object; add "version": {VERSION}')
    if version > VERSION:
        raise FormatError(f"version: {version} is from a later release of unspool; upgrade to read it")
    return _build(kind, data, "")


def _build(kind: type[T], data: object, path: str) -> T:
    """Make a part from its JSON object. Each part checks its own values, and this adds where in the file it is."""
    if not isinstance(data, dict):
        raise FormatError(f"{path[:-1]}: must be a JSON object")
    known = {each.name: each.default for each in fields(kind)}  # type: ignore[arg-type]
    for name in data:
        if name not in known:
            raise FormatError(f"{path}{name}: there is no such field")
    for name, default in known.items():
        if name not in data and default is MISSING:
            raise FormatError(f"{path}{name}: is required")
    values = {name: _value(name, value, path + name) for name, value in data.items()}
    try:
        return kind(**values)
    except FormatError as error:
        raise FormatError(path + str(error).removeprefix(f"{kind.__name__}.")) from None


def _value(name: str, value: Any, path: str) -> Any:
    """Turn a field's JSON into its value, building any parts inside it."""
    if name == "arguments":
        reader = value.get("reader") if isinstance(value, dict) else None
        if not isinstance(reader, str) or reader not in _READERS:
            raise FormatError(f"{path}.reader: must be one of {', '.join(_READERS)}; got {reader!r}")
        return _build(_READERS[reader], value, f"{path}.")
    if name == "calls" and isinstance(value, list):
        return [_build(CallSyntax, call, f"{path}[{index}].") for index, call in enumerate(value)]
    if name in _PARTS and isinstance(value, dict):
        return _build(_PARTS[name], value, f"{path}.")
    return value
