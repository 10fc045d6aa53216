"""The base class of all streamers, and the status with which one stops a generation."""

from enum import IntEnum
from typing import Any, Literal


class StreamingStatus(IntEnum):
    """Whether a generation goes on.

    All but RUNNING end it. With CANCEL, OpenVINO GenAI also drops the turn from its chat history.
    """

    RUNNING = 0
    STOP = 1
    CANCEL = 2
    TOOL_CALL_STOP = 3


def as_status(answer: object) -> StreamingStatus:
    """Turn a callback's result into a status.

    Not every true value stops the generation: `file.write`, a likely callback, returns a count.
    """
    if answer is None:
        return StreamingStatus.RUNNING
    if answer is True:
        return StreamingStatus.STOP
    if type(answer).__name__ == "StreamingStatus":  # ours or OpenVINO GenAI's
        return StreamingStatus[answer.name]  # type: ignore[attr-defined]
    return StreamingStatus.RUNNING


Ending = Literal["stop", "length"]


class StreamerBase:
    """Takes the tokens of one generation after another. Subclass it with `write` and `end`, as in OpenVINO GenAI.

    An engine's adapter calls `begin`, `feed` and `finish`. They add the prompt and the finish reason, and lead to
    `write` and `end`.
    """

    # The tokens after which a generation is over, as far as this streamer knows.
    end_ids: frozenset[int] = frozenset()
    _ending: Ending = "stop"

    def write(self, token: Any) -> StreamingStatus | bool | None:
        """Take one id or several, and say whether to go on."""
        raise NotImplementedError

    def end(self) -> None:
        """End the generation."""

    def begin(self, prompt: Any = ()) -> None:
        """Start a generation after the ids of `prompt`. Without this call, the prompt is empty."""

    def feed(self, ids: Any) -> StreamingStatus:
        """Pass ids to `write`, and return its answer as a status."""
        return as_status(self.write(ids))

    def finish(self, reason: Ending) -> None:
        """Call `end`, and let it know whether the length limit cut the generation."""
        self._ending = reason
        try:
            self.end()
        finally:
            self._ending = "stop"
