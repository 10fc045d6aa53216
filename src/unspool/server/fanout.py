"""A request's choices, generated side by side and merged into one stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from unspool.message import Message
from unspool.openai import BackendError, BackendOutput
from unspool.server.engines import Engine, Sampling
from unspool.server.errors import logger
from unspool.server.metrics import Metrics

# Odd and large, so that the choices of one seed are not those of the next.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_BROKEN_CALLS = ("truncated", "malformed", "unknown_tool", "invalid")


class Fanout:
    """`n` choices for each prompt, each a request of its own, so that `n` means the same on every engine."""

    def __init__(
        self, engine: Engine, prompts: list[tuple[list[int], Sampling]], n: int, metrics: Metrics, arrived: float
    ) -> None:
        self._engine = engine
        self._prompts = prompts
        self._n = n
        self._metrics = metrics
        self._arrived = arrived
        self._tasks: list[asyncio.Task[None]] = []

    def outputs(self) -> AsyncGenerator[BackendOutput, None]:
        count = len(self._prompts) * self._n
        return self._one(0) if count == 1 else self._merged(count)

    def end(self, index: int, message: Message) -> None:
        """Stops a choice that a stop string has ended while others go on."""
        if self._tasks:
            self._tasks[index].cancel()
        for problem in message.problems:
            self._metrics.problems.labels(problem.kind).inc()
            if problem.kind in _BROKEN_CALLS:
                # Its text and detail may hold what a user wrote.
                logger.warning("The model wrote a broken call: %s, at character %d.", problem.kind, problem.offset)

    async def _one(self, index: int) -> AsyncGenerator[BackendOutput, None]:
        prompt, sampling = self._prompts[index // self._n]
        sample = index % self._n
        if sample == 0:
            self._metrics.prompt_tokens.inc(len(prompt))
        elif sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + sample * _SEED_STRIDE) % 2**63)
        if sampling.max_tokens == 0:
            yield BackendOutput(index, finish_reason="length")
            return
        tokens = 0
        try:
            async with aclosing(self._engine.generate(prompt, sampling, index)) as outputs:
                async for output in outputs:
                    if not tokens:
                        self._metrics.first_token.observe(time.monotonic() - self._arrived)
                    tokens += len(output.token_ids) + output.text_tokens
                    yield output
        finally:
            self._metrics.completion_tokens.inc(tokens)

    async def _merged(self, count: int) -> AsyncGenerator[BackendOutput, None]:
        """Runs until it is closed, which the Postprocessor does once every choice has ended."""
        ready: asyncio.Queue[BackendOutput | Exception] = asyncio.Queue(count)

        async def pump(index: int) -> None:
            try:
                async with aclosing(self._one(index)) as outputs:
                    async for output in outputs:
                        await ready.put(output)
                        if output.finish_reason is not None:
                            return
                raise BackendError(f"The engine's output ended before choice {index} did.")
            except Exception as error:
                await ready.put(error)

        self._tasks = [asyncio.create_task(pump(index)) for index in range(count)]
        try:
            while not isinstance(item := await ready.get(), Exception):
                yield item
            raise item
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
