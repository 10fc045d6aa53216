"""A user's own engine, which is an async generator, behind the server's interface."""

import asyncio
from contextlib import aclosing

import pytest

from tests.engines.receiving import Inbox, generate
from tests.support.needs import need
from unspool.openai import BackendError, BackendOutput

adapter = need("unspool.engines.adapter")
Sampling = need("unspool.engines").Sampling


class Counter:
    """Counts to `end`, and then stops or raises. Its cleanup has to wait for the loop."""

    def __init__(self, end=10**9, error=None):
        self.end, self.error, self.count, self.events = end, error, 0, []

    async def generate(self, prompt, sampling, index):
        try:
            while self.count < self.end:
                self.count += 1
                yield BackendOutput(index, [self.count])
                await asyncio.sleep(0)
            if self.error:
                raise self.error
        finally:
            await asyncio.sleep(0.001)
            self.events.append("cleaned up")

    async def context_length(self):
        return 99

    async def aclose(self):
        self.events.append("closed")


def run(engine, work):
    async def main():
        async with aclosing(adapter.as_client(engine)) as client:
            await client.open()
            return await work(client)

    return asyncio.run(main())


def test_the_optional_members():
    full = Counter()
    full.dialect, full.drops_ids = "lark", True
    infos = [run(engine, lambda client: client.info()) for engine in (Counter(), full)]
    assert [(each.context_length, each.dialect, each.drops_ids) for each in infos] == [
        (99, None, False),
        (99, "lark", True),
    ]
    with pytest.raises(ValueError, match="embeddings"):
        run(Counter(), lambda client: client.embed([[5]]))


@pytest.mark.parametrize("output", [BackendOutput(token_ids=[5], finish_reason="stop"), [5]])
def test_an_output_that_is_not_the_choices_own_is_an_error_and_no_endless_wait(output):
    class Careless(Counter):
        async def generate(self, prompt, sampling, index):
            yield output

    async def work(client):
        inbox, errors = Inbox(), []
        inbox.fail = errors.append
        await (await client.start([5], Sampling(), 1, inbox)).task
        return inbox.outputs, errors

    outputs, (error,) = run(Careless(), work)
    assert not outputs and isinstance(error, BackendError) and "index it was given, 1" in str(error)


def test_a_paused_generator_is_not_advanced():
    async def work(client):
        flow = await client.start([5], Sampling(), 0, inbox := Inbox())
        assert not inbox.outputs
        flow.pause()
        await asyncio.sleep(0.01)
        assert inbox.ids == [1]
        flow.resume()
        await asyncio.sleep(0.01)
        assert len(inbox.ids) > 1

    run(Counter(), work)


@pytest.mark.parametrize("by", ["the receiver", "another task", "the shutdown"])
def test_closing_lets_the_generator_clean_up(by):
    engine, inbox = Counter(), Inbox()

    async def work(client):
        flow = await client.start([5], Sampling(), 0, inbox)
        if by == "the receiver":
            inbox.receive = lambda output: flow.close()
        await asyncio.sleep(0)
        if by == "another task":
            flow.close()
            await asyncio.sleep(0)
            flow.close()

    run(engine, work)
    assert (engine.events, engine.count, inbox.error) == (["cleaned up", "closed"], 1, None)


@pytest.mark.parametrize(("error", "message"), [(None, "ended before"), (BackendError("No memory."), "No memory")])
def test_a_generator_that_does_not_finish_its_choice(error, message):
    with pytest.raises(BackendError, match=message):
        run(Counter(2, error), lambda client: generate(client, [5], Sampling()))


def test_another_engines_field_is_refused():
    with pytest.raises(ValueError, match="bad_words"):
        run(Counter(), lambda client: generate(client, [5], Sampling(native={"bad_words": ["a"]})))
