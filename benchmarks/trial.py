"""One contender's run over one workload: what it is given, how it is timed, and how its answer is read."""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import length_hint
from pathlib import Path
from typing import Any

import orjson

STOP = "\nObservation:"
TOOL = {
    "name": "write_file",
    "description": "Write text, or rows of a table, to a file.",
    "parameters": {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "content": {"type": "string"},
            "rows": {
                "type": "array",
                "items": {"type": "object", "properties": {"id": {"type": "integer"}, "name": {"type": "string"}}},
            },
        },
        "required": ["path"],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]
MESSAGES = [{"role": "user", "content": "Please go ahead."}]
REQUEST = {"model": "bench", "messages": MESSAGES, "tools": TOOLS, "stop": [STOP], "stream": True}


@dataclass(frozen=True)
class Answer:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)

    @classmethod
    def from_deltas(cls, deltas: Iterable[dict[str, Any]]) -> "Answer":
        """Adds up OpenAI deltas. Whitespace around the reasoning and the content is forgiven."""
        reasoning, content, calls = [], [], {}
        for delta in deltas:
            reasoning.append(delta.get("reasoning_content") or delta.get("reasoning") or "")
            content.append(delta.get("content") or "")
            for call in delta.get("tool_calls") or ():
                name, arguments = calls.setdefault(call["index"], ([], []))
                name.append(call["function"].get("name") or "")
                arguments.append(call["function"].get("arguments") or "")
        whole = [("".join(name), orjson.loads("".join(arguments))) for name, arguments in calls.values()]
        return cls("".join(reasoning).strip(), "".join(content).strip(), whole)

    @classmethod
    def from_frames(cls, stream: str) -> "Answer":
        *frames, last = stream.removesuffix("\n\n").split("\n\n")
        if last != "data: [DONE]":
            raise ValueError("the stream does not end with [DONE]")
        chunks = (orjson.loads(frame.removeprefix("data: ")) for frame in frames)
        return cls.from_deltas(choice["delta"] for chunk in chunks for choice in chunk["choices"])


@dataclass(frozen=True)
class Workload:
    """`ids` end with the end token. `pieces` has the text of each, and `text` is all of it."""

    name: str
    tokenizer: Path
    calls: str
    prompt: str
    prompt_ids: list[int]
    ids: list[int]
    pieces: list[str]
    text: str
    answer: Answer


class Trial:
    """A contender opens its stream and makes its inputs, then takes them from `start`, and calls `stop`.

    It hands each output to `keep`. Only a run that will be checked stores them, since a list of a million frames
    costs more in page faults than some contenders take to write them.
    """

    def __init__(self, workload: Workload, step: int, cap: float, checked: bool) -> None:
        self.workload = workload
        self.step = step
        self.outputs: deque[Any] = deque(maxlen=None if checked else 0)
        self.keep = self.outputs.append
        self.capped = False
        self.tokens = len(workload.ids)
        self.seconds = 0.0
        self._cap = cap

    def id_steps(self) -> list[list[int]]:
        return self._cut(self.workload.ids)

    def text_steps(self) -> list[str]:
        return ["".join(pieces) for pieces in self._cut(self.workload.pieces)]

    def start(self, inputs: list[Any]) -> Iterator[Any]:
        """Starts the clock. At the cap it stops, and the inputs run out: that costs nothing per step."""
        remaining = iter(inputs)

        def cap(*_: object) -> None:
            # The timer counts wall time, since one that counts CPU time makes Linux's CPU clock coarse.
            if (left := self._cap - (time.process_time() - self._started)) > 0.01:
                signal.setitimer(signal.ITIMER_REAL, left)
                return
            self.stop()
            self.capped = True
            self.tokens = min(self.tokens, max(1, len(inputs) - length_hint(remaining)) * self.step)
            inputs.clear()

        signal.signal(signal.SIGALRM, cap)
        signal.setitimer(signal.ITIMER_REAL, self._cap)
        self._started = time.process_time()
        return remaining

    def stop(self) -> None:
        if not self.capped:
            self.seconds = time.process_time() - self._started
        self.cancel()

    def cancel(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)

    def run(self, feed: Callable[[Any], Any], inputs: list[Any], finish: Callable[[], Any] | None = None) -> None:
        keep = self.keep
        for item in self.start(inputs):
            keep(feed(item))
        if finish:
            keep(finish())
        self.stop()

    def _cut(self, items: Sequence[Any]) -> list[Any]:
        return [items[start : start + self.step] for start in range(0, len(items), self.step)]
