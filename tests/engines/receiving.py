"""Receiving from an engine with no server in between."""

import asyncio
from contextlib import closing


class Inbox:
    """A receiver that keeps what it hears."""

    def __init__(self):
        self.outputs, self.error = [], None
        self._ended = asyncio.Event()

    def receive(self, output):
        self.outputs.append(output)
        if output.finish_reason:
            self._ended.set()

    def fail(self, error):
        self.error = error
        self._ended.set()

    @property
    def ids(self):
        return [token for output in self.outputs for token in output.token_ids]

    def has_ended(self):
        return self._ended.is_set()

    async def result(self):
        """All the outputs, or else the error is raised."""
        await asyncio.wait_for(self._ended.wait(), 60)
        if self.error:
            raise self.error
        return self.outputs


async def generate(engine, prompt, sampling, index=0):
    """One generation's outputs."""
    inbox = Inbox()
    with closing(await engine.start(list(prompt), sampling, index, inbox)):
        return await inbox.result()
