"""A generation step by step, for a gateway that speaks a protocol of its own."""

from dataclasses import dataclass
from typing import Any

from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from unspool.logprobs import TokenLogprobs, spell
from unspool.message import FinishReason, Message, ToolCall
from unspool.model import Model
from unspool.parsing.options import Options
from unspool.protocols.choices import Choices, OnEnd, Writer


@dataclass(frozen=True, slots=True)
class ParsedComponents:
    """What a step adds to the message: the next pieces of the answer and the reasoning, and the calls it completes."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True, slots=True)
class PostprocessedResponse:
    """One step of one choice.

    `token_ids` are the step's ids up to the one that ends the choice, and `tokens` spells each. `text` is the next
    piece of the output as the model wrote it, markers included; it never splits a character or holds the stop string
    that ends the choice. `events` also have a long call's arguments as they come. The last step has `finish_reason`
    and the whole `message`.
    """

    index: int
    token_ids: list[int]
    tokens: list[str]
    text: str
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    parsed_components: ParsedComponents
    checksum: str
    events: list[Event]
    message: Message | None


class Steps(Choices):
    """Gives a `PostprocessedResponse` for each output, in place of frames."""

    def __init__(self, model: Model, options: Options, count: int, checksum: str) -> None:
        self._writers = [_StepWriter() for _ in range(count)]
        super().__init__(model, [(writer, options) for writer in self._writers])
        self._vocabulary = model.vocabulary
        self._checksum = checksum

    def take(self, output: Any, on_end: OnEnd) -> PostprocessedResponse | None:
        if super().take(output, on_end) is None:
            return None
        choice, writer = self.choices[output.index], self._writers[output.index]
        text, events = choice.generation.text(writer.sent), writer.drain()
        writer.sent += len(text)
        if output.cumulative_logprob is not None:
            writer.cumulative_logprob = float(output.cumulative_logprob)
        message = choice.generation.message() if choice.generation.finished else None
        return PostprocessedResponse(
            index=choice.index,
            token_ids=writer.ids,
            tokens=[spell(self._vocabulary.token_bytes(token)) for token in writer.ids],
            text=text,
            cumulative_logprob=writer.cumulative_logprob,
            finish_reason=message and message.finish_reason,
            parsed_components=writer.components(events),
            checksum=self._checksum,
            events=events,
            message=message,
        )


class _StepWriter(Writer):
    def __init__(self) -> None:
        super().__init__(wants_tokens=True)
        self.ids: list[int] = []
        self.sent = 0
        self.cumulative_logprob: float | None = None
        self._call = CallStart(0, "", "")
        self._arguments: list[str] = []

    def tokens(self, ids: list[int], text: str | None, logprobs: list[TokenLogprobs]) -> None:
        self.ids = ids
        if logprobs:
            self.cumulative_logprob = sum([item.logprob for item in logprobs], self.cumulative_logprob or 0.0)

    def components(self, events: list[Event]) -> ParsedComponents:
        text, reasoning, calls = "", "", []
        for event in events:
            if isinstance(event, Content):
                text += event.text
            elif isinstance(event, Reasoning):
                reasoning += event.text
            elif isinstance(event, CallStart):
                self._call, self._arguments = event, []
            elif isinstance(event, CallArguments):
                self._arguments.append(event.text)
            elif isinstance(event, CallEnd) and event.complete:
                calls.append(ToolCall(self._call.id, self._call.name, "".join(self._arguments)))
        return ParsedComponents(text, reasoning, calls)
