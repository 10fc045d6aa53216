"""One turn's sampled ids, which may come in many pieces."""

import os
import reprlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, Final, NamedTuple

from unspool.conversation.parts import ModelParts
from unspool.errors import InputError
from unspool.logprobs import Logprobs, as_logprobs
from unspool.message import Message
from unspool.parsing.options import Options
from unspool.parsing.sink import Sink
from unspool.parsing.tools import as_tools
from unspool.signatures import Json, Stop
from unspool.stream.generation import Generation

# What engines, protocols and trainers call the two ways in which an output ends.
FINISH_REASONS: Final = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "word", "completed"), "stop"),
    **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "limit", "max_tokens", "truncated", "incomplete", "none", "pending"), "length"),
    **dict.fromkeys(("abort", "aborted", "cancelled", "error", "failed", "repetition", "content_filter"), "length"),
}
_MESSAGE_FIELDS: Final = tuple(field.name for field in fields(Message))


class ParseSettings(NamedTuple):
    """The keywords of `Model.parse`."""

    stop: Stop = ()
    validate: bool = False
    seed: int | str | None = None
    json_answer: bool = False


class TurnStart(NamedTuple):
    """What an output is read against. `prompt` need only be what came after the previous output."""

    prompt: "array[int]"
    tools: list[Json] | None
    call_index: int = 0


class Output(NamedTuple):
    """An output so far. The reader that made it may add to the arrays, so only their first `size` items count.

    The `seed` gives a call the same id however often the output is parsed.
    """

    id_buffer: "array[int]"
    logprob_buffer: "array[float]"
    size: int
    message: Message
    has_ended: bool
    seed: str

    @property
    def ids(self) -> list[int]:
        return self.id_buffer[: self.size].tolist()

    @property
    def logprobs(self) -> list[float]:
        return self.logprob_buffer[: self.size].tolist()


class OutputReader:
    """Takes the pieces of one output, after those of `earlier`. A piece costs no more for coming late."""

    def __init__(self, parts: ModelParts, start: TurnStart, earlier: Output | None = None) -> None:
        self._parts = parts
        self._start = start
        self._ids = array("I", earlier.ids if earlier else ())
        self._logprobs = array("d", earlier.logprobs if earlier else ())
        self._seed = earlier.seed if earlier else os.urandom(12).hex()
        self._settings = ParseSettings()
        self._generation: Generation | None = None

    def add(self, ids: list[int], finish_reason: object, logprobs: Logprobs, settings: ParseSettings) -> Output:
        """Add ids, less their padding, and give the output so far."""
        reason = read_finish_reason(finish_reason)
        size = self._size_without_padding(ids, was_cut=reason == "length")
        scores = read_logprobs(logprobs, len(ids))
        piece = packed(ids[:size])

        generation = self._generation_for(settings)
        generation.feed(ids[:size])
        earlier = len(self._ids)
        is_at_stop = size > 0 and ids[size - 1] in self._parts.stop_ids
        is_padded = size < len(ids) or ids[-1:] == [self._parts.pad_id]
        if is_at_stop and is_padded and generation.tokens < earlier + size and generation.message().stop_string:
            size -= 1  # a stop string ended this row, so the end token is only the first of its padding
        self._ids.extend(piece[:size])
        self._logprobs.extend(scores[:size])

        is_open = reason != "stop" and not generation.done and not is_at_stop
        if is_open and size < earlier:
            message = _DeferredMessage.of(partial(self._parse_cut, len(self._ids), settings))
        else:
            generation.finish(None if reason is None else reason == "length")
            message = generation.message()
            self._generation = None
        has_ended = is_at_stop or message.finish_reason != "length"
        return Output(self._ids, self._logprobs, len(self._ids), message, has_ended, self._seed)

    def _size_without_padding(self, ids: list[int], *, was_cut: bool) -> int:
        stop_ids, pad_id = self._parts.stop_ids, self._parts.pad_id
        if was_cut:
            ids = ids[: size_of_cut_row(ids, pad_id)]
        end = next((index + 1 for index, token in enumerate(ids) if token in stop_ids), 0)
        if end:
            # Trainers also pad with an id of their own choice, most often 0.
            others = [token for token in ids[end:] if token != pad_id and token not in stop_ids]
            if not any(others) or (len(others) > 1 and len(set(others)) == 1):
                return end
        size = len(ids)
        while size and ids[size - 1] == pad_id:
            size -= 1
        return size

    def _generation_for(self, settings: ParseSettings) -> Generation:
        if self._generation is None or settings != self._settings:
            self._generation = self._reread(len(self._ids), settings)
            self._settings = settings
        return self._generation

    def _reread(self, size: int, settings: ParseSettings) -> Generation:
        if settings.seed is None:
            settings = settings._replace(seed=self._seed)
        generation = open_turn(self._parts, self._start, settings)
        generation.feed(self._ids[:size].tolist())
        return generation

    def _parse_cut(self, size: int, settings: ParseSettings) -> Message:
        generation = self._reread(size, settings)
        generation.finish(True)
        return generation.message()


class _DeferredMessage(Message):
    """The message of a cut output. It is parsed only once it is looked at, since that takes the whole output."""

    __slots__ = ("_parse",)
    _parse: Callable[[], Message]

    @classmethod
    def of(cls, parse: Callable[[], Message]) -> Message:
        message = object.__new__(cls)
        object.__setattr__(message, "_parse", parse)
        object.__setattr__(message, "finish_reason", "length")
        return message

    def __getattr__(self, name: str) -> Any:
        if name not in _MESSAGE_FIELDS:
            raise AttributeError(name)
        parsed = self._parse()
        for field in _MESSAGE_FIELDS:
            object.__setattr__(self, field, getattr(parsed, field))
        return getattr(parsed, name)

    def __reduce__(self) -> tuple[type[Message], tuple[Any, ...]]:
        return Message, self._values()

    def __eq__(self, other: object) -> bool:
        return Message(*self._values()) == other

    def __repr__(self) -> str:
        return repr(Message(*self._values()))

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field) for field in _MESSAGE_FIELDS)


def open_turn(parts: ModelParts, start: TurnStart, settings: ParseSettings) -> Generation:
    """Start to read a turn's output."""
    options = Options(
        as_tools(start.tools, bool(settings.validate)),
        prompt=memoryview(start.prompt),
        stop=settings.stop,
        seed=settings.seed,
        json_answer=settings.json_answer,
        call_index=start.call_index,
    )
    return parts.open_generation(Sink(), options)


def size_of_cut_row(ids: list[int], pad_id: int | None) -> int:
    """How many ids precede the padding of a row that was cut, whose pad token may be an end token too.

    A single one stays, since an engine may report an end token at the limit as a cut.
    """
    size = len(ids)
    while size and ids[size - 1] == pad_id:
        size -= 1
    return size if len(ids) - size > 1 else len(ids)


def read_finish_reason(reason: object) -> str | None:
    """Any engine's finish reason as "stop" or "length". SGLang's is an object with a `type`."""
    if reason is None:
        return None
    name = reason.get("type") if isinstance(reason, dict) else reason
    if not isinstance(name, str) or name not in FINISH_REASONS:
        raise InputError(f"finish_reason must be one of {', '.join(FINISH_REASONS)}, not {reprlib.repr(reason)}")
    return FINISH_REASONS[name]


def read_logprobs(logprobs: Logprobs, count: int) -> "array[float]":
    """One number for each of `count` ids: zeros, if none were given."""
    if logprobs is None:
        return array("d", [0.0]) * count
    return array("d", [each.logprob for each in as_logprobs(logprobs, count)])


def packed(ids: Sequence[int]) -> "array[int]":
    """The ids in four bytes each."""
    try:
        return array("I", ids)
    except OverflowError:
        raise InputError(f"A token id must be below 2**32, but got {reprlib.repr(max(ids))}.") from None
