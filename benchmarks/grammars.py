"""What grammars cost, and what they do for a real model. Run it from the repository's root, with the extra `test-all`.

python -m benchmarks.grammars cost                        # fails if a figure misses its mark
python -m benchmarks.grammars masks                       # the same; needs xgrammar
python -m benchmarks.grammars granite llamacpp --seeds 2  # needs llama-server and llama-quantize
python -m benchmarks.grammars granite transformers --seeds 1
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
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
from tests.support.vocabularies import GRANITE, hub_tokenizer, vocabulary_of
from unspool.formats.writing import write_turn

TEXT = {"type": "string"}
ARGUMENTS = {"query": "tides", "paths": ["docs"], "options": {"depth": 1, "mode": "slow"}, "note": "None."}
CALL = f"<tool_call>\n{json.dumps({'name': 'tool_3', 'arguments': ARGUMENTS})}\n</tool_call>"
PROSE = (
    "The table is read in two places, and only one of them knows about summer time. I will read the file first, then "
    "write the helper and run its tests (about 40, so a < 2 s job). After that I will look for open issues.\n\n"
)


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
                    try:
                        choice = complete(url, body)
                    except urllib.error.HTTPError as error:  # the server's own check of a strict call
                        counts[strict]["invalid call"] += 1
                        print(name, strict, error.read().decode(), flush=True)
                        continue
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


def coding_tools(count):
    """Tools like a coding agent's and an MCP server's, and a call of each kind."""
    whole, flag, name = {"type": "integer"}, {"type": "boolean"}, TEXT | {"minLength": 1}
    edit = closed(old=TEXT, new=TEXT)
    code = 'def tide(port):\n    """The next high water, as "HH:MM"."""\n    return TABLE[port.upper()].next(now())\n'
    kinds = [
        ({"path": name, "offset": integer(0, 100_000), "limit": whole}, {"path": "src/tides/table.py", "offset": 120}),
        ({"path": name, "content": TEXT}, {"path": "src/tides/next.py", "content": code * 3}),
        (
            {"path": name, "edits": {"type": "array", "items": edit}, "dry_run": flag},
            {"path": "README.md", "edits": [{"old": "Tides of Oban", "new": "Tides of <any> port"}], "dry_run": False},
        ),
        (
            {"command": TEXT, "summary": TEXT | {"maxLength": 200}, "timeout": {"type": "number", "minimum": 1}},
            {"command": "pytest -q tests/test_table.py | tail -5", "summary": "Run the table's tests", "timeout": 90},
        ),
        (
            {
                "owner": TEXT,
                "repo": TEXT,
                "state": {"enum": ["open", "closed"]},
                "labels": {"type": "array", "items": TEXT},
            }
            | {"since": TEXT | {"format": "date"}, "sort": TEXT, "page": integer(1, 100), "draft": flag},
            {
                "owner": "acme",
                "repo": "tides",
                "state": "open",
                "labels": ["bug", "help wanted"],
                "since": "2026-03-01",
            },
        ),
    ]
    tools, calls = [], []
    for index in range(count):
        properties, arguments = kinds[index % len(kinds)]
        own = {f"option_{index}": flag}
        tools.append(tool(f"tool_{index}", closed(**properties, **own) | {"required": list(properties)[:1]}))
        calls.append((f"tool_{index}", arguments))
    return tools, calls[: len(kinds)]


def native_tag(tools, style):
    """xgrammar's own structural tag for the tools, as the engines' frontends build it."""
    tags = []
    for each in tools:
        name, schema = each["function"]["name"], each["function"]["parameters"]
        begin, end = f'<tool_call>\n{{"name": "{name}", "arguments": ', "}\n</tool_call>"
        if style == "qwen_xml":
            begin, end = f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"
        tags.append(
            {"begin": begin, "content": {"type": "json_schema", "json_schema": schema, "style": style}, "end": end}
        )
    format = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags}
    return json.dumps({"type": "structural_tag", "format": format})


def mask_seconds(xgrammar, vocabulary, tag, ids, rounds=3):
    """The CPU time to compile a tag, and that of the mask before each token: the least of some rounds."""
    start = time.process_time()
    compiled = xgrammar.GrammarCompiler(vocabulary, max_threads=1).compile_structural_tag(tag)
    compiling = time.process_time() - start
    mask, seconds = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size), [math.inf] * len(ids)
    for _ in range(rounds):
        matcher = xgrammar.GrammarMatcher(compiled)
        for index, token in enumerate(ids):
            start = time.thread_time()
            matcher.fill_next_token_bitmask(mask)
            seconds[index] = min(seconds[index], time.thread_time() - start)
            assert matcher.accept_token(token), f"the grammar refuses token {index}"
    return compiling, seconds


def masks():
    """xgrammar's masks over Granite's vocabulary for prose and five calls, under our grammar and under its own."""
    import xgrammar

    tokenizer = hub_tokenizer(GRANITE)
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    ends = list(vocabulary_of(GRANITE).end_ids)
    vocabulary = xgrammar.TokenizerInfo(tokens, xgrammar.VocabType.BYTE_LEVEL, stop_token_ids=ends)
    tools, calls = coding_tools(30)
    is_within_marks = True
    for name, style in (("hermes", "json"), ("qwen3_coder", "qwen_xml")):
        model = unspool.Model(vocabulary_of(GRANITE), unspool.get_format(name))
        text = PROSE + "\n".join(write_turn(model.format, calls=[call]) for call in calls)
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        figures = []
        for whose, tag in (("ours", model.grammar(tools).structural_tag()), ("its own", native_tag(tools, style))):
            compiling, seconds = mask_seconds(xgrammar, vocabulary, tag, ids)
            mean, worst = statistics.mean(seconds), max(seconds)
            figures.append((mean, worst))
            masks = f"{len(ids)} masks of {mean * 1e6:.0f} µs, and at worst {worst * 1e6:.0f} µs"
            print(f"{name}, {whose}: {compiling * 1e3:.0f} ms to compile, and {masks}", flush=True)
        (mean, worst), (own_mean, own_worst) = figures
        print(f"{name}: {mean / own_mean:.2g} times its mean, and {worst / own_worst:.2g} times its worst")
        is_within_marks &= mean <= 8 * own_mean and worst <= 20 * own_worst
    return is_within_marks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cost", "masks", "granite"])
    parser.add_argument("engine", nargs="?", choices=["llamacpp", "transformers"], default="llamacpp")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    parts = {"cost": cost, "masks": masks, "granite": lambda: granite(options.engine, options.seeds)}
    sys.exit(not parts[options.part]())
