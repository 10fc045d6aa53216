"""The costs that are not per token. Each is taken in a fresh process, by running this file as a program."""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vocabularies
from trial import REQUEST, TOOL

if TYPE_CHECKING:
    from measuring import Bench

# By the measure's name and who was measured, in seconds or bytes.
Costs = dict[tuple[str, str], float]

# Nothing may be imported before the clock starts, so this one is a program of its own.
IMPORT = """
import time
started = time.process_time()
import unspool
imported = time.process_time()
unspool.load, unspool.openai.ChatStream
print('{"import time": %f, "first use time": %f}' % (imported - started, time.process_time() - imported))
"""
STREAMS = 50


def measure(bench: "Bench") -> Costs:
    probes = {
        "import": lambda: ["-c", IMPORT],
        "open and idle": lambda: [__file__, "streams", vocabularies.smollm2(), _write_request()],
        "load": lambda: [__file__, "load", vocabularies.llama3(), "unspool"],
    }
    runs = [(name, build, probe) for name, probe in probes.items() for build in ("compiled", "plain")]
    runs.append(("load", "tokenizers", lambda: [__file__, "load", vocabularies.llama3(), "tokenizers"]))
    commands = [
        (who, [sys.executable, *probe()]) for name, who, probe in runs if bench.wants(f"footprint {name} {who}")
    ]
    costs: Costs = {}
    for _ in range(bench.effort.rounds):
        for who, command in commands:
            variables = os.environ | {"PYTHONPATH": os.fspath(bench.builds.get(who, ""))}
            for name, value in json.loads(subprocess.check_output(command, env=variables)).items():
                costs[name, who] = min(value, costs.get((name, who), value))
    return costs


def _write_request() -> Path:
    """A request with 50 tools and a text of 32,000 tokens, and those tokens."""
    from tokenizers import Tokenizer
    from workloads import prose

    tokenizer = Tokenizer.from_file(str(vocabularies.smollm2() / "tokenizer.json"))
    ids = tokenizer.encode(prose(0, 50_000) * 4).ids[:32_000]
    tools = [{"type": "function", "function": TOOL | {"name": f"write_file_{number}"}} for number in range(50)]
    request = REQUEST | {"messages": [{"role": "user", "content": tokenizer.decode(ids)}], "tools": tools}
    ids += tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n").ids
    path = vocabularies.HOME / "large-request.json"
    path.write_text(json.dumps([json.dumps(request), ids]))
    return path


def streams(folder: str, request_file: str) -> dict[str, float]:
    import unspool
    from unspool.openai import ChatStream

    model = unspool.load(folder, unspool.get_format("qwen3_coder", "think"))
    body, prompt = json.loads(Path(request_file).read_text())
    reading = opening = float("inf")
    for _ in range(10):
        started = time.process_time()
        requests = [json.loads(body) for _ in range(STREAMS)]
        read = time.process_time()
        opened = [ChatStream(model, request, prompt) for request in requests]
        opening, reading = min(opening, time.process_time() - read), min(reading, read - started)

    opened[0].feed(prompt[:20])  # whatever the model keeps for these tokens belongs to no stream
    tracemalloc.start()
    opened = [ChatStream(model, request, prompt) for request in requests]
    for stream in opened:
        stream.feed(prompt[:20])
    idle, _ = tracemalloc.get_traced_memory()
    return {"open time": opening / STREAMS, "json.loads time": reading / STREAMS, "idle bytes": idle / STREAMS}


def load(path: str, library: str) -> dict[str, float]:
    module = import_module(library)
    read: Any = module.load_vocabulary if library == "unspool" else module.Tokenizer.from_file
    before, started = _memory("VmRSS"), time.process_time()
    loaded = read(path)
    seconds = time.process_time() - started
    kept, peak = _memory("VmRSS") - before, _memory("VmHWM") - before
    assert loaded.decode([9906, 1917]) == "Hello world"
    return {"load time": seconds, "load bytes": kept, "load peak bytes": peak}


def _memory(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


if __name__ == "__main__":
    print(json.dumps({"streams": streams, "load": load}[sys.argv[1]](*sys.argv[2:])))
