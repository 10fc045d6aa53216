"""Turning a batch of records into the lines that `unspool parse` writes. Workers run this."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

import msgspec

from unspool.chat.request import ChatMessage
from unspool.cli import exact_json
from unspool.cli.records import Fields, Record
from unspool.cli.rollouts import Rollout, RolloutReader
from unspool.cli.summary import Counts, facts_of
from unspool.errors import InputError
from unspool.message import Message, Problem, ToolCall
from unspool.model import Model, open_generation
from unspool.parsing.options import Options, is_truncated
from unspool.parsing.sink import Sink

_MOST_RECORDS: Final = 128
_MOST_CHARACTERS: Final = 1 << 20
_NO_EVENTS: Final = Sink()
_PROMPT_IDS: Final = ("prompt_token_ids", "prompt_ids")
_PROMPT_END_BYTES: Final = 128
_decode_ids: Final = msgspec.json.Decoder(list[int]).decode

Batch = list[tuple[int, Record]]


def in_batches(records: Iterator[Record], singly: bool) -> Iterator[Batch]:
    """The records, numbered, in batches of a bounded size."""
    batch: Batch = []
    size = 0
    try:
        for number, record in enumerate(records):
            batch.append((number, record))
            size += len(record.source)
            if singly or len(batch) == _MOST_RECORDS or size > _MOST_CHARACTERS:
                yield batch
                batch, size = [], 0
    except InputError:
        yield batch  # what came before the damage
        raise
    yield batch


class _Job:
    """A record on its way through the steps. `raw` has the JSON text of each of its values, if msgspec can read it."""

    raw: dict[str, msgspec.Raw] | None
    fields: Fields
    rollouts: list[Rollout]
    messages: list[Message]
    lines: list[bytes]

    def __init__(self, number: int, record: Record) -> None:
        self.number = number
        self.record = record
        self.failed = False
        self.unread_ids = 0  # at the start of the prompt


@dataclass(frozen=True)
class BatchParser:
    model: Model
    reader: RolloutReader
    validate: bool
    spans: bool

    def __call__(self, batch: Batch) -> tuple[bytes, int, Counts]:
        """The lines for a batch, how many records it had, and the counts for the summary."""
        jobs = [_Job(number, record) for number, record in batch]
        # Taking all the records through one step at a time keeps its code in the processor's cache: a quarter faster.
        for step in (self._read, self._find, self._parse, self._write):
            for job in jobs:
                if job.failed:
                    continue
                try:
                    step(job)
                except (InputError, RecursionError) as error:
                    job.failed = True
                    job.messages = []
                    job.lines = [_error_line(job.record, error).encode()]
        counts = Counter([path for job in jobs for path in facts_of(job.messages)])
        lines = [line for job in jobs for line in job.lines]
        return b"\n".join([*lines, b""]), len(jobs), counts

    def _read(self, job: _Job) -> None:
        """Decode only the values that have a role."""
        job.raw = raw = job.record.read_raw()
        if raw is not None:
            fields: Fields = dict(raw)
            job.fields = fields
            try:
                for key in self.reader.columns.keys_to_decode(tuple(raw)):
                    if key in _PROMPT_IDS and (ids := self._last_turn(raw[key])):
                        fields[key] = ids
                        job.unread_ids = bytes(raw[key]).count(b",") + 1 - len(ids)
                    else:
                        fields[key] = msgspec.json.decode(raw[key])
                return
            except msgspec.DecodeError:  # a number that only `json` takes, or of which it says what is wrong
                job.unread_ids = 0
        job.fields = job.record.read()

    def _last_turn(self, prompt: msgspec.Raw) -> list[int] | None:
        """The last few of a prompt's ids, if a turn starts among them. A parser looks no further back."""
        if len(prompt) <= _PROMPT_END_BYTES:
            return None
        end = bytes(memoryview(prompt)[-_PROMPT_END_BYTES:])
        try:
            ids = _decode_ids(b"[" + end.partition(b",")[2])
        except msgspec.DecodeError:
            return None
        return None if self._turn_starts.isdisjoint(ids) else ids

    @cached_property
    def _turn_starts(self) -> frozenset[int]:
        """The special tokens that are no part of a turn. None will do where ids count all of a prompt's calls."""
        vocabulary, format = self.model.vocabulary, self.model.format
        if "{index}" in format.call_id:
            return frozenset()
        markers = "\n".join([*format.markers, *format.end])
        in_turns = {token for spelling, token in vocabulary.added_tokens.items() if spelling.strip() in markers}
        return vocabulary.special_ids - in_turns

    def _find(self, job: _Job) -> None:
        job.rollouts = self.reader.rollouts(job.fields)

    def _parse(self, job: _Job) -> None:
        job.messages = [self._message(job, each, index) for index, each in enumerate(job.rollouts)]

    def _write(self, job: _Job) -> None:
        """The record with each result. To write ids costs more than to parse them, so their own text is copied."""
        results = list(map(self._result, job.rollouts, job.messages))
        if job.raw is not None and job.rollouts[0].own is None:
            with suppress(UnicodeEncodeError):  # a model can write half of a surrogate pair, as an escape
                job.lines = [exact_json.spliced(job.raw, results[0])]
                return
        exact = job.record.read(exact_json.loads)
        job.lines = [exact_json.dumps(exact | result).encode() for result in results]

    def _message(self, job: _Job, rollout: Rollout, index: int) -> Message:
        output, prompt = rollout.output, rollout.prompt
        # With the lengths, the turns of one conversation get different call ids even from files of their own.
        seed = f"{job.number} {index} {job.unread_ids + len(prompt)} {len(output)}"
        options = Options(rollout.tools.for_parser(self.validate), prompt=prompt, seed=seed)
        generation = open_generation(self.model, _NO_EVENTS, options)
        if isinstance(output, str):
            generation.feed_text(output, 0)
        else:
            generation.feed(output)
        generation.finish(is_truncated(rollout.finish_reason))
        message = generation.message(self.spans)
        return message if rollout.parsed is None else _as_logged(message, rollout.parsed)

    def _result(self, rollout: Rollout, message: Message) -> Fields:
        start = rollout.start
        result: Fields = {
            "message": message.to_dict(),
            "finish_reason": message.finish_reason,
            "problems": [_problem(each, start) for each in message.problems],
        }
        if self.spans and isinstance(rollout.output, str):
            result["spans"] = None
        elif self.spans:
            result["spans"] = [
                {"field": each.field, "start": start + each.start, "end": start + each.end, "index": each.index}
                for each in message.spans
            ]
        return rollout.own | result if rollout.own else result


def _as_logged(message: Message, logged: ChatMessage) -> Message:
    """The message with the values that the log has. Written and parsed again, an untyped one could change."""
    calls = []
    for index, call in enumerate(logged.calls):
        made = message.tool_calls[index].id if index < len(message.tool_calls) else call.id
        arguments = call.arguments or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(ToolCall(call.given.get("id") or made, call.name, text))
    return replace(message, content=logged.text, reasoning=logged.reasoning, tool_calls=calls)


def _problem(problem: Problem, start: int) -> Fields:
    fields: Fields = {"kind": problem.kind, "raw": problem.raw, "detail": problem.detail}
    if problem.tokens is not None:
        fields["tokens"] = [start + problem.tokens.start, start + problem.tokens.stop]
    return fields


def _error_line(record: Record, error: Exception) -> str:
    cause = "the record is nested too deeply" if isinstance(error, RecursionError) else str(error)
    report: Fields = {"error": cause, "line": record.line}
    if record.item:
        report["item"] = record.item
    if record.file:
        report["file"] = record.file
    with suppress(InputError, RecursionError):
        return exact_json.dumps(record.read(exact_json.loads) | report)
    return exact_json.dumps(report)
