"""What all the contenders are compared on. They take turns, so that a slow spell of the machine falls on all."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from statistics import fmean

from frontends.contenders import Bench, Contender, Frontend
from frontends.workloads import Request, Workloads

AGENTS, CHATTERS = 12, 64
# Each user's requests. The first is not timed: it opens the connection and, for an agent, the conversation.
LOADS: dict[str, Callable[[Workloads], list[list[Request]]]] = {
    "agent": lambda w: [w.agent(3, w.calls) for _ in range(AGENTS)],
    "prompt": lambda w: [w.agent(9, w.words) for _ in range(AGENTS)],
    "first": lambda w: [[w.chat(w.words), *w.agent(1, w.words), *w.agent(1, w.words)] for _ in range(AGENTS)],
    "chat": lambda w: [[w.chat(w.words), w.chat(w.answers)] for _ in range(CHATTERS)],
    "tiny": lambda w: [[w.chat(w.words) for _ in range(11)] for _ in range(CHATTERS)],
}


@dataclass
class Costs:
    """`samples` has a figure a round for each row and contender, and `sizes` a row's mean prompt and reply."""

    samples: dict[str, dict[Contender, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    sizes: dict[str, tuple[float, float]] = field(default_factory=dict)

    def add(self, row: str, who: Contender, figure: float) -> None:
        self.samples[row].setdefault(who, []).append(figure)


async def cpu(bench: Bench, costs: Costs, rows: list[str], contenders: list[Contender], rounds: int) -> None:
    async with AsyncExitStack() as stack:
        frontends = {who: await stack.enter_async_context(bench.start(who)) for who in contenders}
        # A first pass fills what is filled once, such as a tokenizer's cache of words.
        warm_up = [bench.workloads.agent(2, bench.workloads.calls) for _ in range(AGENTS)]
        await asyncio.gather(*(_spend(frontend, warm_up) for frontend in frontends.values()))
        for row in rows:
            print(f"Measuring {row}", file=sys.stderr)
            for order in _orders(contenders, rounds):
                users = LOADS[row](bench.workloads)
                timed = [request for requests in users for request in requests[1:]]
                tokens = sum(request.reply.tokens for request in timed)
                costs.sizes[row] = fmean(request.prompt_tokens for request in timed), tokens / len(timed)
                for who in order:
                    seconds, reads = await _spend(frontends[who], users)
                    costs.add(row, who, seconds / (tokens if row == "chat" else len(timed)))
                    if row == "chat":
                        costs.add("reads", who, tokens / reads)


async def start_up(bench: Bench, costs: Costs, contenders: list[Contender], rounds: int) -> None:
    for order in _orders(contenders, rounds):
        for who in order:
            async with bench.start(who) as frontend:
                costs.add("start", who, frontend.cpu_seconds())
                costs.add("resident", who, frontend.resident_bytes())


async def open_streams(bench: Bench, costs: Costs, contenders: list[Contender], count: int) -> None:
    """In a fresh process, the first third fills the caches and the allocators' pools. The rest are measured."""
    agents = [bench.workloads.agent(1, [])[0] for _ in range(AGENTS)]
    requests = [bench.workloads.holding(agents[number % AGENTS]) for number in range(count)]
    first, rest = requests[: count // 3], requests[count // 3 :]
    for who in contenders:
        async with bench.start(who) as frontend, frontend.client() as client:
            streams = await client.open(first, at_once=AGENTS)
            before = frontend.resident_bytes()
            streams += await client.open(rest, at_once=AGENTS)
            costs.add("open", who, (frontend.resident_bytes() - before) / len(rest))
            frontend.release()
            await asyncio.gather(*streams)


async def _spend(frontend: Frontend, users: list[list[Request]]) -> tuple[float, int]:
    """CPU seconds, and the clients' reads."""
    async with frontend.client() as client:
        await client.converse(requests[:1] for requests in users)
        client.reads, before = 0, frontend.cpu_seconds()
        await client.converse(requests[1:] for requests in users)
        return frontend.cpu_seconds() - before, client.reads


def _orders(contenders: list[Contender], rounds: int) -> Iterator[list[Contender]]:
    """A different one goes first in each round."""
    for round in range(rounds):
        first = round % len(contenders)
        yield contenders[first:] + contenders[:first]
