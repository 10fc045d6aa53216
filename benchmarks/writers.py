"""What `ResponseStream` and `MessageStream` cost per token, as a multiple of `ChatStream` on the same ids.

    python benchmarks/writers.py

It runs the unspool that is installed, and needs `orjson` and `transformers`. docs/benchmarks.md has the method.
"""

import statistics
import sys
import time

import workloads
from trial import MESSAGES, REQUEST, STOP, TOOL

import unspool
from unspool.anthropic import MessageStream
from unspool.openai import ChatStream, ResponseStream

TARGET, ROUNDS = 1.5, 31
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
        model = unspool.load(workload.tokenizer, unspool.get_format(workload.calls, "think"))
        rounds = [[seconds(kind, model, workload) for kind in REQUESTS] for _ in range(ROUNDS)]
        ratios = [statistics.median(each[column] / each[0] for each in rounds) for column in (1, 2)]
        chat, worst = statistics.median(each[0] for each in rounds), max(worst, *ratios)
        print(f"| {workload.name} | {chat * 1e9:,.0f} | {ratios[0]:.2f}× | {ratios[1]:.2f}× |")
    sys.exit(f"Missed the target of {TARGET}×." if worst > TARGET else 0)


if __name__ == "__main__":
    main()
