"""The one driver of a request's choices. A protocol adds a `Writer` for each, and a `Choices` for what is around."""

from collections.abc import Callable, Iterator
from typing import Any, Final, final

from mypy_extensions import mypyc_attr

from unspool.backend import BackendOutput
from unspool.decoding.ids import as_ids
from unspool.errors import BackendError, InputError
from unspool.logprobs import TokenLogprobs, as_logprobs, for_text
from unspool.message import Message
from unspool.model import Model, open_generation
from unspool.parsing.options import Options, as_count, is_truncated
from unspool.parsing.sink import EventSink
from unspool.protocols.output_ids import OutputIds
from unspool.protocols.report import prompt_length
from unspool.protocols.sse import compact
from unspool.stream.generation import Generation
from unspool.stream.thinking import ThinkingLimit

OnEnd = Callable[[int, Message], object] | None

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

    def count_prompt(self, tokens: int) -> None:
        """The engine has told the prompt's true length."""

    def without_last_brace(self, text: str) -> str:
        """Of a call's next arguments, what can go out. Clients run what is valid JSON, even if its call broke off."""
        if self._holds_brace:
            text = "}" + text
        self._holds_brace = text.endswith("}")
        self._has_arguments = True
        return text[:-1] if self._holds_brace else text

    def last_brace(self, complete: bool) -> str:
        """What is still to go out at a call's end. Clients take no arguments at all for an empty object."""
        rest = ""
        if self._holds_brace and complete:
            rest = "}"
        elif not self._has_arguments:
            rest = "{"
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
    """One choice. If it may have to be restarted, or is recorded, it keeps its `output`.

    `prefilled` counts the ids that we put after the prompt in the engine's first request. A restart makes it None.
    """

    def __init__(self, index: int, writer: Writer, generation: Generation, prompt_tokens: int) -> None:
        self.index: Final = index
        self.prompt_tokens: Final = prompt_tokens
        self.prefilled: int | None = 0
        self.writer: Final = writer
        self.generation: Final = generation
        self.output: OutputIds | None = None
        self.is_restarted = False


@mypyc_attr(allow_interpreted_subclasses=True)
class Choices:
    """Each of `choices` is a writer and its generation's options. `left` counts those that have not ended well.

    The methods that take output give the frames that are then ready. The library's streams call `feed`, `feed_text`
    and `finish`; the server and the Postprocessor call `take`, which calls those.
    """

    def __init__(self, model: Model, choices: list[tuple[Writer, Options]]) -> None:
        self.choices: Final[list[Choice]] = []
        for writer, options in choices:
            generation = open_generation(model, writer, options)
            self.choices.append(Choice(len(self.choices), writer, generation, prompt_length(options.prompt)))
        self.left = len(choices)
        self.expanded_tokens = 0  # the length of a prompt with images, once the engine has told it
        self._first: Final = self.choices[0]
        self._started = False
        self.on_restart: Callable[[int], object] | None = None

    def feed(self, choice: Choice, ids: Any, logprobs: Any) -> bytes:
        tokens = as_ids(ids)
        generation, writer = choice.generation, choice.writer
        if not writer.wants_tokens and choice.output is None:
            generation.feed(tokens)
            return self._frames(choice)

        items: list[TokenLogprobs] = []
        if writer.wants_tokens and logprobs is not None:
            items = as_logprobs(logprobs, len(tokens))
        before = generation.tokens
        generation.feed(tokens)
        used = generation.tokens - before
        if used < len(tokens):
            tokens, items = tokens[:used], items[:used]
        self._record(choice, tokens, items)
        return self._frames(choice)

    def feed_text(self, choice: Choice, text: Any, tokens: Any, logprobs: Any) -> bytes:
        is_wanted = choice.writer.wants_tokens and not choice.generation.done
        items: list[TokenLogprobs] = []
        if is_wanted and logprobs is not None:
            items = for_text(logprobs)
        choice.generation.feed_text(text, tokens)
        if is_wanted:
            choice.writer.tokens([], text, items)
        if choice.output is not None:
            choice.output.add_text(text)
        return self._frames(choice)

    def finish(self, choice: Choice, finish_reason: Any) -> bytes:
        """End a choice. One that breaks an enforced demand gets no last frame, since an error is to follow."""
        truncated = is_truncated(finish_reason)
        if choice.generation.finished:
            return b""
        choice.generation.finish(truncated)
        if choice.generation.breach():
            return self._frames(choice)
        choice.writer.finish(choice.generation)
        self.left -= 1
        if self.left:
            return self._frames(choice)
        return self._frames(choice) + self.end()

    def take(self, output: Any, on_end: OnEnd) -> Any:
        """Apply a backend's output. None means that its choice had ended already."""
        if not isinstance(output, BackendOutput):
            raise InputError(f"The backend's stream must give BackendOutputs, but gave a {type(output).__name__}.")
        choice, reason = self.choice(output.index), output.finish_reason
        generation = choice.generation
        # An engine that knows nothing of a stop string goes on after it, or reports that it was cancelled.
        if generation.finished:
            return None
        if reason is not None and reason != "stop" and reason != "length":
            raise BackendError(f"The backend ended choice {choice.index} with the reason {reason!r}.")
        if output.cached_tokens is not None or output.prompt_tokens is not None:
            self._count_prompt(choice, output)

        if output.text is None:
            frames = self.feed(choice, output.token_ids, output.logprobs)
        elif as_ids(output.token_ids):
            raise InputError("A BackendOutput has either token_ids or text in their place, but this one has both.")
        else:
            frames = self.feed_text(choice, output.text, output.text_tokens, output.logprobs)

        # Some engines leave the end token out.
        if generation.interrupted or (reason == "stop" and not generation.done and generation.rescue()):
            return frames + self._restart(choice)
        if reason is not None or generation.done:
            frames += self.finish(choice, reason)
            if on_end is not None:
                on_end(choice.index, generation.message())
        return frames

    def keep_output(self) -> None:
        """Have each choice keep its `output`. This comes before any is taken."""
        for choice in self.choices:
            choice.output = OutputIds()

    def limit_thinking(self, limit: ThinkingLimit, on_restart: Callable[[int], object]) -> bytes:
        """Keep to rule 29. `on_restart` gets the index of a choice that is to go on from its `output`."""
        self.on_restart = on_restart
        self.keep_output()
        frames = b""
        for choice in self.choices:
            choice.generation.limit_thinking(limit)
            if choice.generation.interrupted:
                frames += self._close_reasoning(choice)
                choice.prefilled = choice.generation.tokens
        return frames

    def choice(self, index: Any) -> Choice:
        if index is _FIRST:
            return self._first
        position: int = index.__index__() if hasattr(index, "__index__") else -1
        if 0 <= position < len(self.choices):
            return self.choices[position]
        raise InputError(f"index must be from 0 to {len(self.choices) - 1}, as the request's n says; got {index!r}")

    def opening(self) -> bytes:
        """The frames that start the response, unless they have gone out."""
        if self._started:
            return b""
        # Clients want the choices to first appear in order, whichever the engine starts with.
        self._started = True
        return b"".join([each.writer.start() for each in self.choices])

    def response(self) -> dict[str, Any]:
        """The same generation as one response."""
        for choice in self.choices:
            if not choice.generation.done:
                remedy = f"call finish(reason, index={choice.index}) first"
                raise InputError(f"choice {choice.index} has not ended; {remedy}")
        whole: dict[str, Any] = self.whole([choice.writer.whole(choice.generation) for choice in self.choices])
        return whole

    # What follows is for a protocol to give.

    def end(self) -> bytes:
        """What follows the last choice, such as the usage."""
        return b""

    def keep_alive(self) -> bytes:
        """What tells the client of a silent stream that it is still open."""
        return b": keep-alive\n\n"

    def error(self, status: int, body: dict[str, Any]) -> bytes:
        """The last frame of a stream that has failed. `body` is an error in OpenAI's shape."""
        return b""

    def mark_not_stored(self, last_frames: bytes) -> bytes:
        """Have the ended response say that it was not stored, and return the frames that now end its stream."""
        return last_frames

    def whole(self, choices: list[Any]) -> Any:
        """The response that holds these choices."""
        return choices[0]

    def _count_prompt(self, choice: Choice, output: BackendOutput) -> None:
        """Take the engine's counts for the prompt. It counts our own output as prompt too."""
        if choice.prefilled is None:
            return
        if output.prompt_tokens is not None and not self.expanded_tokens:
            self.expanded_tokens = as_count(output.prompt_tokens, "prompt_tokens", "tokens") - choice.prefilled
            choice.writer.count_prompt(self.expanded_tokens)
        if output.cached_tokens is not None:
            cached = as_count(output.cached_tokens, "cached_tokens", "tokens")
            if choice.prefilled:
                cached = min(cached, self.expanded_tokens or choice.prompt_tokens)
            choice.writer.cached_tokens = cached

    def _restart(self, choice: Choice) -> bytes:
        choice.prefilled = None
        frames = self._close_reasoning(choice)
        if self.on_restart is not None:
            self.on_restart(choice.index)
        return frames

    def _close_reasoning(self, choice: Choice) -> bytes:
        """The closer was not sampled, so it has no logprobs."""
        choice.is_restarted = True
        closer = choice.generation.close_reasoning()
        self._record(choice, closer, [])
        if choice.output is not None:
            choice.output.mark_inserted(len(closer))
        return self._frames(choice)

    def _record(self, choice: Choice, ids: list[int], logprobs: list[TokenLogprobs]) -> None:
        if choice.writer.wants_tokens:
            choice.writer.tokens(ids, None, logprobs)
        if choice.output is not None:
            choice.output.add(ids)

    def _frames(self, choice: Choice) -> bytes:
        if self._started:
            return choice.writer.frames()
        return self.opening() + choice.writer.frames()
