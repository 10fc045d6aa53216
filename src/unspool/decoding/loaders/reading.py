"""What all the readers share: text as people save it, checked JSON, and errors that name the file."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from unspool.errors import LoadError

T = TypeVar("T")

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}
_LFS_POINTER = "version https://git-lfs"


class Unreadable(Exception):
    """What is wrong with a file, worded to follow its name."""


def cut_short() -> Unreadable:
    return Unreadable("it is cut short. Download or copy it again")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever is wrong with the file `name` into a LoadError."""
    try:
        yield
    except Unreadable as error:
        raise LoadError(f"Cannot load {name}: {error}.") from None
    except OSError as error:
        raise LoadError(f"Cannot read {name}: {error.strerror or error}.") from error
    except UnicodeError as error:
        reason = f"it is cut short, or not valid Unicode in UTF-8 ({error}). Save it as UTF-8, or download it again"
        raise LoadError(f"Cannot load {name}: {reason}.") from None
    except RecursionError:
        raise LoadError(f"Cannot load {name}: it is nested too deeply.") from None


def decode_file(data: bytes, errors: str = "strict") -> str:
    """Turn a file's bytes into text: UTF-8, -16 or -32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def as_text(data: bytes) -> str:
    text = decode_file(data)
    refuse_lfs_pointer(text)
    return text


def refuse_lfs_pointer(text: str) -> None:
    if text.startswith(_LFS_POINTER):
        raise Unreadable("it is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder")


def as_json(text: str) -> dict[str, Any]:
    """Parse a file's text, which has to be a JSON object."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}: {error.msg}"
        raise Unreadable(f"it is not valid JSON at {place}. If it is cut short or empty, download it again") from None
    except ValueError:
        raise Unreadable("it holds a number that is too long") from None
    return expect(document, dict, "its content")


def expect(value: object, kind: type[T], what: str) -> T:
    """Check that a JSON value is of this kind. `what` names it for the error."""
    if type(value) is not kind:
        raise Unreadable(f"{what} should be {_KINDS[kind]}, not {reprlib.repr(value)}")
    if isinstance(value, str):
        value.encode()  # JSON can escape a lone surrogate, which must not get into any output
    return value


def required(document: Mapping[str, Any], key: str, kind: type[T]) -> T:
    if key not in document:
        raise Unreadable(f'"{key}" is missing')
    return expect(document[key], kind, f'"{key}"')


def optional(document: Mapping[str, Any], key: str, default: T) -> T:
    """Get the value of `key`, which has the type of `default`; that stands in when it is absent or null."""
    value = document.get(key)
    if value is None:
        return default
    return expect(value, type(default), f'"{key}"')


def by_id(tokens: Mapping[Any, T]) -> list[T | None]:
    """Turn tokens by id into a list, with None for unused ids."""
    if not set(map(type, tokens)) <= {int} or min(tokens, default=0) < 0:
        raise Unreadable("a token's id is not a whole number from 0 up")
    size = max(tokens, default=-1) + 1
    # Gaps are common, but a damaged id must not make us fill the memory.
    if size > 2 * len(tokens) + 2**18:
        raise Unreadable(f"it has only {len(tokens):,} tokens, but one with the id {size - 1:,}")
    return list(map(tokens.get, range(size)))
