"""The result of parsing an output: a message, with its tool calls, problems and spans."""

from dataclasses import dataclass, field
from typing import Any, Literal

from unspool.events import Content, Reasoning

FinishReason = Literal["stop", "length", "tool_calls"]
ProblemKind = Literal["truncated", "malformed", "repaired", "unknown_tool", "stray", "invalid"]
Phase = Literal["content", "reasoning", "call"]
SpanField = Literal["reasoning", "content", "tool_call", "problem", "marker"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete call. `arguments` is the text of a valid JSON object."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Problem:
    """A place where the model left its format.

    - `truncated`: the length limit cut a call. Its text is only here.
    - `malformed`: a call could not be read. Its text is also in the content.
    - `repaired`: a slip whose meaning was clear, such as a missing closer.
    - `unknown_tool`: a call to a tool that was not offered, or to a recipient that is not a function.
    - `stray`: text or a token out of place, such as words between two calls or anything after the end of the turn.
    - `invalid`: a call repeats a key or, with `validate`, breaks its tool's schema.

    `raw` is the output concerned, which begins at character `offset`; `detail` says what was wrong, for people.
    `tokens` are the indices of its ids, or None if the output came as text.
    """

    kind: ProblemKind
    raw: str
    detail: str = ""
    offset: int = 0
    tokens: range | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens `ids[start:end]` made `field`; for a `tool_call`, the one at `index` of the message's calls.

    A message's spans cover all its tokens in order. `marker` is what went to no field: markers, padding, the
    end token and a stop string. A token that straddles a marker and a field counts for the field.
    """

    field: SpanField
    start: int
    end: int
    index: int | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """An assistant's turn. `finish_reason` is None while the stream is still open."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    problems: list[Problem] = field(default_factory=list)
    stop_string: str | None = None
    spans: list[Span] = field(default_factory=list)
    # For `parts`: each one's field, and its offset in that field's text or its index among the calls.
    _order: list[tuple[SpanField, int]] = field(default_factory=list, repr=False, compare=False)

    @property
    def parts(self) -> list[Reasoning | Content | ToolCall]:
        """The reasoning, content and calls in the order written. A marker ends a part."""
        order = self._order
        if not order:  # the message was not made by a parser
            order = [("reasoning", 0), ("content", 0)]
            order += [("tool_call", index) for index in range(len(self.tool_calls))]

        # Going backwards, each text ends where the one that was last seen of its field starts.
        parts: list[Reasoning | Content | ToolCall] = []
        reasoning_end, content_end = len(self.reasoning), len(self.content)
        for name, start in reversed(order):
            if name == "tool_call":
                parts += self.tool_calls[start : start + 1]
            elif name == "reasoning" and start < reasoning_end:
                parts.append(Reasoning(self.reasoning[start:reasoning_end]))
                reasoning_end = start
            elif name == "content" and start < content_end:
                parts.append(Content(self.content[start:content_end]))
                content_end = start
        parts.reverse()
        return parts

    def to_dict(self) -> dict[str, Any]:
        """The OpenAI assistant message. As at OpenAI, `content` is null where there are only calls."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.tool_calls and not self.content:
            message["content"] = None
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message
