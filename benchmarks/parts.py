"""Who runs on what."""

import sys
from collections.abc import Callable
from functools import cache, partial

import workloads
from measuring import Bench, Cell, Contender
from trial import Workload
from workloads import PLACES, RUNS, SIZES

# By part, workload, tokens per step and contender.
Results = dict[tuple[str, str, int, Contender], Cell]
Maker = Callable[[str], Workload]


def _both_builds(name: str, function: str) -> tuple[Contender, Contender]:
    return Contender(name, "unspool", function, "compiled"), Contender(name, "unspool", function, "plain")


DECODER, PLAIN_DECODER = _both_builds("Decoder", "decode")
PARSER, PLAIN_PARSER = _both_builds("MessageParser", "parse")
CHAT, PLAIN_CHAT = _both_builds("ChatStream", "chat_stream")
POSTPROCESSOR, PLAIN_POSTPROCESSOR = _both_builds("Postprocessor", "postprocessor")
SPLINTR = Contender("splintr", "splintr", "decode")
TOKENIZERS = Contender("tokenizers", "tokenizers", "decode")
DECODING_ALONE = Contender("tokenizers, decoding alone", "tokenizers", "decode")
VLLM = Contender("vLLM's Python path", "vllm", "whole")

DECODERS = [DECODER, PLAIN_DECODER, SPLINTR, TOKENIZERS, Contender("transformers", "transformers", "decode")]
PARSERS = [
    PARSER,
    PLAIN_PARSER,
    *(Contender(name, name.lower(), "parse") for name in ("vLLM", "SGLang", "transformers")),
]
WHOLE_PATHS = [CHAT, POSTPROCESSOR, PLAIN_CHAT, PLAIN_POSTPROCESSOR, VLLM, DECODING_ALONE]

TEXTS: dict[str, Maker] = {"English": workloads.english, "CJK with emoji": workloads.cjk}
FORMATS = {"JSON": "hermes", "Tagged": "qwen3_coder"}
# A format for each argument reader.
READERS = {
    "json-object": "hermes",
    "header-json": "deepseek_v31",
    "tagged": "qwen3_coder",
    "nested-xml": "minimax_m3",
    "pythonic": "lfm2",
    "brace": "gemma4",
}
SHAPES = {"one string": workloads.code_argument, "a list of objects": workloads.rows_argument}


def measure(bench: Bench) -> Results:
    results: Results = {}
    largest = bench.effort.largest

    def compare(part: str, makers: dict[str, Maker], contenders: list[Contender], step: int = 1) -> None:
        keys = [(part, name, step, contender) for name in makers for contender in contenders]
        keys = [key for key in keys if bench.wants("{} {} step={} {}".format(*key))]
        if keys:
            print(f"{part}: {keys[0][1]}, {step} per step", file=sys.stderr)
        made = cache(lambda name: makers[name](name))
        timed = bench.pair if part in ("readers", "worst") else bench.compare
        cells = timed([(contender, made(name)) for _, name, _, contender in keys], step)
        results.update(zip(keys, cells, strict=True))

    turns = {**TEXTS, "Reasoning, then an answer": workloads.reasoning}
    for kind, calls in FORMATS.items():
        for label, size in SIZES.items():
            if size <= SIZES[largest]:
                turns[f"{kind} argument, {label}"] = cache(partial(workloads.code_argument, calls=calls, size=size))
    for part, makers, contenders in [
        ("whole", turns, WHOLE_PATHS),
        ("decoding", TEXTS, DECODERS),
        ("parsing", turns, PARSERS),
    ]:
        for step in (1, 8):
            for name, maker in makers.items():
                compare(part, {name: maker}, contenders, step)

    for reader, calls in READERS.items():
        for shape, make in SHAPES.items():
            pair = {f"{reader}, {shape}: {n}": partial(make, calls=calls, size=SIZES[n]) for n in ("10 KB", largest)}
            compare("readers", pair, [CHAT])

    # About as many tokens as the two arguments have.
    lengths = [3_000, SIZES[largest] * 3 // 10]
    for run in RUNS:
        for place in PLACES if run != "stop string prefixes" else ["content"]:
            make = partial(workloads.long_run, run=run, place=place)
            compare("worst", {f"{run} in {place}: {n:,} tokens": partial(make, tokens=n) for n in lengths}, [CHAT])
    return results


def pairs(results: Results, part: str) -> dict[str, tuple[Cell, Cell]]:
    """The short and the long run of each case, in a part that measures growth."""
    cases: dict[str, list[Cell]] = {}
    for (owner, name, _, _), cell in results.items():
        if owner == part:
            cases.setdefault(name.rpartition(": ")[0], []).append(cell)
    return {name: (cells[0], cells[1]) for name, cells in cases.items() if len(cells) == 2}
