"""Driving a streamer from transformers' `generate` and from OpenVINO GenAI's pipelines. Neither is a dependency."""

import warnings
from collections.abc import Iterable, Set
from functools import cache, partial
from importlib import import_module
from typing import Any

from unspool.decoding.ids import as_ids
from unspool.errors import InputError, UnspoolWarning
from unspool.streamers.base import StreamerBase, StreamingStatus


def _checked(streamer: object) -> StreamerBase:
    if not isinstance(streamer, StreamerBase):
        raise InputError(
            f"Expected a streamer of unspool.streamers, not an object of type {type(streamer).__name__}. "
            "To use a callback, wrap it in a TextStreamer."
        )
    return streamer


class _Run:
    """Drives a streamer through one generation, and works out why that ended.

    Neither engine tells a streamer the reason, so a run that met no end token and no stop counts as cut by length.
    """

    def __init__(self, streamer: StreamerBase, prompt: Any, end_ids: list[int] | None) -> None:
        self.status = StreamingStatus.RUNNING
        self.over = False
        self._streamer = streamer
        self._end_ids = streamer.end_ids
        if end_ids is not None:
            self._end_ids = frozenset(end_ids)
        streamer.begin(prompt)

    def feed(self, ids: list[int]) -> None:
        """Pass on the ids up to an end token. What comes after, such as the padding of a finished row, is ignored."""
        if self.over:
            return
        end = next((position + 1 for position, id in enumerate(ids) if id in self._end_ids), None)
        self.status = self._streamer.feed(ids[:end])
        if self.status != StreamingStatus.RUNNING or end is not None:
            self.over = True
            self._streamer.finish("stop")

    def end(self) -> None:
        """Finish the streamer, now that the engine has stopped."""
        if not self.over:
            self.over = True
            self._streamer.finish("length" if self._end_ids else "stop")


def _optional_ids(ids: Iterable[int] | None) -> list[int] | None:
    if ids is None:
        return None
    if isinstance(ids, Set):
        ids = list(ids)
    return as_ids(ids)


def for_transformers(*streamers: StreamerBase, end_ids: Iterable[int] | None = None) -> dict[str, Any]:
    """The arguments `streamer` and `stopping_criteria` for one call of `generate`, with a streamer for each row.

        model.generate(**inputs, **for_transformers(streamer))

    A row ends at one of `end_ids`, which by default are those of the streamer's tokenizer.
    """
    adapter = _TransformersAdapter([_checked(streamer) for streamer in streamers], _optional_ids(end_ids))
    return {"streamer": adapter, "stopping_criteria": [adapter.rows_that_are_over]}


class _TransformersAdapter:
    """The `streamer` of transformers' `generate`. It hands each row of the batch to a streamer of ours."""

    def __init__(self, streamers: list[StreamerBase], end_ids: list[int] | None) -> None:
        if len(set(map(id, streamers))) < len(streamers):
            raise InputError("A streamer serves one row at a time. Make a new one for each row of the batch.")
        self._streamers = streamers
        self._end_ids = end_ids
        self._runs: list[_Run] = []
        self._can_stop = False
        self._warned = False

    def put(self, value: Any) -> None:
        """Take the prompts first, and then one id or several for each row."""
        if len(value) != len(self._streamers):
            raise InputError(
                f"The batch has {len(value)} rows, but for_transformers got {len(self._streamers)} streamers. "
                "Pass one for each row."
            )
        if not self._runs:
            self._runs = [_Run(streamer, value[row], self._end_ids) for row, streamer in enumerate(self._streamers)]
            return
        if not (self._can_stop or self._warned) and any(run.status for run in self._runs):
            self._warned = True
            message = "A streamer asked to stop, but generate() was not given for_transformers' stopping_criteria."
            warnings.warn(message, UnspoolWarning, stacklevel=2)
        for run, ids in zip(self._runs, value.tolist(), strict=True):
            run.feed(as_ids(ids))

    def end(self) -> None:
        runs, self._runs = self._runs, []
        for run in runs:
            run.end()

    def rows_that_are_over(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        """The stopping criterion: a tensor that says of each row whether it has ended."""
        self._can_stop = True
        if not self._runs:
            return input_ids.new_tensor([False] * len(input_ids)).bool()
        return input_ids.new_tensor([run.over for run in self._runs]).bool()


def for_openvino(streamer: StreamerBase, prompt: Any = (), *, end_ids: Iterable[int] | None = None) -> Any:
    """An `openvino_genai.StreamerBase` that drives `streamer`.

        pipeline.generate(text, streamer=for_openvino(streamer))

    A pipeline does not show its prompt to a streamer, so pass its ids as `prompt` where the output depends on it.
    The generation ends at one of `end_ids`, which by default are those of the streamer's tokenizer.
    """
    prompt = getattr(prompt, "input_ids", prompt)
    if type(prompt).__module__.startswith("openvino"):
        prompt = prompt.data
    return _openvino_adapter_class()(_checked(streamer), as_ids(prompt), _optional_ids(end_ids))


@cache
def _openvino_adapter_class() -> Any:
    """Define the adapter for OpenVINO GenAI. It subclasses one of that library's classes, so this waits for its use."""
    try:
        openvino_genai = import_module("openvino_genai")
    except ImportError as error:
        raise InputError("for_openvino needs OpenVINO GenAI: pip install openvino-genai") from error

    class Adapter(openvino_genai.StreamerBase):  # type: ignore[misc, name-defined]
        def __init__(self, streamer: StreamerBase, prompt: list[int], end_ids: list[int] | None) -> None:
            super().__init__()
            self._new_run = partial(_Run, streamer, prompt, end_ids)
            self._run = self._new_run()
            self._ended = False
            self._error: BaseException | None = None

        def write(self, token: Any) -> Any:
            try:
                if self._ended:
                    self._run, self._ended = self._new_run(), False
                self._run.feed(as_ids(token))
            except BaseException as error:
                # This runs in a thread of the pipeline, where an exception would abort the process.
                self._error = error
                return openvino_genai.StreamingStatus.CANCEL
            status = self._run.status
            if self._run.over and status == StreamingStatus.RUNNING:
                status = StreamingStatus.STOP
            return openvino_genai.StreamingStatus(status)

        def end(self) -> None:
            """End the run, or raise its error. The thread that called `generate` calls this, more than once."""
            ended, self._ended = self._ended, True
            error, self._error = self._error, None
            if error is not None:
                raise error
            if not ended:
                self._run.end()

    return Adapter
