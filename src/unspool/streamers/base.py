"""What a streamer is, to the one who writes it and to the adapter that drives it."""

from enum import IntEnum
from typing import Any, Literal


class StreamingStatus(IntEnum):
    """All but RUNNING end the generation. With CANCEL, OpenVINO GenAI also drops the turn from its chat history."""

    RUNNING = 0
    STOP = 1
    CANCEL = 2
    TOOL_CALL_STOP = 3


def as_status(answer: object) -> StreamingStatus:
    """What a callback meant. Not every true value stops: `file.write`, a likely callback, returns a count."""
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

    An engine's adapter calls `begin`, `feed` and `finish`, which say more and lead to those two.
    """

    # The tokens after which a generation is over, as far as this streamer knows.
    end_ids: frozenset[int] = frozenset()
    _ending: Ending = "stop"

    def write(self, token: Any) -> StreamingStatus | bool | None:
        """Takes one id or several, and says whether to go on."""
        raise NotImplementedError

    def end(self) -> None:
        """The generation is over."""

    def begin(self, prompt: Any = ()) -> None:
        """A generation starts after the ids of `prompt`. Without this call, it starts after none."""

    def feed(self, ids: Any) -> StreamingStatus:
        return as_status(self.write(ids))

    def finish(self, reason: Ending) -> None:
        """`end`, for a caller who knows whether the length limit cut the generation."""
        self._ending = reason
        try:
            self.end()
        finally:
            self._ending = "stop"
