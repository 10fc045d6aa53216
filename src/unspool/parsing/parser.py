"""Text in, events and a message out."""

from typing import Any, final

from unspool.events import Event
from unspool.formats.format import Format
from unspool.message import Message, Phase, Problem
from unspool.parsing.machine import Machine
from unspool.parsing.options import Options, already_finished, as_format, as_text, is_truncated, not_copyable
from unspool.parsing.rules import rules_for_text
from unspool.parsing.sink import EventSink
from unspool.parsing.tools import as_tools
from unspool.signatures import Checked, ToolDefinitions


@final
class MessageParser:
    """Reads one output, in pieces of any size.

    `tools` are OpenAI tool definitions: None if they are unknown, and empty if none were offered. The end of
    `prompt` says whether the output starts in reasoning or inside a call. A call is buffered until it is
    complete or runs past `hold` characters; then its arguments stream. None buffers every call.
    """

    def __init__(
        self,
        format: Checked[Format],
        tools: ToolDefinitions = None,
        prompt: Checked[str | None] = "",
        hold: Checked[int | None] = 512,
        *,
        validate: Checked[bool] = False,
    ) -> None:
        text = as_text("" if prompt is None else prompt, "prompt")
        options = Options(as_tools(tools, bool(validate)), prompt=text, hold=hold)
        rules = rules_for_text(as_format(format), options.tools.callable)
        self._sink = EventSink()
        self._machine = Machine(rules, self._sink, options, text or None, history=text)

    def feed(self, text: Checked[str]) -> list[Event]:
        """Take the next piece of the output, and return the events that are ready."""
        if self._machine.finish_reason is not None:
            raise already_finished()
        self._machine.push(as_text(text, "text"))
        self._machine.flush()
        return self._sink.drain()

    def finish(self, finish_reason: Checked[str | None] = "stop") -> list[Event]:
        """End the output, with "stop", "length" or None to tell by its end, and release all that is buffered."""
        truncated = is_truncated(finish_reason)
        if self._machine.finish_reason is None:
            self._machine.finish(truncated)
        return self._sink.drain()

    @property
    def phase(self) -> Phase:
        """What the next text belongs to, from the prompt on: "content", "reasoning" or "call"."""
        return self._machine.phase()

    @property
    def message(self) -> Message:
        """The message so far; after `finish`, all of it."""
        machine = self._machine
        output = machine.output()
        problems = machine.problems(output)
        end = machine.turn_end()
        if output[end:].strip():
            problems.append(Problem("stray", output[end:], "text follows the end of the turn", end))
        return machine.builder.message(output, machine.finish_reason, problems, spans=[])

    def __reduce__(self) -> Any:
        raise not_copyable()


def parse(
    text: Checked[str],
    format: Checked[Format],
    tools: ToolDefinitions = None,
    prompt: Checked[str | None] = "",
    finish_reason: Checked[str | None] = "stop",
    *,
    validate: Checked[bool] = False,
) -> Message:
    """Parse a complete output into a message."""
    parser = MessageParser(format, tools, prompt, hold=None, validate=validate)
    parser.feed(text)
    parser.finish(finish_reason)
    return parser.message
