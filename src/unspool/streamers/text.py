"""A streamer that turns token ids into text, for a callback."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from unspool.decoding.decoder import Decoder
from unspool.decoding.ids import as_ids
from unspool.decoding.loaders.sources import load_vocabulary
from unspool.errors import InputError
from unspool.streamers.base import StreamerBase, StreamingStatus, as_status

Chunk = tuple[str, list[int]]


class Chunker:
    """Decodes ids into chunks: pieces of text, each with exactly the ids that made it.

    A chunk ends wherever the decoder has nothing buffered, so that no id has text in two of them.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._texts: list[str] = []
        self._ids: list[int] = []

    def feed(self, ids: list[int]) -> list[Chunk]:
        """Decode the ids, and return the chunks that they complete."""
        chunks = []
        for token_id in ids:
            text = self._decoder.step(token_id)
            if self._ids or self._decoder.holding:
                self._texts.append(text)
                self._ids.append(token_id)
                if not self._decoder.holding:
                    chunks.append(self._take())
            else:
                chunks.append((text, [token_id]))
        return chunks

    def finish(self) -> Chunk:
        """End the text, and return what was buffered as a last chunk, which may be empty."""
        self._texts.append(self._decoder.finish())
        return self._take()

    def _take(self) -> Chunk:
        chunk = "".join(self._texts), self._ids
        self._texts, self._ids = [], []
        return chunk


class TextStreamer(StreamerBase):
    """Calls `callback(text)` with each piece of text as soon as it is certain.

    A callback with two required parameters gets `(text, tokens)`: every id once and in order, with the text that it
    made, which is empty for a skipped special token. To stop the generation, return True or a `StreamingStatus`.

    `tokenizer` is anything that `load_vocabulary` takes. `detokenization_params` may set "skip_special_tokens".
    """

    def __init__(
        self,
        tokenizer: object,
        callback: Callable[[str], object] | Callable[[str, list[int]], object],
        detokenization_params: Mapping[str, Any] = {},
    ) -> None:
        self._takes_tokens = _takes_tokens(callback)
        self._callback: Callable[..., object] = callback
        vocabulary = load_vocabulary(tokenizer)
        self._decoder = vocabulary.decoder((), _skips_special_tokens(detokenization_params))
        self._chunker = Chunker(self._decoder)
        self.end_ids = vocabulary.end_ids

    def begin(self, prompt: Any = ()) -> None:
        self._decoder.reset(prompt)
        self._chunker = Chunker(self._decoder)

    def write(self, token: Any) -> StreamingStatus:
        """Take one id or several. All are delivered, and the first status that is not RUNNING is returned."""
        if not self._takes_tokens:
            text = self._decoder.feed(token)
            if not text:
                return StreamingStatus.RUNNING
            return as_status(self._callback(text))
        status = StreamingStatus.RUNNING
        for text, ids in self._chunker.feed(as_ids(token)):
            answer = as_status(self._callback(text, ids))
            if status is StreamingStatus.RUNNING:
                status = answer
        return status

    def end(self) -> None:
        """Deliver the buffered text. The next id starts a new one."""
        text, ids = self._chunker.finish()
        if self._takes_tokens and (text or ids):
            self._callback(text, ids)
        elif text:
            self._callback(text)


def _takes_tokens(callback: Callable[..., object]) -> bool:
    """Whether a callback takes `(text, tokens)` rather than `(text)`. One that takes neither is an error."""
    remedy = "Pass a plain function that takes (text) or (text, tokens)."
    if not callable(callback):
        raise InputError(f"The callback, of type {type(callback).__name__}, cannot be called. {remedy}")
    if inspect.iscoroutinefunction(callback):
        raise InputError(f"The callback is async, and would never be awaited. {remedy} Or iterate an EventStreamer.")
    try:
        signature = inspect.signature(callback)
    except ValueError:  # some built-in functions have none
        return False
    for count in (1, 2):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count == 2
    raise InputError(f"The callback has the parameters {signature}. {remedy}")


def _skips_special_tokens(params: Mapping[str, Any] | None) -> bool:
    if not params:
        return True
    if not isinstance(params, Mapping) or params.keys() - {"skip_special_tokens"}:
        raise InputError(f'detokenization_params is a dict that can only have "skip_special_tokens", not {params!r}.')
    return bool(params.get("skip_special_tokens", True))
