"""How much unspool holds: many streams at once, and many requests in a row."""

import asyncio
import resource
from dataclasses import dataclass

from frontends.contenders import HTTP, Bench, Contender

_USERS, _SPARE_FILES = 50, 100


@dataclass(frozen=True)
class Streams:
    asked: int
    open: int
    intact: int
    flags: list[str]
    resident_bytes: int


async def streams(bench: Bench, who: Contender, count: int) -> Streams:
    """The engine holds every reply after its first tokens, until all have begun."""
    flags = ["--max-concurrent-requests", str(count)]
    # Over HTTP a stream takes a second socket, to the engine.
    if who is HTTP and 2 * count + _SPARE_FILES > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        flags += ["--workers", "2"]
    requests = [bench.workloads.chat(bench.workloads.held) for _ in range(count)]
    async with bench.start(who, flags, step=0.1) as frontend:
        wrong = frontend.tally.wrong.total()
        async with frontend.client() as client:
            tasks = await client.open(requests, at_once=1000)
            open, size = sum(not task.done() for task in tasks), frontend.resident_bytes()
            frontend.release()
            await asyncio.gather(*tasks)
        return Streams(count, open, count - (frontend.tally.wrong.total() - wrong), flags, size)


async def flat(bench: Bench, who: Contender, count: int) -> list[int]:
    """Resident bytes after each tenth. The prompts repeat, since a cache that is still filling is no leak."""
    users = [[bench.workloads.chat(bench.workloads.words) for _ in range(count // 10 // _USERS)] for _ in range(_USERS)]
    sizes = []
    async with bench.start(who) as frontend:
        for _ in range(10):
            async with frontend.client() as client:
                await client.converse(users)
            sizes.append(frontend.resident_bytes())
    return sizes
