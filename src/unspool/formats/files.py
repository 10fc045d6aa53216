"""A format as JSON. The file has a version, so that a later release can tell what it must migrate."""

import json
import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from unspool.errors import FormatError
from unspool.formats.arguments import Arguments
from unspool.formats.format import CallSyntax, Channels, Format, ReasoningSyntax

VERSION = 1

_READERS: dict[str, type] = {kind.reader: kind for kind in get_args(Arguments)}


def to_json(format: Format) -> str:
    return json.dumps({"version": VERSION, **asdict(format)}, ensure_ascii=False, indent=2) + "\n"


def save(format: Format, path: str | os.PathLike[str]) -> None:
    try:
        Path(path).write_text(to_json(format), encoding="utf-8")
    except OSError as error:
        raise FormatError(f"Cannot write the format to {os.fspath(path)}: {error.strerror}") from None


def load(path: str | os.PathLike[str]) -> Format:
    try:
        return from_json(Path(path).read_bytes())
    except OSError as error:
        raise FormatError(f"Cannot read a format from {os.fspath(path)}: {error.strerror}") from None
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None


def from_json(text: str | bytes) -> Format:
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except UnicodeDecodeError as error:
        raise FormatError(f"A format must be saved as UTF-8 or UTF-16: {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"A format must be valid JSON: {error}") from None
    fields = _object(data, "the format")
    version = fields.pop("version", None)
    if type(version) is not int or version < 1:
        raise FormatError(f'version: must be a whole number; add "version": {VERSION}')
    if version > VERSION:
        raise FormatError(f"version: {version} is from a later release of unspool; upgrade to read it")
    for name, kind in (("reasoning", ReasoningSyntax), ("channels", Channels)):
        if fields.get(name) is not None:
            fields[name] = _build(kind, fields[name], name)
    if isinstance(fields.get("calls"), list):
        fields["calls"] = [_call(call, f"calls[{index}]") for index, call in enumerate(fields["calls"])]
    format: Format = _build(Format, fields, "")
    return format


def _call(data: object, path: str) -> Any:
    fields = _object(data, path)
    arguments = _object(fields.get("arguments"), f"{path}.arguments")
    reader = arguments.get("reader")
    if not isinstance(reader, str) or reader not in _READERS:
        raise FormatError(f"{path}.arguments.reader: must be one of {', '.join(_READERS)}; got {reader!r}")
    return _build(CallSyntax, {**fields, "arguments": _build(_READERS[reader], arguments, f"{path}.arguments")}, path)


def _object(data: object, path: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise FormatError(f"{path}: must be a JSON object")
    return data


def _build(kind: type, data: object, path: str) -> Any:
    prefix = f"{path}." if path else ""
    try:
        return _adapter(kind).validate_python(_object(data, path), extra="forbid")
    except ValidationError as invalid:
        error = invalid.errors()[0]
    if isinstance(refusal := error.get("ctx", {}).get("error"), FormatError):
        raise FormatError(prefix + str(refusal).removeprefix(f"{kind.__name__}."))
    reason = "there is no such field" if error["type"] == "unexpected_keyword_argument" else error["msg"]
    raise FormatError(f"{prefix}{'.'.join(map(str, error['loc'][:1]))}: {reason}")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
