"""Reading a client's JSON into types. msgspec does the checking, and its errors are put in the client's terms."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Final, NoReturn, TypeVar

import msgspec
from msgspec import Meta

from unspool.errors import RequestError
from unspool.signatures import Json

T = TypeVar("T")

LONGEST_NAME: Final = 256
Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]

_LOCATION = re.compile(r" - at (?:`key` in )?`\$(.*)`$", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_TYPES = re.compile(r"`([^`]*)`")
_TYPE_NAMES = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}
_LONGEST_QUOTE = 200


def read(value: object, kind: type[T], param: str = "") -> T:
    """Check a value against a type, and convert it. `param` is the path to the value, or empty for a whole body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _request_error(str(error), param) from None


def as_object(value: object, param: str = "") -> Json:
    """The value as a JSON object. A library's caller may also give a pydantic model, as the SDKs return them."""
    if type(value) is dict:
        return value
    if dump := getattr(value, "model_dump", None):
        value = dump(exclude_none=True)
    if not isinstance(value, Mapping):
        refuse(param, "it must be an object")
    return value


def as_list(value: object, param: str) -> list[Any] | tuple[Any, ...]:
    """The value as a list. Null is an empty one."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        refuse(param, "it must be a list")
    return value


def objects(value: object, param: str) -> Iterator[tuple[Json, str]]:
    """A list's objects, each with the path to it. They come one by one, so that a refusal is quick."""
    for index, item in enumerate(as_list(value, param)):
        path = f"{param}[{index}]"
        yield as_object(item, path), path


def one_of(value: object, options: tuple[T, ...], param: str) -> T:
    """The value, if it is one of the options. Unlike msgspec's error, this one lists them."""
    if value not in options:
        refuse(param, f"it must be one of {', '.join(map(str, options))}, not {value!r:.80}")
    return options[options.index(value)]


def refuse(param: str, reason: str) -> NoReturn:
    raise RequestError(f"Invalid {param or 'request'}: {reason}.", param or None)


def _request_error(text: str, param: str) -> RequestError:
    reason = text
    if location := _LOCATION.search(text):
        reason = text[: location.start()]
        param += location[1].removesuffix("[...]")
    if missing := _MISSING.fullmatch(reason):
        param = f"{param}.{missing[1]}".removeprefix(".")
        return RequestError(f"The field {param} is required.", param)
    param = param.removeprefix(".")
    reason = _TYPES.sub(_in_plain_words, reason[:_LONGEST_QUOTE])
    return RequestError(f"Invalid {param or 'request'}: {reason[0].lower()}{reason[1:]}.", param or None)


def _in_plain_words(types: re.Match[str]) -> str:
    names = [name for name in types[1].split(" | ") if name != "null"] or ["null"]
    return " or ".join(_TYPE_NAMES.get(name, name) for name in names)
