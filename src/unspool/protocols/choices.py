"""The one driver of a request's choices. A protocol adds a `Writer`, and a `Choices` that reads its request."""

from collections.abc import Callable, Iterator
from typing import Any, Final, SupportsIndex, final

from mypy_extensions import mypyc_attr

from unspool.backend import BackendOutput
from unspool.decoding.ids import as_ids
from unspool.errors import BackendError, InputError
from unspool.logprobs import Logprobs, TokenLogprobs, as_logprobs, for_text
from unspool.message import Message
from unspool.model import Model, open_generation
from unspool.parsing.options import Options, as_count, is_truncated, not_copyable
from unspool.parsing.sink import EventSink
from unspool.protocols.sse import compact
from unspool.signatures import Checked, Ids
from unspool.stream.generation import Generation

OnEnd = Callable[[int, Message], object] | None
Index = Checked[SupportsIndex]

_FIRST: Final[object] = 0  # nearly every index is this very object, which is quick to tell


@mypyc_attr(allow_interpreted_subclasses=True)
class Writer(EventSink):
    """Writes one choice. It can `drain` the events or, to be quicker, take them in the methods of a `Sink`."""

    def __init__(self, wants_tokens: bool = False) -> None:
        super().__init__()
        self.wants_tokens = wants_tokens
        self.cached_tokens: int | None = None  # of the prompt, if the engine tells
        self._holds_brace = False
        self._has_arguments = False

    def start(self) -> bytes:
        """What goes out before anything of any choice."""
        return b""

    def without_last_brace(self, text: str) -> str:
        """Of a call's next arguments, what can go out. Clients run what is valid JSON, even if its call broke off."""
        if self._holds_brace:
            text = "}" + text
        self._holds_brace = text.endswith("}")
        self._has_arguments = True
        return text[:-1] if self._holds_brace else text

    def last_brace(self, complete: bool) -> str:
        """What is still to go out at a call's end. Clients take no arguments at all for an empty object."""
        rest = "}" if self._holds_brace and complete else "" if self._has_arguments else "{"
        self._holds_brace = self._has_arguments = False
        return rest

    def tokens(self, ids: list[int], text: str | None, logprobs: list[TokenLogprobs]) -> None:
        """With `wants_tokens`: the ids that a feed has used, or the text in their place, and any logprobs for them."""

    def finish(self, generation: Generation) -> None:
        """The choice has ended."""

    def frames(self) -> bytes:
        """What is ready to go out."""
        return b""

    def whole(self, generation: Generation) -> dict[str, Any]:
        """The choice in a response that is not streamed."""
        return generation.message().to_dict()

    def whole_json(self, generation: Generation) -> Iterator[bytes]:
        """The same in pieces, each of which is quick to make."""
        yield compact(self.whole(generation))


@final
class Choice:
    def __init__(self, index: int, writer: Writer, generation: Generation) -> None:
        self.index: Final = index
        self.writer: Final = writer
        self.generation: Final = generation


@mypyc_attr(allow_interpreted_subclasses=True)
class Choices:
    """Each of `choices` is a writer and its generation's options. `left` counts those that are not finished."""

    def __init__(self, model: Model, choices: list[tuple[Writer, Options]]) -> None:
        self.choices: Final = [
            Choice(i, each[0], open_generation(model, each[0], each[1])) for i, each in enumerate(choices)
        ]
        self._first: Final = self.choices[0]
        self.left = len(choices)
        self._started = False

    def feed(self, ids: Ids, index: Index = 0, logprobs: Logprobs = None) -> bytes:
        """Take a choice's next ids, and give the frames that are ready.

        `logprobs` has a float or a `TokenLogprobs` for each id; they go out if the request asks for them.
        """
        choice, tokens = self._choice(index), as_ids(ids)
        if choice.writer.wants_tokens:
            items, before = [] if logprobs is None else as_logprobs(logprobs, len(tokens)), choice.generation.tokens
            choice.generation.feed(tokens)
            used = choice.generation.tokens - before
            choice.writer.tokens(tokens[:used], None, items[:used])
        else:
            choice.generation.feed(tokens)
        return self._frames(choice)

    def feed_text(
        self, text: Checked[str], tokens: Checked[int] = 0, index: Index = 0, logprobs: Logprobs = None
    ) -> bytes:
        """Take text that stands for a number of tokens. In it, markers count by their spelling."""
        choice = self._choice(index)
        wanted = choice.writer.wants_tokens and not choice.generation.done
        items = for_text(logprobs) if wanted and logprobs is not None else []
        choice.generation.feed_text(text, tokens)
        if wanted:
            choice.writer.tokens([], text, items)
        return self._frames(choice)

    def finish(self, finish_reason: Checked[str | None] = "stop", index: Index = 0) -> bytes:
        """End a choice, with "stop" or "length". After the last one comes the end of the response."""
        choice, truncated = self._choice(index), is_truncated(finish_reason)
        if choice.generation.finished:
            return b""
        choice.generation.finish(truncated)
        choice.writer.finish(choice.generation)
        self.left -= 1
        return self._frames(choice) + (b"" if self.left else self.end())

    def take(self, output: Any, on_end: OnEnd) -> Any:
        """Apply a backend's output, and give what is to be sent for it, if anything."""
        if not isinstance(output, BackendOutput):
            raise InputError(f"The backend's stream must give BackendOutputs, but gave a {type(output).__name__}.")
        choice, reason = self._choice(output.index), output.finish_reason
        # An engine that knows nothing of a stop string goes on after it, or reports that it was cancelled.
        if choice.generation.finished:
            return None
        if reason is not None and reason != "stop" and reason != "length":
            raise BackendError(f"The backend ended choice {choice.index} with the reason {reason!r}.")
        if output.cached_tokens is not None:
            choice.writer.cached_tokens = as_count(output.cached_tokens, "cached_tokens", "tokens")
        if output.text is None:
            frames = self.feed(output.token_ids, choice.index, output.logprobs)
        elif as_ids(output.token_ids):
            raise InputError("A BackendOutput has either token_ids or text in their place, but this one has both.")
        else:
            frames = self.feed_text(output.text, output.text_tokens, choice.index, output.logprobs)
        if reason is not None or choice.generation.done:
            frames += self.finish(reason, choice.index)
            if on_end is not None:
                on_end(choice.index, choice.generation.message())
        return frames

    @property
    def done(self) -> bool:
        """Whether every choice has ended, so that generation can stop. Each still needs its `finish`."""
        return all(choice.generation.done for choice in self.choices)

    def choice_done(self, index: Index = 0) -> bool:
        return self._choice(index).generation.done

    def message(self, index: Index = 0) -> Message:
        """A choice's message, with its problems and spans."""
        return self._choice(index).generation.message()

    def response(self) -> dict[str, Any]:
        """The same generation as one response."""
        for choice in self.choices:
            if not choice.generation.done:
                raise InputError(
                    f"choice {choice.index} has not ended; call finish(reason, index={choice.index}) first"
                )
        whole: dict[str, Any] = self.whole([choice.writer.whole(choice.generation) for choice in self.choices])
        return whole

    def end(self) -> bytes:
        """For a protocol to give: what follows the last choice, such as the usage."""
        return b""

    def keep_alive(self) -> bytes:
        """For a protocol to give: what tells the client of a silent stream that it is still open."""
        return b": keep-alive\n\n"

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        """For a protocol to give: the last frame of a stream that has failed. `body` is an error in OpenAI's shape."""
        return b""

    def opening(self) -> bytes:
        """The frames that start the response, unless they have gone out."""
        if self._started:
            return b""
        # Clients want the choices to first appear in order, whichever the engine starts with.
        self._started = True
        return b"".join([each.writer.start() for each in self.choices])

    def whole(self, choices: list[Any]) -> Any:
        """For a protocol to give: the response that holds these choices."""
        return choices[0]

    def __reduce__(self) -> Any:
        raise not_copyable()

    def _choice(self, index: Any) -> Choice:
        if index is _FIRST:
            return self._first
        position: int = index if isinstance(index, int) else index.__index__() if hasattr(index, "__index__") else -1
        if 0 <= position < len(self.choices):
            return self.choices[position]
        raise InputError(f"index must be from 0 to {len(self.choices) - 1}, as the request's n says; got {index!r}")

    def _frames(self, choice: Choice) -> bytes:
        return choice.writer.frames() if self._started else self.opening() + choice.writer.frames()


def as_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"model must be what unspool.load returns, not {type(model).__name__}")
    return model
