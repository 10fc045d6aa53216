"""What grammars cost, and what they do for a real model. Run it from the repository's root, with the extra `test-all`.

python -m benchmarks.grammars cost                        # fails if a figure misses its mark
python -m benchmarks.grammars granite llamacpp --seeds 2  # needs llama-server and llama-quantize
python -m benchmarks.grammars granite transformers --seeds 1
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jsonschema
import psutil

import unspool
from tests.support.granite_gguf import granite_gguf
from tests.support.scripted_engines import LlamaCpp
from tests.support.serving import free_port, running
from tests.support.serving import serving as scripted
from tests.support.vocabularies import GRANITE, hub_tokenizer

TEXT = {"type": "string"}
ARGUMENTS = {"query": "tides", "paths": ["docs"], "options": {"depth": 1, "mode": "slow"}, "note": "None."}
CALL = f"<tool_call>\n{json.dumps({'name': 'tool_3', 'arguments': ARGUMENTS})}\n</tool_call>"


def integer(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


# In each, what the user says does not fit the schema as it stands.
AWKWARD = [
    ("open_ticket", closed(id=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}), "Open ticket abc 42."),
    ("set_heating", closed(mode={"enum": ["ECO_1", "BOOST_2", "OFF_0"]}), "Put the heating on economy."),
    ("set_volume", closed(level=integer(1, 10)), "Set the volume to 75 percent."),
    ("book_day", closed(day=TEXT | {"format": "date"}), "Book the third of May, 2027, at noon."),
    ("add_tags", closed(tags={"type": "array", "items": TEXT, "maxItems": 2}), "Add the tags red, big, old and wet."),
    ("rename", closed(title=TEXT | {"maxLength": 8}), "Rename it to Quarterly revenue report."),
    ("move_to", closed(at={"type": "array", "prefixItems": [integer(0, 9)] * 2, "items": False}), "Move to 3, 14, 2."),
    ("pay", closed(by={"anyOf": [closed(card=integer(1000, 9999)), closed(cash={"const": True})]}), "Pay by card 77."),
    ("dim", closed(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1}), "Dim the light to 40%."),
    ("add_user", closed(user=closed(name=TEXT, age={"type": ["integer", "null"]})), "Add the user Ann, from Oslo."),
]


@contextmanager
def serving(*flags):
    port = free_port()
    command = [sys.executable, "-m", "unspool", "serve", GRANITE, "--port", port, *flags]
    with running(command, port) as process:
        yield f"http://127.0.0.1:{port}/v1/chat/completions", psutil.Process(process.pid)


@contextmanager
def llama_cpp():
    """The flags for a llama-server that runs Granite in 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        path, port = Path(folder, "granite.gguf"), free_port()
        subprocess.run(["llama-quantize", granite_gguf(), path, "Q8_0", "1"], check=True, capture_output=True)
        command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", port, "--no-webui", "--offline"]
        with running([*command, "-t", 1, "-np", 1, "-c", 1024], port):
            yield "--engine", "llamacpp", "--engine-url", f"http://127.0.0.1:{port}"


def complete(url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps(body).encode()) as reply:
        return json.load(reply)["choices"][0]


def verdict(schema, name, choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    if not all(call["name"] == name and checker.is_valid(json.loads(call["arguments"])) for call in calls):
        return "invalid call"
    if calls or choice["finish_reason"] == "length":
        return "valid calls" if calls else "cut"
    return "broken call" if "<tool_call>" in (choice["message"]["content"] or "") else "no call"


def granite(engine, seeds):
    """The same requests with and without `strict`, which is what asks for the grammar."""
    counts = {False: Counter(), True: Counter()}
    with ExitStack() as stack:
        url, _ = stack.enter_context(serving(*stack.enter_context(llama_cpp()) if engine == "llamacpp" else ()))
        for name, schema, question in AWKWARD:
            for strict in (False, True):
                for seed in range(seeds):
                    body = {"messages": [{"role": "user", "content": question}], "tools": [tool(name, schema, strict)]}
                    body |= {"temperature": 1.2, "seed": seed, "max_tokens": 56}
                    choice = complete(url, body)
                    counts[strict][found := verdict(schema, name, choice)] += 1
                    calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls") or ()]
                    print(name, strict, found, calls or repr(choice["message"]["content"]), flush=True)
    print(f"without the grammar: {dict(counts[False])}\nwith the grammar:    {dict(counts[True])}")
    return not counts[True]["invalid call"] and not counts[True]["broken call"]


def agent_tools(count, strict=True):
    """Each has four arguments, and about 700 bytes."""
    said = {"description": "What this argument means, in a sentence of the usual length."}

    def parameters(index):
        options = closed(depth=integer(0, index + 1) | said, mode={"enum": [f"fast{index}", "slow"]})
        paths = {"type": "array", "items": TEXT} | said
        return closed(query=TEXT | said, paths=paths, options=options, note=TEXT | {"maxLength": 40 + index})

    return [tool(f"tool_{index}", parameters(index), strict) for index in range(count)]


def cost():
    model, each = unspool.load(GRANITE), []
    model.grammar(agent_tools(1)).gbnf()
    for count in (30, 300, 1200):
        tools, start = agent_tools(count), time.process_time()
        size = len(model.grammar(tools).gbnf())
        each.append((time.process_time() - start) / count)
        print(f"{count} tools: {each[-1] * count * 1e3:.0f} ms to build and print {size // 1000} kB of GBNF")
    return server_share(model) <= 0.1 and max(each) < 2.5 * min(each)


def server_share(model, rounds=6, requests=20):
    """What grammars add to the server's CPU for 30 strict tools that it has seen, before a scripted llama.cpp."""
    engine, tools = LlamaCpp(model.vocabulary), agent_tools(30)
    engine.script, engine.context = hub_tokenizer(GRANITE).encode(CALL).ids, 32768
    seconds = Counter()
    with ExitStack() as stack:
        flags = ["--engine", "llamacpp", "--engine-url", stack.enter_context(scripted(engine.app)), "--constrain"]
        servers = {mode: stack.enter_context(serving(*flags, mode)) for mode in ("none", "auto")}
        for round in range(-1, rounds):
            for mode, (url, process) in servers.items():
                before = sum(process.cpu_times()[:2])
                for index in range(requests):
                    complete(url, {"messages": [{"role": "user", "content": f"Find {round} {index}"}], "tools": tools})
                assert ("grammar" in engine.bodies.pop()) == (mode == "auto")
                engine.bodies.clear()
                seconds[mode] += sum(process.cpu_times()[:2]) - before if round >= 0 else 0
    without, with_it = (seconds[mode] / rounds / requests * 1e3 for mode in servers)
    print(f"server CPU for a request with 30 tools: {without:.1f} ms without a grammar, {with_it:.1f} ms with one")
    return with_it / without - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cost", "granite"])
    parser.add_argument("engine", nargs="?", choices=["llamacpp", "transformers"], default="llamacpp")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    sys.exit(not (cost() if options.part == "cost" else granite(options.engine, options.seeds)))
