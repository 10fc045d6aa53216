"""A streamer that turns token ids into events, which another thread or a coroutine iterates."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from unspool.errors import InputError
from unspool.events import Event
from unspool.message import Message
from unspool.model import Model, load
from unspool.signatures import Stop, ToolDefinitions
from unspool.streamers.base import StreamerBase, StreamingStatus

Result = TypeVar("Result")

_LEFT_OUT = "The generation ended without this streamer. Pass it to generate() through an adapter."


class EventStreamer(StreamerBase):
    """One generation as the events of `Model.stream`, for one consumer: `for event in ...` or `async for`.

    `model` is a `Model`, or anything that `load` takes. Leaving the loop early stops the generation.
    """

    def __init__(
        self, model: object, tools: ToolDefinitions = None, *, stop: Stop = (), hold: int | None = 512
    ) -> None:
        self._model = model if isinstance(model, Model) else load(model)
        self._options: dict[str, Any] = {"tools": tools, "stop": stop, "hold": hold}
        self._stream = self._model.stream(**self._options)
        self.end_ids = self._model.vocabulary.end_ids
        # Events, and last None or the error that broke the generation off.
        self._queue: SimpleQueue[Event | BaseException | None] = SimpleQueue()
        self._wake: Callable[[], object] | None = None
        self._status = StreamingStatus.RUNNING
        self._supervised = False  # `generate_in_thread` will say how the generation ended
        self._ended = False  # no more tokens come
        self._closed = False  # the queue has its last item
        self._drained = False  # and the consumer has taken it

    @property
    def message(self) -> Message:
        """The complete message. Read it after the last event."""
        return self._stream.message

    def stop(self) -> None:
        """End the generation at its next token. Any thread may call this."""
        self._status = StreamingStatus.STOP

    def begin(self, prompt: Any = ()) -> None:
        self._refuse_reuse()
        self._stream = self._model.stream(prompt=prompt, **self._options)

    def write(self, token: Any) -> StreamingStatus:
        self._refuse_reuse()
        self._put(self._stream.feed(token))
        if self._stream.done:
            return StreamingStatus.STOP
        return self._status

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._put(self._stream.finish(self._ending))
        # An engine may end its streamer and then raise. Only its caller can tell that from the length limit.
        if not (self._supervised and self._ending == "length"):
            self._close(None)

    def fail(self, error: BaseException) -> None:
        """Report that the generation failed: the consumer gets the events so far, and then `error`."""
        self._ended = True
        self._close(error)

    def _generate_returned(self) -> None:
        """Close the queue, now that the function which generates has returned."""
        if self._ended:
            self._close(None)
        else:
            self._close(InputError(_LEFT_OUT))

    def __iter__(self) -> Iterator[Event]:
        try:
            while event := self._take():
                yield event
        finally:
            self.stop()

    async def __aiter__(self) -> AsyncIterator[Event]:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(ready.set)
        try:
            while True:
                while self._queue.empty() and not self._drained:
                    await ready.wait()
                    ready.clear()
                if not (event := self._take()):
                    return
                yield event
        finally:
            self.stop()

    def _take(self) -> Event | None:
        """Wait for the next event. Return None after the last one, or raise the generation's error."""
        if self._drained:
            return None
        item = self._queue.get()
        self._drained = not isinstance(item, Event)
        if isinstance(item, BaseException):
            raise item
        return item

    def _close(self, error: BaseException | None) -> None:
        """Put the last item into the queue, unless it has one."""
        if not self._closed:
            self._closed = True
            self._put([error])

    def _put(self, items: Sequence[Event | BaseException | None]) -> None:
        for item in items:
            self._queue.put(item)
        if items and self._wake is not None:
            with contextlib.suppress(RuntimeError):  # the consumer's loop has closed
                self._wake()

    def _refuse_reuse(self) -> None:
        if self._ended:
            raise InputError("An EventStreamer serves one generation. Make a new one, from the same Model.")


def generate_in_thread(generate: Callable[[], Result], *streamers: EventStreamer) -> Future[Result]:
    """Call `generate` in a new thread, so that this one is free to iterate `streamers`.

    No engine tells a streamer when it fails. This does, so their iterators raise its error and never hang.
    """
    if not (callable(generate) and all(isinstance(streamer, EventStreamer) for streamer in streamers)):
        raise InputError("Pass a function and its EventStreamers: generate_in_thread(lambda: ..., streamer).")
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result = generate()
        except BaseException as error:
            future.set_exception(error)
            for streamer in streamers:
                streamer.fail(error)
        else:
            future.set_result(result)
            for streamer in streamers:
                streamer._generate_returned()  # noqa: SLF001

    for streamer in streamers:
        streamer._supervised = True  # noqa: SLF001
    threading.Thread(target=run, name="unspool-generate").start()
    return future
