"""Applying a backend's outputs to a request's choices, one at a time. The Postprocessor adds only the awaiting."""

import operator
from collections.abc import Callable
from typing import Any, final

from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.message import Message
from unspool.openai.backend import BackendOutput
from unspool.openai.chat import ChatStream
from unspool.openai.completions import CompletionStream
from unspool.openai.errors import BackendError

OnEnd = Callable[[int, Message], object] | None


@final
class Progress:
    """`open` says for each choice whether it still runs, and `left` counts those that do."""

    def __init__(self, count: int) -> None:
        self.open = [True] * count
        self.left = count

    def admit(self, output: Any) -> int:
        """Checks an output, and gives its choice's index, or -1 if that choice has ended."""
        if not isinstance(output, BackendOutput):
            raise InputError(f"The backend's stream must give BackendOutputs, but gave a {type(output).__name__}.")
        index: int = output.index if type(output.index) is int else operator.index(output.index)
        if not 0 <= index < len(self.open):
            raise InputError(f"An output has the index {index}, but the choices are 0 to {len(self.open) - 1}.")
        # An engine that knows nothing of a stop string goes on after it, or reports that it was cancelled.
        if not self.open[index]:
            return -1
        reason = output.finish_reason
        if reason is not None and reason != "stop" and reason != "length":
            raise BackendError(f"The backend ended choice {index} with the reason {reason!r}.")
        if output.text is not None and as_ids(output.token_ids):
            raise InputError("A BackendOutput has either token_ids or text in their place, but this one has both.")
        return index

    def end(self, index: int) -> None:
        self.open[index] = False
        self.left -= 1


@final
class FrameSteps:
    """Gives server-sent events."""

    def __init__(self, stream: ChatStream | CompletionStream, count: int, on_end: OnEnd) -> None:
        self.progress = Progress(count)
        self._stream = stream
        self._on_end = on_end

    def take(self, given: Any) -> bytes:
        index = self.progress.admit(given)
        if index < 0:
            return b""
        output: BackendOutput = given
        stream = self._stream
        if output.text is None:
            frames = stream.feed(output.token_ids, index, output.logprobs)
        else:
            frames = stream.feed_text(output.text, output.text_tokens, index, output.logprobs)
        if output.finish_reason is None and not stream.choice_done(index):
            return frames
        frames += stream.finish(output.finish_reason or "stop", index)
        self.progress.end(index)
        if self._on_end is not None:
            self._on_end(index, stream.message(index))
        return frames
