"""Continuing a prompt so that the output starts where the request wants it: inside a call, or in the content."""

from collections.abc import Callable

from unspool.errors import RequestError
from unspool.formats import Format
from unspool.formats.patterns import fill
from unspool.formats.writing import call_opener, write_turn
from unspool.parsing.parser import parse
from unspool.server.requests import ChatRequest

_PROMPT_END = 2048


def steer(format: Format, request: ChatRequest, prompt: str, guard: Callable[[str], str]) -> str:
    """What to add to the rendered prompt."""
    if request.tools and request.tool_choice != "none" and not format.reads_calls:
        raise RequestError(
            "This model's format has no tool calls. Leave tools out, or start the server with --tool-call-parser.",
            "tools",
        )
    if request.forces_call:
        name = request.forced_name
        opener = call_opener(format, name and guard(name))
    elif request.json_schema is not None:
        opener = write_turn(format, content="\0").partition("\0")[0]
    else:
        return ""
    if format.reasoning and parse(".", format, prompt=prompt[-_PROMPT_END:]).reasoning:
        return fill(format.reasoning.close) + opener
    # Some templates have already written the opener, or the first of its markers.
    written = next((size for size in range(len(opener), 1, -1) if prompt.endswith(opener[:size])), 0)
    return opener[written:]
