"""Loads `unspool serve` on loopback, in front of a scripted engine that speaks vLLM's wire format.

    python benchmarks/server_load.py            # about two minutes; needs unspool[server] and psutil
    python benchmarks/server_load.py --quick

It prints three results and fails if one misses its mark: whether many concurrent streams arrive intact, whether memory
stays flat over many requests, and tokens per CPU-second beside a proxy on the same stack that only relays bytes.
"""

import argparse
import asyncio
import random
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import aiohttp
import msgspec
import psutil
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route
from tokenizers import Tokenizer

import unspool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "the river turned north past a mill and nobody counted how many boats went by, or why. Café 東京 🦩"
QUESTION = [{"role": "user", "content": "Tell me about the river, the mill and the boats that went by. " * 8}]


def scripts():
    """Outputs that differ from one another, so that streams cannot be mixed up unnoticed. A seed picks one."""
    vocabulary = unspool.load_vocabulary(MODEL)
    tokenizer = Tokenizer.from_file(str(vocabulary.checkpoint.tokenizer_file))
    return tokenizer, [
        tokenizer.encode(" ".join(random.Random(i).choices(TEXT.split(), k=1024))).ids for i in range(101)
    ]


class ScriptedEngine(asyncio.Protocol):
    """Like a real engine, it gives every open stream one token a step, each in a write of its own."""

    def __init__(self, frames, streams):
        self.frames, self.streams, self.received = frames, streams, b""

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self.streams.pop(self.transport, None)

    def data_received(self, data):
        self.received += data
        head, gap, body = self.received.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
        if not gap or len(body) < int(length or 0):
            return
        self.received = b""
        if head.startswith(b"GET"):
            card = b'{"data":[{"id":"scripted","max_model_len":8192}]}'
            self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(card), card))
            return
        request = msgspec.json.decode(body)
        frames = self.frames[request["seed"] % len(self.frames)][: request["max_tokens"]]
        end = chunk(engine_frame([], "length") + b"data: [DONE]\n\n") + chunk(b"")
        self.transport.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        self.streams[self.transport] = [end, *reversed(frames)]


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def engine_frame(ids, reason=None):
    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": reason, "stop_reason": None}
    choice |= {"prompt_token_ids": None, "token_ids": ids}
    head = {"id": "cmpl-" + "0" * 16, "object": "text_completion", "created": 1_700_000_000, "model": "scripted"}
    return b"data: %b\n\n" % msgspec.json.encode({**head, "choices": [choice]})


async def run_engine(port, step):
    frames = [[chunk(engine_frame([token])) for token in ids] for ids in scripts()[1]]
    streams = {}
    loop = asyncio.get_running_loop()
    await loop.create_server(lambda: ScriptedEngine(frames, streams), "127.0.0.1", port, backlog=4096)
    while True:
        await asyncio.sleep(step)
        for transport, left in list(streams.items()):
            transport.write(left.pop())
            if not left:
                del streams[transport]


class Relay:
    """The least that a proxy can do: it parses nothing, and watches neither the client nor the clock."""

    def __init__(self, engine_url):
        self.url, self.session = f"{engine_url}/v1/completions", None

    async def __call__(self, scope, receive, send):
        if self.session is None:
            # Its idle connections last as long as the server's, so that both open as many.
            self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2))
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        async with self.session.post(self.url, data=body) as response:
            await send({"type": "http.response.start", "status": 200, "headers": []})
            while data := await response.content.readany():
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})


@contextmanager
def started(*arguments):
    """A Python process and its URL, once it listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, *map(str, arguments), "--port", str(port)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not any(connection.status == "LISTEN" for connection in process.net_connections()):
            if process.poll() is not None:
                sys.exit(f"This ended early: {' '.join(command)}")
            time.sleep(0.1)
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def engine(step):
    return started(__file__, "--engine-step", step)


def server(engine_url):
    flags = ["--tool-call-parser", "hermes", "--reasoning-parser", "think"]
    return started("-m", "unspool", "serve", MODEL, "--engine", "vllm", "--engine-url", engine_url, *flags)


class Load:
    """Streams chat completions, and checks each against its script."""

    def __init__(self, answer_tokens):
        self.answer_tokens = answer_tokens
        self.tokenizer, self.scripts = scripts()

    def run(self, url, requests, concurrency, tokens, relayed=False):
        """How many arrived intact, the most that were open at once, and the tokens that came with each read."""
        self.open = self.peak = self.reads = 0
        bodies = asyncio.run(self.fetch_all(url, requests, concurrency, tokens))
        check = self.is_relayed if relayed else self.is_intact
        intact = sum(check(body, self.scripts[seed % len(self.scripts)][:tokens]) for seed, body in bodies.items())
        return intact, self.peak, requests * tokens / self.reads

    async def fetch_all(self, url, requests, concurrency, tokens):
        seeds, bodies = iter(range(requests)), {}

        async def client(session):
            for seed in seeds:
                body = {"messages": QUESTION, "stream": True, "seed": seed, "max_tokens": tokens}
                async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                    self.open += 1
                    self.peak = max(self.peak, self.open)
                    pieces = [piece async for piece in response.content.iter_any()]
                    self.open -= 1
                self.reads += len(pieces)
                bodies[seed] = b"".join(pieces)

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session) for _ in range(concurrency)))
        return bodies

    def is_intact(self, body, ids):
        if not (choices := finished_choices(body)):
            return False
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return text == self.tokenizer.decode(ids) and choices[-1]["finish_reason"] == "length"

    def is_relayed(self, body, ids):
        return [token for choice in finished_choices(body) for token in choice["token_ids"]] == ids


def finished_choices(body):
    frames = [frame[6:] for frame in body.split(b"\n\n") if frame.startswith(b"data: ")]
    return [msgspec.json.decode(frame)["choices"][0] for frame in frames[:-1]] if frames[-1:] == [b"[DONE]"] else []


def many_streams(load, streams):
    with engine(0.1) as (_, engine_url), server(engine_url) as (process, url):
        intact, peak, _ = load.run(url, streams, streams, 100)
        print(f"streams  {intact:,} of {streams:,} intact, {peak:,} open at once, {megabytes(process):.0f} MB after")
    return intact == peak == streams


def memory(load, requests):
    with engine(0.001) as (_, engine_url), server(engine_url) as (process, url):
        intact, sizes = 0, []
        for _ in range(10):
            intact += load.run(url, requests // 10, 50, 8)[0]
            sizes.append(megabytes(process))
    print(f"memory   {intact:,} of {requests:,} intact, MB after each tenth: {' '.join(f'{s:.1f}' for s in sizes)}")
    return intact == requests and sizes[-1] - sizes[0] < 2


def efficiency(load, rounds, streams=100):
    """The engine is paced so that tokens come singly. In a flood, a relay would move hundreds in one write."""
    tokens = load.answer_tokens
    with (
        engine(0.02) as (_, engine_url),
        server(engine_url) as ours,
        started(__file__, "--relay", engine_url) as relay,
    ):
        rates, intact = {"unspool": [], "relay": []}, True
        for size in [8, *[tokens] * rounds]:
            for name, (process, url) in {"unspool": ours, "relay": relay}.items():
                before = sum(process.cpu_times()[:2])
                count, _, per_read = load.run(url, streams, streams, size, relayed=name == "relay")
                intact &= count == streams
                if size == tokens:
                    rates[name].append(streams * tokens / (sum(process.cpu_times()[:2]) - before))
                    print(f"  {name:8}{rates[name][-1]:8,.0f} tokens per CPU-second, {per_read:.1f} tokens a read")
    ours, relay = (statistics.median(rates[name]) for name in rates)
    print(f"cpu      {ours:,.0f} tokens per CPU-second, {ours / relay:.0%} of the relay's {relay:,.0f} (medians)")
    return intact and ours / relay >= 0.7


def megabytes(process):
    return process.memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a tenth of the load, to see that it runs")
    parser.add_argument("--tokens", type=int, default=256, help="of each answer in the CPU part, up to 1024")
    parser.add_argument("--only", choices=["streams", "memory", "cpu"])
    for internal, kind in {"--engine-step": float, "--relay": str, "--port": int}.items():
        parser.add_argument(internal, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    if options.engine_step:
        asyncio.run(run_engine(options.port, options.engine_step))
    elif options.relay:
        app = Starlette(routes=[Route("/v1/chat/completions", Relay(options.relay), methods=["POST"])])
        uvicorn.run(app, host="127.0.0.1", port=options.port)
    else:
        parts = {"streams": (many_streams, 100, 1000), "memory": (memory, 2000, 20_000), "cpu": (efficiency, 1, 5)}
        load = Load(options.tokens)
        missed = [
            name
            for name, (part, quick, full) in parts.items()
            if options.only in (None, name) and not part(load, quick if options.quick else full)
        ]
        sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
