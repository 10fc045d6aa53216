"""Parsers for text that is still arriving. The built-in ones are shells over `MessageParser`."""

import json
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from unspool.errors import FormatError, InputError
from unspool.events import CallArguments, CallStart, Content, Event, Reasoning
from unspool.formats import Format, ReasoningSyntax
from unspool.formats.lookup import get_format
from unspool.parsing import MessageParser
from unspool.signatures import ToolDefinitions
from unspool.streamers.base import Ending, StreamingStatus, as_status


class IncrementalParser:
    """The base of all parsers in a `TextParserStreamer`. A subclass needs only `parse`."""

    _status = StreamingStatus.RUNNING

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        """Puts what it finds into `delta_message`, and returns the text to pass on to the next parser."""
        raise NotImplementedError

    def flush(self, delta_message: dict[str, Any], finish_reason: Ending = "stop") -> str:
        """The output has ended: like `parse`, for whatever was held back."""
        return ""

    def reset(self) -> None:
        """Forgets the last generation."""
        self._status = StreamingStatus.RUNNING

    def get_status(self) -> StreamingStatus:
        return self._status

    def set_status(self, status: StreamingStatus) -> None:
        """Anything but RUNNING stops the generation."""
        self._status = as_status(status)


class FormatParser(IncrementalParser):
    """Moves a format's reasoning to "reasoning_content" and its calls to "tool_calls", and passes the content on."""

    def __init__(self, format: Format, tools: ToolDefinitions = None) -> None:
        self.format = format
        self._tools = tools
        self._parser = MessageParser(format, tools, "", None)

    def continue_prompt(self, prompt: str) -> None:
        """The next output follows this text, whose end may have opened the reasoning or a call."""
        self._parser = MessageParser(self.format, self._tools, prompt, None)

    def reset(self) -> None:
        super().reset()
        self.continue_prompt("")

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        return self._sort(self._parser.feed(delta_text), delta_message)

    def flush(self, delta_message: dict[str, Any], finish_reason: Ending = "stop") -> str:
        content = self._sort(self._parser.finish(finish_reason), delta_message)
        if self.format.reasoning or self.format.channels:
            delta_message.setdefault("reasoning_content", "")
        for problem in self._parser.message.problems:
            entry = {"kind": problem.kind, "raw": problem.raw, "detail": problem.detail}
            delta_message.setdefault("problems", []).append(entry)
        self.continue_prompt("")
        return content

    def _sort(self, events: list[Event], delta_message: dict[str, Any]) -> str:
        content, reasoning = [], []
        for event in events:
            match event:
                case Content(text):
                    content.append(text)
                case Reasoning(text):
                    reasoning.append(text)
                case CallStart(_, id, name):
                    call = {"id": id, "name": name}
                case CallArguments(_, text):  # every call is held, and so comes in one piece
                    self._add_call(call | {"arguments": load_arguments(text)}, delta_message)
        if reasoning:
            delta_message["reasoning_content"] = delta_message.get("reasoning_content", "") + "".join(reasoning)
        return "".join(content)

    def _add_call(self, call: dict[str, Any], delta_message: dict[str, Any]) -> None:
        delta_message.setdefault("tool_calls", []).append(call)


class ReasoningIncrementalParser(FormatParser):
    """Sets "reasoning_content". Without `expect_open_tag`, an output starts in reasoning, whatever its prompt."""

    def __init__(
        self,
        expect_open_tag: bool = True,
        keep_original_content: bool = True,
        open_tag: str = "<think>",
        close_tag: str = "</think>",
    ) -> None:
        self._expect_open_tag = expect_open_tag
        self._keep_original_content = keep_original_content
        super().__init__(reasoning_format(expect_open_tag, open_tag, close_tag))

    def continue_prompt(self, prompt: str) -> None:
        super().continue_prompt(prompt if self._expect_open_tag else "")

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        content = super().parse(delta_message, delta_text)
        return delta_text if self._keep_original_content else content

    def flush(self, delta_message: dict[str, Any], finish_reason: Ending = "stop") -> str:
        content = super().flush(delta_message, finish_reason)
        return "" if self._keep_original_content else content


class DeepSeekR1ReasoningIncrementalParser(ReasoningIncrementalParser):
    def __init__(self) -> None:
        super().__init__(expect_open_tag=False)


class Phi4ReasoningIncrementalParser(ReasoningIncrementalParser):
    def __init__(self) -> None:
        super().__init__(expect_open_tag=True)


class ToolCallIncrementalParser(FormatParser):
    """Adds each complete call to "tool_calls", as a dict with an "id", a "name" and its "arguments".

    `format` is the name of a call format, or any `Format`, whose reasoning is then read too. `tools` are OpenAI tool
    definitions. With `stop_on_call`, the first call ends the generation with TOOL_CALL_STOP.
    """

    def __init__(self, format: str | Format, tools: ToolDefinitions = None, *, stop_on_call: bool = False) -> None:
        self._stop_on_call = stop_on_call
        super().__init__(get_format(format), tools)

    def _add_call(self, call: dict[str, Any], delta_message: dict[str, Any]) -> None:
        super()._add_call(call, delta_message)
        if self._stop_on_call:
            self.set_status(StreamingStatus.TOOL_CALL_STOP)


_CLASSES = {
    name: cls
    for cls in (ReasoningIncrementalParser, DeepSeekR1ReasoningIncrementalParser, Phi4ReasoningIncrementalParser)
    for name in (cls.__name__, cls.__name__.replace("Incremental", ""))
}


# A name for both calls and reasoning means calls, but pairs as reasoning. Programs rely on these exceptions.
_MEAN_REASONING = {
    *("mimo", "dots", "zaya", "olmo3", "step3", "interns1", "xing4_0", "gigachat35", "gigachat4", "iquest_q1")
}
_MEAN_CALLS = {"granite", "hunyuan_a13b"}


def resolve_parsers(parsers: Iterable[IncrementalParser | str]) -> list[IncrementalParser]:
    """A reasoning format's name and then a call format's make one parser, which can tell a rehearsal from a call."""
    left = [parsers] if isinstance(parsers, str | IncrementalParser) else list(parsers)
    resolved: list[IncrementalParser] = []
    while left:
        parser = left.pop(0)
        if isinstance(parser, IncrementalParser):
            resolved.append(parser)
        elif not isinstance(parser, str):
            raise InputError(
                f"A parser is an instance of unspool.streamers.IncrementalParser or a name, not {parser!r}."
            )
        elif parser in _CLASSES:
            resolved.append(_CLASSES[parser]())
        elif left and _may_pair(parser, left[0]) and (both := _find(calls=str(left[0]), reasoning=parser)):
            left.pop(0)
            resolved.append(FormatParser(both))
        elif format := (parser not in _MEAN_REASONING and _find(calls=parser)) or _find(reasoning=parser):
            resolved.append(FormatParser(format))
        else:
            raise FormatError(
                f"There is no parser called {parser!r}. Name a format, such as 'think' or 'hermes' "
                "(`unspool formats` lists them), or a class, such as 'Phi4ReasoningIncrementalParser'."
            )
    return resolved


def _may_pair(reasoning: str, calls: object) -> bool:
    return isinstance(calls, str) and (reasoning not in _MEAN_CALLS or calls == reasoning)


def _find(calls: str | None = None, reasoning: str | None = None) -> Format | None:
    try:
        return get_format(calls, reasoning)
    except FormatError:
        return None


def reasoning_format(expect_open_tag: bool, open_tag: str, close_tag: str) -> Format:
    return Format(reasoning=ReasoningSyntax(open_tag, close_tag, starts_open=not expect_open_tag))


def load_arguments(text: str) -> Any:
    return json.loads(text, parse_int=_integer)


def _integer(digits: str) -> int | Decimal:
    """Python refuses to read a very long integer, but no model output may raise."""
    limit = sys.get_int_max_str_digits()
    return Decimal(digits) if 0 < limit < len(digits) else int(digits)
