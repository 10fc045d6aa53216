"""What a reply tells about how it came about, in fields of our own that every protocol has."""

from typing import Any

from unspool.decoding.ids import as_ids
from unspool.message import Message


def report(message: Message, stop_field: str = "stop_reason") -> dict[str, Any]:
    """The problems and the stop string, where there are any. vLLM calls the second `stop_reason`."""
    fields: dict[str, Any] = {} if message.stop_string is None else {stop_field: message.stop_string}
    if message.problems:
        fields["problems"] = [
            {"kind": each.kind, "detail": each.detail, "offset": each.offset, "raw": each.raw}
            for each in message.problems
        ]
    return fields


def reasoning_tokens(message: Message) -> int:
    return sum([span.end - span.start for span in message.spans if span.field == "reasoning"])


def prompt_length(prompt: Any) -> int:
    """How many tokens a prompt has. Of one that is given as text, that is not known."""
    return 0 if isinstance(prompt, str) else len(prompt)


def prompt_ids(prompt: Any) -> list[int]:
    return [] if isinstance(prompt, str) else as_ids(prompt)
