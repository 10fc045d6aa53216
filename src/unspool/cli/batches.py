"""Turning a batch of records into the lines that `unspool parse` writes. Workers run this."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from unspool.cli import exact_json
from unspool.cli.records import Record
from unspool.cli.rollouts import Rollout, RolloutReader
from unspool.cli.summary import Summary
from unspool.errors import InputError
from unspool.message import Message
from unspool.model import Model, open_generation
from unspool.parsing.options import Options, is_truncated
from unspool.parsing.sink import Sink
from unspool.parsing.tools import as_tools

_MOST_RECORDS = 128
_MOST_CHARACTERS = 1 << 20
_REASON = re.compile(r'"finish_reason"\s*:\s*(?:"\w*"|null)\s*([,}])\s*')
_ESCAPE = re.compile(r"\\u")
_NO_EVENTS = Sink()

Batch = list[tuple[int, Record]]


def in_batches(records: Iterator[Record], singly: bool) -> Iterator[Batch]:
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
    """A record on its way through the steps."""

    fields: dict[str, Any]
    rollouts: list[Rollout]
    messages: list[Message]
    lines: list[str]

    def __init__(self, number: int, record: Record) -> None:
        self.number = number
        self.record = record
        self.failed = False


@dataclass(frozen=True)
class BatchParser:
    model: Model
    reader: RolloutReader
    validate: bool
    spans: bool

    def __call__(self, batch: Batch) -> tuple[str, int, Summary]:
        jobs, summary = [_Job(*each) for each in batch], Summary()
        # Taking all the records through one step at a time keeps its code in the processor's cache: a quarter faster.
        for step in (self._read, self._find, self._parse, self._write):
            for job in jobs:
                try:
                    if not job.failed:
                        step(job)
                except (InputError, RecursionError) as error:
                    job.failed, job.messages, job.lines = True, [], [_error_line(job.record, error)]
        for job in jobs:
            summary.add_record(job.messages)
        return "".join([line + "\n" for job in jobs for line in job.lines]), len(jobs), summary

    def _read(self, job: _Job) -> None:
        job.fields = job.record.read()

    def _find(self, job: _Job) -> None:
        job.rollouts = self.reader.rollouts(job.fields)

    def _parse(self, job: _Job) -> None:
        job.messages = [self._message(each, job.number, index) for index, each in enumerate(job.rollouts)]

    def _write(self, job: _Job) -> None:
        job.lines = _written(job.record, job.fields, list(map(self._result, job.rollouts, job.messages)))

    def _message(self, rollout: Rollout, number: int, index: int) -> Message:
        output, prompt, tools, finish_reason, _, _ = rollout
        # With the lengths, the turns of one conversation get different call ids even from files of their own.
        seed = f"{number} {index} {len(prompt)} {len(output)}"
        generation = open_generation(
            self.model, _NO_EVENTS, Options(as_tools(tools, self.validate), prompt=prompt, seed=seed)
        )
        if isinstance(output, str):
            generation.feed_text(output, 0)
        else:
            generation.feed(output)
        generation.finish(is_truncated(finish_reason))
        return generation.message(self.spans)

    def _result(self, rollout: Rollout, message: Message) -> dict[str, Any]:
        start = rollout.start
        problems = [
            {"kind": each.kind, "raw": each.raw, "detail": each.detail}
            | ({} if each.tokens is None else {"tokens": [start + each.tokens.start, start + each.tokens.stop]})
            for each in message.problems
        ]
        result: dict[str, Any] = {
            "message": message.to_dict(),
            "finish_reason": message.finish_reason,
            "problems": problems,
        }
        if self.spans:
            spans = [
                {"field": each.field, "start": start + each.start, "end": start + each.end, "index": each.index}
                for each in message.spans
            ]
            result["spans"] = None if isinstance(rollout.output, str) else spans
        return rollout.own | result if rollout.own else result


def _written(record: Record, fields: dict[str, Any], results: list[dict[str, Any]]) -> list[str]:
    """The record with each result. Writing ids costs more than parsing them, so its own text is used if it can be."""
    text = record.source
    if (
        len(results) == 1
        and "output_index" not in results[0]
        and isinstance(text, str)
        and (own := _without(text, fields, results[0]))
    ):
        return [f"{exact_json.printable(own)}, {exact_json.dumps_plainly(results[0])[1:]}"]
    exact = record.read(exact_json.loads)
    return [exact_json.dumps(exact | result) for result in results]


def _without(text: str, fields: dict[str, Any], result: dict[str, Any]) -> str:
    """The object's text less its last brace and the keys of `result`; "" unless that is plain to see."""
    if text[0] != "{" or "\n" in text or _ESCAPE.search(text):
        return ""
    replaced = fields.keys() & result
    if not replaced:
        return text[:-1]
    # Engines give this key, and no other of ours. If it occurs only once, that is the record's own.
    start = text.rfind("finish_reason") - 1
    found = _REASON.match(text, start)
    if replaced != {"finish_reason"} or found is None or text.find("finish_reason", 0, start) >= 0:
        return ""
    if found[1] == ",":
        return text[:start] + text[found.end() : -1]
    return text[:start].rstrip().removesuffix(",")


def _error_line(record: Record, error: Exception) -> str:
    cause = "the record is nested too deeply" if isinstance(error, RecursionError) else str(error)
    report = {"error": cause, "line": record.line} | ({"item": record.item} if record.item else {})
    with suppress(InputError, RecursionError):
        return exact_json.dumps(record.read(exact_json.loads) | report)
    return exact_json.dumps(report)
