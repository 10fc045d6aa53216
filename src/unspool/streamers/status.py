"""What a streamer tells the generation."""

from enum import IntEnum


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
