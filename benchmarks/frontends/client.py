"""Sends chat requests, and checks each reply once the measuring is over."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import aiohttp
from msgspec import DecodeError, json

from frontends.workloads import Request

CHAT = "/v1/chat/completions"
_CONTENT = re.compile(rb'"content": ?"[^"]')


@dataclass
class Tally:
    """A contender's replies, and the wrong ones by what was wrong."""

    replies: int = 0
    wrong: Counter[str] = field(default_factory=Counter)

    def add(self, fault: str | None) -> None:
        self.replies += 1
        self.wrong.update([fault] if fault else [])


class Client:
    def __init__(self, url: str, tally: Tally) -> None:
        self.session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"content-type": "application/json"},
            timeout=aiohttp.ClientTimeout(sock_read=60),
        )
        self.reads = 0
        self._tally = tally
        self._received: list[tuple[Request, bytes | str]] = []

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.session.close()
        for request, reply in self._received:
            self._tally.add(reply if isinstance(reply, str) else fault(request, reply))

    async def converse(self, users: Iterable[Iterable[Request]]) -> None:
        """All users at once, each with one request after another."""

        async def user(requests: Iterable[Request]) -> None:
            for request in requests:
                await self._fetch(request)

        await asyncio.gather(*map(user, users))

    async def open(self, requests: list[Request], at_once: int) -> list[asyncio.Task[None]]:
        """Returns when every stream has given some text, or has failed. The tasks read the rest."""
        tasks = []
        for start in range(0, len(requests), at_once):
            wave = [(request, asyncio.Event()) for request in requests[start : start + at_once]]
            tasks += [asyncio.create_task(self._fetch(*each)) for each in wave]
            for _, begun in wave:
                await begun.wait()
        return tasks

    async def _fetch(self, request: Request, begun: asyncio.Event | None = None) -> None:
        pieces = []
        try:
            async with self.session.post(CHAT, data=request.body) as response:
                while piece := await response.content.readany():
                    pieces.append(piece)
                    if begun and not begun.is_set() and _CONTENT.search(b"".join(pieces)):
                        begun.set()
            self._received.append((request, b"".join(pieces) if response.ok else f"status {response.status}"))
        except (aiohttp.ClientError, TimeoutError) as error:
            self._received.append((request, type(error).__name__))
        self.reads += len(pieces)
        if begun:
            begun.set()


@dataclass
class Assembled:
    content: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_tokens: int | None = None


def assemble(stream: bytes) -> Assembled:
    """Adds up the frames, as a client would."""
    whole = Assembled()
    for frame in map(json.decode, re.findall(rb"(?m)^data: ?(\{.*)$", stream)):
        whole.prompt_tokens = (frame.get("usage") or {}).get("prompt_tokens", whole.prompt_tokens)
        for choice in frame["choices"]:
            whole.finish_reason = choice.get("finish_reason") or whole.finish_reason
            whole.content += choice["delta"].get("content") or ""
            for call in choice["delta"].get("tool_calls") or ():
                parts = whole.calls.setdefault(call["index"], {"name": "", "arguments": ""})
                for key in parts:
                    parts[key] += call["function"].get(key) or ""
    return whole


def fault(request: Request, stream: bytes) -> str | None:
    """What is wrong with a reply, if anything. Whitespace around the content is forgiven."""
    try:
        whole = assemble(stream)
        calls = [(parts["name"], json.decode(parts["arguments"])) for parts in whole.calls.values()]
    except (DecodeError, KeyError):
        return "frames or arguments"
    checks = {
        "end": stream.rstrip().endswith(b"[DONE]"),
        "content": whole.content.strip() == request.reply.content,
        "calls": calls == request.reply.calls,
        "finish reason": whole.finish_reason == ("tool_calls" if calls else "stop"),
        "count of prompt tokens": whole.prompt_tokens == request.prompt_tokens,
    }
    return next((name for name, is_right in checks.items() if not is_right), None)
