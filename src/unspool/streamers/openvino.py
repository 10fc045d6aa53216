"""The adapter for OpenVINO GenAI's pipelines."""

from collections.abc import Iterable
from functools import cache, partial
from importlib import import_module
from typing import Any

from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.streamers.base import StreamerBase
from unspool.streamers.run import Run, check_streamer
from unspool.streamers.status import StreamingStatus


def for_openvino(streamer: StreamerBase, prompt: Any = (), *, end_ids: Iterable[int] | None = None) -> Any:
    """An `openvino_genai.StreamerBase` that drives `streamer`.

        pipeline.generate(text, streamer=for_openvino(streamer))

    A pipeline does not show its prompt to a streamer, so pass its ids as `prompt` where the output depends on it.
    The generation ends at one of `end_ids`, which by default are those of the streamer's tokenizer.
    """
    prompt = getattr(prompt, "input_ids", prompt)
    if type(prompt).__module__.startswith("openvino"):
        prompt = prompt.data
    return _adapter_class()(check_streamer(streamer), as_ids(prompt), None if end_ids is None else as_ids(end_ids))


@cache
def _adapter_class() -> Any:
    try:
        openvino_genai = import_module("openvino_genai")
    except ImportError as error:
        raise InputError("for_openvino needs OpenVINO GenAI: pip install openvino-genai") from error

    class Adapter(openvino_genai.StreamerBase):  # type: ignore[misc, name-defined]
        def __init__(self, streamer: StreamerBase, prompt: list[int], end_ids: list[int] | None) -> None:
            super().__init__()
            self._new_run = partial(Run, streamer, prompt, end_ids)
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
            status = self._run.status or (StreamingStatus.STOP if self._run.over else StreamingStatus.RUNNING)
            return openvino_genai.StreamingStatus(status)

        def end(self) -> None:
            """Called by the thread that called `generate`, and more than once."""
            ended, self._ended = self._ended, True
            error, self._error = self._error, None
            if error is not None:
                raise error
            if not ended:
                self._run.end()

    return Adapter
