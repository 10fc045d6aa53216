"""Finding the outputs in a record, under the names that engines and trainers give to things."""

import json
import math
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from unspool.cli.records import NotARecord, Record, RecordFile
from unspool.decoding import Checkpoint
from unspool.decoding.ids import as_ids
from unspool.errors import InputError, TemplateError
from unspool.templates import ChatTemplate

Fields = dict[str, Any]

# The keys for each thing, best first: ids say more than text. A dot leads into an object.
_KEYS = {
    "output": (
        *("token_ids", "output_ids", "completion_ids", "response_ids", "tokens", "text"),
        *("responses", "completion", "response", "content", "output"),
    ),
    "outputs": ("outputs", "choices"),
    "prompt": ("prompt_token_ids", "prompt_ids", "prompts", "prompt", "input"),
    "tools": ("tools",),
    "finish_reason": ("finish_reason", "stop_type", "meta_info.finish_reason"),
}
# Names so common that they count only beside their writer's other key.
_BESIDE = {"tokens": "content", "prompts": "responses", "input": "output"}
# In a rollout of several turns, these are 1 for what the model wrote and 0 for the tools' answers.
_MASKS = {
    "response_ids": ["response_mask"],
    "responses": ["response_mask"],
    "completion_ids": ["tool_mask", "env_mask"],
}
_REASONS = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "word"), "stop"),
    **dict.fromkeys(("length", "limit", "none", "abort", "error", "repetition", "content_filter"), "length"),
}
_PADDING = (-100, -1)
_ABSENT: tuple[str, Any] = ("", None)


class Rollout(NamedTuple):
    """One output. It and its `prompt` are each ids or text, and its ids begin at `start` of the record's.

    Where a record has several outputs, `own` has the keys that tell this one from the others.
    """

    output: list[int] | str
    prompt: list[int] | str
    tools: Any
    finish_reason: str | None
    start: int = 0
    own: Fields | None = None


class RolloutReader:
    """`columns` are like `output=generation`. `tools_file` and `finish_reason` are for records that have none."""

    def __init__(
        self, checkpoint: Checkpoint, columns: Sequence[str], tools_file: str | None, finish_reason: str | None
    ) -> None:
        self._checkpoint = checkpoint
        self._columns = tuple(columns)
        self._required: list[str] = []
        for column in columns:
            role, _, name = column.partition("=")
            if role not in _KEYS or not name:
                raise InputError(f"--column takes ROLE=NAME, where ROLE is one of {', '.join(_KEYS)}; got {column!r}.")
            self._required.append(name)
        self.tools = None if tools_file is None else read_tools_file(tools_file)
        self._finish_reason = finish_reason

    def check(self, record: Record) -> None:
        self.rollouts(record.read())

    def rollouts(self, fields: Fields) -> list[Rollout]:
        values = self._values(fields)
        key, outputs = values.get("outputs", _ABSENT)
        if outputs and (key in self._required or "output" not in values) and _is_objects(outputs):
            shared = {name: value for name, value in fields.items() if name not in (key, "finish_reason")}
            merged = [shared | _choice(each) for each in outputs]
            found = [(each, self._in_object(one, self._values(one))) for each, one in zip(outputs, merged, strict=True)]
            rollouts = [one._replace(own={key: [each], **(one.own or {})}) for each, some in found for one in some]
        else:
            rollouts = self._in_object(fields, values)
        if rollouts[0].own is None:
            return rollouts
        return [each._replace(own={**(each.own or {}), "output_index": i}) for i, each in enumerate(rollouts)]

    def _values(self, fields: Fields) -> dict[str, tuple[str, Any]]:
        """For each role, the best key that has a value, and that value. An empty list will do if nothing else does."""
        values: dict[str, tuple[str, Any]] = {}
        for role, key, path in _present(self._columns, tuple(fields)):
            value: Any = fields
            for step in path:
                value = value.get(step) if isinstance(value, dict) else None
            is_missing = value is None or (type(value) is float and math.isnan(value))  # pandas has NaN for it
            if not is_missing and (role not in values or values[role][1] == []):
                values[role] = key, value
        return values

    def _in_object(self, fields: Fields, values: dict[str, tuple[str, Any]]) -> list[Rollout]:
        for name in self._required:
            if name not in fields and name.partition(".")[0] not in fields:
                raise NotARecord(f"the record has no {name}, only {', '.join(fields)[:200]}")
        if "output" not in values:
            hint = f". Name the right one of {', '.join(fields)[:200]} with --column output=NAME."
            raise NotARecord("the record has neither token_ids nor text", hint)
        key, output = values["output"]
        prompt_key, prompt = values.get("prompt", _ABSENT)
        reason = values.get("finish_reason", _ABSENT)[1]
        tools = _as_tools(values["tools"][1]) if "tools" in values else self.tools
        if not _is_batch(output) or (key.endswith(("ids", "tokens")) and isinstance(output[0], str)):
            return self._turns(fields, key, output, self._prompt(prompt_key, prompt, tools), tools, reason)

        # The samples of one prompt stand together.
        prompts = prompt if _is_batch(prompt) else [prompt]
        reasons = reason if isinstance(reason, list) else [reason] * len(output)
        if len(output) % len(prompts) or len(reasons) != len(output):
            raise InputError(f"{key} has {len(output)} outputs, which do not pair with the prompts and finish reasons")
        rollouts = []
        for index, each in enumerate(output):
            prompt = prompts[index * len(prompts) // len(output)]
            own = {key: [each]} | ({prompt_key: [prompt]} if len(prompts) > 1 else {})
            masks = {
                name: fields[name][index]
                for name in _MASKS.get(key, ())
                if _is_batch(fields.get(name)) and len(fields[name]) == len(output)
            }
            turns = self._turns(masks, key, each, self._prompt(prompt_key, prompt, tools), tools, reasons[index])
            rollouts += [turn._replace(own=own | {name: [mask] for name, mask in masks.items()}) for turn in turns]
        return rollouts

    def _turns(
        self, fields: Fields, key: str, value: Any, prompt: list[int] | str, tools: Any, reason: Any
    ) -> list[Rollout]:
        start, output = _ids_or_text(key, _only_content(key, value) if _is_objects(value) else value)
        ending = self._ending(key, output, reason)
        masks = [fields[name] for name in _MASKS[key] if fields.get(name) is not None] if key in _MASKS else ()
        if isinstance(output, str) or not masks:
            return [Rollout(output, prompt, tools, ending, start)]
        if not isinstance(masks[0], list) or len(masks[0]) < start + len(output):
            raise InputError(f"the mask must have a 0 or a 1 for each of {key}")
        runs = _runs_of_ones(masks[0][start : start + len(output)]) or [(0, len(output))]
        before = prompt if isinstance(prompt, list) else []
        return [
            Rollout(
                output[first:end],
                before + output[:first] if first else prompt,
                tools,
                ending if end == runs[-1][1] else None,
                start + first,
                {} if len(runs) > 1 else None,
            )
            for first, end in runs
        ]

    def _ending(self, key: str, output: list[int] | str, reason: Any) -> str | None:
        if reason is None:
            # Trainers log no reason, but keep the end token. `token_ids` may well have lost it.
            usual = "stop" if key == "token_ids" or isinstance(output, str) else "auto"
            reason = self._finish_reason or usual
            return None if reason == "auto" else str(reason)
        name = reason.get("type") if isinstance(reason, dict) else reason
        if not isinstance(name, str) or name not in _REASONS:
            raise InputError(f"finish_reason must be one of {', '.join(_REASONS)}, not {reprlib.repr(reason)}")
        return _REASONS[name]

    def _prompt(self, key: str, value: Any, tools: Any) -> list[int] | str:
        if not _is_objects(value):
            return [] if value is None else _ids_or_text(key, value)[1]
        template = ChatTemplate.of(self._checkpoint, bool(tools))
        if template is None:
            raise InputError(f"{key} holds messages, but the model has no chat template to render them")
        try:
            return template.render_request(_without_nulls(value), tools or None)
        except TemplateError as error:
            raise InputError(f"{key} holds messages, but {error}") from None


@lru_cache(maxsize=64)
def _present(columns: tuple[str, ...], keys: tuple[str, ...]) -> list[tuple[str, str, list[str]]]:
    """Where to look for each role in a record with these keys, which a file's records nearly always share."""
    partners = () if "text" in keys or "token_ids" in keys else keys
    usual = {role: [name for name in names if _BESIDE.get(name) in (None, *partners)] for role, names in _KEYS.items()}
    chosen = {role: [name] for role, _, name in (column.partition("=") for column in columns)}
    paths = [
        (role, name, [name] if name in keys else name.split("."))
        for role, names in (usual | chosen).items()
        for name in names
    ]
    return [each for each in paths if each[2][0] in keys]


def _choice(fields: Fields) -> Fields:
    """A chat completion's choice has its text in a message. Arrow's nulls must not hide the record's own keys."""
    own = {name: value for name, value in fields.items() if value is not None}
    return {"completion": [own["message"]], **own} if isinstance(own.get("message"), dict) else own


def _is_batch(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list | str)


def _is_objects(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and type(value[0]) is dict and all(type(each) is dict for each in value)
    )


def _only_content(key: str, value: Any) -> Any:
    if len(value) > 1 or any(value[0].get(name) for name in ("tool_calls", "reasoning_content", "reasoning")):
        raise InputError(f"{key} holds messages that have been parsed already; log the token ids or the raw text")
    return value[0].get("content") or ""


def _ids_or_text(key: str, value: Any) -> tuple[int, list[int] | str]:
    """The value without its padding, and how much of that came before it."""
    if type(value) is list and key != "text":
        try:
            return 0, as_ids(value)
        except InputError:
            pass
    wants_ids = key.endswith("ids")
    if isinstance(value, str) and not wants_ids:
        return 0, value
    if key == "text":
        raise InputError(f"text must be a string, not {reprlib.repr(value)}; token ids go in token_ids")
    value = _decoded(value)
    if not isinstance(value, list):
        raise InputError(
            f"{key} must be a list of token ids{'' if wants_ids else ' or a string'}, not {reprlib.repr(value)}"
        )
    kept = [index for index, token in enumerate(value) if token not in _PADDING]
    start, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    for index in range(start, end):
        if type(value[index]) is not int or value[index] < 0:
            raise InputError(f"{key}[{index}] must be an integer, 0 or more, not {reprlib.repr(value[index])}")
    return start, value[start:end]


def _runs_of_ones(mask: list[Any]) -> list[tuple[int, int]]:
    runs = (list(indices) for written, indices in groupby(range(len(mask)), lambda i: bool(mask[i])) if written)
    return [(run[0], run[-1] + 1) for run in runs]


def read_tools_file(file: str) -> list[Any]:
    """A list of tools, a tool a line, or a request with its `tools`."""

    def tools_in(fields: Fields) -> Iterator[Any]:
        yield from fields["tools"] if isinstance(fields.get("tools"), list) else [fields]

    with RecordFile(file) as source:
        records = list(source.records(Record.read))
    try:
        tools: list[Any] = _as_tools([tool for record in records for tool in tools_in(record.read())])
    except InputError as error:
        raise InputError(f"Cannot read tools from {file}: {error}") from None
    return tools


def _as_tools(value: Any) -> Any:
    """Tables cannot hold a schema as it is: they store JSON text, or give each tool the others' keys, as nulls."""
    try:
        return _cached_tools(msgspec.json.encode(value))
    except UnicodeError:
        raise InputError("tools holds half of a surrogate pair, which is not text") from None


@lru_cache(maxsize=256)
def _cached_tools(text: bytes) -> Any:
    tools = _decoded(json.loads(text))
    return [_as_tool(_decoded(tool)) for tool in tools] if isinstance(tools, list) else tools


def _as_tool(tool: Any) -> Any:
    function = tool.get("function") or tool if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    parameters = _decoded(function.get("parameters"))
    if isinstance(parameters, str):
        raise InputError(f"the parameters of the tool {function.get('name')!r} are text that is not JSON")
    function = _without_nulls(function | {"parameters": parameters})
    return {"type": tool.get("type") or "function", "function": function}


def _decoded(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if type(item) is str else _without_nulls(item)
            for key, item in value.items()
            if item is not None or (key == "const" and len(value) == 1)
        }
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
