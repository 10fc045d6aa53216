"""Token ids in, events and a message out."""

from typing import Any, final

from unspool.decoding.ids import as_ids
from unspool.events import Event
from unspool.message import Message
from unspool.parsing.settings import as_hold, is_cut
from unspool.parsing.sink import EventSink
from unspool.parsing.stops import as_stop_strings
from unspool.parsing.tools import Tools
from unspool.stream.pipeline import Pipeline
from unspool.stream.plan import Plan
from unspool.stream.prompt import Prompt


@final
class Stream:
    """One generation. Get one from `Model.stream`; it belongs to one thread at a time."""

    def __init__(self, plan: Plan, tools: Tools, prompt: Any, stop: Any, hold: Any, seed: str | None) -> None:
        self._sink = EventSink()
        context, stops = Prompt(plan, prompt), as_stop_strings(stop)
        self._pipeline = Pipeline(plan, self._sink, tools, context, stops, as_hold(hold), seed=seed)

    def feed(self, ids: Any) -> list[Event]:
        """Take one id, or any sequence, array or tensor of them. Those that come once it is `done` are ignored."""
        self._pipeline.feed(as_ids(ids))
        return self._sink.drain()

    def feed_text(self, text: str | Any, tokens: int | Any = 0) -> list[Event]:
        """Take text that stands for a number of tokens. In it, markers count by their spelling."""
        self._pipeline.feed_text(text, tokens)
        return self._sink.drain()

    def finish(self, finish_reason: str | Any = "stop") -> list[Event]:
        """End the output, with "stop", "length" or None to tell by its end, and release all that was held."""
        self._pipeline.finish(is_cut(finish_reason))
        return self._sink.drain()

    @property
    def done(self) -> bool:
        """Whether an end token or a stop string was met, or `finish` was called."""
        return self._pipeline.done

    @property
    def message(self) -> Message:
        """The message so far; once the stream is `done`, all of it."""
        return self._pipeline.message()
