"""One generation on a core: what has been read for it, and is yet to be handed on."""

from array import array
from typing import Final, Protocol, final

from unspool.backend import BackendOutput
from unspool.engines.errors import engine_error
from unspool.engines.interface import Receiver
from unspool.engines.vllm_core.outputs import Logprobs, Output, Step
from unspool.errors import UnspoolError
from unspool.logprobs import TokenLogprobs

# Its repetition detector cuts an output short, as the length limit does.
_REASONS: Final = {0: "stop", 1: "length", 2: "abort", 4: "length"}
# In one output, for a client that catches up.
_MOST_TOKENS: Final = 256


class Link(Protocol):
    """What a flow asks of its core."""

    def schedule(self, flow: "CoreFlow") -> None:
        """Have the flow's `hand_on` called soon."""

    def abort(self, name: str) -> None:
        """Cancel the generation, unless it has ended."""


@final
class CoreFlow:
    """All generations share one socket, and the core cannot pause one. So a slow client's tokens wait here, packed."""

    def __init__(self, link: Link, name: str, index: int, logprobs: int | None, receiver: Receiver) -> None:
        self._link = link
        self._name = name
        self._index = index
        self._receiver: Receiver | None = receiver
        self._ids = array("i")
        # Most outputs are only ids, and are handed on before the next comes. Such a one skips all that follows.
        self._unpacked: list[int] | None = None
        self._may_skip = logprobs is None
        self._version: str | None = None
        # These two have `_width` cells for each id.
        self._top_ids, self._top_values = array("i"), array("f")
        self._width = 0 if logprobs is None else logprobs + 1
        # Where in those ids each version of the weights begins.
        self._versions: list[tuple[int, str | None]] = [(0, None)]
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
            if self._ids or self._unpacked or self._end:
                self._link.schedule(self)

    def close(self) -> None:
        self._receiver = None
        self._link.abort(self._name)

    def fail(self, error: UnspoolError) -> None:
        """End the generation. The receiver hears of the error after the tokens that came before."""
        self._pack()
        self._end = error
        self._link.abort(self._name)
        self._link.schedule(self)

    def take(self, output: Output, step: Step[Output], position: int, frames: list[bytes]) -> None:
        """Keep the output that is at `position` in a step. `frames` are those of the step's message."""
        ids: list[int] = output.new_token_ids
        is_only_ids = output.finish_reason is None and output.prefill_stats is None and 0 < len(ids) <= _MOST_TOKENS
        if self._may_skip and is_only_ids and step.weight_version == self._version:
            self._unpacked, self._may_skip = ids, False
            return
        self._pack()
        if self._width and ids:
            logprobs = output.new_logprobs or step.packed_logprobs
            if logprobs is None or not self._take_logprobs(logprobs, position, len(ids), frames):
                self.fail(engine_error(None, "Its logprobs do not match its tokens."))
                return
        if ids and step.weight_version != self._version:
            self._version = step.weight_version
            if not self._ids:
                self._versions.clear()
            self._versions.append((len(self._ids), self._version))
        self._ids.fromlist(ids)
        if output.prefill_stats is not None:
            self._cached = output.prefill_stats.num_cached_tokens
        if output.finish_reason is not None:
            self._end = _REASONS.get(output.finish_reason) or _error(output)

    def hand_on(self) -> int:
        """Give the receiver what has gathered, and return the number of tokens."""
        self.is_due = False
        receiver, ids = self._receiver, self._unpacked
        if receiver is None or self.is_paused:
            return 0
        if ids is None:
            return self._hand_on_packed(receiver)
        self._unpacked, self._may_skip = None, True
        receiver.receive(BackendOutput(self._index, ids, weight_version=self._version))
        return len(ids)

    def _pack(self) -> None:
        """Have whatever comes next wait behind the unpacked ids."""
        if self._unpacked is not None:
            self._ids.fromlist(self._unpacked)
        self._unpacked, self._may_skip = None, False

    def _hand_on_packed(self, receiver: Receiver) -> int:
        waiting, end = self._ids, self._end
        if not waiting and not isinstance(end, str):
            if end is not None:
                self._receiver = None
                receiver.fail(end)
            return 0

        count = min(len(waiting), _MOST_TOKENS)
        version = self._versions[0][1]
        if len(self._versions) > 1:
            count = self._take_of_first_version(count)
        ids = waiting[:count].tolist()
        del waiting[:count]
        reason = None
        if not waiting and isinstance(end, str):
            reason, self._receiver = end, None
        elif waiting or end:
            self._link.schedule(self)
        else:
            self._may_skip = not self._width
        logprobs = self._pop_logprobs(count) if self._width else None
        cached, self._cached = self._cached, None
        output = BackendOutput(self._index, ids, logprobs, None, reason, cached_tokens=cached, weight_version=version)
        receiver.receive(output)
        return count

    def _take_of_first_version(self, most: int) -> int:
        """Count off up to so many ids, but none that later weights sampled."""
        first, *later = self._versions
        count = min(most, later[0][0])
        self._versions = [(start - count, version) for start, version in later]
        if count < later[0][0]:
            self._versions.insert(0, first)
        return count

    def _take_logprobs(self, logprobs: Logprobs, position: int, count: int, frames: list[bytes]) -> bool:
        """Keep the rows for `count` new tokens. Return whether there were just so many."""
        if not self._ids:
            self._width = min(self._width, logprobs.ids.shape[1])
        try:
            rows = logprobs.rows_of(position)
            ids = logprobs.ids.cells(frames, rows, self._width)
            values = logprobs.values.cells(frames, rows, self._width)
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
    """Our error for an output that ends in one."""
    failure = output.error
    if failure is None:
        return engine_error(None, "Its log has the cause.")
    if failure.code == "validation_error":
        return engine_error(400, failure.message)
    return engine_error(503 if failure.retryable else None, failure.message)
