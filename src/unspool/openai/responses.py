"""A generation step by step, for a gateway that speaks a protocol of its own."""

from dataclasses import dataclass
from typing import Any, final

from unspool.decoding.ids import as_ids
from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from unspool.message import FinishReason, Message, ToolCall
from unspool.model import Model
from unspool.openai.backend import BackendOutput
from unspool.openai.completion_logprobs import spell
from unspool.openai.logprobs import as_logprobs
from unspool.openai.steps import Progress
from unspool.parsing.sink import EventSink
from unspool.parsing.stops import as_stop_strings
from unspool.parsing.tools import Tools
from unspool.stream.pipeline import Pipeline
from unspool.stream.prompt import Prompt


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


@final
class ResponseSteps:
    """Gives a `PostprocessedResponse` for each output."""

    def __init__(
        self, model: Model, tools: Any, prompt: Any, stop: Any, hold: int | None, count: int, checksum: str
    ) -> None:
        self.progress = Progress(count)
        offered, context, stops = model._offer(Tools(tools)), Prompt(model._plan, prompt), as_stop_strings(stop)
        self._choices = [_Choice(model, offered, context, stops, hold) for _ in range(count)]
        self._vocabulary = model.vocabulary
        self._checksum = checksum

    def take(self, output: Any) -> PostprocessedResponse | None:
        index = self.progress.admit(output)
        if index < 0:
            return None
        choice = self._choices[index]
        ids = choice.feed(output)
        message = None
        if output.finish_reason is not None or choice.pipeline.done:
            choice.pipeline.finish(output.finish_reason == "length")
            message = choice.pipeline.message()
            self.progress.end(index)
        events = choice.sink.drain()
        return PostprocessedResponse(
            index=index,
            token_ids=ids,
            tokens=[spell(self._vocabulary.token_bytes(token)) for token in ids],
            text=choice.ready_text() if message is None else choice.last_text(message.stop_string),
            cumulative_logprob=choice.cumulative_logprob,
            finish_reason=None if message is None else message.finish_reason,
            parsed_components=choice.components(events),
            checksum=self._checksum,
            events=events,
            message=message,
        )


@final
class _Choice:
    def __init__(self, model: Model, tools: Tools, prompt: Prompt, stops: list[str], hold: int | None) -> None:
        self.sink = EventSink()
        self.pipeline = Pipeline(model._plan, self.sink, tools, prompt, stops, hold)
        self.cumulative_logprob: float | None = None
        self._plan = model._plan
        self._decoder = model.vocabulary.decoder(prompt.context(), keep=model._plan.kept)
        self._stops = stops
        self._text = ""
        self._call = CallStart(0, "", "")
        self._arguments: list[str] = []

    def feed(self, output: BackendOutput) -> list[int]:
        """The ids that were used."""
        given, before = as_ids(output.token_ids), self.pipeline.tokens
        if output.text is None:
            self.pipeline.feed(given)
            ids = given[: self.pipeline.tokens - before]
            self._text += self._decoder.feed(ids)
        else:
            self.pipeline.feed_text(output.text, output.text_tokens)
            ids = []
            self._text += self._decoder.finish() + output.text
            self._decoder.reset([self._plan.some_word])
        if output.cumulative_logprob is not None:
            self.cumulative_logprob = float(output.cumulative_logprob)
        elif output.logprobs is not None:
            if output.text is None:
                items = as_logprobs(output.logprobs, len(given))[: len(ids)]
            else:
                items = as_logprobs(output.logprobs, len(output.logprobs) if isinstance(output.logprobs, list) else 1)
            self.cumulative_logprob = sum([item.logprob for item in items], self.cumulative_logprob or 0.0)
        return ids

    def ready_text(self) -> str:
        """All but an end that could still become a stop string."""
        text = self._text
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        held = next((i for i in starts if any([stop.startswith(text[i:]) for stop in self._stops])), len(text))
        self._text = text[held:]
        return text[:held]

    def last_text(self, stop_string: str | None) -> str:
        text = self._text + self._decoder.finish()
        return text[: text.rindex(stop_string)] if stop_string and stop_string in text else text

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
