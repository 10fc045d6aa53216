"""Text in, events and a message out."""

from typing import Any, final

from unspool.errors import InputError
from unspool.events import Event
from unspool.formats.format import Format
from unspool.message import FinishReason, Message, Problem
from unspool.parsing.grammar import grammar_for_text
from unspool.parsing.machine import Machine
from unspool.parsing.settings import already_finished, as_hold, as_text, is_cut
from unspool.parsing.sink import EventSink
from unspool.parsing.tools import Tools


@final
class MessageParser:
    """Reads one output, in pieces of any size.

    `tools` are OpenAI tool definitions: None if they are unknown, and empty if none were offered. The end of
    `prompt` says whether the output starts in reasoning or inside a call. A call is sent whole, unless it runs
    past `hold` characters; then its arguments stream. None holds every call.
    """

    # `| Any` lets a wrong argument through to our own checks; compiled code would answer with a bare TypeError.
    def __init__(
        self,
        format: Format | Any,
        tools: Any = None,
        prompt: str | Any = "",
        hold: int | Any = 512,
        *,
        validate: bool | Any = False,
    ) -> None:
        if not isinstance(format, Format):
            raise InputError(f"format must be a Format, such as get_format(calls='hermes'), not {format!r}")
        offered = Tools(tools, bool(validate))
        text = as_text("" if prompt is None else prompt, "prompt")
        grammar = grammar_for_text(format, offered.any())
        counted = grammar.prompt_reader.counted_marker
        self._sink = EventSink()
        self._machine = Machine(
            grammar, self._sink, offered, text or None, as_hold(hold), [], text.count(counted) if counted else 0
        )
        self._finish_reason: FinishReason | None = None

    def feed(self, text: str | Any) -> list[Event]:
        if self._finish_reason is not None:
            raise already_finished()
        self._machine.push(as_text(text, "text"))
        self._machine.flush()
        return self._sink.drain()

    def finish(self, finish_reason: str | Any = "stop") -> list[Event]:
        """End the output, with "stop" or "length", and release all that was held."""
        cut = is_cut(finish_reason)
        if self._finish_reason is None:
            self._finish_reason = self._machine.finish(cut)
        return self._sink.drain()

    @property
    def message(self) -> Message:
        """The message so far; after `finish`, all of it."""
        machine, output = self._machine, self._machine.output()
        problems, end = machine.problems(output), machine.turn_end()
        if output[end:].strip():
            problems.append(Problem("stray", output[end:], "text follows the end of the turn", end))
        return machine.transcript.message(output, self._finish_reason, problems, [])


def parse(
    text: str | Any,
    format: Format | Any,
    tools: Any = None,
    prompt: str | Any = "",
    finish_reason: str | Any = "stop",
    *,
    validate: bool | Any = False,
) -> Message:
    """The message in a whole output."""
    parser = MessageParser(format, tools, prompt, None, validate=validate)
    parser.feed(text)
    parser.finish(finish_reason)
    return parser.message
