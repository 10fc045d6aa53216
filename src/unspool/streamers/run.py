"""One sequence of a generation, from its prompt to its end: what the adapters have in common."""

from collections.abc import Iterable
from typing import Any

from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.streamers.base import StreamerBase
from unspool.streamers.status import StreamingStatus


def check_streamer(streamer: object) -> StreamerBase:
    if not isinstance(streamer, StreamerBase):
        raise InputError(
            f"Expected a streamer of unspool.streamers, not an object of type {type(streamer).__name__}. "
            "To use a callback, wrap it in a TextStreamer."
        )
    return streamer


class Run:
    """Neither engine tells a streamer why it ended, so a run that met no end token and no stop counts as cut."""

    def __init__(self, streamer: StreamerBase, prompt: Any, end_ids: Iterable[int] | None) -> None:
        self.status = StreamingStatus.RUNNING
        self.over = False
        self._streamer = streamer
        self._end_ids = streamer.end_ids if end_ids is None else frozenset(as_ids(end_ids))
        streamer.begin(prompt)

    def feed(self, ids: list[int]) -> None:
        """Ignores what comes after the end, such as the padding of a finished row."""
        if self.over:
            return
        end = next((position + 1 for position, id in enumerate(ids) if id in self._end_ids), None)
        self.status = self._streamer.feed(ids[:end])
        if self.status or end:
            self.over = True
            self._streamer.finish("stop")

    def end(self) -> None:
        if not self.over:
            self.over = True
            self._streamer.finish("length" if self._end_ids else "stop")
