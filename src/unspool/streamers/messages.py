"""A streamer that turns token ids into delta messages, through a chain of incremental parsers."""

from collections.abc import Iterable
from typing import Any

from unspool.decoding.ids import as_ids
from unspool.decoding.loaders.sources import load_vocabulary
from unspool.errors import InputError
from unspool.stream.roles import TokenRoles
from unspool.streamers.base import StreamerBase, StreamingStatus, as_status
from unspool.streamers.incremental import FormatParser, IncrementalParser, resolve_parsers
from unspool.streamers.text import Chunker


class TextParserStreamer(StreamerBase):
    """Passes each piece of text through `parsers` in turn, and calls `write(message)` with what they made of it.

    That message has the text left over as its "content". Subclass to see these deltas, or only ask for their sum with
    `get_parsed_message`. Since `write` is taken, ids go in through `feed`.
    """

    _ended: bool

    def __init__(self, tokenizer: object, parsers: Iterable[IncrementalParser | str] = ()) -> None:
        self._parsers = resolve_parsers(parsers)
        self._vocabulary = load_vocabulary(tokenizer)
        formats = [parser.format for parser in self._parsers if isinstance(parser, FormatParser)]
        # The tokens that the parsers have to see, special or not.
        self._marker_ids = frozenset(id for each in formats for id in TokenRoles(self._vocabulary, each).kept)
        self.end_ids = self._vocabulary.end_ids
        self._start(())

    def write(self, message: dict[str, Any]) -> StreamingStatus | bool | None:
        """Take a delta message. To stop the generation, return True or a `StreamingStatus`."""
        if not isinstance(message, dict):
            raise InputError("TextParserStreamer.write takes the parsed messages. Pass ids or text to feed().")
        return StreamingStatus.RUNNING

    def get_parsed_message(self) -> dict[str, Any]:
        """The sum of this generation's deltas. It stays until the next generation starts."""
        return {"content": ""} | self._sum.total()

    def reset(self) -> None:
        """Forget the current generation, as happens anyway when the next one starts."""
        for parser in self._parsers:
            parser.reset()
            parser.set_status(StreamingStatus.RUNNING)
        self._start(())

    def begin(self, prompt: Any = ()) -> None:
        prompt = as_ids(prompt)
        self.reset()
        self._start(prompt)
        text = self._vocabulary.decoder(skip_special_tokens=False).feed(prompt)
        for parser in self._parsers:
            if isinstance(parser, FormatParser):
                parser._start_after(text)  # noqa: SLF001

    def feed(self, ids: Any) -> StreamingStatus:
        """Take one id or several, or text. All are parsed, and the first status that is not RUNNING is returned."""
        if not isinstance(ids, str):
            ids = as_ids(ids)
        if self._ended:
            self.reset()
        if isinstance(ids, str):
            return self._parse_chunk(ids, [])
        status = StreamingStatus.RUNNING
        for text, tokens in self._chunker.feed(ids):
            answer = self._parse_chunk(text, tokens)
            if status is StreamingStatus.RUNNING:
                status = answer
        return status

    def _parse_chunk(self, text: str, tokens: list[int]) -> StreamingStatus:
        """Pass text through the parsers and write the delta. A parser's wish to stop comes before that of `write`."""
        status = StreamingStatus.RUNNING
        delta: dict[str, Any] = {}
        for parser in self._parsers:
            text = _passed_on(parser, parser.parse(delta, text, tokens))
            if status is StreamingStatus.RUNNING:
                status = as_status(parser.get_status())
        delta["content"] = text
        self._sum.add(delta)
        answer = as_status(self.write(delta))
        if status is StreamingStatus.RUNNING:
            return answer
        return status

    def _write(self, chunk: Any) -> StreamingStatus:
        """`feed`, by its name in OpenVINO GenAI."""
        return self.feed(chunk)

    def end(self) -> None:
        """Release all that the decoder and the parsers have buffered."""
        if self._ended:
            return
        self._ended = True
        text, tokens = self._chunker.finish()
        delta: dict[str, Any] = {}
        for parser in self._parsers:
            if text or tokens:
                text = _passed_on(parser, parser.parse(delta, text, tokens))
            text += _passed_on(parser, parser.flush(delta, self._ending))
        delta["content"] = text
        self._sum.add(delta)
        if any(delta.values()):
            self.write(delta)

    def _start(self, prompt: Any) -> None:
        self._chunker = Chunker(self._vocabulary.decoder(prompt, keep=self._marker_ids))
        self._sum = MessageSum()
        self._ended = False


def _passed_on(parser: IncrementalParser, text: object) -> str:
    """Check that what a parser returned is text."""
    if not isinstance(text, str):
        raise InputError(f'{type(parser).__name__} must return the text to pass on, or "", but returned {text!r}.')
    return text


class _Pieces(list[str]):
    """A string that is still growing. It is joined when it is asked for, so that adding to it stays cheap."""


class MessageSum:
    """The sum of delta messages.

    Strings and lists are appended to, dicts are merged, and any other value replaces the one before.
    """

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}

    def add(self, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            field = self._fields.get(key)
            if isinstance(value, str):
                if type(field) is not _Pieces:
                    field = _Pieces()
                field.append(value)
            elif isinstance(value, list):
                if type(field) is not list:
                    field = []
                field.extend(value)
            elif isinstance(value, dict):
                if type(field) is not MessageSum:
                    field = MessageSum()
                field.add(value)
            else:
                field = value
            self._fields[key] = field

    def total(self) -> dict[str, Any]:
        return {key: _total(field) for key, field in self._fields.items()}


def _total(field: object) -> object:
    if isinstance(field, _Pieces):
        return "".join(field)
    if isinstance(field, MessageSum):
        return field.total()
    if isinstance(field, list):
        return list(field)
    return field
