"""What a turn of an episode costs the server, beside the same request with logprobs outside one, and what it holds.

    python benchmarks/episodes.py

It runs the unspool that is installed, in this process and on a scripted engine. docs/episodes.md has the method.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import time
import tracemalloc

from tokenizers import Tokenizer

import unspool
from unspool.openai import BackendOutput
from unspool.server import create_app

MODEL = "ibm-granite/granite-4.0-350m"
WORDS = "the tide table lists each crossing from harbour to island with its ferry fare and cabin".split()  # noqa: SIM905
COMMAND = {"type": "object", "properties": {"command": {"type": "string", "description": "What to run. " * 9}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{number}", "description": "It helps. " * 40, "parameters": COMMAND},
    }
    for number in range(12)
]
# Turns, and the words in each output and in each result.
LOOPS = {
    "30 turns, 200 words": (30, 200, 300),
    "30 turns, 20 words": (30, 20, 300),
    "200 turns, 20 words": (200, 20, 100),
}


class Engine:
    """Gives `ids` one at a time, as an engine does."""

    ids: list[int]

    async def generate(self, prompt, sampling, index):
        for token in self.ids:
            yield BackendOutput(index, [token], [-0.1234567])

    async def context_length(self):
        return 2**18

    async def check_health(self):
        pass

    async def aclose(self):
        pass


async def call(app, method: str, path: str, body: bytes = b"") -> tuple[bytes, float]:
    """The response to a request, and the CPU seconds that it took."""
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        assert message.get("status", 200) == 200, path
        sent.append(message.get("body", b""))

    began = time.process_time()
    await app({"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}, incoming.get, send)
    return b"".join(sent), time.process_time() - began


def message_in(stream: bytes) -> dict:
    deltas = [
        json.loads(line[6:])["choices"][0]["delta"] for line in stream.splitlines() if line.startswith(b"data: {")
    ]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    arguments = "".join(piece["function"].get("arguments", "") for piece in pieces)
    made = {"id": pieces[0]["id"], "type": "function", "function": {"name": "tool_0", "arguments": arguments}}
    return {
        "role": "assistant",
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "tool_calls": [made],
    }


async def play(app, engine, tokenizer, loop, seed: int, bases: dict[str, dict]) -> list[float]:
    """The CPU seconds of a tool loop at each base URL, with its fields. They take turns, so they share any noise."""
    turns, output_words, result_words = loop
    chances = [random.Random(f"{seed} {base}") for base in bases]  # other words, so that no cache is shared
    histories = [[{"role": "user", "content": " ".join(chance.choices(WORDS, k=50))}] for chance in chances]
    seconds = [0.0] * len(bases)
    for _ in range(turns):
        for index, (base, fields) in enumerate(bases.items()):
            said, result = (" ".join(chances[index].choices(WORDS, k=count)) for count in (output_words, result_words))
            made = '<tool_call>\n{"name": "tool_0", "arguments": {"command": "ls"}}\n</tool_call>'
            engine.ids = tokenizer.encode(f"{said}\n{made}<|end_of_text|>").ids
            body = json.dumps({"messages": histories[index], "tools": TOOLS, "stream": True, **fields}).encode()
            stream, took = await call(app, "POST", f"{base}/v1/chat/completions", body)
            seconds[index] += took
            reply = message_in(stream)
            histories[index] += [
                reply,
                {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": result},
            ]
    return seconds


async def bytes_per_token(app, engine, tokenizer, loop) -> float:
    """What deleting an episode frees, less the text that the model wrote, for each id of its one sequence."""
    tracemalloc.start()
    await play(app, engine, tokenizer, loop, -1, {"/episodes/held": {}})
    export = json.loads((await call(app, "GET", "/episodes/held"))[0])
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    await call(app, "DELETE", "/episodes/held")
    gc.collect()
    held -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    (sequence,) = export["sequences"]
    text = sum(len(turn["message"]["content"]) for turn in export["turns"])
    return (held - text) / len(sequence["token_ids"])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    model, engine = unspool.load(MODEL), Engine()
    tokenizer = Tokenizer.from_file(str(model.vocabulary.checkpoint.tokenizer_file))
    app = create_app(model, engine, name="model", episodes=True)
    await play(app, engine, tokenizer, (12, 20, 20), 0, {"/episodes/warm": {}, "": {"logprobs": True}})
    gc.freeze()
    for title, loop in LOOPS.items():
        runs = [
            await play(app, engine, tokenizer, loop, seed, {f"/episodes/{title} {seed}": {}, "": {"logprobs": True}})
            for seed in range(1, rounds + 1)
        ]
        inside, outside = (1000 * statistics.median(each) / loop[0] for each in zip(*runs, strict=True))
        held = await bytes_per_token(app, engine, tokenizer, loop)
        print(f"{title}: {inside:.2f} ms a turn and {outside:.2f} outside, {inside / outside:.2f} times")
        print(f"    {held:.1f} bytes a token")


if __name__ == "__main__":
    asyncio.run(main())
