"""A request's choices, generated side by side and written as one stream of frames."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Self

from unspool.engines import Engine, Sampling
from unspool.engines.push import Flow, PushEngine
from unspool.errors import InputError
from unspool.message import Message
from unspool.openai import BackendError, BackendOutput
from unspool.protocols.choices import Choices
from unspool.server.errors import logger
from unspool.server.metrics import Metrics

# Sends frames at once if it can, and says whether it did.
Shortcut = Callable[[bytes], bool]

# Odd and large, so that the choices of one seed are not those of the next.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_BROKEN_CALLS = ("truncated", "malformed", "unknown_tool", "invalid")
_MOST_LOGGED = 16
# With this much waiting for the client, the engine is paused.
_BACKLOG_BYTES = 2**16
# Once a request's choices have taken this long together, they wait a turn, so that the other streams get theirs.
_SLICE_SECONDS = 0.002


class Fanout:
    """`n` choices for each prompt, each a request of its own, so that `n` means the same on every engine.

    They run inside `async with`. This is the `Receiver` of them all.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: list[tuple[list[int], Sampling]],
        n: int,
        choices: Choices,
        metrics: Metrics,
        arrived: float,
    ) -> None:
        self.choices = choices
        self._engine = engine
        self._metrics = metrics
        self._arrived = arrived
        self._prompt_tokens = sum(len(prompt) for prompt, _ in prompts)
        self._unstarted = [(prompt, _seeded(sampling, k)) for prompt, sampling in prompts for k in range(n)]
        self._silent = set(range(len(self._unstarted)))
        self._is_many = len(self._unstarted) > 1
        self._busy_seconds = 0.0
        self._tasks: list[asyncio.Task[None]] = []
        self._flows: dict[int, Flow] = {}
        self._error: Exception | None = None
        self._backlog = bytearray()
        self._shortcut: Shortcut | None = None
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def __aenter__(self) -> Self:
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        self._start_next()
        return self

    async def __aexit__(self, *error: object) -> None:
        self._unstarted.clear()
        self._shortcut = None
        for flow in self._flows.values():
            flow.close()
        for choice, task in zip(self.choices.choices, self._tasks, strict=False):
            if not choice.generation.finished:
                self._metrics.completion_tokens.inc(int(choice.generation.tokens))
                task.cancel()
        if closing := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(closing)

    @property
    def is_over(self) -> bool:
        """Every choice has ended, and its frames are taken."""
        return not (self.choices.left or self._backlog)

    async def frames(self, shortcut: Shortcut) -> bytes:
        """Waits for frames that `shortcut` did not take. A failure is raised after those before it."""
        if not (self._backlog or self._has_room.is_set()):
            await asyncio.sleep(0)
            self._has_room.set()
            for flow in list(self._flows.values()):
                if self._has_room.is_set():
                    flow.resume()
        if self.choices.left and self._has_room.is_set() and not (self._backlog or self._error):
            self._shortcut = shortcut
            self._has_news.clear()
            await self._has_news.wait()
        if self._error and not self._backlog:
            raise self._error
        frames, self._backlog = bytes(self._backlog), bytearray()
        return frames

    def add(self, frames: bytes) -> None:
        self._shortcut = None
        self._backlog += frames
        self._has_news.set()
        if len(self._backlog) > _BACKLOG_BYTES:
            self._pause()

    def receive(self, output: BackendOutput) -> None:
        if self._error:
            return
        began = self._is_many and time.monotonic()
        try:
            frames = self.choices.take(output, self._end)
        except Exception as error:
            is_engines = isinstance(error, InputError)
            self.fail(BackendError(f"The engine's output cannot be used: {error}") if is_engines else error)
            return
        if self._silent and output.index in self._silent:
            self._silent.remove(output.index)
            self._metrics.first_token.observe(time.monotonic() - self._arrived)
        if not self.choices.left or (frames and not (self._shortcut and self._shortcut(frames))):
            self.add(frames or b"")
        if began:
            self._busy_seconds += time.monotonic() - began
            if self._busy_seconds > _SLICE_SECONDS:
                self._busy_seconds = 0.0
                self._pause()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._has_news.set()

    def _pause(self) -> None:
        """Until `frames` is called with nothing waiting."""
        self._has_news.set()
        if self._has_room.is_set():
            self._has_room.clear()
            for flow in self._flows.values():
                flow.pause()

    def _start_next(self) -> None:
        """One in each turn of the loop, since a long prompt takes milliseconds to send."""
        if self._unstarted:
            self._tasks.append(asyncio.create_task(self._start(len(self._tasks), *self._unstarted.pop(0))))

    async def _start(self, index: int, prompt: list[int], sampling: Sampling) -> None:
        self._start_next()
        try:
            if sampling.max_tokens == 0:
                self.receive(BackendOutput(index, finish_reason="length"))
            elif isinstance(self._engine, PushEngine):
                self._flows[index] = flow = await self._engine.start(prompt, sampling, index, self)
                if not self._has_room.is_set():
                    flow.pause()
            else:
                await self._pull(index, prompt, sampling)
        except Exception as error:
            self.fail(error)

    async def _pull(self, index: int, prompt: list[int], sampling: Sampling) -> None:
        generation = self.choices.choices[index].generation
        async with aclosing(self._engine.generate(prompt, sampling, index)) as outputs:
            async for output in outputs:
                self.receive(output)
                if generation.finished or self._error:
                    return
                await self._has_room.wait()
        raise BackendError(f"The engine's output ended before choice {index} did.")

    def _end(self, index: int, message: Message) -> None:
        """An engine knows nothing of a stop string, and would go on."""
        if flow := self._flows.pop(index, None):
            flow.close()
        self._metrics.completion_tokens.inc(int(self.choices.choices[index].generation.tokens))
        if not message.problems:
            return
        for kind, count in Counter(problem.kind for problem in message.problems).items():
            self._metrics.problems.labels(kind).inc(count)
        broken = [problem for problem in message.problems if problem.kind in _BROKEN_CALLS]
        for problem in broken[:_MOST_LOGGED]:
            # Its text and detail may hold what a user wrote.
            logger.warning("The model wrote a broken call: %s, at character %d.", problem.kind, problem.offset)
        if len(broken) > _MOST_LOGGED:
            logger.warning("It wrote %d more in that choice.", len(broken) - _MOST_LOGGED)


def _seeded(sampling: Sampling, sample: int) -> Sampling:
    if sample == 0 or sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + sample * _SEED_STRIDE) % 2**63)
