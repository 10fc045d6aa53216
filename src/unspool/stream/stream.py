"""Token ids in, events and a message out."""

from typing import Any, final

from unspool.decoding.ids import as_ids
from unspool.events import Event
from unspool.message import Message, Phase
from unspool.parsing.options import is_truncated, not_copyable
from unspool.parsing.sink import EventSink
from unspool.signatures import Checked, Ids
from unspool.stream.generation import Generation


@final
class Stream:
    """One generation. Get one from `Model.stream`; it belongs to one thread at a time."""

    def __init__(self, generation: Generation, sink: EventSink) -> None:
        self._generation = generation
        self._sink = sink

    def feed(self, ids: Ids) -> list[Event]:
        """Take one id, or any sequence, array or tensor of them. Those that come once it is `done` are not read."""
        self._generation.feed(as_ids(ids))
        return self._sink.drain()

    def feed_text(self, text: Checked[str], tokens: Checked[int] = 0) -> list[Event]:
        """Take text that stands for a number of tokens. In it, markers count by their spelling."""
        self._generation.feed_text(text, tokens)
        return self._sink.drain()

    def finish(self, finish_reason: Checked[str | None] = "stop") -> list[Event]:
        """End the output, with "stop", "length" or None to tell by its end, and release all that is buffered."""
        self._generation.finish(is_truncated(finish_reason))
        return self._sink.drain()

    @property
    def done(self) -> bool:
        """Whether an end token or a stop string was met, or `finish` was called."""
        return self._generation.done

    @property
    def phase(self) -> Phase:
        """What the next token belongs to, from the prompt on: "content", "reasoning" or "call"."""
        return self._generation.phase()

    @property
    def message(self) -> Message:
        """The message so far; once the stream is `done`, all of it."""
        return self._generation.message()

    def __reduce__(self) -> Any:
        raise not_copyable()
