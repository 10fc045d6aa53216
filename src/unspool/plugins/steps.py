"""Reading an output step by step, for a host that sends one delta for each step and does its own stopping."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from unspool.model import Model, open_generation
from unspool.parsing.options import Options
from unspool.parsing.sink import Sink
from unspool.protocols.report import reasoning_tokens


@dataclass(slots=True)
class CallDelta:
    """A part of a call. Only the first has its `id` and `name`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """All that one step adds to the message."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stopping:
    """How the host ends an output: at any of `strings` past `min_tokens`, and at an end token unless `ignores_end`."""

    strings: Sequence[str] = ()
    min_tokens: int = 0
    ignores_end: bool = False


class StepReader(Sink):
    """Reads one choice.

    The host stops at a string wherever that stands, in reasoning too, but the ids that it hands over still spell it.
    So the last characters of each step wait for the next, and the string is cut from the last.
    """

    def __init__(self, model: Model, options: Options, stopping: Stopping) -> None:
        self.broke_off = False  # a call has gone out that was never completed
        self._stopping = stopping
        self._waiting = max(map(len, stopping.strings), default=1) - 1
        self._ignored = frozenset(model.stop_ids if stopping.ignores_end else ())
        self._delta = Delta()
        self._open_field: Literal["reasoning", "content"] | None = None
        self._reasoning_tokens = 0
        self._generation = open_generation(model, self, options)

    def read(self, ids: list[int], *, is_last: bool) -> Delta:
        """Take a step's ids, and give what they add."""
        if self._ignored:
            ids = [token for token in ids if token not in self._ignored]
        if is_last:
            return self._read_last(ids)
        self._generation.feed(ids)
        delta, self._delta = self._delta, Delta()
        if delta.reasoning:
            self._reasoning_tokens += len(ids)
        if self._waiting and self._open_field:
            text: str = getattr(delta, self._open_field)
            setattr(delta, self._open_field, text[: -self._waiting])
            setattr(self._delta, self._open_field, text[-self._waiting :])
        return delta

    def reasoning_tokens(self) -> int:
        """Exact once the output has ended. Until then it is an estimate, since a host may ask at every step."""
        if self._generation.done:
            return reasoning_tokens(self._generation.message())
        return self._reasoning_tokens

    def breach(self) -> str:
        """How a finished output breaks what the request demands (rule 28), or ""."""
        return self._generation.breach()

    def _read_last(self, ids: list[int]) -> Delta:
        """The host does not say why it has stopped, so only the output itself can show a normal end."""
        generation, delta = self._generation, self._delta
        unstoppable = max(self._stopping.min_tokens - generation.tokens, 0)
        generation.feed(ids[:unstoppable])
        reasoning_so_far, content_so_far = len(delta.reasoning), len(delta.content)
        generation.feed(ids[unstoppable:])
        was_stopped = not generation.done
        generation.finish(truncated=None)
        if was_stopped:
            delta.reasoning = self._before_stop(delta.reasoning, reasoning_so_far)
            delta.content = self._before_stop(delta.content, content_so_far)
        return delta

    def _before_stop(self, text: str, passed: int) -> str:
        """The text up to the first stop string that ends after the characters which the host has `passed`."""
        starts = [text.find(stop, max(passed - len(stop) + 1, 0)) for stop in self._stopping.strings]
        return text[: min((start for start in starts if start >= 0), default=len(text))]

    def reasoning(self, text: str) -> None:
        self._delta.reasoning += text
        self._open_field = "reasoning"

    def content(self, text: str) -> None:
        self._delta.content += text
        self._open_field = "content"

    def text_end(self) -> None:
        self._open_field = None

    def call_start(self, index: int, id: str, name: str) -> None:
        self._delta.calls.append(CallDelta(index, id, name))
        self._open_field = None

    def call_arguments(self, index: int, text: str) -> None:
        calls = self._delta.calls
        if not calls or calls[-1].index != index:
            calls.append(CallDelta(index))
        calls[-1].arguments += text

    def call_end(self, index: int, complete: bool) -> None:
        self.broke_off = self.broke_off or not complete
