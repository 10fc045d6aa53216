"""How long another stream's tokens take from the engine to their client, while one heavy request is handled."""

import asyncio
import re
import sys
import time
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import aiohttp
from msgspec import json

from frontends import heavy
from frontends.client import CHAT, Client, assemble
from frontends.contenders import Bench, Contender, Frontend
from frontends.heavy import Heavy
from frontends.workloads import Request

_IDLE = Heavy("None, for three seconds", "")
_IDLE_SECONDS, _PATIENCE, _BEFORE_LEAVING = 3, 30, 1.5
# Freeing what a request made can stall too, so the watch outlasts it.
_AFTER = 0.15
_LEFT_OVER_BYTES = 100e6
_NO_ANSWER = f"no answer in {_PATIENCE} s"


@dataclass(frozen=True)
class Stall:
    name: str
    route: str
    status: str
    delay: float
    cpu_seconds: float
    peak_bytes: int


async def measure(bench: Bench, who: Contender, pattern: str) -> list[Stall]:
    wanted = (each for each in heavy.requests(bench.workloads) if re.search(pattern, f"{each.name} {each.route}"))
    watched, stalls = bench.workloads.chat([bench.workloads.watched]), []
    async with AsyncExitStack() as stack:
        frontend = None
        for request in _between_idles(wanted):
            if frontend is None or request.template:
                await stack.aclose()
                frontend = await stack.enter_async_context(bench.start(who, _flags(bench, request)))
                fresh_bytes = frontend.resident_bytes()
            stalls.append(stall := await _watch(frontend, watched, request))
            figures = f"{stall.delay * 1e3:6.0f} ms {stall.cpu_seconds:6.2f} CPU s {stall.peak_bytes / 1e6:5.0f} MB"
            print(f"{who.name} {figures}  {stall.status}  {stall.name}: {stall.route}", file=sys.stderr)
            # The next request should find no work going on, and no freed memory that would hide its own.
            is_at_work = request.leavers or stall.status == _NO_ANSWER
            if is_at_work or frontend.resident_bytes() > fresh_bytes + _LEFT_OVER_BYTES:
                frontend = None
    return stalls


def _between_idles(requests: Iterable[Heavy]) -> Iterable[Heavy]:
    yield _IDLE
    yield from requests
    yield _IDLE


def _flags(bench: Bench, request: Heavy) -> list[str]:
    if request.template is None:
        return []
    (path := bench.folder / "template.jinja").write_text(request.template, encoding="utf-8")
    return ["--chat-template", str(path)]


async def _watch(frontend: Frontend, watched: Request, request: Heavy) -> Stall:
    async with frontend.client() as client:
        body = json.encode(request.body)
        async with client.session.post(CHAT, data=watched.body) as response:
            reads = []
            reading = asyncio.create_task(_note(response, reads))
            frontend.forget_peak()
            size, cpu, started = frontend.resident_bytes(), frontend.cpu_seconds(), time.monotonic()
            status = await _patiently(_send(frontend, client, request, body))
            await asyncio.sleep(_AFTER)
            ended = time.monotonic()
            cpu, growth = frontend.cpu_seconds() - cpu, max(frontend.resident_bytes(peak=True) - size, 0)
            reading.cancel()
    # Each token of the watched reply is a word. One that has not come yet has taken until now.
    text, arrivals = "", []
    for moment, frames in reads:
        words = assemble(frames).content
        text, arrivals = text + words, arrivals + [moment] * len(words.split())
    sent = [moment for moment in frontend.step_times() if moment < ended]
    arrivals += [ended] * (len(sent) - len(arrivals))
    delay = max(arrival - moment for moment, arrival in zip(sent, arrivals, strict=False) if moment > started)
    frontend.tally.add(None if text and watched.reply.content.startswith(text) else "content beside a heavy request")
    return Stall(request.name, request.route, status, delay, cpu, growth)


async def _note(response: aiohttp.ClientResponse, reads: list[tuple[float, bytes]]) -> None:
    async for line in response.content:
        reads.append((time.monotonic(), line))


async def _patiently(status: Awaitable[str]) -> str:
    with suppress(TimeoutError):
        return await asyncio.wait_for(status, _PATIENCE)
    return _NO_ANSWER


async def _send(frontend: Frontend, client: Client, request: Heavy, body: bytes) -> str:
    if request is _IDLE:
        return await asyncio.sleep(_IDLE_SECONDS, "")
    if request.leavers:
        return await _leave(frontend, request, body)
    status, start = await _post(frontend, client, request, body)
    if request.then and status == 200:
        previous = {"previous_response_id": re.search(rb'"id":"(.*?)"', start)[1].decode()}
        status, _ = await _post(frontend, client, request, json.encode(request.then | previous))
    return str(status)


async def _post(frontend: Frontend, client: Client, request: Heavy, body: bytes) -> tuple[int, bytes]:
    """Only a reply's two ends are kept, since parsing all of it would stall the watching client itself."""
    start = end = b""
    async with client.session.post(f"/v1/{request.route}", data=body) as response:
        async for piece in response.content.iter_any():
            start, end = start or piece[:1000], (end + piece[-1000:])[-1000:]
    if has_error := b'"error":{' in end:
        print(end.decode(errors="replace")[-300:], file=sys.stderr)
    is_broken = response.status >= 500 or (response.ok and has_error)
    frontend.tally.add(f"{request.name}, at {request.route}" if is_broken else None)
    return response.status, start


async def _leave(frontend: Frontend, request: Heavy, body: bytes) -> str:
    """Tells whether the work stopped, by the CPU time of the second after."""
    head = f"POST /v1/{request.route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    writers = [(await asyncio.open_connection("127.0.0.1", frontend.port))[1] for _ in range(request.leavers)]
    for writer in writers:
        writer.write(head.encode() + body)
    await asyncio.sleep(_BEFORE_LEAVING)
    for writer in writers:
        writer.transport.abort()
    before = frontend.cpu_seconds()
    await asyncio.sleep(1)
    return f"left; {(frontend.cpu_seconds() - before) * 1e3:.0f} ms of CPU in the next second"
