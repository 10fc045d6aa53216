"""What the engines share: like a real one, each gives every open stream its next token at every step."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any

from msgspec import Struct

NAME, CONTEXT = "scripted", 131_072
STEP_TIMES = "step-times"
_BEFORE_HOLD = 4

# A stream, its new ids, and its finish reason if they are the last.
Output = tuple[Any, list[int], str | None]


class Script(Struct, frozen=True):
    """A reply. If `held`, it waits after its first tokens for SIGUSR1. If `timed`, its steps are noted in a file."""

    ids: list[int]
    tokens_a_step: int = 1
    held: bool = False
    timed: bool = False


class Batch:
    def __init__(self, scripts: list[Script], step: float) -> None:
        self.deliver: Callable[[list[Output]], None] = _enqueue
        self._scripts, self._step, self._due = scripts, step, 0.0
        self._streams: dict[Hashable, Iterator[Output | None]] = {}
        self._released = False

    def add(self, stream: Hashable, seed: int | None, max_tokens: int | None) -> None:
        """The seed is a script's index. Any other, as the later choices of a request have, gets the first script."""
        script = self._scripts[seed if seed and seed < len(self._scripts) else 0]
        self._streams[stream] = self._play(stream, script, max_tokens)

    def abort(self, stream: Hashable) -> None:
        self._streams.pop(stream, None)

    def release(self) -> None:
        self._released = True

    async def generate(self, seed: int, max_tokens: int | None) -> AsyncIterator[tuple[list[int], str | None]]:
        """For the protocols that have a task for each stream."""
        queue, reason = asyncio.Queue(), None
        self.add(queue, seed, max_tokens)
        try:
            while reason is None:
                ids, reason = await queue.get()
                yield ids, reason
        finally:
            self.abort(queue)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(max(self._due - time.monotonic(), 0.001))
            self.step_if_due()

    def step_if_due(self) -> None:
        """Also called while requests are read, so that a large one does not hold up the steps."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + self._step
        if outputs := list(filter(None, map(next, self._streams.values()))):
            for stream, _, reason in outputs:
                if reason:
                    del self._streams[stream]
            self.deliver(outputs)

    def _play(self, stream: Hashable, script: Script, max_tokens: int | None) -> Iterator[Output | None]:
        ids = script.ids[:max_tokens]
        reason = "stop" if len(ids) == len(script.ids) else "length"
        for start in range(0, len(ids), script.tokens_a_step):
            while script.held and start >= _BEFORE_HOLD and not self._released:
                yield None
            if script.timed:
                with open(STEP_TIMES, "a" if start else "w") as times:
                    print(time.monotonic(), file=times)
            end = start + script.tokens_a_step
            yield stream, ids[start:end], reason if end >= len(ids) else None


def alternatives(token: int, count: int) -> dict[int, float]:
    """The chosen token, which is the likeliest, and the rest of the top `count`, with their log probabilities."""
    others = [(token + 997 * rank) % 100_000 for rank in range(1, count)]
    return {each: -0.123456789 - 0.7654321 * rank for rank, each in enumerate([token, *others])}


def _enqueue(outputs: list[Output]) -> None:
    for queue, ids, reason in outputs:
        queue.put_nowait((ids, reason))
