from collections.abc import Iterator
from typing import Any

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from trial import TOOLS, Answer, Trial

from contenders import Reader

# SGLang has two parsers for the JSON format. This one is for Qwen's spelling, which the workloads have.
NAMES = {"hermes": "qwen"}


def parse(trial: Trial) -> Reader:
    workload = trial.workload
    thoughts = ReasoningParser("qwen3", force_reasoning=bool(workload.answer.reasoning))
    calls = FunctionCallParser([Tool(**tool) for tool in TOOLS], NAMES.get(workload.calls, workload.calls))

    def feed(text: str) -> Any:
        reasoning, rest = thoughts.parse_stream_chunk(text)
        return reasoning, calls.parse_stream_segments(rest) if rest else ()

    def finish() -> Any:
        reasoning, rest = thoughts.parse_stream_end()
        return reasoning, calls.parse_stream_segments(rest or "", finished=True)

    trial.run(feed, trial.text_steps(), finish)
    return lambda: Answer.from_deltas(_deltas(trial))


def _deltas(trial: Trial) -> Iterator[dict[str, Any]]:
    for reasoning, segments in trial.outputs:
        yield {"reasoning": reasoning}
        for content, calls in segments:
            pieces = [{"index": c.tool_index, "function": {"name": c.name, "arguments": c.parameters}} for c in calls]
            yield {"content": content, "tool_calls": pieces}
