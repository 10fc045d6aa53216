"""One generation on a core: what has been read for it, and is yet to be handed on."""

from array import array
from typing import Protocol

from unspool.backend import BackendOutput
from unspool.engines.errors import engine_error
from unspool.engines.interface import Receiver
from unspool.engines.vllm_core.outputs import Logprobs, Output
from unspool.errors import BackendError, UnspoolError
from unspool.logprobs import TokenLogprobs

# Its repetition detector cuts an output short, as the length limit does.
_REASONS = {0: "stop", 1: "length", 4: "length"}
_ABORTED = 2
# In one output, for a client that catches up.
_MOST_TOKENS = 256


class Link(Protocol):
    """What a flow asks of its core."""

    def schedule(self, flow: "CoreFlow") -> None:
        """Has `hand_on` called soon."""

    def abort(self, name: str) -> None:
        """Does nothing if the generation has ended."""


class CoreFlow:
    """All generations share one socket, and the core cannot pause one. So a slow client's tokens wait here, packed."""

    __slots__ = (
        *("_cached", "_end", "_ids", "_index", "_link", "_name", "_receiver", "_top_ids", "_top_values", "_width"),
        *("is_due", "is_paused"),
    )

    def __init__(self, link: Link, name: str, index: int, logprobs: int | None, receiver: Receiver) -> None:
        self._link = link
        self._name = name
        self._index = index
        self._receiver: Receiver | None = receiver
        self._ids = array("i")
        # These two have `_width` cells for each id.
        self._top_ids, self._top_values = array("i"), array("f")
        self._width = 0 if logprobs is None else logprobs + 1
        self._cached: int | None = None
        self._end: str | UnspoolError | None = None
        self.is_paused = False
        # Whether it is in its core's queue.
        self.is_due = False

    def pause(self) -> None:
        self.is_paused = True

    def resume(self) -> None:
        if self.is_paused:
            self.is_paused = False
            if self._ids or self._end:
                self._link.schedule(self)

    def close(self) -> None:
        self._receiver = None
        self._link.abort(self._name)

    def fail(self, error: UnspoolError) -> None:
        """The receiver hears of it after the tokens that came before."""
        self._end = error
        self._link.abort(self._name)
        self._link.schedule(self)

    def take(self, output: Output, frames: list[bytes]) -> None:
        ids = output.new_token_ids
        if self._width and ids and not self._take_logprobs(output.new_logprobs, len(ids), frames):
            self.fail(engine_error(None, "Its logprobs do not match its tokens."))
            return
        self._ids.fromlist(ids)
        if output.prefill_stats is not None:
            self._cached = output.prefill_stats.num_cached_tokens
        if output.finish_reason is not None:
            self._end = _REASONS.get(output.finish_reason) or _error(output)

    def hand_on(self) -> int:
        """Gives the receiver what has gathered, and returns the number of tokens."""
        self.is_due = False
        receiver, held = self._receiver, self._ids
        if receiver is None or self.is_paused:
            return 0
        reason = None
        if len(held) > _MOST_TOKENS:
            ids = held[:_MOST_TOKENS].tolist()
            self._link.schedule(self)
        else:
            ids = held.tolist()
            if self._end is None:
                if not ids:
                    return 0
            elif isinstance(self._end, str):
                reason, self._receiver = self._end, None
            elif ids:
                self._link.schedule(self)
            else:
                self._receiver = None
                receiver.fail(self._end)
                return 0
        count = len(ids)
        del held[:count]
        logprobs = self._pop_logprobs(count) if self._width else None
        cached, self._cached = self._cached, None
        receiver.receive(BackendOutput(self._index, ids, logprobs, None, reason, cached_tokens=cached))
        return count

    def _take_logprobs(self, logprobs: Logprobs | None, count: int, frames: list[bytes]) -> bool:
        if logprobs is None:
            return False
        if not self._ids:
            self._width = min(self._width, logprobs.ids.shape[1])
        try:
            ids, values = logprobs.ids.cells(frames, self._width), logprobs.values.cells(frames, self._width)
            if not len(ids) == len(values) == count * self._width:
                return False
            if self._ids:
                self._top_ids += ids
                self._top_values += values
            else:
                self._top_ids, self._top_values = ids, values
        except (LookupError, TypeError, ValueError):
            return False
        return True

    def _pop_logprobs(self, count: int) -> list[TokenLogprobs]:
        ids, values, width = self._top_ids, self._top_values, self._width
        size, rows = count * width, []
        for start in range(0, size, width):
            top = slice(start + 1, start + width)
            rows.append(TokenLogprobs(values[start], list(zip(ids[top], values[top]))))  # noqa: B905
        del ids[:size], values[:size]
        return rows


def _error(output: Output) -> UnspoolError:
    if (failure := output.error) is not None:
        status = 400 if failure.code == "validation_error" else 503 if failure.retryable else None
        return engine_error(status, failure.message)
    if output.finish_reason == _ABORTED:
        return BackendError("The engine aborted the generation.", 503)
    return engine_error(None, "Its log has the cause.")
