"""Parsers for text that is still arriving. The built-in ones wrap a `MessageParser`."""

import json
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from unspool.errors import FormatError, InputError
from unspool.events import CallArguments, CallStart, Content, Event, Reasoning
from unspool.formats import Format, ReasoningSyntax
from unspool.formats.lookup import get_format
from unspool.parsing.parser import MessageParser
from unspool.signatures import ToolDefinitions
from unspool.streamers.base import Ending, StreamingStatus, as_status


class IncrementalParser:
    """The base of all parsers in a `TextParserStreamer`. A subclass needs only `parse`."""

    _status = StreamingStatus.RUNNING

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        """Put what is found into `delta_message`, and return the text to pass on to the next parser."""
        raise NotImplementedError

    def flush(self, delta_message: dict[str, Any], finish_reason: Ending = "stop") -> str:
        """Do as `parse` does for the text that is still buffered, now that the output has ended."""
        return ""

    def reset(self) -> None:
        """Forget the last generation."""
        self._status = StreamingStatus.RUNNING

    def get_status(self) -> StreamingStatus:
        """The status that was last set. The streamer asks for it after each piece of text."""
        return self._status

    def set_status(self, status: StreamingStatus) -> None:
        """Set the status. Anything but RUNNING stops the generation."""
        self._status = as_status(status)


class FormatParser(IncrementalParser):
    """Moves a format's reasoning to "reasoning_content" and its calls to "tool_calls", and passes the content on."""

    def __init__(self, format: Format, tools: ToolDefinitions = None) -> None:
        self.format = format
        self._tools = tools
        self._parser = MessageParser(format, tools, "", None)

    def _start_after(self, prompt: str) -> None:
        """Start a new output after this text, whose end may have opened the reasoning or a call."""
        self._parser = MessageParser(self.format, self._tools, prompt, None)

    def reset(self) -> None:
        super().reset()
        self._start_after("")

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        return self._distribute(self._parser.feed(delta_text), delta_message)

    def flush(self, delta_message: dict[str, Any], finish_reason: Ending = "stop") -> str:
        content = self._distribute(self._parser.finish(finish_reason), delta_message)
        if self.format.reasoning or self.format.channels:
            delta_message.setdefault("reasoning_content", "")
        for problem in self._parser.message.problems:
            entry = {"kind": problem.kind, "raw": problem.raw, "detail": problem.detail}
            delta_message.setdefault("problems", []).append(entry)
        self._start_after("")
        return content

    def _distribute(self, events: list[Event], delta_message: dict[str, Any]) -> str:
        """Put the events' reasoning and calls into the delta message, and return their content."""
        content, reasoning = [], []
        for event in events:
            match event:
                case Content(text):
                    content.append(text)
                case Reasoning(text):
                    reasoning.append(text)
                case CallStart(_, id, name):
                    call = {"id": id, "name": name}
                case CallArguments(_, text):  # every call is buffered, and so comes in one piece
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

    def _start_after(self, prompt: str) -> None:
        if not self._expect_open_tag:
            prompt = ""
        super()._start_after(prompt)

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        content = super().parse(delta_message, delta_text)
        return delta_text if self._keep_original_content else content

    def flush(self, delta_message: dict[str, Any], finish_reason: Ending = "stop") -> str:
        content = super().flush(delta_message, finish_reason)
        return "" if self._keep_original_content else content


class DeepSeekR1ReasoningIncrementalParser(ReasoningIncrementalParser):
    """A `ReasoningIncrementalParser` for outputs that start in reasoning."""

    def __init__(self) -> None:
        super().__init__(expect_open_tag=False)


class Phi4ReasoningIncrementalParser(ReasoningIncrementalParser):
    """A `ReasoningIncrementalParser` for outputs that open their reasoning with `<think>`."""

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
    cls.__name__: cls
    for cls in (ReasoningIncrementalParser, DeepSeekR1ReasoningIncrementalParser, Phi4ReasoningIncrementalParser)
}


def resolve_parsers(parsers: Iterable[IncrementalParser | str]) -> list[IncrementalParser]:
    """Replace each name among the parsers by a parser.

    A reasoning format's name and then a call format's make one parser, which can tell a rehearsal from a call.
    """
    if isinstance(parsers, str | IncrementalParser):
        parsers = [parsers]
    waiting = deque(parsers)
    resolved: list[IncrementalParser] = []
    while waiting:
        parser = waiting.popleft()
        if isinstance(parser, IncrementalParser):
            resolved.append(parser)
        elif not isinstance(parser, str):
            raise InputError(
                f"A parser is an instance of unspool.streamers.IncrementalParser or a name, not {parser!r}."
            )
        elif waiting and isinstance(waiting[0], str) and (both := _find(calls=waiting[0], reasoning=parser)):
            waiting.popleft()
            resolved.append(FormatParser(both))
        else:
            resolved.append(_parser_named(parser))
    return resolved


def _parser_named(name: str) -> IncrementalParser:
    """Make the parser for the name of a class, a call format or a reasoning format, looked for in that order."""
    if name in _CLASSES:
        return _CLASSES[name]()
    format = _find(calls=name) or _find(reasoning=name)
    if format is None:
        raise FormatError(
            f"There is no parser called {name!r}. Name a format, such as 'think' or 'hermes' "
            "(`unspool formats` lists them), or a class, such as 'Phi4ReasoningIncrementalParser'."
        )
    return FormatParser(format)


def _find(calls: str | None = None, reasoning: str | None = None) -> Format | None:
    try:
        return get_format(calls, reasoning)
    except FormatError:
        return None


def reasoning_format(expect_open_tag: bool, open_tag: str, close_tag: str) -> Format:
    """The format that a reasoning parser's arguments describe."""
    return Format(reasoning=ReasoningSyntax(open_tag, close_tag, starts_open=not expect_open_tag))


def load_arguments(text: str) -> Any:
    """Turn a call's JSON arguments into Python values."""
    return json.loads(text, parse_int=_integer)


def _integer(digits: str) -> int | Decimal:
    """Read an integer, as a Decimal if Python would refuse it for its length: no model output may raise."""
    if 0 < sys.get_int_max_str_digits() < len(digits):
        return Decimal(digits)
    return int(digits)
