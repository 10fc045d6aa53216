"""What `ResponseStream` and `MessageStream` cost per token, and `ChatStream` with logprobs, beside a plain token.

    python benchmarks/writers.py

It runs the unspool that is installed, and needs `orjson` and `transformers`. docs/benchmarks.md has the method.
"""

import random
import statistics
import sys
import time
from array import array

import orjson
import workloads
from trial import MESSAGES, REQUEST, STOP, TOOL

import unspool
from unspool.anthropic import MessageStream
from unspool.openai import ChatStream, ResponseStream, TokenLogprobs

TARGET, ROUNDS = 1.5, 31
# 5 µs where a plain token costs 0.7.
LOGPROBS_TARGET, TOP = 5 / 0.7, 5
WITH_LOGPROBS = {**REQUEST, "logprobs": True, "top_logprobs": TOP}
FUNCTION = {"type": "function", **TOOL}
ANTHROPIC_TOOL = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": TOOL["parameters"]}
REQUESTS = {
    ChatStream: REQUEST,
    ResponseStream: {"model": "bench", "input": MESSAGES, "tools": [FUNCTION], "stop": [STOP]},
    MessageStream: {"model": "bench", "messages": MESSAGES, "tools": [ANTHROPIC_TOOL], "stop_sequences": [STOP]},
}


def seconds(kind, model, workload):
    """Per token, one a call, through the last frame."""
    stream, steps = kind(model, REQUESTS[kind], workload.prompt_ids), [[token] for token in workload.ids]
    feed, started = stream.feed, time.process_time()
    for step in steps:
        feed(step)
    stream.finish()
    spent, message = time.process_time() - started, stream.message()
    if (message.content, len(message.tool_calls)) != (workload.answer.content, len(workload.answer.calls)):
        sys.exit(f"{kind.__name__} gave a wrong answer.")
    return spent / len(steps)


def seconds_with_logprobs(model, workload, steps):
    stream = ChatStream(model, WITH_LOGPROBS, workload.prompt_ids)
    feed, started = stream.feed, time.process_time()
    for ids, logprobs in steps:
        feed(ids, 0, logprobs)
    stream.finish()
    return (time.process_time() - started) / len(steps)


def check_logprobs(model, workload, steps):
    stream = ChatStream(model, WITH_LOGPROBS, workload.prompt_ids)
    frames = [*(stream.feed(ids, 0, logprobs) for ids, logprobs in steps), stream.finish()]
    chunks = [orjson.loads(frame[6:]) for frame in b"".join(frames).split(b"\n\n") if frame.startswith(b"data: {")]
    entries = [entry for chunk in chunks for entry in (chunk["choices"][0].get("logprobs") or {}).get("content") or ()]
    sent = [[each["logprob"] for each in entry["top_logprobs"]] for entry in entries]
    given = [[value for _, value in logprobs[0].top] for _, logprobs in steps]
    if sent not in (given, given[:-1]):  # the end token may be left out
        sys.exit("ChatStream gave wrong logprobs.")


def scored(ids):
    """Each id with alternatives from the same text, and with values as long as a 32-bit engine's."""
    dice = random.Random(0)
    for token in ids:
        values = array("f", sorted((-dice.expovariate(0.3) for _ in range(TOP)), reverse=True))
        top = list(zip([token, *dice.sample(ids, TOP - 1)], values, strict=True))
        yield [token], [TokenLogprobs(values[0], top)]


def logprobs_ratio(workload):
    model, steps = load(workload), list(scored(workload.ids))
    check_logprobs(model, workload, steps)
    rounds = [
        (seconds(ChatStream, model, workload), seconds_with_logprobs(model, workload, steps)) for _ in range(ROUNDS)
    ]
    plain, scores = (statistics.median(column) * 1e6 for column in zip(*rounds, strict=True))
    ratio = statistics.median(scores / plain for plain, scores in rounds)
    print(f"\n{workload.name} with top-{TOP} logprobs: {scores:.2f} µs a token against {plain:.2f}, or {ratio:.1f}×.")
    return ratio


def load(workload):
    return unspool.load(workload.tokenizer, unspool.get_format(workload.calls, "think"))


def main():
    cases = [
        workloads.english("English"),
        workloads.cjk("CJK with emoji"),
        workloads.reasoning("Reasoning, then an answer"),
    ]
    for label, calls in (("JSON", "hermes"), ("Tagged", "qwen3_coder")):
        cases += [
            workloads.code_argument(f"{label} argument, {n}", calls, workloads.SIZES[n]) for n in ("1 KB", "100 KB")
        ]
    print("| Workload | `ChatStream`, ns | `ResponseStream` | `MessageStream` |\n| --- | ---: | ---: | ---: |")
    worst = 0
    for workload in cases:
        model = load(workload)
        rounds = [[seconds(kind, model, workload) for kind in REQUESTS] for _ in range(ROUNDS)]
        ratios = [statistics.median(each[column] / each[0] for each in rounds) for column in (1, 2)]
        chat, worst = statistics.median(each[0] for each in rounds), max(worst, *ratios)
        print(f"| {workload.name} | {chat * 1e9:,.0f} | {ratios[0]:.2f}× | {ratios[1]:.2f}× |")
    results = {TARGET: worst, LOGPROBS_TARGET: logprobs_ratio(cases[0])}
    missed = [f"Missed the target of {target:.1f}×." for target, ratio in results.items() if ratio > target]
    sys.exit(" ".join(missed) or 0)


if __name__ == "__main__":
    main()
