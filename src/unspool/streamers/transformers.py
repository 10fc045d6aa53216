"""The adapter for transformers' `generate`. It needs neither transformers nor torch to be imported."""

import warnings
from collections.abc import Iterable
from typing import Any

from unspool.errors import InputError, UnspoolWarning
from unspool.streamers.base import StreamerBase
from unspool.streamers.run import Run, check_streamer


def for_transformers(*streamers: StreamerBase, end_ids: Iterable[int] | None = None) -> dict[str, Any]:
    """The arguments `streamer` and `stopping_criteria` for one call of `generate`, with a streamer for each row.

        model.generate(**inputs, **for_transformers(streamer))

    A row ends at one of `end_ids`, which by default are those of the streamer's tokenizer.
    """
    adapter = _Adapter([check_streamer(streamer) for streamer in streamers], end_ids)
    return {"streamer": adapter, "stopping_criteria": [adapter.rows_that_are_over]}


class _Adapter:
    def __init__(self, streamers: list[StreamerBase], end_ids: Iterable[int] | None) -> None:
        if len(set(map(id, streamers))) < len(streamers):
            raise InputError("A streamer serves one row at a time. Make a new one for each row of the batch.")
        self._streamers = streamers
        self._end_ids = None if end_ids is None else list(end_ids)
        self._runs: list[Run] = []
        self._can_stop = False
        self._warned = False

    def put(self, value: Any) -> None:
        """Takes the prompts first, and then one id or several for each row."""
        if len(value) != len(self._streamers):
            raise InputError(
                f"The batch has {len(value)} rows, but for_transformers got {len(self._streamers)} streamers. "
                "Pass one for each row."
            )
        if not self._runs:
            self._runs = [Run(streamer, value[row], self._end_ids) for row, streamer in enumerate(self._streamers)]
            return
        if not (self._can_stop or self._warned) and any(run.status for run in self._runs):
            self._warned = True
            message = "A streamer asked to stop, but generate() was not given for_transformers' stopping_criteria."
            warnings.warn(message, UnspoolWarning, stacklevel=2)
        for run, ids in zip(self._runs, value.tolist(), strict=True):
            run.feed(ids if isinstance(ids, list) else [ids])

    def end(self) -> None:
        runs, self._runs = self._runs, []
        for run in runs:
            run.end()

    def rows_that_are_over(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self._can_stop = True
        return input_ids.new_tensor([run.over for run in self._runs] or [False] * len(input_ids)).bool()
