"""The input of `parse` and `trace`: one generation per record."""

import io
import json
import sys
from dataclasses import dataclass
from typing import Any, cast

from unspool.cli import exact_json
from unspool.cli.console import tell
from unspool.cli.splitting import UNDECODABLE
from unspool.errors import InputError

_FINISH_REASONS = {None: "stop", "stop": "stop", "tool_calls": "stop", "length": "length"}


@dataclass(frozen=True)
class Generation:
    """`output` and `prompt` are each token ids or text."""

    output: list[int] | str
    prompt: list[int] | str
    tools: Any
    finish_reason: str


def open_input(file: str) -> io.BufferedReader:
    if file == "-":
        if sys.stdin is None:
            raise InputError("Standard input is closed. Give a FILE.")
        if sys.stdin.isatty():
            tell('Type one record a line, such as {"text": "Hello"}, and end with Ctrl-D. Or give a FILE.')
        return cast(io.BufferedReader, sys.stdin.buffer)
    try:
        return open(file, "rb")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}") from None


def read_record(text: str) -> dict[str, Any]:
    if not text:
        raise InputError("the array has no closing ]; the file may have been cut short")
    if UNDECODABLE in text:
        raise InputError("the record has bytes that are not text; save the file as UTF-8")
    try:
        record = exact_json.loads(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise InputError(f"not valid JSON: {cause} at character {error.pos + 1} of the record") from None
    except ValueError:
        raise InputError(f"a number has over {sys.get_int_max_str_digits()} digits; write it as a string") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(record, dict):
        raise InputError(f'a record must be an object such as {{"token_ids": [1, 2]}}, not {_brief(record)}')
    return record


def write_record(record: Any) -> str:
    try:
        return exact_json.dumps(record)
    except RecursionError:
        raise _too_deep() from None


def generation_in(record: dict[str, Any]) -> Generation:
    output = _ids_or_text(record, "token_ids", "text")
    if output is None:
        raise InputError("the record has neither token_ids nor text")
    reason = record.get("finish_reason")
    if not isinstance(reason, str | None) or reason not in _FINISH_REASONS:
        raise InputError(f'finish_reason must be "stop", "length" or "tool_calls", not {_brief(reason)}')
    prompt = _ids_or_text(record, "prompt_token_ids", "prompt")
    tools = json.loads(write_record(record.get("tools")))  # a schema's numbers must be plain ones
    return Generation(output, prompt or [], tools, _FINISH_REASONS[reason])


def _ids_or_text(record: dict[str, Any], ids_key: str, text_key: str) -> list[int] | str | None:
    """Ids say more than text, so they are used where there are both. Null is the same as absent."""
    ids, text = record.get(ids_key), record.get(text_key)
    if ids is not None:
        if not isinstance(ids, list):
            raise InputError(f"{ids_key} must be a list of token ids, not {_brief(ids)}")
        for index, token in enumerate(ids):
            if type(token) is not int or token < 0:
                raise InputError(f"{ids_key}[{index}] must be an integer, 0 or more, not {_brief(token)}")
        if ids or text is None:
            return ids
    if not isinstance(text, str | None):
        raise InputError(f"{text_key} must be a string, not {_brief(text)}; token ids go in {ids_key}")
    return text


def _brief(value: Any) -> str:
    text = write_record(value)
    return text if len(text) <= 40 else text[:37] + "..."


def _too_deep() -> InputError:
    return InputError("the record is nested too deeply")
